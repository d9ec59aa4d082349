"""The filter's decision as machine code: the QP proposes, a rollout checks, and the backup policy steps in."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safegym.cbf.compiled import Singles, evaluate, workspace
from safegym.cbf.policy import Policy, best_vertex, copy, follow
from safegym.filters.status import FilterStatus
from safegym.systems.native import Floats, call, inner, kernel

PASSED, CORRECTED, BACKUP, UNSAFE = map(int, FilterStatus)
BAD_INPUT = -1
_RECOVERY_VERTICES = 64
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
    steps: int
    verify: bool


class Scratch(NamedTuple):
    work: Singles
    x: Floats
    gains: Floats
    slopes: Floats
    """L_gV at the state being filtered, which outlives the rollouts' `gains`."""


@kernel
def _scratch(guard: Guard) -> Scratch:
    controls = guard.limits.shape[1]
    return Scratch(
        workspace(guard.backup.barrier), np.empty(guard.trusted.shape[1]), np.empty(controls), np.empty(controls)
    )


@inner
def _is_trusted(trusted: Floats, x: Floats) -> bool:
    inside = True
    for i in range(len(x)):
        inside &= (trusted[0, i] <= x[i]) & (x[i] <= trusted[1, i])
    return inside


@inner
def _backup_holds(guard: Guard, scratch: Scratch) -> bool:
    """Whether the backup policy keeps scratch.x clear of the constraint and brings it to where V vouches for it."""
    x, streak = scratch.x, 0
    for step in range(guard.steps + 1):
        value, _, c = evaluate(guard.backup.barrier, scratch.work, x, scratch.gains)
        if not c >= guard.clearance:
            return False
        trusted = _is_trusted(guard.trusted, x)
        if step == guard.steps:
            return value > 0 or not trusted
        streak = streak + 1 if trusted and value >= guard.trust else 0
        if streak > guard.dwell:
            return True
        if not follow(guard.backup, x, scratch.gains) >= guard.clearance:
            return False
    return False


@inner
def _admits(guard: Guard, scratch: Scratch, x: Floats) -> bool:
    copy(x, scratch.x)
    return _backup_holds(guard, scratch)


@inner
def _accepts(guard: Guard, scratch: Scratch, x: Floats, control: Floats) -> bool:
    """Whether one period of `control` stays clear and ends in an admitted state."""
    copy(x, scratch.x)
    least = call(guard.backup.hold, (scratch.x, control, guard.backup.period, guard.backup.substeps))
    return least >= guard.clearance and _backup_holds(guard, scratch)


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
def _recover(guard: Guard, scratch: Scratch, x: Floats, control: Floats) -> None:
    """The best effort: the policy at full strength if that avoids a violation, else whatever violates least.

    V is least accurate outside its set, so the policy has to compete with holding each vertex.
    """
    backup, count = guard.backup, len(guard.vertices)
    chosen, best = best_vertex(guard.vertices, backup.is_box, scratch.slopes), -np.inf
    tried = min(count, _RECOVERY_VERTICES)
    for index in range(-1, tried):
        candidate = index * count // tried if index >= 0 else -1
        copy(x, scratch.x)
        vertex, score = candidate, 0.0
        for step in range(guard.steps):
            if candidate < 0:
                evaluate(backup.barrier, scratch.work, scratch.x, scratch.gains)
                vertex = best_vertex(guard.vertices, backup.is_box, scratch.gains)
            c = call(backup.hold, (scratch.x, guard.vertices[vertex], backup.period, backup.substeps))
            # Discounted, since holding one vertex for long ends badly whichever it is.
            score += (0.0 if c >= 0 else c) * np.exp(-20.0 * step / guard.steps)
            if not score > best:
                break
        if score > best:
            chosen, best = candidate if candidate >= 0 else chosen, score
        if best == 0:
            break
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
def _decide(guard: Guard, scratch: Scratch, x: Floats, wanted: Floats, control: Floats) -> tuple[int, float]:
    """Write the control and return its status and V. For a polytope, `control` comes in as the QP's proposal."""
    if not _is_valid(guard, x, wanted):
        return BAD_INPUT, 0.0
    value, drift, _ = evaluate(guard.backup.barrier, scratch.work, x, scratch.slopes)
    offset = drift + guard.alpha * (value - guard.margin)
    if guard.backup.is_box:
        for j in range(len(control)):
            control[j] = min(max(wanted[j], guard.limits[0, j]), guard.limits[1, j])
        feasible = _project(guard.limits, scratch.slopes, offset, control)
    else:
        strongest = guard.vertices[best_vertex(guard.vertices, False, scratch.slopes)]
        for j in range(len(control)):
            offset += scratch.slopes[j] * strongest[j]
        feasible = offset >= 0

    status = CORRECTED
    if not guard.verify:
        if not (feasible and value > 0 and _is_trusted(guard.trusted, x)):
            return UNSAFE, value
    elif not _admits(guard, scratch, x):
        _recover(guard, scratch, x, control)
        return UNSAFE, value
    elif not _accepts(guard, scratch, x, control):
        copy(guard.backup.vertices[best_vertex(guard.vertices, guard.backup.is_box, scratch.slopes)], control)
        status = BACKUP
    for j in range(len(control)):
        if control[j] != wanted[j]:
            return status, value
    return PASSED, value


@kernel
def decide_rows(
    guard: Guard, states: Floats, wanted: Floats, controls: Floats, statuses: NDArray[np.int64], values: Floats
) -> None:
    scratch = _scratch(guard)
    for row in range(len(states)):
        statuses[row], values[row] = _decide(guard, scratch, states[row], wanted[row], controls[row])


@kernel
def decide_one(guard: Guard, x: Floats, wanted: Floats, control: Floats) -> tuple[int, float]:
    return _decide(guard, _scratch(guard), x, wanted, control)


@kernel
def admit_rows(guard: Guard, states: Floats, admitted: NDArray[np.bool_]) -> None:
    scratch = _scratch(guard)
    for row in range(len(states)):
        if guard.verify:
            admitted[row] = _admits(guard, scratch, states[row])
        else:
            value = evaluate(guard.backup.barrier, scratch.work, states[row], scratch.gains)[0]
            admitted[row] = value > 0 and _is_trusted(guard.trusted, states[row])


@kernel
def accepts(guard: Guard, x: Floats, control: Floats) -> bool:
    return _accepts(guard, _scratch(guard), x, control)
