"""Backup policies as machine code that moves many rollouts in step.

A rollout may follow several barriers under one control, each at its own state: one for each CBF of a list, and for each
obstacle. These are its members. Member m of rollout r is row r·members + m, under barrier m modulo their number.
"""

import numpy as np

from safegym.cbf.barriers import Barrier, Evaluation, evaluate, new_evaluation
from safegym.cbf.laws import DEPTH, LINEAR, C, Law, sense, steer
from safegym.cbf.opponents import Moves, Opponent, aim, choose, displace, new_moves
from safegym.cbf.sines import Signals, new_signals
from safegym.codegen.jit import copy, inlined, inner
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.systems.plant import Plant, hold
from safegym.systems.projection import BOX, FINITE, Controls, extreme_point

LOWEST = -1
NOTHING, LIE, GUIDANCE, OUTLOOK = range(4)
"""What to find out at a state: nothing; V and its Lie derivatives; what the backups go by; or the outlook's V."""


class Certificate(Struct):
    """One CBF on its plant. The plants of several move alike, and differ in c."""

    plant: Plant
    barrier: Barrier
    outlook: Barrier
    """The V that judges where a rollout ends. It is the barrier, unless that is hand-written."""
    laws: tuple[Law, ...]
    """Its learned backup, if it has one. Otherwise the backup is the vertex that raises V fastest."""
    opponents: tuple[Opponent, ...]
    """What plays the plant's errors, if it has any."""
    level: float
    """Under a learned backup, V is of interest only from this level up."""


class Model(Struct):
    controls: Controls
    cbfs: tuple[Certificate, ...]


class Backup(Struct):
    """A fixed feedback law: the backup of one CBF."""

    barrier: int
    """Whose, or `LOWEST` for whichever has the lowest V at the time."""
    reserve: float
    """The share of the control range that is left unused. Choices can leave none, so for them it is only supposed."""
    damped: bool
    """With strong actuators, whole periods of the best vertex make the plant chatter, and what a rollout shows then
    hangs on rounding. Damped, it settles instead. The paper's policy is not damped."""
    bounds: Matrix
    """Those of the errors that it is tried against. See `opponents.bounds`."""
    scenarios: Matrix
    """Fixed costates for the errors to go by, where NaN stands for V's gradient. With none, the opponent aims them."""


class Rollouts(Struct):
    """The memory of some rollouts."""

    starts: Matrix
    x: Matrix
    seen: Matrix
    """The estimate of x, by which the backups go. Without errors it is the same array."""
    errors: Matrix
    """The plant's w."""
    moves: Moves
    control: Matrix
    """The control that led to x."""
    least: Vector
    """The least c on that way."""
    at: Evaluation
    sensed: Matrix
    signals: Signals
    """These two are for learned backups."""
    previous_x: Matrix
    previous_value: Vector
    previous_lie: Matrix
    leaders: Indices
    """For each rollout, the row whose CBF's backup acts."""
    scenario: Indices
    """For each rollout, which of its backup's scenarios it is under."""
    rows: Indices
    again: Indices
    """Space for a list of rows, and for one of rollouts."""


def new_rollouts(model: Model, rows: int, states: int) -> Rollouts:
    controls = len(model.controls.center)
    networks = [barrier.network for cbf in model.cbfs for barrier in (cbf.barrier, cbf.outlook)]
    opponents, x = [opponent for cbf in model.cbfs for opponent in cbf.opponents], np.zeros((rows, states))
    at = new_evaluation(networks, rows, states, controls)
    signals = new_signals([law.network for cbf in model.cbfs for law in cbf.laws] or networks, rows)
    return Rollouts(
        starts=x.copy(),
        x=x,
        seen=x.copy() if opponents else x,
        moves=new_moves(opponents, signals, at.costate),
        errors=model.cbfs[0].plant.nominal.repeat(rows, 0),
        control=np.zeros((rows, controls)),
        least=np.zeros(rows),
        at=at,
        sensed=np.zeros((rows, LINEAR + controls)),
        signals=signals,
        previous_x=np.zeros((rows, states)),
        previous_value=np.zeros(rows),
        previous_lie=np.zeros((rows, controls + 1)),
        leaders=np.zeros(rows, np.int64),
        scenario=np.zeros(rows, np.int64),
        rows=np.zeros(rows, np.int64),
        again=np.zeros(rows, np.int64),
    )


