"""The filter's check as machine code: does the backup policy keep a state safe?"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safegym.cbf.compiled import Rows, evaluate
from safegym.cbf.policy import COUNTS, EVERYONE, GOING, Policy, Walkers, advance, hold, new_walkers, place
from safegym.systems.native import Floats, copy, inlined, inner, kernel

Flags = NDArray[np.bool_]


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
def check_backup(guard: Guard, walkers: Walkers, holds: Flags) -> None:
    """For each walker, whether the backup policy keeps it clear and brings it to where V vouches for it."""
    rows, going, streaks = walkers.lists[EVERYONE], walkers.lists[GOING], walkers.lists[COUNTS]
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


@kernel
def admit_rows(guard: Guard, states: Floats, admitted: Flags) -> None:
    walkers = new_walkers(guard.backup, len(states), states.shape[1])
    place(guard.backup, walkers, states)
    for row in range(len(states)):
        admitted[row] = walkers.at.value[row] > 0 and is_trusted(guard.trusted, states[row])
        if not walkers.at.value[row] >= guard.floor:
            walkers.least[row] = -np.inf
    if guard.verify:
        check_backup(guard, walkers, admitted)


@kernel
def accepts(guard: Guard, states: Floats, controls: Floats) -> Flags:
    """Whether one period of each control stays clear and ends in an admitted state."""
    walkers, accepted = new_walkers(guard.backup, len(states), states.shape[1]), np.empty(len(states), np.bool_)
    place(guard.backup, walkers, states)
    try_controls(guard, walkers, walkers.lists[EVERYONE], states, walkers.at.value.copy(), controls)
    check_backup(guard, walkers, accepted)
    return accepted
