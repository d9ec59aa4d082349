"""The filter's one decision, as machine code: a QP proposes, a rollout checks, and a backup steps in."""

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.cbf.backups import advance, new_rollouts
from safegym.codegen.jit import copy, inlined, inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector, Verdicts
from safegym.filters.check import Check, Plan, Trials, follow, inequality_offset, is_inside, place
from safegym.filters.status import FilterStatus
from safegym.systems.projection import Problem, new_problem, project

PASSED, CORRECTED, BACKUP, UNSAFE = map(int, FilterStatus)
PROPOSAL, FALLBACK, EFFORT, ESCAPE = range(4)
"""What an attempt tries: the QP's control; a backup's own; and, once none passes, what loses least."""


class Attempt(Struct):
    kind: int
    plan: Plan
    vertex: Vector
    """The control that an escape holds."""


class Filter(Struct):
    check: Check
    attempts: tuple[Attempt, ...]
    """In the order in which they are tried. The plain QP has none."""
    quaternion: Indices


class Workspace(Struct):
    trials: Trials
    problem: Problem
    every: Indices
    waiting: Indices
    """The rows that are still to be decided."""
    in_danger: Verdicts
    """Whether the best effort so far violates."""


def new_workspace(core: Filter, rows: int) -> Workspace:
    """Memory for one thread, with `rows` for all members of the rollouts that it follows at once."""
    model = core.check.model
    rollouts = new_rollouts(model, rows, core.check.requirements[0].domain.shape[1])
    flags, numbers, indices = np.zeros((3, rows), bool), np.zeros((2, rows)), np.arange(rows)[None].repeat(4, 0)
    trials = Trials(rollouts, np.zeros_like(rollouts.control), *numbers, *flags[:2], *indices[:2])
    return Workspace(trials, new_problem(model.controls, rows), indices[2], indices[3], flags[2])


@inlined
def _is_valid(quaternion: Indices, states: Matrix, wanted: Vector) -> bool:
    zero, is_unit = 0.0, True
    for component in wanted:
        zero += 0.0 * component
    for obstacle in range(len(states)):
        length = 0.0
        for component in states[obstacle]:
            zero += 0.0 * component
        for i in quaternion:
            length += states[obstacle, i] ** 2
        is_unit &= len(quaternion) == 0 or abs(np.sqrt(length) - 1) <= 0.1
    return zero == 0 and is_unit


@inner
def _enter_rows(core: Filter, work: Workspace, rollout: int, members: int) -> tuple[float, bool]:
    """Write the CBF inequality of each member. Return the least V, and whether the plain QP admits the state."""
    rollouts, inequalities, lowest, in_set, index = work.trials.rollouts, work.problem.inequalities, np.inf, True, 0
    for member in range(members):
        row = rollout * members + member
        value, wanted = rollouts.at.value[row], core.check.requirements[index]
        copy(rollouts.at.lie[row], inequalities[member])
        inequalities[member, inequalities.shape[1] - 1] = inequality_offset(wanted, rollouts.at, row)
        in_set &= value > 0 and is_inside(wanted.domain, rollouts.x[row])
        lowest, index = (
            lowest if lowest < value else value,
            index + 1 if index + 1 < len(core.check.requirements) else 0,
        )
    return lowest, in_set


@inlined
def _first_controls(check: Check, plan: Plan, trials: Trials, states: Cube, chosen: Indices) -> None:
    """Note the control that the plan's backup starts with."""
    limits, members = check.model.controls.limits, place(check, trials.rollouts, states, chosen, True)
    advance(check.model, plan.backup, trials.rollouts, chosen, members)
    for row in chosen:
        for j in range(limits.shape[1]):
            trials.held[row, j] = min(max(trials.rollouts.control[row * members, j], limits[0, j]), limits[1, j])