@inlined
def rows_under(model: Model, work: Rollouts, chosen: Indices, members: int, index: int) -> Indices:
    """The members of the chosen rollouts that are under one CBF."""
    count = 0
    for rollout in chosen:
        for member in range(index, members, len(model.cbfs)):
            work.rows[count], count = rollout * members + member, count + 1
    return work.rows[:count]


@inner
def update(model: Model, work: Rollouts, chosen: Indices, members: int, moves: bool, wanted: int) -> None:
    """Perhaps move the chosen rollouts on by one period of their controls, and find out what is wanted there."""
    for index, cbf in enumerate(model.cbfs):
        rows = rows_under(model, work, chosen, members, index)
        count, is_learned = len(rows), wanted == GUIDANCE and len(cbf.laws) > 0
        if moves:
            hold(cbf.plant, work.x, work.control, work.errors, work.least, rows)
            for opponent in cbf.opponents:
                displace(opponent, work.x, 1.0, rows, work.moves, work.seen, work.at.c)
        if is_learned:
            sense(cbf.laws[0], work.seen, rows, work.signals, work.sensed)
        if is_learned and members == 1:
            # V is never above c.
            count = 0
            for row in rows:
                work.at.c[row], work.at.value[row] = work.sensed[row, C], -np.inf
                if work.sensed[row, C] >= cbf.level and work.sensed[row, DEPTH] < 1:
                    rows[count], count = row, count + 1
        if wanted != NOTHING:
            evaluate(
                cbf.outlook if wanted == OUTLOOK else cbf.barrier, work.seen, rows[:count], work.at, not is_learned
            )


@inlined
def choose_leader(model: Model, backup: Backup, work: Rollouts, rollout: int, members: int) -> None:
    """Of the members that the backup may serve, note the one with the least V in units of its scale."""
    count, first, leader, lowest = len(model.cbfs), rollout * members, 0, np.inf
    for member in range(members if members > 1 else 0):
        value = work.previous_value[first + member] = work.at.value[first + member]
        relative = value / model.cbfs[member % count].barrier.scale
        if relative < lowest and (backup.barrier == LOWEST or backup.barrier == member % count):
            leader, lowest = member, relative
    work.leaders[rollout] = first + leader


