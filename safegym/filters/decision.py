"""The filter's one decision, as machine code: a QP proposes, a rollout checks, and a backup steps in."""

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.cbf.backups import LIE, NOTHING, new_rollouts, update
from safegym.codegen.jit import copy, inlined, inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector
from safegym.codegen.threads import over_rows
from safegym.filters.check import Check, Plan, Trials, follow, is_inside, place
from safegym.filters.status import FilterStatus
from safegym.systems.projection import Problem, dot, new_problem, project

PASSED, CORRECTED, BACKUP, UNSAFE = map(int, FilterStatus)
PROPOSAL, REVISION, FALLBACK, RESCUE = range(4)
"""What an attempt tries: the QP's control; a revision of it; what admits a state; and what may save any other."""


class Attempt(Struct):
    kind: int
    plan: Plan
    vertex: Vector
    """The control that the plan holds at first, unless that is the QP's."""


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
    least_loss: Vector
    """Of any rescue so far."""


def new_workspace(core: Filter, rows: int) -> Workspace:
    """Memory for one thread, with `rows` for all members of the rollouts that it follows at once."""
    model = core.check.model
    rollouts = new_rollouts(model, rows, core.check.requirements[0].domain.shape[1])
    numbers, indices = np.zeros((3, rows)), np.arange(rows)[None].repeat(3, 0)
    trials = Trials(rollouts, np.zeros_like(rollouts.control), numbers[0], numbers[1], np.zeros(rows, bool), indices[0])
    return Workspace(trials, new_problem(model.controls, rows), indices[1], indices[2], numbers[2])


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
    """Write each member's CBF inequality, L_gV·u + L_fV + alpha·(V − margin) ≥ 0.

    Return the least V, and whether the plain QP admits the state.
    """
    rollouts, inequalities, lowest, in_set, index = work.trials.rollouts, work.problem.inequalities, np.inf, True, 0
    for member in range(members):
        row = rollout * members + member
        value, wanted = rollouts.at.value[row], core.check.requirements[index]
        copy(rollouts.at.lie[row], inequalities[member])
        inequalities[member, inequalities.shape[1] - 1] += wanted.alpha * (value - wanted.margin)
        in_set &= value > 0 and is_inside(wanted.domain, rollouts.x[row])
        lowest, index = (
            lowest if lowest < value else value,
            index + 1 if index + 1 < len(core.check.requirements) else 0,
        )
    return lowest, in_set


@inlined
def _revise(check: Check, work: Workspace, states: Cube, chosen: Indices, controls: Matrix, outcomes: Matrix) -> None:
    """Take a Newton step on each control, so that V after a whole period is at its margin, or at least no lower.

    The CBF inequality sees only the slope of V now, and a strong actuator goes far beyond that in one period.
    """
    rollouts, inequalities, count = work.trials.rollouts, work.problem.inequalities, controls.shape[1]
    members = place(check, rollouts, states, chosen, NOTHING)
    for rollout in chosen:
        for member in range(members):
            copy(controls[rollout], rollouts.control[rollout * members + member])
    update(check.model, rollouts, chosen, members, True, LIE)
    for rollout in chosen:
        for member in range(members):
            row, wanted = rollout * members + member, check.requirements[member % len(check.requirements)]
            surplus = (rollouts.at.value[row] - min(outcomes[rollout, 1], wanted.margin)) / check.model.cbfs[
                0
            ].plant.period
            copy(rollouts.at.lie[row], inequalities[member])
            inequalities[member, count] = surplus - dot(controls[rollout], inequalities[member])
        project(check.model.controls, work.problem, members, controls[rollout])


@inlined
def _verify(core: Filter, work: Workspace, states: Cube, controls: Matrix, outcomes: Matrix) -> None:
    """Give each row the control of the first attempt that passes, or else of the one that loses least."""
    trials, waiting, limits = work.trials, work.waiting[: len(states)], core.check.model.controls.limits
    for row in range(len(states)):
        waiting[row], outcomes[row, 0], work.least_loss[row] = row, UNSAFE, np.inf
    for attempt in core.attempts:
        if not len(waiting) or (controls.shape[1] == 0 and attempt.kind != FALLBACK):
            continue
        if attempt.kind == REVISION:
            _revise(core.check, work, states, waiting, controls, outcomes)
        for row in waiting:
            copy(controls[row] if attempt.kind <= REVISION else attempt.vertex, trials.held[row])
            trials.budget[row] = work.least_loss[row] if attempt.kind == RESCUE else 0.0
        follow(core.check, attempt.plan, trials, states, waiting)
        count = 0
        for row in waiting:
            if trials.passes[row] or trials.loss[row] < trials.budget[row]:
                work.least_loss[row] = trials.loss[row]
                for j in range(controls.shape[1]):
                    controls[row, j] = min(max(trials.held[row, j], limits[0, j]), limits[1, j])
            if trials.passes[row]:
                outcomes[row, 0] = CORRECTED if attempt.kind <= REVISION else BACKUP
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
        is_needed = has_controls or len(core.attempts) == 0
        members = place(core.check, work.trials.rollouts, here, work.every[: count if is_needed else 0], LIE)
        for row in range(count):
            if not _is_valid(core.quaternion, here[row], asked[row]):
                return False
            results[row, 1], is_safe = _enter_rows(core, work, row, members)
            if has_controls:
                copy(asked[row], chosen[row])
                is_safe &= project(core.check.model.controls, work.problem, members, chosen[row])
            results[row, 0] = CORRECTED if is_safe else UNSAFE
        if len(core.attempts):
            _verify(core, work, here, chosen, results)
        for row in range(count):
            is_same = results[row, 0] != UNSAFE
            for j in range(asked.shape[1]):
                is_same &= chosen[row, j] == asked[row, j]
            results[row, 0] = PASSED if is_same else results[row, 0]
    return True


def admitted(core: Filter, states: Floats) -> Flags:
    """Which of the states (N, nx) a filter admits."""
    nothing, outcomes = np.empty((len(states), 0)), np.empty((len(states), 2))

    def admit(rows: slice) -> None:
        decide(core, new_workspace(core, 256), states[rows, None], nothing[rows], nothing[rows], outcomes[rows])

    over_rows(admit, len(states), 256)
    return outcomes[:, 0] != UNSAFE
