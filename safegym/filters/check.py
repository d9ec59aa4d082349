"""The filter's check as machine code: does the backup policy keep a state safe?"""

from typing import NamedTuple

import numpy as np

from safegym.arrays import Flags, Floats, Rows
from safegym.cbf.compiled import evaluate
from safegym.cbf.policy import COUNTS, EVERYONE, GOING, Policy, Walkers, advance, hold, new_walkers, place
from safegym.codegen.native import copy, inlined, inner, kernel
from safegym.codegen.threads import over_rows


class Guard(NamedTuple):
    """One CBF's filter, for the kernels."""

    backup: Policy
    vertices: Floats
    """The full control set's, in the order of the backup's reduced ones."""
    escapes: Floats
    """The vertices that a recovery tries."""
    limits: Floats
    """The low and the high limit of each control."""
    trusted: Floats
    """The low and the high bound of each state, between which V was trained."""
    quaternion: Rows
    alpha: float
    margin: float
    clearance: float
    trust: float
    dwell: int
    certain: float
    floor: float
    steps: int
    verify: bool


@inner
def is_trusted(trusted: Floats, x: Floats) -> bool:
    inside = True
    for i in range(len(x)):
        inside &= (trusted[0, i] <= x[i]) & (x[i] <= trusted[1, i])
    return inside


@inner
def check_backup(guard: Guard, walkers: Walkers) -> None:
    """For each walker, note whether the backup policy keeps it clear and brings it to where V vouches for it."""
    rows, going, streaks, holds = walkers.lists[EVERYONE], walkers.lists[GOING], walkers.lists[COUNTS], walkers.holds
    for row in rows:
        streaks[row] = 0
    for step in range(guard.steps + 1):
        count = 0
        for row in rows:
            value, inside = walkers.at.value[row], is_trusted(guard.trusted, walkers.x[row])
            streaks[row] = streaks[row] + 1 if inside and value >= guard.trust else 0
            holds[row] = walkers.least[row] >= guard.clearance
            if step == guard.steps:
                holds[row] &= value > 0 or not inside
            elif holds[row] and streaks[row] <= (guard.dwell if value < guard.certain else 0):
                going[count], count = row, count + 1
        if not count:
            return
        rows = going[:count]
        advance(guard.backup, guard.backup.vertices, walkers, rows)


@inlined
def try_controls(guard: Guard, walkers: Walkers, rows: Rows, states: Floats, values: Floats, controls: Floats) -> None:
    """Put the walkers in `rows` where one period of each control leads from its state, at which V has `values`."""
    for i in range(len(rows)):
        copy(states[i], walkers.x[rows[i]])
        walkers.least[rows[i]] = hold(guard.backup, walkers.x[rows[i]], controls[i])
    evaluate(guard.backup.barrier, walkers.x, rows, walkers.at)
    for i in range(len(rows)):
        if not walkers.at.value[rows[i]] >= min(values[i], guard.floor):
            walkers.least[rows[i]] = -np.inf


@inlined
def is_in_set(guard: Guard, walkers: Walkers, row: int) -> bool:
    """What the plain QP admits."""
    return walkers.at.value[row] > 0 and is_trusted(guard.trusted, walkers.x[row])


@kernel
def _admit_rows(guard: Guard, walkers: Walkers, states: Floats) -> None:
    place(guard.backup, walkers, states)
    for row in range(len(states)):
        walkers.holds[row] = is_in_set(guard, walkers, row)
        if not walkers.at.value[row] >= guard.floor:
            walkers.least[row] = -np.inf
    if guard.verify:
        check_backup(guard, walkers)


def admitted(guard: Guard, states: Floats) -> Flags:
    answers = np.empty(len(states), bool)

    def admit(rows: slice) -> None:
        walkers = new_walkers(guard.backup, *states[rows].shape)
        _admit_rows(guard, walkers, states[rows])
        answers[rows] = walkers.holds

    over_rows(admit, len(states), 32)
    return answers


@kernel
def _accept_rows(guard: Guard, walkers: Walkers, states: Floats, values: Floats, controls: Floats) -> None:
    try_controls(guard, walkers, walkers.lists[EVERYONE], states, values, controls)
    check_backup(guard, walkers)


def accepts(guard: Guard, states: Floats, values: Floats, controls: Floats) -> Flags:
    """Whether one period of each control stays clear and ends in an admitted state. V has `values` at the states."""
    walkers = new_walkers(guard.backup, *states.shape)
    _accept_rows(guard, walkers, states, values, controls)
    return walkers.holds
