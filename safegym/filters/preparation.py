"""From a filter's arguments to its CBFs, period and settings; and the refusal of those that it cannot serve."""

import dataclasses
from collections.abc import Sequence

from safegym.cbf import barriers
from safegym.cbf.frozen import AnyCBF, FrozenCBF, Unbacked
from safegym.cbf.tuning import Tuning
from safegym.filters.assembly import assemble, is_longer
from safegym.filters.decision import admitted
from safegym.systems.equations import PROBES
from safegym.systems.system import check_period

_LEAST_SHARE_KEPT = 1 / 3
"""At a longer period, the filter must still admit this share of what it admits at the one it was fitted for."""


def members_and_period(given: Sequence[AnyCBF], dt: float | None, verify: bool) -> tuple[list[FrozenCBF], float]:
    """Copies of the CBFs, in which each hand-written one has a backup if the check needs it."""
    cbfs = [member.frozen() for member in given]
    learned = [cbf for cbf in cbfs if not cbf.formula]
    dt = check_period((learned or cbfs)[0].tuning.dt if dt is None else dt)
    for index, (member, cbf) in enumerate(zip(given, cbfs, strict=True)):
        if cbf.formula and not verify:
            # Its alpha was not chosen for some period, so no other period changes it.
            cbfs[index] = dataclasses.replace(cbf, tuning=cbf.tuning.but(dt=dt))
        elif isinstance(member, Unbacked):
            cbfs[index] = member.backed(dt, learned)
        elif cbf.formula and not cbf.policy:
            raise ValueError("this copy of a barrier has no backup policy to check by; give the Barrier itself")
    return cbfs, dt


def tuning_for(cbf: FrozenCBF, **given: float | None) -> Tuning:
    tuning, system = cbf.tuning.but(**given), cbf.system.extended
    for name in ("margin", "clearance"):
        if not given[name]:
            continue
        x, is_of_h = system.region.spread(PROBES), name == "margin" and cbf.formula
        top = (barriers.value(barriers.compile_barrier(cbf), x) if is_of_h else system.c(x)).max()
        if getattr(tuning, name) >= top:
            bound = "h" if is_of_h else "c"
            raise ValueError(f"{name}={given[name]:g} leaves no state: {system.name}'s {bound} is at most {top:.3g}")
    return tuning


def require_tested(cbfs: Sequence[FrozenCBF]) -> None:
    if any(cbf.tuning.holds is False for cbf in cbfs):
        raise ValueError(
            "this CBF's filter did not hold in its closed-loop test, so it is not safe to rely on. Fit again with "
            "a larger reserve or backup.steps, or pass force=True to use it all the same."
        )


def check_body(cbfs: Sequence[FrozenCBF], verify: bool, gap: float | None) -> None:
    system, policy = cbfs[0].system, cbfs[0].policy
    if not any(cbf.system.body for cbf in cbfs):
        if gap is not None:
            raise ValueError(f"gap= is a body's distance from obstacles, and {system.name} has no body; see clearance=")
    elif len(cbfs) > 1 or not verify or not (policy and policy.repertoire):
        raise ValueError(
            f"{system.name} has a body, which only the check of one fitted CBF keeps clear of obstacles. Give one "
            "CBF from VertexCBFTrainer, and leave out verify=False."
        )


def check_longer_period(cbf: FrozenCBF, tuning: Tuning, dt: float) -> None:
    if not is_longer(dt, tuning):
        return
    probes = cbf.system.extended.region.spread(2000)
    for period in (tuning.dt, dt):
        before, probes = len(probes), probes[admitted(assemble([cbf], [tuning], period, True), probes)]
    if (kept := len(probes) / max(1, before)) < _LEAST_SHARE_KEPT:
        raise ValueError(
            f"dt={dt:g} s is too long for this CBF, which was fitted for {tuning.dt:g} s: its backup "
            f"keeps only {kept:.0%} of its set safe then. Use a shorter period, or fit with dt={dt:g}."
        )
