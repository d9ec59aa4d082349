"""Random obstacles without end, for testing a robot with a body."""

from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.arrays import Floats, Rows
from safegym.cbf.frozen import FrozenCBF
from safegym.systems.scene import Scene

_BALLS, _SIDE, _DRAWS = 40, 8.0, 20
"""A cell of so many balls repeats in every direction. Its side is this many stopping distances and radii."""
_DENSITY = 0.25
"""The share of the space in which the body would touch a ball."""


class Clutter:
    """Another world for each episode."""

    def __init__(self, cbf: FrozenCBF, episodes: int, rng: np.random.Generator) -> None:
        assert cbf.system.body and cbf.policy and cbf.policy.repertoire
        self._position, self._radius, self._rng = cbf.system.region.position, cbf.system.body.radius, rng
        size, self._side = len(self._position), _SIDE * (cbf.policy.repertoire.length + self._radius)
        self._centres = rng.uniform(0, self._side, (episodes, _BALLS, size))
        typical = self._side * (_DENSITY / _BALLS / (np.pi if size == 2 else 4 / 3 * np.pi)) ** (1 / size)
        self._radii = (typical * rng.uniform(0.3, 1.5, (episodes, _BALLS)) - self._radius).clip(min=0)

    def _offsets(self, x: Floats, rows: Rows) -> Floats:
        """From each state to the nearest copy of each of its balls."""
        return (self._centres[rows] - x[:, None, self._position] + self._side / 2) % self._side - self._side / 2

    def scene(self, x: Floats, rows: Rows) -> Scene:
        return Scene(x[:, None, self._position] + self._offsets(x, rows), self._radii[rows])

    def make_room(self, starts: Floats, admits: Callable[..., Any]) -> Rows:
        """Draw worlds again until the starts are admitted in them. Return the episodes for which they are."""
        waiting = np.arange(len(starts))
        for _ in range(_DRAWS):
            self._centres[waiting] = self._rng.uniform(0, self._side, self._centres[waiting].shape)
            waiting = waiting[~admits(starts[waiting], scene=self.scene(starts[waiting], waiting))]
            if not len(waiting):
                break
        return np.setdiff1d(np.arange(len(starts)), waiting)

    def least_gap(self, before: Floats, after: Floats, rows: Rows) -> Floats:
        """Between the body and any ball, on the straight way between two states."""
        offsets, move = self._offsets(before, rows), (after - before)[:, None, self._position]
        share = (np.sum(offsets * move, 2) / (np.square(move).sum(2) + 1e-300)).clip(0, 1)
        return (np.linalg.norm(offsets - share[..., None] * move, axis=2) - self._radii[rows]).min(1) - self._radius
