"""A filter's margins: those that a fit starts from, and their tuning in closed loop."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.network import CBF
from safegym.cbf.tuning import NEVER, Tuning
from safegym.evaluation.closed_loop import ClosedLoop, Mismatch, stress
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterStatus
from safegym.systems.equations import significant
from safegym.systems.plant import compile_plant
from safegym.systems.scene import Scene
from safegym.training import levels
from safegym.training.scenarios import with_another_pair

REPORTS = 6
"""How often `tune` reports if its first test holds."""
_MARGIN, _CLEARANCE, _WIDE, _NEAR = 0.06, 0.02, 0.3, 0.3
"""As shares of the CBF's scale: the first margin and clearance, a wide margin, and what is near the boundary."""
_GAIN, _MAXIMAL_GAIN = 0.5, 0.2
"""The share of its gap to the margin that the QP lets V close in one period."""
_MAXIMAL_RESERVE = 0.05
_BACKUP_SHARE, _TRIAL_EPISODES = 0.03, 40
"""The margin widens only while hostile agents get the backup on more of their steps than this."""
_WORTHWHILE, _PLENTY = 0.75, 0.75
"""It must cut those steps to the first share, and beyond a wide one leave the second share of controls passing."""
_MOST_REPEATS, _QUICK_CHECK = 10, 300
"""A longer test has as many times the episodes as the horizon goes into this many periods."""
_WIDENINGS, _PROBES = 3, 4000
_WEAKNESS = 0.01


def first_tuning(recipe: Any, scale: float) -> Tuning:
    return Tuning(
        dt=recipe.dt,
        horizon=recipe.horizon,
        reserve=max(recipe.reserve, _MAXIMAL_RESERVE) if recipe.maximal else recipe.reserve,
        alpha=significant((_MAXIMAL_GAIN if recipe.maximal else _GAIN) / recipe.dt),
        margin=significant(_MARGIN * scale),
        clearance=significant(_CLEARANCE * scale),
        certain=NEVER,
    )


def _harsh(cbf: CBF) -> Mismatch:
    """A plant that declares its errors is held to those. Any other gets actuators that are a little weak."""
    return Mismatch(weakness=0.0 if cbf.system.uncertainty else _WEAKNESS)


def _model_error(cbf: CBF, seeds: Floats) -> float:
    """How much lower c can be after one filtered period on the test's plant than on the model, near the boundary."""
    system, safety, x = cbf.system.extended, SafetyFilter(cbf), seeds[:_PROBES]
    nothing, scene = np.empty((len(x), 0)), Scene() if system.body else None
    x = x[safety.decide_rows(x, nothing, nothing, scene)[1][:, 0] != FilterStatus.UNSAFE]
    controls = safety.decide_rows(
        x, system.vertices[np.arange(len(x)) % len(system.vertices)], nothing[: len(x)], scene
    )[0]
    compile_plant(system.equations, system.stepping(safety.dt)).hold(ends := x.copy(), controls)
    _harsh(cbf).hold(system, safety.dt, x, controls)
    exact = system.c(ends)
    shortfalls = (exact - system.c(x))[exact < _NEAR * cbf.scale]
    return float(np.quantile(shortfalls, 0.95)) if len(shortfalls) else 0.0


def _trials(cbf: CBF, rng: np.random.Generator) -> Callable[[float], ClosedLoop]:
    """The same short test under any margin."""
    seed = rng.integers(2**32)
    return lambda margin: stress(SafetyFilter(cbf, margin=margin), _TRIAL_EPISODES, np.random.default_rng(seed))


def _steer_clear(cbf: CBF, rng: np.random.Generator) -> float:
    """The backup changes a control more than the QP does, so widen the QP's margin as long as that spares it work."""
    trial, best = _trials(cbf, rng), cbf.tuning.margin
    share = trial(margin := best).backup_share
    while share > _BACKUP_SHARE and (margin := 2 * margin) <= 2 * _WIDE * cbf.scale:
        wider = trial(margin)
        is_affordable = margin <= _WIDE * cbf.scale or wider.passing_share >= _PLENTY
        if is_affordable and wider.backup_share < _WORTHWHILE * share:
            share, best = wider.backup_share, margin
    return best


