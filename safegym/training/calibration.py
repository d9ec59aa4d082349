"""After training: choose the level of the set on fresh rollouts, and the filter's margins in closed loop."""

import numpy as np
import torch

from safegym.agents.hostile import random_controls
from safegym.cbf.network import CBF
from safegym.cbf.rollouts import stays_safe
from safegym.cbf.tuning import NEVER, Tuning
from safegym.codegen.integrator import Stepping
from safegym.evaluation.closed_loop import ClosedLoop, Mismatch, stress
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterStatus
from safegym.systems.equations import significant
from safegym.training.sampler import Sampler
from safegym.training.trust import trusted_levels

FILTER_RESERVE = 0.05
_CANDIDATES, _NEAREST = 400_000, 2500
_LADDER = (
    (0.06, 0.02, None),
    (0.12, 0.04, None),
    (0.2, 0.08, None),
    (0.3, 0.15, None),
    (0.45, 0.25, None),
    (0.45, 0.35, None),
    # Where V is rough, a rollout can pass by luck, which the least model error undoes. A floor keeps clear of those.
    (0.45, 0.25, 0.1),
    (0.7, 0.35, 0.35),
)
"""The QP's margin, the check's clearance and its floor on V, as shares of the CBF's scale, from bold to cautious."""
_BACKUP_SHARE = 0.07
"""A rung that holds, but runs the backup on more of the hostile agents' steps than this, gets twice the margin.

That stays within the ladder's widest, beyond which the QP would correct nearly every control.
"""
_PASSING_GIVEN_UP = 0.015
"""The QP steers above the level where the check needs no rollout, if that corrects only this share more controls."""
_HARSH = Mismatch(substeps=5, weakness=0.01)
"""Margins are chosen on a plant further from the model than the one that they are then tested on."""


def first_tuning(dt: float, horizon: float, reserve: float, scale: float) -> Tuning:
    """The settings that calibration starts from."""
    margin, clearance, _ = _LADDER[0]
    return Tuning(
        dt=dt,
        horizon=horizon,
        reserve=max(reserve, FILTER_RESERVE),
        alpha=significant(0.2 / dt),
        margin=significant(margin * scale),
        clearance=significant(clearance * scale),
        trust=NEVER,
        certain=NEVER,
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


def _steer_above_rollouts(cbf: CBF, rng: np.random.Generator) -> None:
    """An agent that leans on the boundary keeps the plant at the margin, so that is where the check should be quick."""
    raised = significant(1.1 * cbf.tuning.certain)
    if cbf.tuning.margin < raised < cbf.scale:
        safety, x = SafetyFilter(cbf), cbf.system.region.sample(10_000, rng)
        x = x[safety.admits(x)]
        u = random_controls(cbf.system, len(x), rng)
        before, after = (
            np.sum(f(x, u).status == FilterStatus.PASSED) for f in (safety, SafetyFilter(cbf, margin=raised))
        )
        if before - after <= _PASSING_GIVEN_UP * len(x):
            cbf.tuning = cbf.tuning.but(margin=raised)


def tune_filter(cbf: CBF, sampler: Sampler, episodes: int, with_floor: bool) -> ClosedLoop:
    """Store the boldest margins that hold on a harsh plant, or else the last, and return a fresh test of them."""
    rng: np.random.Generator = sampler.rng
    cbf.tuning = cbf.tuning.but(**trusted_levels(cbf, sampler))
    ladder = [rung for rung in _LADDER if with_floor or rung[-1] is None]
    for rung in ladder:
        margin, clearance, floor = (share and significant(share * cbf.scale) for share in rung)
        cbf.tuning = cbf.tuning.but(margin=margin, clearance=clearance, floor=floor)
        _steer_above_rollouts(cbf, rng)
        trial = stress(SafetyFilter(cbf), episodes, rng, _HARSH, give_up=True)
        if trial.holds and trial.backup_share > _BACKUP_SHARE and 2 * rung[0] <= _LADDER[-1][0]:
            cbf.tuning = cbf.tuning.but(margin=2 * cbf.tuning.margin)
        if trial.holds or rung == ladder[-1]:
            result = stress(SafetyFilter(cbf), episodes, rng)
            if result.holds:
                break
    cbf.tuning = cbf.tuning.but(holds=result.holds)
    return result
