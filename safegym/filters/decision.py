"""The filter's one decision, as machine code: a QP proposes, a rollout checks, and a backup steps in."""

from typing import Any

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.cbf.backups import LIE, NOTHING, Backup, begin, place, update
from safegym.codegen.jit import copy, inlined, inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector
from safegym.codegen.threads import over_rows
from safegym.filters.check import Check, Plan, Trials, follow_all, is_inside, new_trials
from safegym.filters.memory import Layout, anticipate, compare, recall_actuators, remember
from safegym.filters.status import FilterStatus
from safegym.systems.projection import Problem, dot, new_problem, project

PASSED, CORRECTED, BACKUP, UNSAFE = map(int, FilterStatus)
PROPOSAL, REVISION, FALLBACK, RESCUE = range(4)
"""What an attempt tries: the QP's control; a revision of it; what admits a state; and what may save any other."""
_DOUBT = 2.0
"""Where V is negative, a proposal's rollout must keep c above this many times its size, or above the start's."""


class Attempt(Struct):
    kind: int
    plans: tuple[Plan, ...]
    """All must pass."""
    vertex: Vector
    """The control that the plan holds at first, unless that is the QP's."""


class Filter(Struct):
    check: Check
    attempts: tuple[Attempt, ...]
    """In the order in which they are tried. The plain QP has none."""
    admissions: tuple[Attempt, ...]
    """Those by which a state is admitted. What one of them passes, so does a fallback."""
    patience: int
    """No further rescue is begun once a call has simulated this many periods."""
    quaternion: Indices
    memory: Layout
    is_watched: bool
    is_wary: bool
    """Whether errors are only sampled. Where V is negative, the backup must then win back room first."""


class Workspace(Struct):
    trials: Trials
    problem: Problem
    every: Indices
    waiting: Indices
    """The rows that are still to be decided."""
    trying: Indices
    taken: Indices
    """For each row, the attempt whose control it has, or −1."""
    least_loss: Vector
    """Of any rescue so far."""
    way: Vector
    """For each member, the least c until a new control would arrive."""
    room: Vector
    """The least c that a proposal must keep."""


def new_workspace(core: Filter, rows: int) -> Workspace:
    """Memory for one thread, with `rows` for all members of the rollouts that it follows at once."""
    indices: dict[str, Any] = {name: np.arange(rows) for name in ("every", "waiting", "trying", "taken")}
    numbers: dict[str, Any] = {name: np.zeros(rows) for name in ("least_loss", "way", "room")}
    return Workspace(new_trials(core.check, rows), new_problem(core.check.model.controls, rows), **indices, **numbers)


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
    is_one = members > 0
    for member in range(members):
        row = rollout * members + member
        value, wanted = rollouts.at.value[row], core.check.requirements[index]
        copy(rollouts.at.lie[row], inequalities[member])
        inequalities[member, inequalities.shape[1] - 1] += wanted.alpha * (value - wanted.margin)
        is_one &= value == rollouts.at.value[rollout * members]
        in_set &= value > 0 and is_inside(wanted.domain, rollouts.seen[row])
        lowest, index = (
            lowest if lowest < value else value,
            index + 1 if index + 1 < len(core.check.requirements) else 0,
        )
    # V is a blurred picture of the check. Where it is negative, a rollout that passes narrowly is likely to be a fluke.
    is_doubted = is_one and lowest < 0 and len(core.check.model.cbfs[0].laws) > 0
    work.room[rollout] = min(-_DOUBT * lowest, rollouts.at.c[rollout * members]) if is_doubted else -np.inf
    return lowest, in_set


@inner
def _revise(
    check: Check, backup: Backup, work: Workspace, chosen: Indices, members: int, controls: Matrix, outcomes: Matrix
) -> None:
    """Take a Newton step on each control, so that V after a whole period is at its margin, or at least no lower.

    The CBF inequality sees only the slope of V now, and a strong actuator goes far beyond that in one period.
    """
    rollouts, inequalities, count = work.trials.rollouts, work.problem.inequalities, controls.shape[1]
    for rollout in chosen:
        for member in range(members):
            copy(controls[rollout], rollouts.control[rollout * members + member])
    begin(check.model, backup, rollouts, chosen, members, NOTHING)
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


@inner
def _verify(core: Filter, work: Workspace, members: int, controls: Matrix, outcomes: Matrix) -> None:
    """Give each row the control of the first attempt that passes, or else of the one that loses least."""
    trials, waiting, limits = work.trials, work.waiting[: len(outcomes)], core.check.model.controls.limits
    for row in range(len(outcomes)):
        waiting[row], outcomes[row, 0], work.least_loss[row], work.taken[row] = row, UNSAFE, np.inf, -1
        trials.spent[row] = 0
    for index, attempt in enumerate(core.attempts if controls.shape[1] else core.admissions):
        if not len(waiting):
            return
        if attempt.kind == REVISION:
            _revise(core.check, attempt.plans[0].backup, work, waiting, members, controls, outcomes)
        for row in waiting:
            copy(controls[row] if attempt.kind <= REVISION else attempt.vertex, trials.held[row])
            trials.budget[row] = work.least_loss[row] if attempt.kind == RESCUE else 0.0
            trials.room[row] = work.room[row] if attempt.kind <= REVISION else -np.inf
            trials.room[row] = np.inf if core.is_wary and trials.room[row] > 0 else trials.room[row]
        copy(waiting, work.trying)
        follow_all(core.check, attempt.plans, trials, work.trying[: len(waiting)], len(outcomes), members)
        count = 0
        for row in waiting:
            if trials.passes[row] or trials.loss[row] < trials.budget[row]:
                work.least_loss[row], work.taken[row] = trials.loss[row], index
                for j in range(controls.shape[1]):
                    controls[row, j] = min(max(trials.held[row, j], limits[0, j]), limits[1, j])
            if trials.passes[row]:
                outcomes[row, 0] = CORRECTED if attempt.kind <= REVISION else BACKUP
            elif attempt.kind != RESCUE or trials.spent[row] < core.patience:
                waiting[count], count = row, count + 1
        waiting = waiting[:count]


