"""The filter's decision as machine code: the QP proposes, a rollout checks, and the backup policy steps in."""

import numpy as np

from safegym.arrays import Floats, Rows
from safegym.cbf.policy import EVERYONE, Walkers, best_vertex, place
from safegym.codegen.native import copy, inner, kernel
from safegym.filters.check import Guard, check_backup, is_in_set, try_controls
from safegym.filters.recovery import AS_TRAINED, best_effort, policy_control
from safegym.filters.status import FilterStatus

PASSED, CORRECTED, BACKUP, UNSAFE = map(int, FilterStatus)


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
def _is_valid(quaternion: Rows, x: Floats, wanted: Floats) -> bool:
    zero, length = 0.0, 0.0
    for component in x:
        zero += 0.0 * component
    for component in wanted:
        zero += 0.0 * component
    for i in quaternion:
        length += x[i] ** 2
    return zero == 0 and (len(quaternion) == 0 or abs(np.sqrt(length) - 1) <= 0.1)


@inner
def _propose(guard: Guard, gains: Floats, offset: float, wanted: Floats, control: Floats) -> bool:
    """Write the QP's control, and say whether it meets the row. For a polytope, `control` already holds it."""
    if guard.backup.is_box:
        for j in range(len(control)):
            control[j] = min(max(wanted[j], guard.limits[0, j]), guard.limits[1, j])
        return _project(guard.limits, gains, offset, control)
    strongest = guard.vertices[best_vertex(guard.vertices, guard.backup.is_box, gains)]
    for j in range(len(control)):
        offset += gains[j] * strongest[j]
    return offset >= 0


@inner
def _differs(control: Floats, wanted: Floats) -> bool:
    differs = False
    for j in range(len(control)):
        differs |= control[j] != wanted[j]
    return differs


@kernel
def decide_rows(
    guard: Guard, walkers: Walkers, states: Floats, wanted: Floats, controls: Floats, outcomes: Floats
) -> bool:
    """Write each row's control, and its status and V as its outcome. Return False instead if any input is bad.

    It takes two walkers for each row: one checks the state, and one the state that its control leads to.
    """
    count, holds = len(states), walkers.holds
    place(guard.backup, walkers, states)
    for row in range(count):
        if not _is_valid(guard.quaternion, states[row], wanted[row]):
            return False
        value = outcomes[row, 1] = walkers.at.value[row]
        offset = walkers.at.drift[row] + guard.alpha * (value - guard.margin)
        feasible = _propose(guard, walkers.at.gains[row], offset, wanted[row], controls[row])
        holds[row], holds[count + row] = feasible and is_in_set(guard, walkers, row), True
    if guard.verify:
        try_controls(guard, walkers, walkers.lists[EVERYONE][count:], states, walkers.at.value, controls)
        check_backup(guard, walkers)
    for row in range(count):
        admitted, accepted, state = holds[row], holds[count + row], states[row : row + 1]
        if guard.verify and not (admitted and accepted):
            effort = AS_TRAINED if admitted else best_effort(guard, walkers, state)
            if effort >= 0:
                copy(guard.escapes[effort], controls[row])
            else:
                vertices = guard.backup.vertices if effort == AS_TRAINED else guard.vertices
                policy_control(guard, vertices, walkers, state, controls[row])
        changed = (CORRECTED if accepted else BACKUP) if _differs(controls[row], wanted[row]) else PASSED
        outcomes[row, 0] = changed if admitted else UNSAFE
    return True