@inlined
def _verify(core: Filter, work: Workspace, states: Cube, controls: Matrix, outcomes: Matrix) -> None:
    """Keep each proposed control that passes the check. Replace the others, and mark them BACKUP or UNSAFE."""
    trials, waiting, is_scoring = work.trials, work.waiting[: len(states)], False
    for row in range(len(states)):
        waiting[row], trials.budget[row], work.in_danger[row] = row, 0.0, True
        copy(controls[row], trials.held[row])
    for attempt in core.attempts:
        count = 0
        for row in waiting:
            if attempt.kind >= EFFORT and not is_scoring:
                outcomes[row, 0], trials.budget[row] = UNSAFE, np.inf
            if attempt.kind == ESCAPE:
                copy(attempt.vertex, trials.held[row])
            # Escapes compete only where every backup violates.
            if attempt.kind != ESCAPE or work.in_danger[row]:
                waiting[count], count = row, count + 1
        waiting, is_scoring = waiting[:count], attempt.kind >= EFFORT
        if not count:
            return
        if attempt.plan.periods == 0:
            _first_controls(core.check, attempt.plan, trials, states, waiting)
        follow(core.check, attempt.plan, trials, states, waiting)
        count = 0
        for row in waiting:
            is_better = trials.loss[row] < trials.budget[row] if is_scoring else trials.passes[row]
            if is_better:
                copy(trials.held[row], controls[row])
                trials.budget[row], work.in_danger[row] = trials.loss[row], trials.violates[row]
                outcomes[row, 0] = BACKUP if attempt.kind == FALLBACK else outcomes[row, 0]
            if not (is_better and trials.loss[row] == 0):
                waiting[count], count = row, count + 1
        waiting = waiting[:count]


@inlined
def _admit(core: Filter, work: Workspace, states: Cube, outcomes: Matrix) -> None:
    """Mark as UNSAFE the states from which no backup passes."""
    trials, waiting = work.trials, work.waiting[: len(states)]
    for row in range(len(states)):
        waiting[row], trials.budget[row], outcomes[row, 0] = row, 0.0, UNSAFE
    for attempt in core.attempts:
        if attempt.kind == FALLBACK:
            follow(core.check, attempt.plan, trials, states, waiting)
            count = 0
            for row in waiting:
                if trials.passes[row]:
                    outcomes[row, 0] = PASSED
                else:
                    waiting[count], count = row, count + 1
            waiting = waiting[:count]


@kernel
def decide(core: Filter, work: Workspace, states: Cube, wanted: Matrix, controls: Matrix, outcomes: Matrix) -> bool:
    """For each row of states (N, obstacles, nx), write the control, and the status and the least V as its outcome.

    With no columns in `wanted`, the status only says whether the state is admitted. Return False if any input is bad.
    """
    has_controls, size = wanted.shape[1] > 0, len(work.every) // max(1, states.shape[1] * len(core.check.requirements))
    for first in range(0, len(states), size):
        count = min(size, len(states) - first)
        here, asked = states[first : first + count], wanted[first : first + count]
        chosen, results = controls[first : first + count], outcomes[first : first + count]
        members = place(core.check, work.trials.rollouts, here, work.every[:count], True)
        for row in range(count):
            if not _is_valid(core.quaternion, here[row], asked[row]):
                return False
            results[row, 1], is_safe = _enter_rows(core, work, row, members)
            if has_controls:
                copy(asked[row], chosen[row])
                is_safe &= project(core.check.model.controls, work.problem, members, chosen[row])
            results[row, 0] = CORRECTED if is_safe or len(core.attempts) else UNSAFE
        if len(core.attempts) and has_controls:
            _verify(core, work, here, chosen, results)
        elif len(core.attempts):
            _admit(core, work, here, results)
        for row in range(count):
            is_same = results[row, 0] != UNSAFE
            for j in range(asked.shape[1]):
                is_same &= chosen[row, j] == asked[row, j]
            results[row, 0] = PASSED if is_same else results[row, 0]
    return True


def admitted(core: Filter, states: Floats) -> Flags:
    """Which of the states (N, nx) a filter admits."""
    nothing, outcomes = np.empty((len(states), 0)), np.empty((len(states), 2))
    decide(core, new_workspace(core, 256), states[:, None], nothing, nothing, outcomes)
    return outcomes[:, 0] != UNSAFE
