"""The envs' step, reward and observation as machine code, over rows of states."""

import dataclasses
import math
from typing import Any

from safegym.codegen.jit import inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, SingleMatrix, Struct, Vector
from safegym.envs.draws import uniform, within
from safegym.systems.plant import Plant, hold

LOW, HIGH, EXIT_LOW, EXIT_HIGH, WEIGHT, PERIODIC, NOISE = range(7)
"""The rows of the state table."""
OFFSET, GAIN = 2, 3
"""After LOW and HIGH, the rows of the control table: a control is offset + gain·action."""
REWARD, CONSTRAINT, COST, OUTSIDE = range(4)
"""The columns of a step's outcome."""
_REDRAW_CHANCE = 0.04
"""For each part of w in each step. An error that changed at every step would average out."""


class Tables(Struct):
    plant: Plant
    states: Matrix
    controls: Matrix
    errors: Matrix
    """The LOW and HIGH ends of w."""
    goals: Matrix
    steps_per_goal: int
    observed_goals: Indices
    """The states whose goal joins the observation."""


class Batch(Struct):
    """All that changes in an episode, with a row for each env. The arrays are only ever written in place."""

    states: Matrix
    """The true states: the declared ones, then the lagging actuators'."""
    estimates: Matrix
    observations: SingleMatrix
    elapsed: Indices
    """The steps since the reset; negative in a row that must be reset before it moves."""
    queue: Cube
    """The controls under way, (N, delay, nu), as a ring that `elapsed` turns."""
    controls: Matrix
    """Those that arrived for the last step."""
    errors: Matrix
    generators: Indices
    outcome: Matrix
    moving: Indices
    """Space for a list of rows."""

    def __reduce__(self) -> Any:
        return Batch, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


@inner
def _wrapped(angle: float) -> float:
    return (angle + math.pi) % math.tau - math.pi


@inner
def _reward(table: Matrix, goal: Vector, x: Vector) -> float:
    squared = 0.0
    for i in range(table.shape[1]):
        gap = x[i] - goal[i]
        if table[PERIODIC, i]:
            gap = _wrapped(gap)
        squared += table[WEIGHT, i] * gap * gap
    return 1 / (1 + squared)


@inner
def _is_outside(table: Matrix, x: Vector) -> bool:
    outside = False
    for i in range(table.shape[1]):
        outside |= not table[EXIT_LOW, i] <= x[i] <= table[EXIT_HIGH, i]
    return outside


@inner
def _goal(env: Tables, elapsed: int) -> int:
    return max(elapsed, 0) // env.steps_per_goal % len(env.goals) if len(env.goals) > 1 else 0


@inner
def _draw_errors(env: Tables, batch: Batch, row: int, chance: float) -> None:
    for k in range(batch.errors.shape[1]):
        if uniform(batch.generators, row) < chance:
            batch.errors[row, k] = within(batch.generators, row, env.errors[LOW, k], env.errors[HIGH, k])


@inner
def _send(env: Tables, batch: Batch, row: int, action: Vector) -> None:
    limits, delay = env.controls, batch.queue.shape[1]
    for j in range(len(action)):
        control = min(max(limits[OFFSET, j] + limits[GAIN, j] * action[j], limits[LOW, j]), limits[HIGH, j])
        if delay:
            slot = batch.elapsed[row] % delay
            control, batch.queue[row, slot, j] = batch.queue[row, slot, j], control
        batch.controls[row, j] = control


@inner
def _sense(env: Tables, batch: Batch, row: int) -> None:
    """Draw the estimate. The observation is that, clipped to the domain, and then any waypoint."""
    table, count = env.states, env.states.shape[1]
    for i in range(count):
        x, low, high = batch.states[row, i], table[LOW, i], table[HIGH, i]
        estimate = x
        if table[NOISE, i]:
            estimate += within(batch.generators, row, -table[NOISE, i], table[NOISE, i])
            if table[PERIODIC, i]:
                estimate = _wrapped(estimate)
            elif low <= x <= high:
                estimate = min(max(estimate, low), high)
        batch.estimates[row, i] = estimate
        batch.observations[row, i] = min(max(estimate, low), high)
    for k in range(len(env.observed_goals)):
        batch.observations[row, count + k] = env.goals[_goal(env, batch.elapsed[row]), env.observed_goals[k]]


@kernel
def sense_rows(env: Tables, batch: Batch, rows: Indices, is_start: bool) -> None:
    """Observe states that were set from outside. At a start, draw w too."""
    for row in rows:
        if is_start:
            _draw_errors(env, batch, row, 1.0)
        _sense(env, batch, row)


@kernel
def step_rows(env: Tables, batch: Batch, actions: Matrix, first: int, stop: int) -> None:
    """Step the rows from `first` up to `stop` whose `elapsed` is not negative."""
    states, outcome, end = batch.states, batch.outcome, first
    for row in range(first, min(stop, len(states))):
        if batch.elapsed[row] >= 0:
            batch.moving[end], end = row, end + 1
            _send(env, batch, row, actions[row])
    rows = batch.moving[first:end]
    hold(env.plant, states, batch.controls, batch.errors, outcome[:, CONSTRAINT], rows)
    for row in rows:
        goal = env.goals[_goal(env, batch.elapsed[row])]
        is_clear = outcome[row, CONSTRAINT] >= 0
        outcome[row, REWARD] = _reward(env.states, goal, states[row]) if is_clear else 0.0
        outcome[row, COST], outcome[row, OUTSIDE] = not is_clear, _is_outside(env.states, states[row])
        batch.elapsed[row] += 1
        _draw_errors(env, batch, row, _REDRAW_CHANCE)
        _sense(env, batch, row)


@kernel
def add_plan_rewards(
    plant: Plant, repeats: int, table: Matrix, goal: Vector, states: Matrix, plans: Cube, rows: Indices, totals: Matrix
) -> None:
    """Add the rewards to the first row of `totals`. The second is space for c."""
    for step in range(plans.shape[1] * repeats):
        hold(plant, states, plans[:, step // repeats], plant.nominal, totals[1], rows)
        count = 0
        for row in rows:
            if not _is_outside(table, states[row]):
                totals[0, row] += _reward(table, goal, states[row])
                rows[count], count = row, count + 1
        rows = rows[:count]
