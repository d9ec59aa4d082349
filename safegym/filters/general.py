"""The filter where no closed form applies: several CBFs at once, or controls in a general polytope."""

from collections.abc import Sequence

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import compiled
from safegym.filters.check import Guard, accepts, admitted
from safegym.filters.recovery import backup_control, recovery_scores
from safegym.filters.status import FilterResult, FilterStatus
from safegym.systems.controls import ControlSet

_SLACK_WEIGHT = 1e4
_COMMITMENT = 10
"""A best effort is judged over this many periods: after them, each CBF's backup has the plant to itself."""


def rows(guard: Guard, states: Floats) -> tuple[Floats, Floats, Floats]:
    """V, and the QP's row ``gains·u + offset ≥ 0`` in physical units, at each state."""
    values, drifts, gains = compiled.lie(guard.backup.barrier, states, guard.limits.shape[1])
    return values, gains, drifts + guard.alpha * (values - guard.margin)


def solve(controls: ControlSet, wanted: Floats, gains: Floats, offsets: Floats) -> tuple[Floats, np.ndarray]:
    """For each wanted control (N, nu), the nearest allowed one that meets its rows (N, rows, nu), and whether it does.

    A row that no control can meet is eased until one just can. Rows that conflict get slack; the limits never do.
    """
    chosen, feasible = controls.nearest(wanted), np.ones(len(wanted), bool)
    pressed = np.flatnonzero(((gains * chosen[:, None]).sum(2) + offsets < 0).any(1))
    if not len(pressed):
        return chosen, feasible
    gains, offsets, actions = gains[pressed], offsets[pressed], controls.to_action(wanted[pressed]).clip(-1, 1)
    at_vertices = gains @ controls.vertices.T + offsets[..., None]
    shortfall = np.minimum(at_vertices.max(2), 0.0)
    a, b = gains * controls.half_range, offsets - shortfall + gains @ controls.middle
    lengths = np.maximum(np.linalg.norm(a, axis=2), 1e-100)
    a, b = a / lengths[..., None], np.minimum(b / lengths, 1e6) + 1e-9
    solved = controls.project(actions, a, b)
    conflict = np.isnan(solved[:, 0])
    if conflict.any():
        soft = controls.project(actions[conflict], a[conflict], b[conflict], _SLACK_WEIGHT)
        solved[conflict] = np.where(np.isnan(soft), controls.vertices[at_vertices[conflict].min(1).argmax(1)], soft)
    chosen[pressed], feasible[pressed] = solved, ~conflict & (shortfall == 0).all(1)
    return chosen, feasible


def propose(controls: ControlSet, guard: Guard, states: Floats, wanted: Floats) -> Floats:
    """The QP's control for each state, under one CBF."""
    _, gains, offsets = rows(guard, states)
    return solve(controls, wanted, gains[:, None], offsets[:, None])[0]


def _all_accept(pairs: Sequence[tuple[Guard, Floats]], values: Floats, control: Floats) -> bool:
    return all(accepts(*pair, value, control[None])[0] for pair, value in zip(pairs, values[:, None], strict=True))


def decide(controls: ControlSet, guards: Sequence[Guard], states: Sequence[Floats], wanted: Floats) -> FilterResult:
    """One control for several CBFs, each with its own state."""
    pairs = list(zip(guards, (x[None] for x in states), strict=True))
    if not pairs:
        (allowed,) = controls.nearest(wanted[None])
        return FilterResult(allowed, FilterStatus(int((allowed != wanted).any())), np.inf)
    values, gains, offsets = map(np.concatenate, zip(*(rows(guard, x) for guard, x in pairs), strict=True))
    (control,), (feasible,) = solve(controls, wanted[None], gains[None], offsets[None])
    status = FilterStatus.CORRECTED
    if not (feasible and all(admitted(guard, x)[0] for guard, x in pairs)):
        status = FilterStatus.UNSAFE
    if guards[0].verify and not _all_accept(pairs, values, control):
        # Each CBF's backup is a candidate, the most pressed first.
        backups = [backup_control(*pairs[i]) for i in values.argsort()]
        accepted = next((backup for backup in backups if _all_accept(pairs, values, backup)), None)
        if accepted is not None:
            control, status = accepted, max(status, FilterStatus.BACKUP)
        else:
            candidates = np.vstack([control, *backups, guards[0].escapes])
            scores = sum(recovery_scores(guard, x, candidates, _COMMITMENT) for guard, x in pairs)
            control, status = candidates[np.nan_to_num(scores, nan=-np.inf).argmax()], FilterStatus.UNSAFE
    if status != FilterStatus.UNSAFE and (control == wanted).all():
        status = FilterStatus.PASSED
    return FilterResult(control, status, float(values.min()))
