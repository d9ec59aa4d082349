"""`Scene`: the obstacles around a robot at one moment, and how much of its surroundings it can see."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Flags, Floats
from safegym.systems import sensors
from safegym.systems.obstacles import BALL, COLUMNS, CONE, HIT, KIND, LARGEST, NOTHING, RADIUS, VELOCITY

MAX_OBSTACLES = 1_000_000
Grids = tuple[tuple[int | None, sensors.Grid], ...]


def _numbers(name: str, given: ArrayLike) -> Floats:
    try:
        if (values := np.asarray(given)).dtype.kind != "c":
            return np.asarray(values, float)
    except TypeError, ValueError:
        pass
    raise ValueError(f"a scene's {name} must be an array of numbers, got {given!r:.60}")


def _fill(target: Floats, name: str, given: ArrayLike, shapes: Sequence[tuple[int, ...]]) -> None:
    values = _numbers(name, given)
    if values.shape not in shapes and (values.size or target.size):
        raise ValueError(f"a scene's {name} must have shape {' or '.join(map(str, shapes))}, got {values.shape}")
    target[...] = values if values.size else 0.0


class Scene:
    """Balls in the world's frame, in the units of the robot's position. `a + b` has the obstacles of both.

    Args:
        points: Their centres, (N, 2) or (N, 3); N may be 0. For a batch of robots, (robots, N, 2 or 3).
        radii: One for all, or one for each.
        velocities: One for all, or one for each. Each obstacle is expected to keep its own for ever.
        reach: The distance from the robot within which nothing is missing. It then never goes faster than it can stop
            within that.
    """

    table: Floats
    """(robots or 1, N, 8), as `obstacles` lays it out."""
    dimensions: int
    """2 or 3; 0 for a scene that would do for either."""
    grids: Grids = ()
    """Those that it was made from, each with the robot that it is for, or None for all."""

    def __init__(
        self,
        points: ArrayLike = (),
        radii: ArrayLike = 0.0,
        velocities: ArrayLike | None = None,
        *,
        reach: float | None = None,
    ) -> None:
        centres = _numbers("points", points)
        self.dimensions = centres.shape[-1] if centres.ndim > 1 else 0
        if centres.shape != (0,) and (centres.ndim not in (2, 3) or self.dimensions not in (2, 3)):
            raise ValueError(f"a scene's points must have shape (N, 2) or (N, 3), got {centres.shape}")
        rows = centres.shape[:-1] if centres.ndim > 1 else (0,)
        _require_within_limit(rows[-1])
        table, width = np.zeros((*rows[:-1], rows[-1] + (reach is not None), COLUMNS)), self.dimensions
        balls = table[..., : rows[-1], :]
        balls[..., :width] = centres if width else 0.0
        _fill(balls[..., RADIUS], "radii", radii, [(), rows[-1:], rows])
        if velocities is not None:
            _fill(balls[..., VELOCITY : VELOCITY + width], "velocities", velocities, [(width,), (*rows, width)])
        is_bounded = -LARGEST < table.min(initial=0.0) <= table.max(initial=0.0) < LARGEST
        if not is_bounded or balls[..., RADIUS].min(initial=0.0) < 0:
            _name_the_fault(balls)
        if reach is not None:
            if (sight := _numbers("reach", reach)).ndim or not sight > 0:
                raise ValueError(f"a scene's reach must be a positive distance, got {reach!r}")
            table[..., -1, [0, RADIUS, KIND]] = -1.0, sight, CONE
        self.table = table if table.ndim == 3 else table[None]

    @classmethod
    def _of(cls, table: Floats, dimensions: int, grids: Grids = ()) -> Self:
        _require_within_limit(table.shape[1])
        scene = cls.__new__(cls)
        # Compiled code reads it row by row, and joining a batch to a shared scene leaves it in another order.
        scene.table, scene.dimensions, scene.grids = np.ascontiguousarray(table), dimensions, grids
        return scene

    @classmethod
    def from_scan(cls, scan: Any, pose: ArrayLike, **fields: float) -> Self:
        """A planar lidar's scan, in the conventions of ROS's LaserScan. The robot stays within what the scan shows.

        A range of +inf, or above `range_max`, is clear that far. One of −inf is a hit too close to measure. NaN, zero
        and anything below `range_min` say nothing: a few such beams take after their neighbours, and the robot does
        not move towards more of them, nor towards what lies outside the field of view.

        Args:
            scan: The ranges; or a LaserScan message, or a mapping like one.
            pose: The sensor's (x, y, yaw) in the world.
            fields: With plain ranges: `angle_min`, `angle_increment` or `angle_max`, `range_max`, and any `range_min`.
        """
        return cls._of(sensors.scan_table(scan, pose, fields, MAX_OBSTACLES)[None], 2)

    @classmethod
    def from_grid(
        cls,
        grid: Any,
        resolution: float | None = None,
        origin: ArrayLike | None = None,
        *,
        occupied: float = 50,
        unknown_is_free: bool = False,
    ) -> Self:
        """An occupancy grid, in the conventions of ROS's OccupancyGrid. Build it once, and use it while it holds.

        Args:
            grid: Cells from 0 to 100, or −1 or NaN where unknown, or booleans; indexed [y, x], or [z, y, x] for voxels.
                Or an OccupancyGrid message, which brings its own resolution and origin.
            resolution: The side of a cell.
            origin: The world position of the first cell's outer corner, and in the plane perhaps the grid's yaw.
            occupied: Cells from this value up are obstacles.
            unknown_is_free: Otherwise unknown cells, and all that lies beyond the grid, are obstacles too.
        """
        cells = sensors.Grid.read(grid, resolution, origin, occupied, unknown_is_free)
        return cls._of(cells.surface(MAX_OBSTACLES)[None], cells.blocked.ndim, ((None, cells),))

    @classmethod
    def stack(cls, scenes: Sequence[Scene]) -> Self:
        """One scene for each of a batch of robots."""
        if not scenes or not all(isinstance(scene, Scene) and len(scene.table) == 1 for scene in scenes):
            raise TypeError("a batch needs one Scene for all, or a list with a Scene of one robot for each row")
        table = np.zeros((len(scenes), max(len(scene) for scene in scenes), COLUMNS))
        table[..., KIND] = NOTHING
        for rows, scene in zip(table, scenes, strict=True):
            rows[: len(scene)] = scene.table[0]
        grids = tuple((robot, grid) for robot, scene in enumerate(scenes) for _, grid in scene.grids)
        return cls._of(table, _common_dimensions(scenes), grids)

    def __add__(self, other: Scene) -> Scene:
        if not isinstance(other, Scene):
            return NotImplemented
        robots = max(len(self.table), len(other.table))
        if min(len(self.table), len(other.table)) not in (1, robots):
            raise ValueError(f"these scenes are for {len(self.table)} and {len(other.table)} robots")
        tables = [np.broadcast_to(part.table, (robots, *part.table.shape[1:])) for part in (self, other)]
        return self._of(np.concatenate(tables, 1), _common_dimensions([self, other]), self.grids + other.grids)

    def __getitem__(self, robots: Any) -> Scene:
        """The scenes of some robots of a batch."""
        if len(self.table) == 1:
            return self
        chosen = np.atleast_1d(np.arange(len(self.table))[robots])
        grids = [(None, grid) for robot, grid in self.grids if robot is None]
        own = [(row, grid) for robot, grid in self.grids for row in np.flatnonzero(chosen == robot).tolist()]
        return self._of(self.table[chosen], self.dimensions, (*grids, *own))

    __iter__ = None
    """Python would otherwise loop by indexing, and a scene that serves every robot never runs out."""

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __repr__(self) -> str:
        robots = f" for each of {len(self.table)} robots" * (len(self.table) != 1)
        return f"<Scene of {len(self)} obstacles{robots}>"

    def distance(self, positions: ArrayLike, seconds: float = 0.0) -> Any:
        """From one position or each of a batch to the nearest obstacle's surface, so many seconds from now.

        It is negative or zero within an obstacle.
        """
        at = _numbers("positions", positions)
        width = at.shape[-1] if at.ndim else 0
        if width not in ([self.dimensions] if self.dimensions else [2, 3]) or len(self.table) not in (
            1,
            at.size // width,
        ):
            raise ValueError(f"positions of shape {at.shape} do not suit {self!r} in {self.dimensions} dimensions")
        centres = self.table[..., :width] + seconds * self.table[..., VELOCITY : VELOCITY + width] * (
            self.table[..., KIND:] == BALL
        )
        gaps = np.linalg.norm(centres - at.reshape(-1, 1, width), axis=2) - self.table[..., RADIUS]
        least = gaps.min(1, where=self.table[..., KIND] <= HIT, initial=np.inf)
        return np.where(self.buries(at.reshape(-1, width)), least.clip(max=0), least).reshape(at.shape[:-1])[()]

    def buries(self, positions: Floats) -> Flags:
        """Which positions (robots, 2 or 3) lie in a blocked cell of a grid. The table has only the outer ones."""
        is_buried = np.zeros(len(positions), bool)
        for robot, grid in self.grids:
            rows = slice(None) if robot is None or len(self.table) == 1 else slice(robot, robot + 1)
            is_buried[rows] |= grid.holds(positions[rows])
        return is_buried

    def with_points(self, positions: Floats, is_given: Flags) -> Scene:
        """For each robot for which `is_given` holds, one more obstacle, at its own row of `positions`."""
        table = np.zeros((len(positions), 1, COLUMNS))
        table[is_given, 0, : positions.shape[1]], table[~is_given, 0, KIND] = positions[is_given], NOTHING
        return self + self._of(table, positions.shape[1])


def _require_within_limit(count: int) -> None:
    if count > MAX_OBSTACLES:
        raise ValueError(
            f"a scene of {count:,} obstacles passes the limit of {MAX_OBSTACLES:,}; crop it, or thin it out"
        )


def _name_the_fault(balls: Floats) -> None:
    rows = balls.reshape(-1, COLUMNS)
    for name, columns in (
        ("point", rows[:, :RADIUS]),
        ("radius", rows[:, [RADIUS]]),
        ("velocity", rows[:, VELOCITY:KIND]),
    ):
        if (is_bad := ~np.isfinite(columns).all(1)).any():
            hint = ". For a lidar's ranges, which may be NaN or infinite, use Scene.from_scan" * (name == "point")
            raise ValueError(
                f"the {name} of obstacle {is_bad.argmax() % balls.shape[-2]} in the scene is not finite{hint}"
            )
    if (least := rows[:, RADIUS].min()) < 0:
        raise ValueError(f"a scene's radii must not be negative, got {least:g}")
    raise ValueError(f"a scene's numbers must be less than {LARGEST:g} in size, got {abs(rows).max():g}")


def _common_dimensions(scenes: Sequence[Scene]) -> int:
    found = {scene.dimensions for scene in scenes} - {0}
    if len(found) > 1:
        raise ValueError("scenes in two dimensions and in three cannot be joined")
    return found.pop() if found else 0
