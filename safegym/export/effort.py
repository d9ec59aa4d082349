"""What one call of a filter costs at worst: a bound on its work, and its time on this machine."""

import time
from dataclasses import dataclass

import numpy as np

from safegym.agents.hostile import random_controls
from safegym.evaluation.clutter import Clutter
from safegym.filters import assembly, avoidance
from safegym.filters.loop import ControlLoop
from safegym.filters.safety import SafetyFilter

SAMPLES = 1000
_RETIMED, _REPEATS = 50, 5
"""The slowest calls are timed again, since another program may have held them up."""


@dataclass(frozen=True)
class Effort:
    periods: int
    """The most that one call simulates in its checks."""
    seconds: float
    """The slowest call, at states from the whole domain."""
    obstacles: int
    """In the scenes of those calls."""


def _most_periods(safety: SafetyFilter) -> int:
    core, course, system = safety._core, safety._course, safety.system
    if course is None:
        return assembly.most_periods(core) * len(safety.cbfs)
    return avoidance.most_periods(course, len(system.controls))


def measure(safety: SafetyFilter) -> Effort:
    system, rng, rows = safety.system, np.random.default_rng(0), np.arange(SAMPLES)
    x, u, loop = system.region.sample(SAMPLES, rng), random_controls(system, SAMPLES, rng), ControlLoop(safety)
    scenes = Clutter(safety.cbf, SAMPLES, rng).scene(x, rows) if system.body else None

    def seconds(row: int) -> float:
        scene = None if scenes is None else scenes[row]
        loop.reset()
        start = time.perf_counter()
        loop(x[row], u[row], scene=scene)
        return time.perf_counter() - start

    slowest = sorted(range(SAMPLES), key=seconds)[-_RETIMED:]
    worst = max(min(seconds(row) for _ in range(_REPEATS)) for row in slowest)
    return Effort(_most_periods(safety), worst, len(scenes or ()))