@inner
def _set_starts(core: Filter, work: Workspace, states: Cube, memory: Matrix, is_watched: bool) -> None:
    """Give each member the state at which a new control would reach the plant."""
    model, rollouts, every = core.check.model, work.trials.rollouts, work.every[: len(states)]
    members = states.shape[1] * len(model.cbfs)
    for row in range(len(states) * members):
        work.way[row] = np.inf
        copy(states[row // members, row % members // len(model.cbfs)], rollouts.starts[row])
        if memory.shape[1]:
            recall_actuators(core.memory, memory[row // members], rollouts.starts[row])
    if memory.shape[1]:
        if is_watched:
            compare(model, core.memory, memory, rollouts, every, members)
        anticipate(model, core.memory, memory, rollouts, every, members, work.way)


@inlined
def _is_way_clear(check: Check, work: Workspace, rollout: int, members: int) -> bool:
    is_clear = True
    for member in range(members):
        wanted = check.requirements[member % len(check.requirements)]
        is_clear &= work.way[rollout * members + member] >= wanted.clearance + wanted.blur
    return is_clear


@inner
def propose(
    core: Filter, work: Workspace, states: Cube, memory: Matrix, wanted: Matrix, controls: Matrix, outcomes: Matrix
) -> bool:
    """Set the rollouts' starts, and write the QP's controls, statuses and V. Return False if any input is bad."""
    has_controls, members = wanted.shape[1] > 0, states.shape[1] * len(core.check.requirements)
    for row in range(len(states)):
        if not _is_valid(core.quaternion, states[row], wanted[row]):
            return False
    _set_starts(core, work, states, memory, has_controls and core.is_watched)
    needed = work.every[: len(states) if has_controls or len(core.attempts) == 0 else 0]
    place(work.trials.rollouts, needed, members)
    update(core.check.model, work.trials.rollouts, needed, members, False, LIE)
    for row in range(len(states)):
        outcomes[row, 1], is_safe = _enter_rows(core, work, row, members)
        if has_controls:
            copy(wanted[row], controls[row])
            is_safe &= project(core.check.model.controls, work.problem, members, controls[row])
        outcomes[row, 0] = CORRECTED if is_safe else UNSAFE
    return True


@inner
def conclude(
    core: Filter, work: Workspace, members: int, memory: Matrix, wanted: Matrix, controls: Matrix, outcomes: Matrix
) -> None:
    """Settle each row's status, and remember its control."""
    has_controls = wanted.shape[1] > 0
    for row in range(len(outcomes)):
        is_same, is_breached = True, False
        for j in range(wanted.shape[1]):
            is_same &= controls[row, j] == wanted[row, j]
        if has_controls and memory.shape[1]:
            remember(core.memory, memory[row], controls[row])
            is_breached = core.is_watched and memory[row, core.memory.breach] >= 0
        if is_breached or not (has_controls or _is_way_clear(core.check, work, row, members)):
            outcomes[row, 0] = UNSAFE
        elif is_same and outcomes[row, 0] != UNSAFE:
            outcomes[row, 0] = PASSED


@kernel
def decide(
    core: Filter, work: Workspace, states: Cube, memory: Matrix, wanted: Matrix, controls: Matrix, outcomes: Matrix
) -> bool:
    """For each row of states (N, obstacles, nx), write the control, and the status and the least V as its outcome.

    With no columns in `wanted`, the status only says whether the state is admitted. With none in `memory`, the states
    are the extended system's, at the moment when the control arrives. Return False if any input is bad.
    """
    members = states.shape[1] * len(core.check.requirements)
    size = len(work.every) // max(1, members)
    for first in range(0, len(states), size):
        rows = slice(first, first + size)
        known, asked, chosen, results = memory[rows], wanted[rows], controls[rows], outcomes[rows]
        if not propose(core, work, states[rows], known, asked, chosen, results):
            return False
        if len(core.attempts):
            _verify(core, work, members, chosen, results)
        conclude(core, work, members, known, asked, chosen, results)
    return True


def admitted(core: Filter, states: Floats) -> Flags:
    """Which states (N, nx) of the extended system a filter admits, at the moment when a control arrives."""
    nothing, outcomes = np.empty((len(states), 0)), np.empty((len(states), 2))

    def admit(rows: slice) -> None:
        decide(core, new_workspace(core, 256), states[rows, None], *[nothing[rows]] * 3, outcomes[rows])

    over_rows(admit, len(states), 256)
    return outcomes[:, 0] != UNSAFE
