"""Wider margins for somebody else's env, whose integrator is unknown."""

import numpy as np

from safegym.codegen.integrator import Stepping
from safegym.filters.safety import SafetyFilter
from safegym.systems.plant import Plant

_PROBES = 4000
_CLEARANCE_STEPS, _MARGIN_STEPS = 2, 5
"""The periods of integration error that each margin absorbs. The QP closes a fifth of its gap in each period."""


def integration_margins(safety: SafetyFilter) -> dict[str, float]:
    """Margins that cover an env that takes one first-order step for each period, as most simple ones do."""
    system, tuning = safety.system, safety.tunings[0]
    x = system.region.spread(_PROBES)
    x = x[safety.admits(x)]
    if not len(x):
        return {}
    controls = system.vertices[np.arange(len(x)) % len(system.vertices)]
    exact = safety.predict(x, controls)
    Plant(system, Stepping(safety.dt)).hold(x, controls)
    error = float(np.quantile(abs(system.c(x) - system.c(exact)), 0.75))
    return {"clearance": tuning.clearance + _CLEARANCE_STEPS * error, "margin": tuning.margin + _MARGIN_STEPS * error}
