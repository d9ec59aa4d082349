"""Wider margins for somebody else's env, whose integrator is unknown."""

import dataclasses

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.frozen import FrozenCBF
from safegym.codegen.integrator import Stepping
from safegym.filters.assembly import assemble
from safegym.filters.decision import admitted
from safegym.filters.safety import SafetyFilter
from safegym.systems.plant import compile_plant

_PROBES = 4000
_SUBSTEPS, _LEAST_KEPT = (1, 2, 4, 8, 16, 32), 0.8
_CLEARANCE_STEPS, _MARGIN_STEPS = 2, 5
"""The periods of integration error that each margin absorbs."""
_UNCORRECTED_STEPS = 3
"""So many more with choices. Their backup has no reserve with which to undo the error, so it adds up."""


def with_integration_margins(safety: SafetyFilter) -> list[FrozenCBF]:
    """The filter's CBFs, each with margins for an env that takes one Euler step a period, as most simple ones do.

    Where such a step is so crude that its margins would take much of the safe set, no usable env takes it, and the
    margins are for the longest Euler step that is not.
    """
    system = safety.system
    starts = system.region.spread(_PROBES)
    starts = starts[safety.admits(starts)]
    if not len(starts):
        return list(safety.cbfs)
    controls = system.vertices[np.arange(len(starts)) % len(system.vertices)]
    system, starts = system.extended, system.extend(starts)
    compile_plant(system.equations, system.stepping(safety.dt)).hold(exact := starts.copy(), controls)

    def widened(cbf: FrozenCBF, crude: Floats, more: int = 0) -> FrozenCBF:
        error, own = (
            float(np.quantile(abs(cbf.system.extended.c(crude) - cbf.system.extended.c(exact)), 0.75)),
            cbf.tuning,
        )
        # Declared errors have already taken the margin far from where the check would refuse. An h has its own units.
        margin = own.margin + (0.0 if system.errors.are_bounded or cbf.formula else (_MARGIN_STEPS + more) * error)
        tuning = own.but(
            clearance=own.clearance + (_CLEARANCE_STEPS + more) * error,
            margin=margin,
            slip=max(own.slip, 1 / substeps),
        )
        return dataclasses.replace(cbf, tuning=tuning)

    for substeps in _SUBSTEPS:
        crude = starts.copy()
        compile_plant(system.equations, Stepping(safety.dt, substeps)).hold(crude, controls)
        cbfs = [widened(cbf, crude) for cbf in safety.cbfs]
        if admitted(assemble(cbfs, [cbf.tuning for cbf in cbfs], safety.dt, True), starts).mean() >= _LEAST_KEPT:
            break
    return [widened(cbf, crude, _UNCORRECTED_STEPS) for cbf in safety.cbfs] if system.control_set.is_finite else cbfs
