"""The filter's decision as machine code: the QP proposes, a rollout checks, and the backup policy steps in."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safegym.cbf.policy import Policy, Walker, advance, best_vertex, copy, new_walker, place
from safegym.filters.status import FilterStatus
from safegym.systems.native import Floats, call, inner, kernel

PASSED, CORRECTED, BACKUP, UNSAFE = map(int, FilterStatus)
BAD_INPUT = -1
_RECOVERY_VERTICES = 16
"""The most vertices that a recovery tries, which bounds its latency."""


class Guard(NamedTuple):
    """One CBF's filter, for the kernels."""

    backup: Policy
    vertices: Floats
    """The full control set's, in the order of the backup's reduced ones."""
    limits: Floats
    """The low and the high limit of each control."""
    trusted: Floats
    """The low and the high bound of each state, between which V was trained."""
    quaternion: NDArray[np.int64]
    alpha: float
    margin: float
    clearance: float
    trust: float
    dwell: int
    certain: float
    floor: float
    steps: int
    verify: bool


@inner
def _is_trusted(trusted: Floats, x: Floats) -> bool:
    inside = True
    for i in range(len(x)):
        inside &= (trusted[0, i] <= x[i]) & (x[i] <= trusted[1, i])
    return inside


@inner
def _backup_holds(guard: Guard, walker: Walker, value: float, least: float) -> bool:
    """Whether the backup policy keeps the walker clear of the constraint and brings it to where V vouches for it."""
    streak = 0
    for _ in range(guard.steps):
        if not least >= guard.clearance:
            return False
        streak = streak + 1 if value >= guard.trust and _is_trusted(guard.trusted, walker.x) else 0
        if streak > guard.dwell or (streak > 0 and value >= guard.certain):
            return True
        least, value = advance(guard.backup, guard.backup.vertices, walker)
    return least >= guard.clearance and (value > 0 or not _is_trusted(guard.trusted, walker.x))


@inner
def _accepts(guard: Guard, walker: Walker, x: Floats, value: float, control: Floats) -> bool:
    """Whether one period of `control` stays clear and ends in an admitted state. `value` is V at x."""
    copy(x, walker.x)
    least = call(guard.backup.hold, (walker.x, control, guard.backup.period, guard.backup.substeps))
    reached = place(guard.backup, walker, walker.x)[0]
    return reached >= min(value, guard.floor) and _backup_holds(guard, walker, reached, least)


@inner
def _policy_control(guard: Guard, vertices: Floats, walker: Walker, x: Floats, control: Floats) -> None:
    place(guard.backup, walker, x)
    advance(guard.backup, vertices, walker)
    for j in range(len(control)):
        control[j] = min(max(walker.control[j], guard.limits[0, j]), guard.limits[1, j])


@inner
def _project(limits: Floats, slopes: Floats, offset: float, control: Floats) -> bool:
    """Move a control within the limits to the nearest with slopes·u + offset ≥ 0, and say whether one exists.

    The row's value is concave and piecewise linear along the path, so Newton's steps reach it from below, and each
    step that falls short has put one more control at its limit.
    """
    for _ in range(len(control) + 1):
        deficit, reach = -offset, 0.0
        for j in range(len(control)):
            deficit -= slopes[j] * control[j]
            if control[j] != limits[1 if slopes[j] > 0 else 0, j]:
                reach += (slopes[j] * (limits[1, j] - limits[0, j])) ** 2
        if deficit <= 0 or not reach > 0:
            return deficit <= 0
        clipped = False
        for j in range(len(control)):
            if slopes[j] != 0 and control[j] != limits[1 if slopes[j] > 0 else 0, j]:
                moved = control[j] + deficit / reach * slopes[j] * (limits[1, j] - limits[0, j]) ** 2
                control[j] = min(max(moved, limits[0, j]), limits[1, j])
                clipped |= control[j] != moved
        if not clipped:
            return True
    return False


@inner
def _recovery_score(
    guard: Guard, walker: Walker, x: Floats, vertices: Floats, first: Floats, periods: int, to_beat: float
) -> tuple[float, bool]:
    """Hold `first` for some periods, then follow the policy: minus the clearance lost, and if c fell below 0."""
    backup, score, violates = guard.backup, 0.0, False
    copy(x, walker.x)
    for step in range(guard.steps):
        if step == periods:
            place(backup, walker, walker.x)
        if step < periods:
            c = call(backup.hold, (walker.x, first, backup.period, backup.substeps))
        else:
            c, value = advance(backup, vertices, walker)
            if c >= guard.clearance and value >= guard.certain and _is_trusted(guard.trusted, walker.x):
                break
        if not c >= guard.clearance:
            # Discounted, since holding one vertex for long ends badly whichever it is.
            score += (c - guard.clearance + 1e3 * min(c, 0.0)) * np.exp(-12.0 * step / guard.steps)
            violates |= not c >= 0
            if not score > to_beat:
                break
    return score, violates


