"""The filter where no closed form applies: several CBFs at once, or controls in a general polytope."""

import itertools
from collections.abc import Sequence

import daqp
import numpy as np

from safegym.cbf import compiled
from safegym.filters import kernels
from safegym.filters.guard import admitted
from safegym.filters.kernels import Guard
from safegym.filters.status import FilterResult, FilterStatus
from safegym.systems.controls import ControlSet
from safegym.systems.native import Floats

_SLACK_WEIGHT = 1e4


def rows(guard: Guard, states: Floats) -> tuple[Floats, Floats, Floats]:
    """V, and the QP's row ``gains·u + offset ≥ 0`` in physical units, at each state."""
    values, drifts, gains = compiled.lie(guard.backup.barrier, states, guard.limits.shape[1])
    return values, gains, drifts + guard.alpha * (values - guard.margin)


def solve(controls: ControlSet, wanted: Floats, allowed: Floats, gains: Floats, offsets: Floats) -> tuple[Floats, bool]:
    """The allowed control nearest to `wanted` that meets every row, and True; failing that, the closest miss.

    `allowed` is the nearest one that ignores the rows.
    A row that no control can meet is eased until one just can. Rows that conflict get slack; the limits never do.
    """
    if (gains @ allowed + offsets >= 0).all():
        return allowed, True
    strongest = (gains @ controls.vertices.T).max(1)
    feasible = bool((strongest + offsets >= 0).all())
    a, b = gains * controls.half_range, np.maximum(offsets, -strongest) + gains @ controls.middle
    lengths = np.linalg.norm(a, axis=1)
    a, b = a[lengths > 0] / lengths[lengths > 0, None], b[lengths > 0] / lengths[lengths > 0] + 1e-9
    count, ones = len(allowed), np.ones(len(allowed))
    for slack in (np.empty((len(a), 0)), np.eye(len(a))):
        extra = slack.shape[1]
        action, _, flag, _ = daqp.solve(
            np.diag(np.r_[ones, np.full(extra, _SLACK_WEIGHT)]),
            np.r_[-controls.to_action(wanted).clip(-1, 1), np.zeros(extra)],
            np.block([[controls.faces, np.zeros((len(controls.faces), extra))], [-a, -slack]]),
            np.r_[ones, controls.offsets, b],
            np.r_[-ones, np.full(len(controls.faces) + len(a), -np.inf)],
            primal_tol=1e-10,
        )
        if flag > 0 and np.isfinite(action).all():
            return controls.to_control(action[:count]).clip(controls.low, controls.high), feasible and not extra
    return controls.vertices[(gains @ controls.vertices.T + offsets[:, None]).min(0).argmax()].copy(), False


def propose(controls: ControlSet, guard: Guard, states: Floats, wanted: Floats) -> Floats:
    """The QP's control for each state, under one CBF."""
    proposals = controls.nearest(wanted)
    _, gains, offsets = rows(guard, states)
    for row in np.flatnonzero((gains * proposals).sum(1) + offsets < 0):
        proposals[row] = solve(controls, wanted[row], proposals[row], gains[row, None], offsets[row, None])[0]
    return proposals


def decide(controls: ControlSet, guards: Sequence[Guard], states: Sequence[Floats], wanted: Floats) -> FilterResult:
    """One control for several CBFs, each with its own state."""
    pairs, allowed = list(zip(guards, states, strict=True)), controls.nearest(wanted[None])[0]
    if not pairs:
        return FilterResult(allowed, FilterStatus(int((allowed != wanted).any())), np.inf)
    values, gains, offsets = map(np.concatenate, zip(*(rows(guard, x[None]) for guard, x in pairs), strict=True))
    control, feasible = solve(controls, wanted, allowed, gains, offsets)
    status = FilterStatus.CORRECTED
    if not (feasible and all(admitted(guard, x[None])[0] for guard, x in pairs)):
        status = FilterStatus.UNSAFE
    if guards[0].verify:
        # Each CBF's backup is a candidate, the most pressed first.
        backups = (kernels.backup_control(*pairs[i]) for i in values.argsort())
        for candidate in itertools.chain([control], backups):
            if all(kernels.accepts(guard, x, candidate) for guard, x in pairs):
                if candidate is not control:
                    control, status = candidate, max(status, FilterStatus.BACKUP)
                break
        else:
            status = FilterStatus.UNSAFE
    if status != FilterStatus.UNSAFE and (control == wanted).all():
        status = FilterStatus.PASSED
    return FilterResult(control, status, float(values.min()))
