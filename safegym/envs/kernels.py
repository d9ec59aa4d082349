"""The envs' step, reward and observation as machine code, over rows of states."""

import dataclasses
import math
from typing import Any

from safegym.codegen import routines
from safegym.codegen.jit import call, copy, inlined, inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, SingleMatrix, Struct, Vector
from safegym.envs.draws import uniform, within
from safegym.systems.equations import Equations
from safegym.systems.plant import Plant, hold

LOW, HIGH, EXIT_LOW, EXIT_HIGH, WEIGHT, PERIODIC, NOISE = range(7)
"""The rows of the state table."""
OFFSET, GAIN, MIDDLE = 2, 3, 4
"""After LOW and HIGH, the rows of the control table: a control is offset + gain·action."""
REWARD, TERMINATED, CONSTRAINT, COST, OUTSIDE, ARRIVED = range(6)
"""The columns of a step's outcome. The info starts at CONSTRAINT, and only a journey has ARRIVED."""
_REDRAW_CHANCE = 0.04
"""For each part of w in each step. An error that changed at every step would average out."""


class Tables(Struct):
    plant: Plant
    constraint: int
    """See `compile_constraint`."""
    states: Matrix
    controls: Matrix
    errors: Matrix
    """The LOW and HIGH ends of w."""
    noisy: Indices
    goals: Matrix
    steps_per_goal: int
    observed: Indices
    """The states that the observation starts with."""
    observed_goals: Indices
    """The states whose goal joins the observation."""
    terminate_on_violation: bool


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
    obstacles: Cube
    """As a Scene lays them out. This and the next two are empty except in a `Navigation`."""
    journeys: Matrix
    ranges: Matrix

    def __reduce__(self) -> Any:
        return Batch, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


def compile_constraint(equations: Equations) -> int:
    """The address of a routine that writes c at rows of states. NumPy's c would take as long as the rest of a reset."""

    def routine(plant: Any, states: routines.Table, out: routines.Table) -> None:
        out.write(plant.constraint(states.read(len(equations.x))))

    return routines.address(repr(("constraint", equations.plant_source)), lambda: (equations.plant_source, routine))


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


@inlined
def _is_outside(table: Matrix, x: Vector) -> bool:
    outside = False
    for i in range(table.shape[1]):
        outside |= not table[EXIT_LOW, i] <= x[i] <= table[EXIT_HIGH, i]
    return outside


@inlined
def _judge(env: Tables, goal: Vector, x: Vector, outcome: Vector) -> None:
    """Fill in the rest of an outcome that has its CONSTRAINT. A state that is not finite is the worst of all."""
    is_clear, is_outside = outcome[CONSTRAINT] >= 0, _is_outside(env.states, x)
    if is_outside:
        for value in x:
            is_clear &= math.isfinite(value)
    is_fatal = not is_clear and (env.terminate_on_violation or is_outside)
    outcome[REWARD] = 0.0 if is_fatal else _reward(env.states, goal, x)
    outcome[COST], outcome[OUTSIDE], outcome[TERMINATED] = not is_clear, is_outside, is_fatal or is_outside


@inlined
def _goal(env: Tables, elapsed: int) -> int:
    return max(elapsed, 0) // env.steps_per_goal % len(env.goals) if len(env.goals) > 1 else 0


@inlined
def _draw_errors(env: Tables, batch: Batch, row: int, chance: float) -> None:
    for k in range(batch.errors.shape[1]):
        if uniform(batch.generators, row) < chance:
            batch.errors[row, k] = within(batch.generators, row, env.errors[LOW, k], env.errors[HIGH, k])


@inlined
def _send(env: Tables, batch: Batch, row: int, action: Vector) -> None:
    limits, delay = env.controls, batch.queue.shape[1]
    for j in range(len(action)):
        control = min(max(limits[OFFSET, j] + limits[GAIN, j] * action[j], limits[LOW, j]), limits[HIGH, j])
        if delay:
            slot = batch.elapsed[row] % delay
            control, batch.queue[row, slot, j] = batch.queue[row, slot, j], control
        batch.controls[row, j] = control


@inlined
def _sense(env: Tables, batch: Batch, row: int) -> None:
    """Draw the estimate. The observation is that, clipped to the domain, and then any waypoint.

    Where the state is NaN, the observation keeps its last value, since one NaN would ruin a learner's weights.
    """
    table, count = env.states, env.states.shape[1]
    estimate, observation = batch.estimates[row], batch.observations[row]
    copy(batch.states[row, :count], estimate)
    for i in env.noisy:
        x, low, high = estimate[i], table[LOW, i], table[HIGH, i]
        estimate[i] += within(batch.generators, row, -table[NOISE, i], table[NOISE, i])
        if table[PERIODIC, i]:
            estimate[i] = _wrapped(estimate[i])
        elif low <= x <= high:
            estimate[i] = min(max(estimate[i], low), high)
    for k, i in enumerate(env.observed):
        known = observation[k] if math.isnan(estimate[i]) else estimate[i]
        observation[k] = min(max(known, table[LOW, i]), table[HIGH, i])
    for k in range(len(env.observed_goals)):
        observation[len(env.observed) + k] = env.goals[_goal(env, batch.elapsed[row]), env.observed_goals[k]]


@kernel
def sense_row(env: Tables, batch: Batch, row: int) -> None:
    _sense(env, batch, row)


@kernel
def start_rows(env: Tables, batch: Batch, rows: Indices, starts: Matrix) -> None:
    """Begin an episode in each of the rows, at its state of the extended system. It costs nothing."""
    for k in range(len(rows)):
        row = rows[k]
        copy(starts[k], batch.states[row])
        for slot in range(batch.queue.shape[1]):
            copy(env.controls[MIDDLE], batch.queue[row, slot])
        batch.elapsed[row], outcome = 0, batch.outcome[row]
        outcome[:] = 0.0
        outcome[OUTSIDE] = _is_outside(env.states, starts[k])
        _draw_errors(env, batch, row, 1.0)
        _sense(env, batch, row)
    call(env.constraint, rows, (batch.states, batch.outcome[:, CONSTRAINT]))


@inlined
def send_rows(env: Tables, batch: Batch, actions: Matrix, first: int, stop: int) -> Indices:
    """Send the actions of the rows from `first` up to `stop` whose `elapsed` is not negative, and list those rows."""
    end = first
    for row in range(first, min(stop, len(batch.states))):
        if batch.elapsed[row] >= 0:
            batch.moving[end], end = row, end + 1
            _send(env, batch, row, actions[row])
    return batch.moving[first:end]


@inlined
def conclude(env: Tables, batch: Batch, row: int) -> None:
    """End the step of a row that has moved, and whose outcome has its CONSTRAINT."""
    _judge(env, env.goals[_goal(env, batch.elapsed[row])], batch.states[row], batch.outcome[row])
    batch.elapsed[row] += 1
    _draw_errors(env, batch, row, _REDRAW_CHANCE)
    _sense(env, batch, row)


@kernel
def step_rows(env: Tables, batch: Batch, actions: Matrix, first: int, stop: int) -> None:
    rows = send_rows(env, batch, actions, first, stop)
    hold(env.plant, batch.states, batch.controls, batch.errors, batch.outcome[:, CONSTRAINT], rows)
    for row in rows:
        conclude(env, batch, row)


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
