"""Lidar scans and occupancy grids, in ROS's conventions, as rows of obstacles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Flags, Floats
from safegym.errors import unknown
from safegym.systems import scans
from safegym.systems.obstacles import COLUMNS, LARGEST, RADIUS

MAX_CELLS = 100_000_000
_FIELDS = "angle_min", "angle_max", "angle_increment", "range_min", "range_max"


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)


def _finite(name: str, given: Any, sizes: tuple[int, ...]) -> list[float]:
    try:
        values = [float(part) for part in (given if sizes != (1,) else [given])]
    except TypeError, ValueError:
        values = []
    if len(values) not in sizes or not all(abs(value) < LARGEST for value in values):
        wanted = "a finite number" if sizes == (1,) else f"{' or '.join(map(str, sizes))} finite numbers"
        raise ValueError(f"{name} must be {wanted}, got {given!r:.60}")
    return values


def _geometry(fields: Mapping[str, Any], beams: int) -> tuple[float, float, float, float]:
    """The first beam's angle, the step between beams, and the least and the greatest range."""
    given = {name: _finite(f"a scan's {name}", value, (1,))[0] for name, value in fields.items() if value is not None}
    if "angle_min" not in given or "range_max" not in given or not given.keys() & {"angle_increment", "angle_max"}:
        raise ValueError("a scan needs angle_min, angle_increment or angle_max, and range_max, in radians and metres")
    first, least, most = given["angle_min"], given.get("range_min", 0.0), given["range_max"]
    step = given["angle_increment"] if "angle_increment" in given else (given["angle_max"] - first) / max(1, beams - 1)
    fault = scans.find_fault(beams, step, least, most)
    if fault == scans.BAD_ANGLES:
        raise ValueError(
            f"a scan's {beams} beams, {step:g} apart, must span at most one turn; are its angles in radians?"
        )
    if "angle_max" in given and abs(first + step * (beams - 1) - given["angle_max"]) > 2.5 * abs(step):
        raise ValueError(
            f"a scan's {beams} ranges do not lead from its angle_min to its angle_max by its angle_increment"
        )
    if fault == scans.BAD_RANGES:
        raise ValueError(f"a scan needs 0 <= range_min < range_max, got {least:g} and {most:g}")
    return first, step, least, most


def scan_table(scan: Any, pose: ArrayLike, fields: Mapping[str, float], limit: int) -> Floats:
    for name in fields.keys() - _FIELDS:
        raise TypeError(f"Scene.from_scan: {unknown('keyword', name, _FIELDS)}")
    if (given := _field(scan, "ranges")) is not None:
        scan, fields = given, {name: _field(scan, name) for name in _FIELDS} | dict(fields)
    try:
        ranges = np.array(scan, float)
    except TypeError, ValueError:
        raise ValueError(f"a scan's ranges must be numbers, got {scan!r:.60}") from None
    if ranges.ndim != 1 or not 0 < len(ranges) <= limit:
        raise ValueError(f"a scan's ranges must be one row of 1 to {limit:,} numbers, got shape {ranges.shape}")
    lidar = np.array([*_finite("pose, the sensor's (x, y, yaw),", pose, (3,)), *_geometry(fields, len(ranges))])
    table = np.empty((len(ranges) + 1, COLUMNS))
    return table[: scans.write_rows(ranges, lidar, table)]


@dataclass(frozen=True, eq=False)
class Grid:
    blocked: Flags
    """Indexed by x first, with a border for what lies beyond."""
    resolution: float
    origin: Floats
    rotation: Floats

    @classmethod
    def read(cls, grid: Any, resolution: Any, origin: Any, occupied: float, unknown_is_free: bool) -> Self:
        if (info := _field(grid, "info")) is not None:
            corner, turn = (_field(_field(info, "origin"), name) for name in ("position", "orientation"))
            shape, cells = (_field(info, "height"), _field(info, "width")), np.asarray(_field(grid, "data"))
            if any(part is None for part in (*shape, _field(turn, "z"), _field(turn, "w"))):
                raise ValueError("an OccupancyGrid's info needs a width, a height, and an origin with an orientation")
            if cells.size != math.prod(shape):
                raise ValueError(f"the grid has {cells.size} cells, but its info says {shape[0]} by {shape[1]}")
            yaw = 2 * math.atan2(_field(turn, "z"), _field(turn, "w"))
            grid, resolution, origin = (
                cells.reshape(shape),
                _field(info, "resolution"),
                (_field(corner, "x"), _field(corner, "y"), yaw),
            )
        cells = np.asarray(grid)
        if cells.ndim not in (2, 3) or cells.dtype.kind not in "biuf" or not 0 < cells.size <= MAX_CELLS:
            raise ValueError(
                f"a grid must be an array of up to {MAX_CELLS:,} numbers, indexed [y, x] or [z, y, x]; "
                f"got {cells.dtype} of shape {cells.shape}"
            )
        (side,) = _finite("a grid's resolution", resolution, (1,))
        corner = _finite("a grid's origin", [0.0] * cells.ndim if origin is None else origin, (2, 3)[cells.ndim - 2 :])
        if not side > 0 or not 0 < occupied <= 100:
            raise ValueError(
                f"a grid needs a positive resolution, and occupied from 1 to 100; got {side:g} and {occupied}"
            )
        yaw, rotation = corner[2] if len(corner) > cells.ndim else 0.0, np.eye(cells.ndim)
        rotation[:2, :2] = [[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]]
        blocked = np.pad(_is_blocked(cells, occupied, unknown_is_free).T, 1, constant_values=not unknown_is_free)
        return cls(blocked, side, np.array(corner[: cells.ndim]), rotation)

    def surface(self, limit: int) -> Floats:
        """A ball around each blocked cell that touches a free one. No path can reach the others."""
        is_buried = np.ones_like(self.blocked)
        for axis in range(self.blocked.ndim):
            blocked, buried = np.moveaxis(self.blocked, axis, 0), np.moveaxis(is_buried, axis, 0)
            buried[1:] &= blocked[:-1]
            buried[:-1] &= blocked[1:]
        if (count := np.count_nonzero(exposed := self.blocked & ~is_buried)) > limit:
            raise ValueError(f"the grid's obstacles have {count:,} outer cells, past the limit of {limit:,}; crop it")
        table, width = np.zeros((count, COLUMNS)), self.blocked.ndim
        table[:, :width] = self.origin + (np.argwhere(exposed) - 0.5) * self.resolution @ self.rotation.T
        table[:, RADIUS] = self.resolution * math.sqrt(width) / 2
        return table

    def holds(self, positions: Floats) -> Flags:
        """Which positions (N, 2 or 3) lie in a blocked cell."""
        cells = np.nan_to_num((positions - self.origin) @ self.rotation / self.resolution + 1)
        return self.blocked[tuple(cells.clip(0, np.array(self.blocked.shape) - 1).astype(int).T)]


def _is_blocked(cells: Any, occupied: float, unknown_is_free: bool) -> Flags:
    if cells.dtype.kind == "b":
        return cells
    is_unknown = ~(cells >= 0)
    highest = cells.max(where=~is_unknown, initial=0)
    if highest > 100 or (cells < -1).any():
        worst = highest if highest > 100 else np.nanmin(cells)
        raise ValueError(f"a grid's cells must be 0 to 100, or -1 where unknown, but one is {worst}; is it an image?")
    if 0 < highest <= 1 < occupied:
        raise ValueError(
            "a grid's cells are percentages, and none here is above 1. Multiply them by 100, or pass booleans."
        )
    return np.where(is_unknown, not unknown_is_free, cells >= occupied)
