"""The filter's check as machine code: does a plan keep the plant clear until a terminal set takes over?"""

from typing import Any

import numpy as np

from safegym.cbf.backups import (
    GUIDANCE,
    NOTHING,
    OUTLOOK,
    Backup,
    Model,
    Rollouts,
    advance,
    begin,
    is_opposed,
    new_rollouts,
    oppose,
    update,
)
from safegym.cbf.laws import DEPTH
from safegym.codegen.jit import copy, inlined, inner
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector, Verdicts

_VIOLATION_WEIGHT = 1e3
"""In a plan's loss, the depth of a violation counts this many times as much as clearance given up."""
_DISCOUNT = 12.0
"""A loss at the horizon counts e to minus this as much as one now, since any vertex held for long ends badly."""
_IN_STEP = 16
"""More rollouts at once are no quicker for each."""


class Requirement(Struct):
    """What one barrier asks of a control and of a rollout. See `Tuning`."""

    alpha: float
    margin: float
    clearance: float
    blur: float
    """How much lower c may be than predicted while controls are under way."""
    domain: Matrix
    """The low and the high bound of each state, between which V was trained."""


class Plan(Struct):
    """Hold one control for some periods, then follow a backup."""

    backup: Backup
    periods: int
    share: float
    """Of the clearance, what must be left for the plan to pass."""
    may_violate: bool
    """Whether it is followed beyond a violation, to compare how bad that is."""
    ends_in_set: bool = False
    """Whether V must be positive at the horizon, which a slow approach could otherwise outlast."""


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
    room: Vector
    """The least c that it must keep, beside the clearance."""
    loss: Vector
    """The clearance that it gave up."""
    passes: Verdicts
    periods: Indices
    """For how long it was followed."""
    spent: Indices
    """The periods that all of its plans have taken."""
    lanes: Indices
    going: Indices
    trail: Cube
    """If it has rows: for each period of the first rollout, each member's state, and then the least c on its way."""


def new_trials(check: Check, rows: int) -> Trials:
    rollouts = new_rollouts(check.model, rows, check.requirements[0].domain.shape[1])
    numbers: dict[str, Any] = {name: np.zeros(rows) for name in ("budget", "room", "loss")}
    indices: dict[str, Any] = {name: np.zeros(rows, np.int64) for name in ("periods", "spent", "lanes", "going")}
    others: dict[str, Any] = {
        "held": np.zeros_like(rollouts.control),
        "passes": np.zeros(rows, bool),
        "trail": np.zeros((0, 0, 0)),
    }
    return Trials(rollouts, **numbers, **indices, **others)


@inlined
def is_inside(domain: Matrix, x: Vector) -> bool:
    inside = True
    for i in range(len(x)):
        inside &= (domain[0, i] <= x[i]) & (x[i] <= domain[1, i])
    return inside


@inlined
def _is_terminal(
    check: Check, plan: Plan, work: Rollouts, rollout: int, members: int, is_held: bool, is_last: bool
) -> bool:
    """Whether the backups need be followed no further, since every member is known to stay safe."""
    led, is_one = work.previous_value[work.leaders[rollout]], True
    for row in range(rollout * members, (rollout + 1) * members if members > 1 else 0):
        is_one &= work.previous_value[row] == led
    is_terminal, index = True, 0
    for row in range(rollout * members, (rollout + 1) * members):
        cbf, wanted, value = check.model.cbfs[index], check.requirements[index], work.at.value[row]
        is_known = value >= cbf.level and is_inside(wanted.domain, work.seen[row])
        # Each V vouches only for its own backup, so under any other control it must have fared well.
        if not is_one and (is_held or work.previous_value[row] != led):
            is_known &= value - cbf.level >= (1 - wanted.alpha * cbf.plant.period) * (
                work.previous_value[row] - cbf.level
            )
        if len(cbf.laws) and cbf.laws[0].can_rest:
            is_known |= work.sensed[row, DEPTH] >= 1
        elif is_last:
            is_enough = len(cbf.laws) > 0 and not plan.ends_in_set
            is_known |= is_enough or value > 0 or not is_inside(wanted.domain, work.seen[row])
        is_terminal &= is_known
        index = index + 1 if index + 1 < len(check.requirements) else 0
    return is_terminal


