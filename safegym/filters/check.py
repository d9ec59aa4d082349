"""The filter's check as machine code: does a plan keep the plant clear until a terminal set takes over?"""

import numpy as np

from safegym.cbf.backups import LOWEST, Backup, Model, Rollouts, advance, lowest_member, update
from safegym.cbf.barriers import Evaluation
from safegym.codegen.jit import copy, inlined, inner
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector, Verdicts
from safegym.systems.projection import dot, extreme_point

_VIOLATION_WEIGHT = 1e3
"""In a plan's loss, the depth of a violation counts this many times as much as clearance given up."""
_DISCOUNT = 12.0
"""A loss at the horizon counts e to minus this as much as one now, since any vertex held for long ends badly."""


class Requirement(Struct):
    """What one barrier asks of a control and of a rollout. See `Tuning`; times are in periods."""

    alpha: float
    margin: float
    clearance: float
    floor: float
    trust: float
    dwell: int
    certain: float
    domain: Matrix
    """The low and the high bound of each state, between which V was trained."""


class Plan(Struct):
    """Hold one control for some periods, then follow a backup."""

    backup: Backup
    periods: int


class Check(Struct):
    model: Model
    requirements: tuple[Requirement, ...]
    steps: int
    """The periods for which a backup is followed, at most."""


class Trials(Struct):
    """The memory of some checks, with a row for each rollout."""

    rollouts: Rollouts
    held: Matrix
    """The control that the plan starts with."""
    budget: Vector
    """A rollout is given up once its loss reaches this."""
    loss: Vector
    """The clearance that it gave up."""
    passes: Verdicts
    violates: Verdicts
    streaks: Indices
    """For each member, the periods for which V has been trusted."""
    going: Indices


@inlined
def is_inside(domain: Matrix, x: Vector) -> bool:
    inside = True
    for i in range(len(x)):
        inside &= (domain[0, i] <= x[i]) & (x[i] <= domain[1, i])
    return inside


@inlined
def inequality_offset(wanted: Requirement, at: Evaluation, row: int) -> float:
    """The b of the CBF inequality L_gV·u + b ≥ 0, which is L_fV + alpha·(V − margin)."""
    return at.lie[row, at.lie.shape[1] - 1] + wanted.alpha * (at.value[row] - wanted.margin)


@inner
def place(check: Check, work: Rollouts, states: Cube, chosen: Indices, evaluates: bool) -> int:
    """Start the chosen rollouts at their states (rollouts, obstacles, nx), and return the members of each."""
    barriers = len(check.model.barriers)
    members = states.shape[1] * barriers
    for rollout in chosen:
        for obstacle in range(states.shape[1]):
            for index in range(barriers):
                copy(states[rollout, obstacle], work.x[rollout * members + obstacle * barriers + index])
    if evaluates:
        update(check.model, work, chosen, members, False, True)
    return members


@inlined
def _goes_on(check: Check, trials: Trials, rollout: int, members: int, least: Vector, step: int, periods: int) -> bool:
    """Judge a rollout after `step` periods of its backup. `step` is negative during the `periods` before that."""
    work, shortfall, has_ended, ends_well, index = trials.rollouts, 0.0, step >= 0, True, 0
    controls, leader = check.model.controls, lowest_member(check.model, LOWEST, work, rollout, members)
    for row in range(rollout * members, (rollout + 1) * members):
        wanted, index = check.requirements[index], index + 1 if index + 1 < len(check.requirements) else 0
        if not least[row] >= wanted.clearance:
            shortfall += wanted.clearance - least[row] - _VIOLATION_WEIGHT * min(least[row], 0.0)
            trials.violates[rollout] |= not least[row] >= 0
        if step >= 0:
            value, inside = work.at.value[row], is_inside(wanted.domain, work.x[row])
            trials.passes[rollout] &= value >= wanted.floor
            is_trusted = inside and value >= wanted.trust
            # Each V vouches only for its own best vertex, so the lowest one's must do for the others too.
            if is_trusted and value != work.at.value[leader]:
                vertex = controls.vertices[extreme_point(controls, work.at.lie[leader])]
                is_trusted = dot(vertex, work.at.lie[row]) + inequality_offset(wanted, work.at, row) >= 0
            trials.streaks[row] = trials.streaks[row] + 1 if is_trusted else 0
            has_ended &= trials.streaks[row] > (wanted.dwell if value < wanted.certain else 0)
            ends_well &= value > 0 or not inside
    if shortfall != 0:
        trials.passes[rollout] = False
        # The start is the same for every plan, so it is no plan's loss.
        if step + periods:
            trials.loss[rollout] += shortfall * np.exp(-_DISCOUNT * (step + periods) / check.steps)
    elif has_ended:
        return False
    if step + max(periods - 1, 0) == check.steps:
        trials.passes[rollout] &= ends_well
        return False
    return trials.passes[rollout] or trials.loss[rollout] < trials.budget[rollout]


@inner
def follow(check: Check, plan: Plan, trials: Trials, states: Cube, chosen: Indices) -> None:
    """Follow the plan from the chosen states, and note for each whether it passes, and what it loses."""
    model, work, going = check.model, trials.rollouts, trials.going[: len(chosen)]
    members = place(check, work, states, chosen, plan.periods == 0)
    copy(chosen, going)
    for rollout in chosen:
        trials.passes[rollout], trials.violates[rollout], trials.loss[rollout] = True, False, 0.0
        for row in range(rollout * members, (rollout + 1) * members):
            trials.streaks[row] = 0
            copy(trials.held[rollout], work.control[row])
    for step in range(min(1 - plan.periods, 0), check.steps + 1):
        if step > 0:
            advance(model, plan.backup, work, going, members)
        elif plan.periods:
            update(model, work, going, members, True, step == 0)
        count, least = 0, work.least if step or plan.periods else work.at.c
        for rollout in going:
            if _goes_on(check, trials, rollout, members, least, step, plan.periods):
                going[count], count = rollout, count + 1
        if not count:
            return
        going = going[:count]
