"""After training: choose the level of the set on fresh rollouts, and the filter's margins in closed loop."""

import itertools
import math

import numpy as np
import torch

from safegym.cbf.network import CBF
from safegym.cbf.tuning import Tuning
from safegym.filters.guard import admitted, build_guard
from safegym.filters.safety import SafetyFilter, retuned
from safegym.systems.integrator import Stepping
from safegym.systems.tracing import significant
from safegym.training.closed_loop import ClosedLoop, Mismatch, stress
from safegym.training.labels import stays_safe
from safegym.training.sampler import Sampler

FILTER_RESERVE = 0.05
_CANDIDATES, _NEAREST = 400_000, 2500
_LADDER = ((0.06, 0.02), (0.12, 0.04), (0.2, 0.08), (0.3, 0.15), (0.45, 0.25))
"""The QP's margin and the check's clearance, as shares of the CBF's scale, from bold to cautious."""
_TRUSTS = (0.2, 0.3, 0.4, 0.55, 0.7, 0.9, 1.2, 1.6, math.inf)
_BACKUP_SHARE = 0.07
"""A rung that holds, but runs the backup on more of the hostile agents' steps than this, gets twice the margin."""
_HARSH = Mismatch(substeps=5, weakness=0.01)
"""Margins are chosen on a plant further from the model than the one that they are then tested on."""


def first_tuning(dt: float, horizon: float, reserve: float, scale: float) -> Tuning:
    """The settings that calibration starts from."""
    margin, clearance = _LADDER[0]
    return Tuning(
        dt=dt,
        horizon=horizon,
        reserve=max(reserve, FILTER_RESERVE),
        alpha=significant(0.2 / dt),
        margin=significant(margin * scale),
        clearance=significant(clearance * scale),
        trust=1e30,
        dwell=significant(horizon / 20),
    )


@torch.no_grad()
def choose_level(cbf: CBF, sampler: Sampler, stepping: Stepping, horizon: float, reserve: float, cost: float) -> None:
    """Shift z, and with it the set's edge, to minimise the false-unsafe volume plus `cost` times the false-safe.

    Unlike a shift of V, this leaves alone the parts of the edge where r is zero, which are exact.
    """
    x = sampler.uniform(_CANDIDATES)
    x = x[cbf.system.c(x) > 0]
    room = cbf.beta * cbf.system.c(x) / cbf.scale
    logits = torch.cat([cbf.logit(cbf.features(part)) for part in x.split(2**15)])
    # The shift at which each state leaves the set: the softplus, inverted.
    exits = (room + torch.log(-torch.expm1(-room))) / cbf.beta - logits
    # Only the states nearest the edge can change sides, so they get the rollouts; weights undo the bias.
    chance = (_NEAREST / (1 + exits.abs().argsort().argsort())).clamp(max=1)
    chosen = torch.rand(len(x), generator=sampler.generator, device=x.device) < chance
    exits, order = exits[chosen].sort()
    if not len(exits):
        return
    safe = stays_safe(cbf, x[chosen][order], stepping, horizon, reserve)
    gain_by_dropping = (torch.where(safe, -1.0, cost) / chance[chosen][order]).cumsum(0)
    if gain_by_dropping.max() > 0:
        cbf.layers[-1].bias += exits[gain_by_dropping.argmax()]


def _choose_trust(cbf: CBF, sampler: Sampler) -> float:
    """A level of V above any at which the check was seen to end early on a state that the backup then lost."""
    tuning, system = retuned(cbf.tuning, clearance=0.0), cbf.system
    stepping = system.stepping(tuning.dt)
    x = sampler.first(12_000)
    x = torch.cat([x, sampler.pushed(x, stepping, tuning.horizon)])
    lost = x[:0]
    for _ in range(2):
        x = x[admitted(build_guard(cbf, retuned(tuning, trust=0.0), tuning.dt, True), x.double().cpu().numpy())]
        lost = torch.cat([lost, x[~stays_safe(cbf, x, stepping, tuning.horizon, tuning.reserve)]])
        if not len(lost):
            break
        # The worst misjudged states lie next to others.
        x = sampler.around(lost, 6000, most=0.05)
    states = lost.double().cpu().numpy()
    for lower, level in itertools.pairwise(_TRUSTS):
        if not admitted(build_guard(cbf, retuned(tuning, trust=lower * cbf.scale), tuning.dt, True), states).any():
            return significant(min(level * cbf.scale, 1e30))
    return 1e30


def tune_filter(cbf: CBF, sampler: Sampler, episodes: int) -> ClosedLoop:
    """Store the boldest margins that hold on a harsh plant, and return a test of them on fresh episodes."""
    rng: np.random.Generator = sampler.rng
    trust = _choose_trust(cbf, sampler)
    for rung in _LADDER:
        margin, clearance = (significant(share * cbf.scale) for share in rung)
        cbf.tuning = retuned(cbf.tuning, trust=trust, margin=margin, clearance=clearance)
        trial = stress(SafetyFilter(cbf), episodes, rng, _HARSH, give_up=True)
        if trial.holds and trial.backup_share > _BACKUP_SHARE:
            cbf.tuning = retuned(cbf.tuning, margin=2 * margin)
        if trial.holds or rung == _LADDER[-1]:
            result = stress(SafetyFilter(cbf), episodes, rng)
            if result.holds:
                break
    cbf.tuning = retuned(cbf.tuning, holds=result.holds)
    return result
