"""Backup policies as machine code that moves many rollouts in step.

A rollout may follow several barriers under one control, each at its own state: one for each CBF of a list, and for each
obstacle. These are its members. Member m of rollout r is row r·members + m, under barrier m modulo their number.
"""

import numpy as np

from safegym.cbf.barriers import Barrier, Evaluation, evaluate, new_evaluation
from safegym.cbf.laws import DEPTH, LINEAR, C, Law, sense, steer
from safegym.cbf.sines import Signals, new_signals
from safegym.codegen.jit import copy, inlined, inner
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.systems.plant import Plant, hold
from safegym.systems.projection import BOX, FINITE, Controls, extreme_point

LOWEST = -1
NOTHING, LIE, GUIDANCE = range(3)
"""What to find out at a state: nothing; V and its Lie derivatives; or what the backups and the check go by."""


class Certificate(Struct):
    """One CBF on its plant. The plants of several move alike, and differ in c."""

    plant: Plant
    barrier: Barrier
    laws: tuple[Law, ...]
    """Its learned backup, if it has one. Otherwise the backup is the vertex that raises V fastest."""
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
    """The share of the control range that is left unused."""
    damped: bool
    """With strong actuators, whole periods of the best vertex make the plant chatter, and what a rollout shows then
    hangs on rounding. Damped, it settles instead. The paper's policy is not damped."""


class Rollouts(Struct):
    """The memory of some rollouts."""

    x: Matrix
    errors: Matrix
    """The plant's w."""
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
    rows: Indices
    again: Indices
    """Space for a list of rows, and for one of rollouts."""


def new_rollouts(model: Model, rows: int, states: int) -> Rollouts:
    controls, networks = len(model.controls.center), [cbf.barrier.network for cbf in model.cbfs]
    return Rollouts(
        x=np.zeros((rows, states)),
        errors=model.cbfs[0].plant.nominal.repeat(rows, 0),
        control=np.zeros((rows, controls)),
        least=np.zeros(rows),
        at=new_evaluation(networks, rows, controls),
        sensed=np.zeros((rows, LINEAR + controls)),
        signals=new_signals([law.network for cbf in model.cbfs for law in cbf.laws] or networks, rows),
        previous_x=np.zeros((rows, states)),
        previous_value=np.zeros(rows),
        previous_lie=np.zeros((rows, controls + 1)),
        leaders=np.zeros(rows, np.int64),
        rows=np.zeros(rows, np.int64),
        again=np.zeros(rows, np.int64),
    )


@inner
def update(model: Model, work: Rollouts, chosen: Indices, members: int, moves: bool, wanted: int) -> None:
    """Perhaps move the chosen rollouts on by one period of their controls, and find out what is wanted there."""
    for index, cbf in enumerate(model.cbfs):
        count = 0
        for rollout in chosen:
            for member in range(index, members, len(model.cbfs)):
                work.rows[count], count = rollout * members + member, count + 1
        rows, is_learned = work.rows[:count], wanted == GUIDANCE and len(cbf.laws) > 0
        if moves:
            hold(cbf.plant, work.x, work.control, work.errors, work.least, rows)
        if is_learned:
            sense(cbf.laws[0], work.x, rows, work.signals, work.sensed)
        if is_learned and members == 1:
            # V is never above c.
            count = 0
            for row in rows:
                work.at.c[row], work.at.value[row] = work.sensed[row, C], -np.inf
                if work.sensed[row, C] >= cbf.level and work.sensed[row, DEPTH] < 1:
                    rows[count], count = row, count + 1
        if wanted != NOTHING:
            evaluate(cbf.barrier, work.x, work.errors, rows[:count], work.at, not is_learned)


@inner
def choose_leader(model: Model, backup: Backup, work: Rollouts, rollout: int, members: int) -> None:
    """Of the members that the backup may serve, note the one with the least V in units of its scale."""
    count, first, leader, lowest = len(model.cbfs), rollout * members, 0, np.inf
    for member in range(members if members > 1 else 0):
        value = work.previous_value[first + member] = work.at.value[first + member]
        relative = value / model.cbfs[member % count].barrier.scale
        if relative < lowest and (backup.barrier == LOWEST or backup.barrier == member % count):
            leader, lowest = member, relative
    work.leaders[rollout] = first + leader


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
    # Only choices exist of a finite set, so none can be scaled.
    reserve, damped = (0.0, False) if controls.kind == FINITE else (backup.reserve, backup.damped)
    for rollout in chosen:
        choose_leader(model, backup, work, rollout, members)
    for index, cbf in enumerate(model.cbfs):
        count = 0
        for rollout in chosen:
            if cbfs == 1 or work.leaders[rollout] % cbfs == index:
                work.rows[count], count = work.leaders[rollout], count + 1
        if len(cbf.laws):
            steer(controls, cbf.laws[0].network, reserve, work.signals, work.sensed, work.rows[:count], work.control)
            continue
        for row in work.rows[:count]:
            vertex = controls.vertices[extreme_point(controls, work.at.lie[row])]
            copy(work.at.lie[row], work.previous_lie[row])
            for j in range(len(vertex)):
                work.control[row, j] = vertex[j] + reserve * (controls.center[j] - vertex[j])
    for rollout in chosen[: len(chosen) if damped or members > 1 else 0]:
        for row in range(rollout * members, (rollout + 1) * members):
            copy(work.control[work.leaders[rollout]], work.control[row])
            copy(work.x[row], work.previous_x[row])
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
