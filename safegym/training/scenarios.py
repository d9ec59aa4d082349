"""Choose the steady errors under which a check follows the backup, beside those of its opponent.

One rollout goes for one wall, and its errors may even help at another. So where a plant has several walls close by, the
opponent alone is not the worst case. Each further scenario costs a rollout, so only those that show something are kept.
"""

import dataclasses

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.frozen import Policy
from safegym.cbf.opponents import whims
from safegym.systems.system import System
from safegym.training.gradients import Backpropagation, Loss

_CANDIDATES, _MOST, _STATES, _POOL = 40, 11, 600, 6000
_NEAR = 0.6
"""The states that count have a least c below this share of the scale."""
_MOST_MISSED = 0.005
"""A scenario must matter at more than this share of them."""


def with_scenarios(
    system: System,
    policy: Policy,
    checked: Backpropagation,
    real: Backpropagation,
    scale: float,
    steps: int,
    rng: np.random.Generator,
) -> Policy:
    """Add scenarios until `checked`, which has the check's allowance, is nowhere far above `real`, which has none."""

    def least(rollouts: Backpropagation, x: Floats, whim: Floats | None) -> Floats:
        steady = None if whim is None else np.broadcast_to(whim, x.shape)
        return rollouts(policy, Loss(scale), x, steps, whims=steady).least.clip(min=0)

    x, shown = np.empty((0, len(system.states))), np.empty(0)
    for _ in range(8):
        more = system.region.sample_with_faces(_POOL, rng)
        values = least(checked, more := more[system.c(more) > 0], None)
        is_near = (values > checked.clearance) & (values < _NEAR * scale)
        x, shown = np.vstack([x, more[is_near]])[:_STATES], np.r_[shown, values[is_near]][:_STATES]
        if len(x) == _STATES:
            break
    candidates = whims(system, _CANDIDATES // 2, rng)
    candidates, chosen = np.vstack([candidates, -candidates]), list[tuple[float, ...]]()
    truth = np.array([least(real, x, whim) for whim in candidates])
    while len(chosen) < _MOST:
        excess = (shown - truth - checked.clearance).clip(min=0)
        if (excess > 0).sum(1).max() <= _MOST_MISSED * len(x):
            break
        best = candidates[np.sqrt(excess).sum(1).argmax()]
        shown, chosen = np.minimum(shown, least(checked, x, best)), [*chosen, tuple(best.tolist())]
    return dataclasses.replace(policy, scenarios=tuple(chosen))


def with_another_pair(system: System, policy: Policy, rng: np.random.Generator) -> Policy:
    """Add two opposite scenarios, one of which pushes towards any given wall."""
    (whim,) = whims(system, 1, rng)
    return dataclasses.replace(policy, scenarios=(*policy.scenarios, tuple(whim.tolist()), tuple((-whim).tolist())))