@inner
def _recover(guard: Guard, walker: Walker, x: Floats, control: Floats) -> None:
    """The best effort: of the policy at full strength and as trained, the one that loses least clearance.

    If both violate, they compete with holding a vertex first: briefly, since model error leaves the plant next to
    states that the policy can save; or throughout, since V is least accurate far outside its set.
    """
    trained, count = guard.backup.vertices, len(guard.vertices)
    best, violates = _recovery_score(guard, walker, x, guard.vertices, control, 0, -np.inf)
    vertices, chosen = guard.vertices, -1
    if best != 0:
        score, also_violates = _recovery_score(guard, walker, x, trained, control, 0, best)
        if score > best:
            vertices, best, violates = trained, score, also_violates
    for periods in (1, 4, guard.steps):
        for index in range(min(count, _RECOVERY_VERTICES)):
            if violates:
                # A prime stride reaches every control's limits, even when only some vertices are tried.
                vertex = index * 1031 % count
                score, also_violates = _recovery_score(guard, walker, x, trained, guard.vertices[vertex], periods, best)
                if score > best:
                    chosen, best, violates = vertex, score, also_violates
    if chosen < 0:
        _policy_control(guard, vertices, walker, x, control)
    else:
        copy(guard.vertices[chosen], control)


@inner
def _is_valid(guard: Guard, x: Floats, wanted: Floats) -> bool:
    zero, length = 0.0, 0.0
    for component in x:
        zero += 0.0 * component
    for component in wanted:
        zero += 0.0 * component
    for i in guard.quaternion:
        length += x[i] ** 2
    return zero == 0 and (len(guard.quaternion) == 0 or abs(np.sqrt(length) - 1) <= 0.1)


@inner
def _decide(guard: Guard, walker: Walker, x: Floats, wanted: Floats, control: Floats) -> tuple[int, float]:
    """Write the control and return its status and V. For a polytope, `control` comes in as the QP's proposal."""
    if not _is_valid(guard, x, wanted):
        return BAD_INPUT, 0.0
    value, drift, c = place(guard.backup, walker, x)
    offset = drift + guard.alpha * (value - guard.margin)
    if guard.backup.is_box:
        for j in range(len(control)):
            control[j] = min(max(wanted[j], guard.limits[0, j]), guard.limits[1, j])
        feasible = _project(guard.limits, walker.gains, offset, control)
    else:
        strongest = guard.vertices[best_vertex(guard.vertices, False, walker.gains)]
        for j in range(len(control)):
            offset += walker.gains[j] * strongest[j]
        feasible = offset >= 0

    status = CORRECTED
    if not guard.verify:
        if not (feasible and value > 0 and _is_trusted(guard.trusted, x)):
            return UNSAFE, value
    elif not _backup_holds(guard, walker, value, c):
        _recover(guard, walker, x, control)
        return UNSAFE, value
    elif not _accepts(guard, walker, x, value, control):
        _policy_control(guard, guard.backup.vertices, walker, x, control)
        status = BACKUP
    for j in range(len(control)):
        if control[j] != wanted[j]:
            return status, value
    return PASSED, value


@kernel
def decide_rows(
    guard: Guard, states: Floats, wanted: Floats, controls: Floats, statuses: NDArray[np.int64], values: Floats
) -> None:
    walker = new_walker(guard.backup, states.shape[1])
    for row in range(len(states)):
        statuses[row], values[row] = _decide(guard, walker, states[row], wanted[row], controls[row])


@kernel
def decide_one(guard: Guard, x: Floats, wanted: Floats, control: Floats) -> tuple[int, float]:
    return _decide(guard, new_walker(guard.backup, len(x)), x, wanted, control)


@kernel
def admit_rows(guard: Guard, states: Floats, admitted: NDArray[np.bool_]) -> None:
    walker = new_walker(guard.backup, states.shape[1])
    for row in range(len(states)):
        value, _, c = place(guard.backup, walker, states[row])
        if guard.verify:
            admitted[row] = value >= guard.floor and _backup_holds(guard, walker, value, c)
        else:
            admitted[row] = value > 0 and _is_trusted(guard.trusted, states[row])


@kernel
def accepts(guard: Guard, x: Floats, control: Floats) -> bool:
    walker = new_walker(guard.backup, len(x))
    return _accepts(guard, walker, x, place(guard.backup, walker, x)[0], control)


@kernel
def backup_control(guard: Guard, x: Floats) -> Floats:
    control = np.empty(guard.limits.shape[1])
    _policy_control(guard, guard.backup.vertices, new_walker(guard.backup, len(x)), x, control)
    return control


@kernel
def recovery_scores(guard: Guard, x: Floats, controls: Floats, periods: int) -> Floats:
    """Minus the clearance lost by holding each control for some periods and then following the backup policy."""
    walker, scores = new_walker(guard.backup, len(x)), np.empty(len(controls))
    for row in range(len(controls)):
        scores[row] = _recovery_score(guard, walker, x, guard.backup.vertices, controls[row], periods, -np.inf)[0]
    return scores
