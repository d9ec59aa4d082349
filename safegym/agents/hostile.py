"""Agents that do not care, or mean harm. Each maps states (N, nx) to controls (N, nu), row by row."""

import itertools
from collections.abc import Callable

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import barriers
from safegym.cbf.frozen import AnyCBF
from safegym.systems.system import System

Agent = Callable[[Floats], Floats]


def random_controls(system: System, count: int, rng: np.random.Generator) -> Floats:
    """Uniform in the box of limits, then moved into the control set; or among the choices, each as likely."""
    controls = system.control_set
    if controls.is_finite:
        return rng.choice(controls.vertices, count)
    return controls.nearest(rng.uniform(controls.low, controls.high, (count, len(controls.low))))


class RandomAgent:
    """Holds a random control, or a random vertex, for `steps` periods on average. With 1 it is noise."""

    def __init__(self, system: System, rng: np.random.Generator, steps: float = 1, *, vertices: bool = False) -> None:
        self.system, self.rng, self.steps, self.vertices = system, rng, steps, vertices
        self._held = np.empty((0, len(system.controls)))

    def __call__(self, states: Floats) -> Floats:
        due = self.rng.random(len(states)) < 1 / self.steps
        if len(self._held) != len(states):
            self._held, due[:] = np.empty((len(states), len(self.system.controls))), True
        if self.vertices:
            self._held[due] = self.rng.choice(self.system.vertices, due.sum())
        else:
            self._held[due] = random_controls(self.system, int(due.sum()), self.rng)
        return self._held.copy()


class Adversary:
    """Picks the vertex that lowers V fastest, every `steps` periods. Holding it gets over the ripples in V."""

    def __init__(self, cbf: AnyCBF, steps: int = 1) -> None:
        self._barrier, self._vertices = barriers.compile_barrier(cbf), cbf.system.vertices
        self._extend = cbf.system.extend
        self._due, self._held = itertools.cycle([True] + [False] * (steps - 1)), self._vertices[:0]

    def __call__(self, states: Floats) -> Floats:
        if next(self._due) or len(self._held) != len(states):
            gains = barriers.lie(
                self._barrier, self._extend(np.ascontiguousarray(states, float)), self._vertices.shape[1]
            )[2]
            self._held = self._vertices[(gains @ self._vertices.T).argmin(1)]
        return self._held.copy()


def hostile_agents(cbf: AnyCBF, rng: np.random.Generator, patience: float) -> dict[str, Agent]:
    """The agents that test a filter, the most dangerous first. Held controls last about `patience` periods."""
    return {
        "adversary": Adversary(cbf),
        "fixed_vertex": RandomAgent(cbf.system, rng, np.inf, vertices=True),
        "held_vertex": RandomAgent(cbf.system, rng, patience, vertices=True),
        "held": RandomAgent(cbf.system, rng, patience),
        "noise": RandomAgent(cbf.system, rng),
    }
