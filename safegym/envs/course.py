"""`Course`: how cluttered a robot's field is, and what its lidar sees."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.envs.terrain import BORDER, Terrain
from safegym.systems.system import System

MAX_OBSTACLES, MAX_BEAMS = 10_000, 10_000

# Lengths, in radii of the body.
_RADII, _LIDAR_RANGE, _ARRIVAL = (0.5, 1.3), 16.0, 2.0
_PASSAGE = 3.2
"""Between any two obstacles. It is wider than the body, so every place that the body fits can reach every other."""
_ROOM = 4.0
"""Around the start and the goal."""

_MEETINGS = 2.5
"""At the usual density, a straight drive meets so many obstacles on average."""
_FULLEST = 0.45
"""The share of the field that obstacles may cover, with their passages. Discs dropped at random jam at 0.547."""


def _is_length(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


@dataclass(frozen=True)
class Course:
    """The options of `NavigationEnv`. What is None is derived from the system."""

    density: float | None
    radii: float | tuple[float, float] | None
    beams: int
    lidar_range: float | None
    heading: str | None

    def __post_init__(self) -> None:
        if self.density is not None and not _is_length(self.density):
            raise ValueError(f"density must be zero or more obstacles per unit of area, got {self.density!r}")
        if self.radii is not None:
            ends = tuple(self.radii) if isinstance(self.radii, tuple | list | np.ndarray) else (self.radii,) * 2
            if len(ends) != 2 or not all(map(_is_length, ends)) or not 0 < ends[0] <= ends[1]:
                raise ValueError(f"radii must be a positive radius, or the least and the greatest; got {self.radii!r}")
        if (
            isinstance(self.beams, bool)
            or not isinstance(self.beams, int | np.integer)
            or not 1 <= self.beams <= MAX_BEAMS
        ):
            raise ValueError(f"beams must be a whole number from 1 to {MAX_BEAMS:,}, got {self.beams!r}")
        if self.lidar_range is not None and not (_is_length(self.lidar_range) and self.lidar_range > 0):
            raise ValueError(f"lidar_range must be a positive distance, got {self.lidar_range!r}")

    @property
    def angles(self) -> tuple[float, float]:
        """The first beam's angle from the heading, and the step to the next. The middle beam looks ahead."""
        step = math.tau / self.beams
        return -step * (self.beams // 2), step

    def terrain(self, system: System) -> Terrain:
        if system.body is None or len(system.body.position) != 2:
            raise ValueError(
                f'to move among obstacles, {system.name} needs a body in the plane, such as body = Body(("px", "py"), '
                "radius=0.25)"
            )
        region, radius = system.region, system.body.radius
        field = np.array([region.low[region.position], region.high[region.position]])
        radii = np.full(2, radius * np.array(_RADII) if self.radii is None else self.radii, float)
        size, (first, step) = field[1] - field[0], self.angles
        way = (1 - 2 * BORDER) * size[0] - 2 * _ROOM * radius
        if way <= 0:
            raise ValueError(
                f"the range of {system.body.position[0]!r} is the length of the field, and {size[0]:g} leaves a body "
                f"of radius {radius:g} no way to go; widen it"
            )
        footprint = math.pi * (radii.mean() + _PASSAGE * radius / 2) ** 2
        most = min(_FULLEST / footprint, MAX_OBSTACLES / size.prod())
        if self.density is not None and self.density > most:
            raise ValueError(
                f"density={self.density:g} is too high: with room for {system.name} to pass between any two obstacles, "
                f"and up to {MAX_OBSTACLES:,} of them, the most is about {most:.3g}. Lower it, or the radii."
            )
        usual = min(most, _MEETINGS / (2 * (radius + radii.mean()) * way))
        bearings = first + step * np.arange(self.beams)
        return Terrain(
            position=np.array(region.position, np.int64),
            heading=np.array(self._heading_states(system), np.int64),
            radius=radius,
            field=field,
            count=round((usual if self.density is None else self.density) * size.prod()),
            radii=radii,
            passage=_PASSAGE * radius,
            room=_ROOM * radius,
            arrival=_ARRIVAL * radius,
            beams=np.array([np.cos(bearings), np.sin(bearings)]),
            reach=float(self.lidar_range or _LIDAR_RANGE * radius),
        )

    def _heading_states(self, system: System) -> list[int]:
        region = system.region
        if self.heading != "auto":
            return [] if self.heading is None else [region.index(self.heading)]
        if not region.quaternion and len(region.angles) > 1:
            names = ", ".join(region.names[index] for index in region.angles)
            raise ValueError(f"{system.name} has several angles ({names}): name one with heading=, or give None")
        return region.quaternion or region.angles
