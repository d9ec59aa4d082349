"""Wider margins for somebody else's env, whose integrator is unknown."""

import dataclasses

import numpy as np

from safegym.cbf.frozen import FrozenCBF
from safegym.codegen.integrator import Stepping
from safegym.filters.safety import SafetyFilter
from safegym.systems.plant import compile_plant

_PROBES = 4000
_CLEARANCE_STEPS, _MARGIN_STEPS = 2, 5
"""The periods of integration error that each margin absorbs. The QP closes a fifth of its gap in each period."""


def with_integration_margins(safety: SafetyFilter) -> list[FrozenCBF]:
    """The filter's CBFs, each with margins for an env that takes one Euler step a period, as most simple ones do."""
    system = safety.system
    x = system.region.spread(_PROBES)
    x = x[safety.admits(x)]
    if not len(x):
        return list(safety.cbfs)
    controls = system.vertices[np.arange(len(x)) % len(system.vertices)]
    exact = safety.predict(x, controls)
    compile_plant(system.equations, Stepping(safety.dt)).hold(x, controls)

    def widened(cbf: FrozenCBF) -> FrozenCBF:
        error, own = float(np.quantile(abs(cbf.system.c(x) - cbf.system.c(exact)), 0.75)), cbf.tuning
        tuning = own.but(clearance=own.clearance + _CLEARANCE_STEPS * error, margin=own.margin + _MARGIN_STEPS * error)
        return dataclasses.replace(cbf, tuning=tuning)

    return [widened(cbf) for cbf in safety.cbfs]