@inlined
def _keeps_clear(check: Check, plan: Plan, trials: Trials, rollout: int, members: int, elapsed: int) -> bool:
    """Add what the last period lost to the rollout's account, and say whether it lost nothing."""
    shortfall, index = 0.0, 0
    for row in range(rollout * members, (rollout + 1) * members):
        clearance = check.requirements[index].clearance
        least = trials.rollouts.least[row] if elapsed else trials.rollouts.at.c[row]
        trials.passes[rollout] &= not least < trials.room[rollout]
        if not least >= clearance:
            shortfall += clearance - least - _VIOLATION_WEIGHT * min(least, 0.0)
            trials.passes[rollout] &= least >= plan.share * clearance
            shortfall += 0.0 if least >= 0 or plan.may_violate else np.inf
        index = index + 1 if index + 1 < len(check.requirements) else 0
    # The start is the same for every plan, so it is no plan's loss.
    if shortfall == np.inf or (shortfall != 0 and elapsed):
        trials.loss[rollout] += shortfall * np.exp(-_DISCOUNT * elapsed / check.steps)
    return shortfall == 0


@inner
def follow(check: Check, plan: Plan, trials: Trials, chosen: Indices, members: int) -> None:
    """Follow the plan from the chosen starts. Note for each its first control, whether it passes, and what it loses."""
    model, work, going = check.model, trials.rollouts, trials.going[: len(chosen)]
    copy(chosen, going)
    for rollout in chosen:
        trials.passes[rollout], trials.loss[rollout] = True, 0.0
        for row in range(rollout * members, (rollout + 1) * members):
            copy(trials.held[rollout], work.control[row])
    begin(model, plan.backup, work, chosen, members, NOTHING if plan.periods and members == 1 else GUIDANCE)
    # A state that one period of a control has led to gets as long as any other.
    last = check.steps + min(plan.periods, 1)
    for elapsed in range(min(plan.periods, 1), last + 1):
        if elapsed > plan.periods:
            advance(model, plan.backup, work, going, members)
        elif elapsed:
            if is_opposed(model) and elapsed > 1:
                oppose(model, plan.backup, work, going, members, False)
            update(
                model, work, going, members, True, GUIDANCE if elapsed == plan.periods or is_opposed(model) else NOTHING
            )
        if elapsed == last and plan.ends_in_set:
            update(model, work, going, members, False, OUTLOOK)
        count, may_end = 0, elapsed >= max(plan.periods, 1)
        for rollout in going:
            if elapsed == 1 and not plan.periods:
                copy(work.control[rollout * members], trials.held[rollout])
            trials.periods[rollout] = elapsed
            for member in range(members if rollout == 0 and elapsed < len(trials.trail) else 0):
                copy(work.x[member], trials.trail[elapsed, member])
                trials.trail[elapsed, member, work.x.shape[1]] = work.least[member] if elapsed else work.at.c[member]
            is_clear = _keeps_clear(check, plan, trials, rollout, members, elapsed)
            if (
                is_clear
                and may_end
                and _is_terminal(check, plan, work, rollout, members, elapsed == plan.periods, elapsed == last)
            ):
                continue
            trials.passes[rollout] &= elapsed < last
            if trials.passes[rollout] or trials.loss[rollout] < trials.budget[rollout]:
                going[count], count = rollout, count + 1
        if not count:
            return
        going = going[:count]


@inlined
def _clone(trials: Trials, source: int, target: int, members: int) -> None:
    for member in range(members):
        copy(trials.rollouts.starts[source * members + member], trials.rollouts.starts[target * members + member])
    copy(trials.held[source], trials.held[target])
    trials.budget[target], trials.room[target] = trials.budget[source], trials.room[source]


@inner
def follow_all(check: Check, plans: tuple[Plan, ...], trials: Trials, chosen: Indices, used: int, members: int) -> None:
    """Follow each plan under each of its scenarios, until one fails. This overwrites `chosen`.

    Several rollouts in step cost little more than one, so a few starts borrow the rollouts from `used` on, for more
    scenarios at once. The outcome is that of trying them one by one.
    """
    for plan in plans:
        first, scenarios = 0, max(1, len(plan.backup.scenarios))
        while len(chosen) and first < scenarios:
            count, spare = len(chosen), len(trials.going) // max(1, members) - used
            width = min(scenarios - first, 1 + min(spare, _IN_STEP - 1) // count)
            lanes = trials.lanes[: count * width]
            for place in range(len(lanes)):
                lane = lanes[place] = chosen[place] if place < count else used + place - count
                trials.rollouts.scenario[lane] = first + place // count
                if place >= count:
                    _clone(trials, chosen[place % count], lane, members)
            follow(check, plan, trials, lanes, members)
            first, kept = first + width, 0
            for place in range(count):
                row, is_open = lanes[place], True
                for turn in range(width):
                    lane = lanes[place + turn * count]
                    if is_open:
                        trials.passes[row], trials.loss[row] = trials.passes[lane], trials.loss[lane]
                        trials.spent[row] += trials.periods[lane]
                        # V vouches under any errors, and in one period they cannot differ by much.
                        is_open = trials.passes[lane] and trials.periods[lane] > 1
                if is_open:
                    chosen[kept], kept = row, kept + 1
            chosen = chosen[:kept]
