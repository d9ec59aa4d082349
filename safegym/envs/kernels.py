"""The envs' step, reward and observation as machine code, over rows of states."""

import math

from safegym.codegen.jit import inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, SingleMatrix, Struct, Vector
from safegym.systems.plant import Plant, hold

LOW, HIGH, EXIT_LOW, EXIT_HIGH, WEIGHT, PERIODIC = range(6)
"""The rows of the state table."""
OFFSET, GAIN = 2, 3
"""After LOW and HIGH, the rows of the control table: a control is offset + gain·action."""
REWARD, CONSTRAINT, COST, OUTSIDE = range(4)
"""The columns of a step's outcome."""


class Tables(Struct):
    plant: Plant
    states: Matrix
    controls: Matrix
    goals: Matrix
    steps_per_goal: int


@inner
def _reward(table: Matrix, goal: Vector, x: Vector) -> float:
    squared = 0.0
    for i in range(len(x)):
        gap = x[i] - goal[i]
        if table[PERIODIC, i]:
            gap = (gap + math.pi) % math.tau - math.pi
        squared += table[WEIGHT, i] * gap * gap
    return 1 / (1 + squared)


@inner
def _is_outside(table: Matrix, x: Vector) -> bool:
    outside = False
    for i in range(len(x)):
        outside |= not table[EXIT_LOW, i] <= x[i] <= table[EXIT_HIGH, i]
    return outside


@kernel
def step_rows(env: Tables, elapsed: Indices, states: Matrix, actions: Matrix, outcome: Matrix, rows: Indices) -> None:
    """Step the rows whose `elapsed` is not negative. The actions become controls, and `rows` is space for a list."""
    limits, count = env.controls, 0
    for row in range(len(states)):
        if elapsed[row] >= 0:
            rows[count], count = row, count + 1
            for j in range(actions.shape[1]):
                control = limits[OFFSET, j] + limits[GAIN, j] * actions[row, j]
                actions[row, j] = min(max(control, limits[LOW, j]), limits[HIGH, j])
    hold(env.plant, states, actions, env.plant.nominal, outcome[:, CONSTRAINT], rows[:count])
    for row in rows[:count]:
        goal = env.goals[elapsed[row] // env.steps_per_goal % len(env.goals) if len(env.goals) > 1 else 0]
        is_clear = outcome[row, CONSTRAINT] >= 0
        outcome[row, REWARD] = _reward(env.states, goal, states[row]) if is_clear else 0.0
        outcome[row, COST], outcome[row, OUTSIDE] = not is_clear, _is_outside(env.states, states[row])
        elapsed[row] += 1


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


@kernel
def observe(table: Matrix, states: Matrix, observations: SingleMatrix) -> None:
    for row in range(len(states)):
        for i in range(states.shape[1]):
            observations[row, i] = min(max(states[row, i], table[LOW, i]), table[HIGH, i])