@inner
def oppose(model: Model, backup: Backup, work: Rollouts, chosen: Indices, members: int, is_start: bool) -> None:
    """Choose the errors for the controls. At the start, also move the true state away from its estimate."""
    for index, cbf in enumerate(model.cbfs):
        for opponent in cbf.opponents:
            rows = rows_under(model, work, chosen, members, index)
            if len(backup.scenarios) == 0:
                aim(opponent, work.seen, rows, work.moves)
            count = 0
            for row in rows[: len(rows) if len(backup.scenarios) else 0]:
                copy(backup.scenarios[work.scenario[row // members]], work.moves.costate[row])
                if np.isnan(work.moves.costate[row, 0]):
                    work.again[count], count = row, count + 1
            evaluate(cbf.barrier, work.seen, work.again[:count], work.at, True)
            choose(opponent, backup.bounds, work.seen, work.control, rows, work.moves, work.errors)
    # Several CBFs are about one plant, which has only one set of errors.
    for rollout in chosen[: len(chosen) if members == len(model.cbfs) > 1 else 0]:
        for row in range(rollout * members, (rollout + 1) * members):
            copy(work.errors[work.leaders[rollout]], work.errors[row])
            copy(work.moves.shift[work.leaders[rollout]], work.moves.shift[row])
    for index, cbf in enumerate(model.cbfs[: len(model.cbfs) if is_start else 0]):
        rows = rows_under(model, work, chosen, members, index)
        displace(cbf.opponents[0], work.seen, -1.0, rows, work.moves, work.x, work.at.c)


@inlined
def is_opposed(model: Model) -> bool:
    return len(model.cbfs[0].opponents) > 0


@inlined
def place(work: Rollouts, chosen: Indices, members: int) -> None:
    """Put the estimates of the chosen rollouts at their starts."""
    for rollout in chosen:
        for row in range(rollout * members, (rollout + 1) * members):
            copy(work.starts[row], work.seen[row])


@inner
def begin(model: Model, backup: Backup, work: Rollouts, chosen: Indices, members: int, wanted: int) -> None:
    """Start the chosen rollouts, and choose the errors for any controls that they hold."""
    place(work, chosen, members)
    update(model, work, chosen, members, False, GUIDANCE if is_opposed(model) else wanted)
    for rollout in chosen:
        choose_leader(model, backup, work, rollout, members)
    if is_opposed(model):
        oppose(model, backup, work, chosen, members, True)


@inlined
def _damp(controls: Controls, control: Vector, previous_gains: Vector, gains: Vector) -> bool:
    """If the control carried the plant past the crest of V, scale it back to where V's slope is about zero."""
    overshot, before, after = False, 0.0, 0.0
    for j in range(len(control)):
        push = control[j] - controls.center[j]
        before, after = before + previous_gains[j] * push, after + gains[j] * push
        if controls.kind == BOX:
            # A box's controls are independent, so each is scaled by its own slopes.
            if after < 0:
                control[j], overshot = controls.center[j] + push * before / (before - after), True
            before, after = 0.0, 0.0
    if after < 0:
        for j in range(len(control)):
            control[j] += (control[j] - controls.center[j]) * after / (before - after)
    return overshot or after < 0


@inner
def advance(model: Model, backup: Backup, work: Rollouts, chosen: Indices, members: int) -> None:
    """Move the chosen rollouts, whose guidance is up to date, on by one period of the backup."""
    controls, cbfs = model.controls, len(model.cbfs)
    reserve, damped = backup.reserve, backup.damped and controls.kind != FINITE
    for rollout in chosen:
        choose_leader(model, backup, work, rollout, members)
    for index, cbf in enumerate(model.cbfs):
        count = 0
        for rollout in chosen:
            if cbfs == 1 or work.leaders[rollout] % cbfs == index:
                work.rows[count], count = work.leaders[rollout], count + 1
        if len(cbf.laws):
            steer(controls, cbf.laws[0].network, reserve, work.signals, work.sensed, work.rows[:count], work.control)
        for row in work.rows[: 0 if len(cbf.laws) else count]:
            copy(controls.vertices[extreme_point(controls, work.at.lie[row])], work.control[row])
            copy(work.at.lie[row], work.previous_lie[row])
        for row in work.rows[: 0 if len(cbf.laws) and controls.kind != FINITE else count]:
            for j, center in enumerate(controls.center):
                work.control[row, j] += reserve * (center - work.control[row, j])
    for rollout in chosen[: len(chosen) if damped or members > 1 else 0]:
        for row in range(rollout * members, (rollout + 1) * members):
            copy(work.control[work.leaders[rollout]], work.control[row])
            copy(work.x[row], work.previous_x[row])
    if is_opposed(model):
        oppose(model, backup, work, chosen, members, False)
    update(model, work, chosen, members, True, GUIDANCE)
    count = 0
    for rollout in chosen[: len(chosen) if damped else 0]:
        leader = work.leaders[rollout]
        is_vertex = len(model.cbfs[leader % cbfs].laws) == 0
        if is_vertex and _damp(controls, work.control[leader], work.previous_lie[leader], work.at.lie[leader]):
            work.again[count], count = rollout, count + 1
            for row in range(rollout * members, (rollout + 1) * members):
                copy(work.control[leader], work.control[row])
                copy(work.previous_x[row], work.x[row])
    if count:
        update(model, work, work.again[:count], members, True, GUIDANCE)
