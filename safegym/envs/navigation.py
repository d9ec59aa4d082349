"""`Navigation`: the simulation of a robot that crosses a new field of obstacles in each episode."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safegym.arrays import Floats, Rows
from safegym.envs import journeys, kernels
from safegym.envs.course import Course
from safegym.envs.draws import SEEDS
from safegym.envs.kernels import Batch
from safegym.envs.simulation import Admits, Draw, Simulation
from safegym.envs.terrain import Terrain, lay_out
from safegym.rendering.episode import Episode, Lidar, Snapshot
from safegym.systems.obstacles import COLUMNS
from safegym.systems.scene import Scene

_ATTEMPTS = 1000


class Scan(NamedTuple):
    """The arguments of `Scene.from_scan`."""

    message: dict[str, Any]
    """The fields of a ROS LaserScan."""
    pose: Floats
    """The estimated (x, y, heading)."""


class Navigation(Simulation):
    """It takes a course, and then the arguments of `Simulation`."""

    def __init__(self, course: Course, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.course, region = course, self.system.region
        length = np.ptp(self.terrain.field[:, 0])
        self._position = [region.names[index] for index in region.position]
        if len(self.goals) > 1 or {*self.task.waypoints[0], *(self.task.start or ())} & set(self._position):
            raise ValueError(
                f"each episode draws its own start and goal for {' and '.join(self._position)}, so the task may name "
                "only other states, and may have no waypoints"
            )
        self._observed = np.delete(self._observed, region.position)
        self._planned = self._states.copy()
        self._planned[kernels.WEIGHT, region.position] = (length / 8) ** -2

    @functools.cached_property
    def terrain(self) -> Terrain:
        return self.course.terrain(self.system)

    @functools.cached_property
    def _step_rows(self) -> Callable[[Batch, Floats, int, int], None]:
        return functools.partial(journeys.step_rows.unchecked, self._tables, self.terrain)

    def _observation_bounds(self) -> tuple[Floats, Floats]:
        low, high = (bounds[self._observed] for bounds in super()._observation_bounds())
        return np.r_[low, -1, -1, np.zeros(1 + self.course.beams)], np.r_[high, np.ones(3 + self.course.beams)]

    def new_batch(self, count: int) -> Batch:
        return dataclasses.replace(
            super().new_batch(count),
            observations=np.zeros((count, len(self._observation_bounds()[0])), np.float32),
            outcome=np.zeros((count, kernels.ARRIVED + 1)),
            obstacles=np.zeros((count, self.terrain.count, COLUMNS)),
            journeys=np.zeros((count, journeys.COLUMNS)),
            ranges=np.full((count, self.course.beams), self.terrain.reach),
        )

    def _set_out(self, batch: Batch, rows: Rows, draw: Draw, admits: Admits | None, forced: Floats | None) -> Floats:
        region = self.system.region
        starts, waiting = np.empty((len(rows), len(region.low))), np.arange(len(rows))
        for _ in range(_ATTEMPTS):
            chosen, good = rows[waiting], np.empty(len(waiting), bool)
            unit = draw(chosen)
            x = self._in_start_ranges(unit) if forced is None else np.array(np.atleast_2d(forced)[waiting], order="C")
            # The position's own number is spare, since the layout places the start.
            seeds = (unit[:, region.position[0]] * SEEDS).astype(np.int64)
            lay_out(self.terrain, chosen, seeds, forced is not None, x, batch.journeys, batch.obstacles, good)
            if not (has_layout := good.any()):
                continue
            if forced is None:
                good &= region.contains(x) & (self.system.c(x) > 0)
                good &= admits is None or admits(x, scene=self.scene(batch, chosen))
            starts[waiting[good]] = x[good]
            waiting = waiting[~good]
            if not len(waiting):
                return starts
        batch.elapsed[rows] = -1
        if not has_layout:
            raise ValueError(f"{self.terrain.count} obstacles do not fit in the field; lower the density")
        wanted = "satisfies the constraint" if admits is None else "is admitted by the filter"
        raise ValueError(
            f"none of {_ATTEMPTS} starts of {self.system.name} {wanted}. They are at rest, but for the ranges in "
            "Task(start=...)."
        )

    def restart(self, batch: Batch, rows: Rows, draw: Draw, admits: Admits | None, forced: Floats | None) -> None:
        super().restart(batch, rows, draw, admits, forced)
        journeys.settle_rows(self._tables, self.terrain, batch, rows)

    def place(self, batch: Batch, row: int, state: Floats) -> None:
        super().place(batch, row, state)
        journeys.settle_rows(self._tables, self.terrain, batch, np.array([row], np.int64))

    def goal(self, batch: Batch, row: int) -> dict[str, float]:
        return dict(zip(self._position, batch.journeys[row, :2].tolist(), strict=True)) | super().goal(batch, row)

    def scene(self, batch: Batch, rows: Rows | slice = slice(None)) -> Scene:
        """A copy of these rows' obstacles."""
        return Scene._of(batch.obstacles[rows].copy(), 2)

    def scan(self, batch: Batch, row: int) -> Scan:
        (first, step), reach, measured = self.course.angles, self.terrain.reach, batch.ranges[row]
        ranges = np.where(measured >= reach, np.inf, np.where(measured > 0, measured, -np.inf))
        message = {"ranges": ranges, "angle_min": first, "angle_increment": step, "range_min": 0.0, "range_max": reach}
        x, y = batch.estimates[row, self.terrain.position]
        return Scan(message, np.array([x, y, batch.journeys[row, journeys.SENSED_HEADING]]))

    def snapshot(self, batch: Batch, row: int, episode: Episode) -> Snapshot:
        heading, ranges = batch.journeys[row, journeys.HEADING], batch.ranges[row]
        beams = ranges * (self.terrain.beams[0] + 1j * self.terrain.beams[1]) * np.exp(1j * heading)
        ends = batch.states[row, self.terrain.position] + np.column_stack([beams.real, beams.imag])
        return dataclasses.replace(
            super().snapshot(batch, row, episode),
            obstacles=self.scene(batch, slice(row, row + 1)),
            lidar=Lidar(heading, ends, ranges < self.terrain.reach),
        )
