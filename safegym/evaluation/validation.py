"""The paper's validation protocol: sample both predicted classes, and follow the CBF's policy from each."""

from dataclasses import dataclass

import numpy as np
import scipy.special
import torch
from torch import Tensor

from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.network import CBF
from safegym.cbf.rollouts import as_states, stays_safe, values
from safegym.cbf.tuning import Tuning
from safegym.codegen.integrator import Stepping
from safegym.evaluation.settings import Validation
from safegym.filters.assembly import rollout_check
from safegym.filters.decision import admitted

CONFIDENCE = 0.99
_VOLUME_SAMPLES, _MOST_SAMPLES = 400_000, 8_000_000


@dataclass(frozen=True)
class Metrics:
    """All are fractions."""

    false_safe_rate: float
    """Of the states with V > 0, those from which the policy violates."""
    false_unsafe_rate: float
    """Of the other states, those from which it stays safe."""
    effective_volume: float
    """The share of the domain with V > 0, less its false-safe part."""
    false_safe_bound: float
    """The false-safe rate is below this with 99% confidence, for this policy, horizon and start distribution."""
    rollouts: int
    """From states with V > 0."""


def protocol(cbf: CBF | FrozenCBF) -> tuple[Stepping, float, int]:
    """The Euler step, the horizon and the number of rollouts in the CBF's recipe."""
    stated = Validation(**cbf.recipe.get("validation", {}))
    return Stepping(stated.step or cbf.tuning.dt / 4), stated.horizon or cbf.tuning.horizon, stated.samples


def is_kept_safe(cbf: CBF | FrozenCBF, x: Tensor, tuning: Tuning | None = None) -> Tensor:
    """Whether c stays positive from each state: under the paper's policy for a maximal CBF, else under the filter's."""
    if isinstance(cbf, CBF) and cbf.recipe.get("maximal"):
        return stays_safe(cbf, x, *protocol(cbf)[:2])
    states = cbf.system.extend(x).cpu().double().contiguous().numpy()
    return torch.from_numpy(
        admitted(rollout_check(cbf.frozen(), (tuning or cbf.tuning).but(clearance=0.0)), states)
    ).to(x.device)


def rate_bound(failures: int, trials: int, confidence: float = CONFIDENCE) -> float:
    """The Clopper–Pearson upper bound on a rate."""
    return 1.0 if failures >= trials else float(scipy.special.betaincinv(failures + 1, trials - failures, confidence))


def validate(cbf: CBF | FrozenCBF, rng: np.random.Generator, samples: int | None = None) -> Metrics:
    """Roll out `samples` predicted-safe and a quarter as many predicted-unsafe states."""
    samples = samples or protocol(cbf)[2]
    safe = unsafe = as_states(cbf, np.empty((0, len(cbf.system.states))))
    drawn = inside = 0
    while not drawn or (len(safe) < samples and drawn < _MOST_SAMPLES):
        x = as_states(cbf, cbf.system.region.sample(_VOLUME_SAMPLES, rng))
        predicted = values(cbf, x) > 0
        drawn, inside = drawn + len(x), inside + int(predicted.sum())
        safe, unsafe = torch.cat([safe, x[predicted]])[:samples], torch.cat([unsafe, x[~predicted]])[: -(-samples // 4)]
    failures = int((~is_kept_safe(cbf, safe)).sum())
    false_safe = failures / max(1, len(safe))
    return Metrics(
        false_safe_rate=false_safe,
        false_unsafe_rate=int(is_kept_safe(cbf, unsafe).sum()) / max(1, len(unsafe)),
        effective_volume=inside / drawn * (1 - false_safe),
        false_safe_bound=rate_bound(failures, len(safe)),
        rollouts=len(safe),
    )
