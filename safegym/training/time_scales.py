"""How long things take on a plant, measured by rollouts."""

import numpy as np

from safegym.arrays import Floats
from safegym.systems.plant import compile_plant
from safegym.systems.system import System

_GROWTH, _MOST_STEPS, _MOST_SUBSTEPS = 1.15, 120, 60_000
_LULL = 4.0
"""The measurement ends once it has gone on for this many times as long as the crashes so far mostly took."""


def crash_time(system: System, safe: Floats) -> float:
    """The seconds within which half of those safe states that one held vertex makes violate have done so."""
    x, times, now, spent = safe[:512].copy(), np.full(len(safe[:512]), np.inf), 0.0, 0
    controls = system.vertices[np.arange(len(x)) % len(system.vertices)]
    for step in range(_MOST_STEPS):
        stepping = system.stepping(min(system.time_scale / 8 * _GROWTH**step, 100 * system.default_period))
        now, spent = now + stepping.period, spent + stepping.substeps
        times[np.isinf(times) & ~(compile_plant(system.equations, stepping).hold(x, controls) >= 0)] = now
        # A plant that has left its domain says nothing of those in it.
        times[np.isinf(times) & ~system.region.contains(x)] = np.nan
        crashed = times[np.isfinite(times)]
        usual = float(np.median(crashed)) if len(crashed) >= 8 else np.inf
        if now > _LULL * usual or not np.isinf(times).any() or spent > _MOST_SUBSTEPS:
            break
    return usual if usual < np.inf else min(now, 4 * system.time_scale)
