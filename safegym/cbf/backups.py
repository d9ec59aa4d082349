"""Backup policies as machine code that moves many rollouts in step.

A rollout may follow several barriers under one control, each at its own state: one for each CBF of a list, and for each
obstacle. These are its members. Member m of rollout r is row r·members + m, under barrier m modulo their number.
"""

from collections.abc import Sequence

import numpy as np

from safegym.cbf.barriers import Barrier, Evaluation, compile_barrier, evaluate, new_evaluation
from safegym.cbf.frozen import AnyCBF
from safegym.codegen.integrator import Stepping
from safegym.codegen.jit import copy, inlined, inner
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.systems.plant import Plant, compile_plant, hold
from safegym.systems.projection import BOX, FINITE, Controls, extreme_point

LOWEST = -1


class Model(Struct):
    """One plant, as each barrier sees it."""

    controls: Controls
    plants: tuple[Plant, ...]
    """They move alike, and differ in c."""
    barriers: tuple[Barrier, ...]


class Backup(Struct):
    """A fixed feedback law: the vertex that raises one V fastest."""

    barrier: int
    """Whose V, or `LOWEST` for whichever is lowest at the time."""
    reserve: float
    """The share of the control range that is left unused."""
    damped: bool
    """With strong actuators, whole periods of one vertex make the plant chatter, and what a rollout shows then hangs
    on rounding. A damped policy settles instead. The paper's policy is not damped."""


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
    previous_x: Matrix
    previous_lie: Matrix
    leaders: Indices
    """For each rollout, the row whose V the backup raises."""
    rows: Indices
    again: Indices
    """Space for a list of rows, and for one of rollouts."""


def compile_model(cbfs: Sequence[AnyCBF], stepping: Stepping, levels: Sequence[float]) -> Model:
    """`levels` are those of each CBF's `Plant`."""
    plants = (compile_plant(cbf.system.equations, stepping, level) for cbf, level in zip(cbfs, levels, strict=True))
    return Model(cbfs[0].system.control_set.compiled, tuple(plants), tuple(map(compile_barrier, cbfs)))


def new_rollouts(model: Model, rows: int, states: int) -> Rollouts:
    controls, networks = len(model.controls.center), [barrier.network for barrier in model.barriers]
    return Rollouts(
        x=np.zeros((rows, states)),
        errors=model.plants[0].nominal.repeat(rows, 0),
        control=np.zeros((rows, controls)),
        least=np.zeros(rows),
        at=new_evaluation(networks, rows, controls),
        previous_x=np.zeros((rows, states)),
        previous_lie=np.zeros((rows, controls + 1)),
        leaders=np.zeros(rows, np.int64),
        rows=np.zeros(rows, np.int64),
        again=np.zeros(rows, np.int64),
    )


@inner
def update(model: Model, work: Rollouts, chosen: Indices, members: int, moves: bool, evaluates: bool) -> None:
    """Move the chosen rollouts on by one period of their controls, evaluate their barriers, or both."""
    for index in range(len(model.barriers)):
        count = 0
        for rollout in chosen:
            for member in range(index, members, len(model.barriers)):
                work.rows[count], count = rollout * members + member, count + 1
        if moves:
            hold(model.plants[index], work.x, work.control, work.errors, work.least, work.rows[:count])
        if evaluates:
            evaluate(model.barriers[index], work.x, work.errors, work.rows[:count], work.at, True)


@inlined
def lowest_member(model: Model, barrier: int, work: Rollouts, rollout: int, members: int) -> int:
    """The row of a rollout's least V, in units of its scale, under one barrier or under any."""
    count, first, leader, lowest = len(model.barriers), rollout * members, max(barrier, 0), np.inf
    for member in range(leader, members if members > 1 else 0, 1 if barrier == LOWEST else count):
        relative = work.at.value[first + member] / model.barriers[member % count].scale
        if relative < lowest:
            leader, lowest = member, relative
    return first + leader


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
    """Move the chosen rollouts, whose barriers are evaluated, on by one period of the backup."""
    controls, count = model.controls, 0
    # Only choices exist of a finite set, so none can be scaled.
    reserve, damped = (0.0, False) if controls.kind == FINITE else (backup.reserve, backup.damped)
    for rollout in chosen:
        first = rollout * members
        leader = work.leaders[rollout] = lowest_member(model, backup.barrier, work, rollout, members)
        vertex = controls.vertices[extreme_point(controls, work.at.lie[leader])]
        copy(work.at.lie[leader], work.previous_lie[leader])
        for row in range(first, first + members):
            copy(work.x[row], work.previous_x[row])
            for j in range(len(vertex)):
                work.control[row, j] = vertex[j] + reserve * (controls.center[j] - vertex[j])
    update(model, work, chosen, members, True, True)
    for rollout in chosen:
        leader = work.leaders[rollout]
        if damped and _damp(controls, work.control[leader], work.previous_lie[leader], work.at.lie[leader]):
            work.again[count], count = rollout, count + 1
            for row in range(rollout * members, (rollout + 1) * members):
                copy(work.control[leader], work.control[row])
                copy(work.previous_x[row], work.x[row])
    if count:
        update(model, work, work.again[:count], members, True, True)
