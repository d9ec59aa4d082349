"""Whether a hand-written barrier is a CBF on its own, with no check behind it."""

from dataclasses import dataclass

import numpy as np

from safegym.cbf import barriers
from safegym.cbf.frozen import FrozenCBF
from safegym.evaluation.closed_loop import stress
from safegym.filters.safety import SafetyFilter

_SAMPLES = 100_000


@dataclass(frozen=True)
class Audit:
    """All but the episodes are zero for a valid CBF, though holding each control for a period can cause violations."""

    outside_constraint: float
    """Of the states with h > 0, the share with c < 0."""
    infeasible: float
    """Of the same states, the share at which no allowed control meets the CBF inequality."""
    violations: int
    episodes: int
    """Under the plain QP, against the hostile agents."""


def audit(cbf: FrozenCBF, episodes: int, rng: np.random.Generator) -> Audit:
    system = cbf.system.extended
    x = system.region.sample(_SAMPLES, rng)
    value, drift, gains = barriers.lie(barriers.compile_barrier(cbf), x, len(system.controls))
    is_met = drift + (gains @ system.vertices.T).max(1) + cbf.tuning.alpha * value >= 0
    inside, loop = value > 0, stress(SafetyFilter(cbf, verify=False), episodes, rng)
    outside, infeasible = (
        int(np.sum(fails & inside)) / max(1, int(inside.sum())) for fails in (system.c(x) < 0, ~is_met)
    )
    return Audit(outside, infeasible, sum(loop.violations.values()), loop.episodes)