def _spare_rollouts(cbf: CBF, rng: np.random.Generator) -> float:
    """Steer to where V ends the check, if that costs little. Otherwise the inequality's errors are margin enough."""
    certain, margin = cbf.tuning.certain, significant(cbf.tuning.certain + cbf.tuning.margin)
    if certain <= _WIDE * cbf.scale:
        return margin
    return margin if certain <= 2 * _WIDE * cbf.scale and _trials(cbf, rng)(margin).passing_share >= _PLENTY else 0.0


def _steer(cbf: CBF, seeds: Floats, rng: np.random.Generator, earlier: float | None) -> None:
    """Set the level at which V vouches for a state, and the margin that the QP steers by.

    A search in closed loop is slow, so after a failed test the `earlier` margin stands in for it.
    """
    if cbf.system.body:
        # No V vouches for a scene, and V's margin cannot be judged by how often the backup acts in one.
        margin = max(cbf.tuning.margin, significant(_WIDE * cbf.scale))
    else:
        cbf.tuning = cbf.tuning.but(certain=levels.safe_level(cbf.frozen(), seeds, rng))
        if cbf.policy and cbf.policy.is_well_opposed:
            margin = _spare_rollouts(cbf, rng)
        else:
            margin = _steer_clear(cbf, rng) if earlier is None else max(earlier, cbf.tuning.margin)
    cbf.tuning = cbf.tuning.but(margin=margin)


def _test(cbf: CBF, episodes: int, rng: np.random.Generator, is_last: bool, report: Callable[[], object]) -> ClosedLoop:
    safety, rollouts = SafetyFilter(cbf), 1 + len(cbf.policy.scenarios if cbf.policy else ())
    result = stress(safety, episodes, rng, _harsh(cbf), give_up=not is_last, on_agent=report)
    # UNSAFE steps are near misses. Where checks are short, there is time to see whether they can end worse.
    repeats = min(_MOST_REPEATS, int(_QUICK_CHECK * cbf.tuning.dt / cbf.tuning.horizon / rollouts))
    if result.holds and result.unsafe_share and repeats > 1:
        return stress(safety, repeats * episodes, rng, _harsh(cbf), give_up=not is_last, on_agent=report)
    return result


def tune(cbf: CBF, seeds: Floats, episodes: int, rng: np.random.Generator, report: Callable[[], object]) -> ClosedLoop:
    """Widen the filter's margins until its test holds."""
    first = cbf.tuning.but(clearance=significant(max(cbf.tuning.clearance, _model_error(cbf, seeds))))
    for attempt in range(_WIDENINGS + 1):
        clearance, growth = first.clearance * 2**attempt, 1 + attempt / 2
        earlier = cbf.tuning.margin if attempt else None
        cbf.tuning = first.but(
            clearance=clearance,
            margin=max(first.margin, 2 * clearance),
            allowance=significant(first.allowance * growth),
            gap=significant(first.gap * growth) if cbf.system.body else None,
        )
        _steer(cbf, seeds, rng, earlier)
        report()
        result = _test(cbf, episodes, rng, attempt == _WIDENINGS, report)
        if result.holds or not result.episodes:
            break
        if cbf.policy and cbf.policy.opponent and attempt < _WIDENINGS:
            # The opponent may have missed a wall, which no margin makes up for.
            cbf.policy = with_another_pair(cbf.system.extended, cbf.policy, rng)
    cbf.tuning = cbf.tuning.but(holds=result.holds)
    if not result.holds:
        warnings.warn(f"the filter did not hold in closed loop: {result.fault}", stacklevel=4)
    return result
