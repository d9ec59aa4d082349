"""What the filter applies in place of a refused control, as machine code. It works on one state, with one walker."""

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.policy import EVERYONE, Walkers, advance, hold, new_walkers, place
from safegym.codegen.native import inlined, kernel
from safegym.filters.check import Guard, is_trusted

FULL_STRENGTH, AS_TRAINED = -2, -1
RESCUE_PERIODS = 4
"""The length of a brief push off a ridge of V."""


@inlined
def policy_control(guard: Guard, vertices: Floats, walkers: Walkers, state: Floats, control: Floats) -> None:
    """Write the policy's control, chosen from these vertices, for a state (1, nx)."""
    place(guard.backup, walkers, state)
    advance(guard.backup, vertices, walkers, walkers.lists[EVERYONE][:1])
    for j in range(len(control)):
        control[j] = min(max(walkers.control[0, j], guard.limits[0, j]), guard.limits[1, j])


@inlined
def _score(
    guard: Guard, walkers: Walkers, state: Floats, vertices: Floats, first: Floats, periods: int, to_beat: float
) -> tuple[float, bool]:
    """Hold `first` for some periods, then follow the policy: minus the clearance lost, and if c fell below 0."""
    backup, x, score, violates = guard.backup, walkers.x[0], 0.0, False
    place(backup, walkers, state)
    for step in range(guard.steps):
        if step < periods:
            c = hold(backup, x, first)
            if step == periods - 1:
                place(backup, walkers, walkers.x[:1])
        else:
            advance(backup, vertices, walkers, walkers.lists[EVERYONE][:1])
            c = walkers.least[0]
            if c >= guard.clearance and walkers.at.value[0] >= guard.certain and is_trusted(guard.trusted, x):
                break
        if not c >= guard.clearance:
            # Discounted, since holding one vertex for long ends badly whichever it is.
            score += (c - guard.clearance + 1e3 * min(c, 0.0)) * np.exp(-12.0 * step / guard.steps)
            violates |= not c >= 0
            if not score > to_beat:
                break
    return score, violates


@inlined
def best_effort(guard: Guard, walkers: Walkers, state: Floats) -> int:
    """What loses least clearance: the policy at `FULL_STRENGTH` or `AS_TRAINED`, or the index of an escape vertex.

    Only if both policies violate do they compete with holding a vertex first: briefly, since model error leaves the
    plant next to states that the policy can save; or throughout, since V is least accurate far outside its set.
    """
    chosen, best, violates, count = FULL_STRENGTH, -np.inf, True, len(guard.escapes)
    for attempt in range(FULL_STRENGTH, 3 * count):
        if best == 0 or (attempt >= 0 and not violates):
            break
        vertices = guard.vertices if attempt == FULL_STRENGTH else guard.backup.vertices
        periods = 0 if attempt < 0 else (1, RESCUE_PERIODS, guard.steps)[attempt // count]
        score, also_violates = _score(guard, walkers, state, vertices, guard.escapes[attempt % count], periods, best)
        if score > best:
            chosen, best, violates = attempt if attempt < 0 else attempt % count, score, also_violates
    return chosen


@kernel
def _write_backup(guard: Guard, walkers: Walkers, state: Floats, control: Floats) -> None:
    policy_control(guard, guard.backup.vertices, walkers, state, control)


def backup_control(guard: Guard, state: Floats) -> Floats:
    control = np.empty(guard.limits.shape[1])
    _write_backup(guard, new_walkers(guard.backup, *state.shape), state, control)
    return control


@kernel
def _score_rows(guard: Guard, walkers: Walkers, state: Floats, controls: Floats, periods: int, scores: Floats) -> None:
    for row in range(len(controls)):
        scores[row] = _score(guard, walkers, state, guard.backup.vertices, controls[row], periods, -np.inf)[0]


def recovery_scores(guard: Guard, state: Floats, controls: Floats, periods: int) -> Floats:
    """Minus the clearance lost by holding each control for some periods and then following the backup policy."""
    scores = np.empty(len(controls))
    _score_rows(guard, new_walkers(guard.backup, *state.shape), state, controls, periods, scores)
    return scores
