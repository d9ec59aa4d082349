"""Set up one CBF's filter for a control period, or say why it cannot serve that period."""

import math

import numpy as np

from safegym.cbf.frozen import AnyCBF
from safegym.cbf.policy import compile_policy
from safegym.cbf.tuning import Tuning
from safegym.filters.check import Guard, admitted

_MAX_STEPS = 20_000
"""The longest rollout that one check may need."""
_ESCAPES = 16
"""The most vertices that a recovery tries, which bounds its latency."""
_LEAST_SHARE_KEPT = 1 / 3
"""At a longer period, the filter must still admit this share of what it admits at the one it was fitted for."""


def build_guard(cbf: AnyCBF, tuning: Tuning, dt: float, verify: bool) -> Guard:
    system, stepping = cbf.system, cbf.system.stepping(dt)
    region, controls, relevant = system.region, system.control_set, system.equations.relevant
    trusted = np.outer([-np.inf, np.inf], np.ones(len(region.low)))
    trusted[:, relevant] = region.exit_low[relevant], region.exit_high[relevant]
    if verify and tuning.horizon / dt > _MAX_STEPS:
        raise ValueError(
            f"dt={dt:g} s is too short: the check would look {tuning.horizon / dt:.0f} periods ahead. Run the filter "
            f"every {tuning.horizon / _MAX_STEPS:g} s or more, ideally every {tuning.dt:g} s, and hold its control."
        )
    longer = dt > 1.001 * tuning.dt
    guard = Guard(
        backup=compile_policy(cbf, stepping, tuning.reserve),
        vertices=np.array(controls.vertices),
        # A prime stride reaches every control's limits, even when only some vertices are tried.
        escapes=controls.vertices[(np.arange(len(controls.vertices)) * 1031 % len(controls.vertices))[:_ESCAPES]],
        limits=np.array([controls.low, controls.high]),
        trusted=trusted,
        quaternion=np.array(region.quaternion, np.int64),
        # A row that asks for more than V's whole margin in one period overshoots.
        alpha=min(tuning.alpha, max(0.5, tuning.alpha * tuning.dt) / dt),
        margin=tuning.margin,
        clearance=tuning.clearance,
        # V vouches only for a backup that acts as often as in training.
        trust=math.inf if longer else tuning.trust,
        dwell=math.ceil(tuning.dwell / dt - 1e-9),
        certain=tuning.certain,
        floor=-math.inf if tuning.floor is None else tuning.floor,
        steps=math.ceil(tuning.horizon / dt - 1e-9),
        verify=bool(verify),
    )
    if verify and longer:
        probes = region.spread(2000)
        probes = probes[admitted(build_guard(cbf, tuning, tuning.dt, True), probes)]
        kept = admitted(guard, probes).mean() if len(probes) else 0.0
        if kept < _LEAST_SHARE_KEPT:
            raise ValueError(
                f"dt={dt:g} s is too long for this CBF, which was fitted for {tuning.dt:g} s: its backup policy keeps "
                f"only {kept:.0%} of its set safe at that period. Use a shorter period, or fit with dt={dt:g}."
            )
    return guard
