"""The envs' step, reward and observation as machine code, over rows of states."""

import math

import numpy as np
from numpy.typing import NDArray

from safegym.arrays import Floats, Rows
from safegym.codegen.native import call, inner, kernel

LOW, HIGH, EXIT_LOW, EXIT_HIGH, WEIGHT, PERIODIC = range(6)
"""The rows of the state table."""
OFFSET, GAIN = 2, 3
"""After LOW and HIGH, the rows of the control table: a control is offset + gain·action."""
REWARD, CONSTRAINT, COST, OUTSIDE = range(4)
"""The columns of a step's outcome."""


@inner
def _reward(table: Floats, goal: Floats, x: Floats) -> float:
    squared = 0.0
    for i in range(len(x)):
        gap = x[i] - goal[i]
        if table[PERIODIC, i]:
            gap = (gap + math.pi) % math.tau - math.pi
        squared += table[WEIGHT, i] * gap * gap
    return 1 / (1 + squared)


@inner
def _is_outside(table: Floats, x: Floats) -> bool:
    outside = False
    for i in range(len(x)):
        outside |= not table[EXIT_LOW, i] <= x[i] <= table[EXIT_HIGH, i]
    return outside


@kernel
def step_rows(
    hold: int,
    period: float,
    substeps: int,
    table: Floats,
    limits: Floats,
    goals: Floats,
    steps_per_goal: int,
    elapsed: Rows,
    states: Floats,
    actions: Floats,
    outcome: Floats,
    control: Floats,
) -> None:
    """Step the rows whose `elapsed` is not negative. `control` is room for one."""
    for row in range(len(states)):
        if elapsed[row] < 0:
            continue
        x = states[row]
        for j in range(len(control)):
            control[j] = min(
                max(limits[OFFSET, j] + limits[GAIN, j] * actions[row, j], limits[LOW, j]), limits[HIGH, j]
            )
        least = call(hold, (x, control, period, substeps))
        outside = _is_outside(table, x)
        goal = goals[elapsed[row] // steps_per_goal % len(goals) if len(goals) > 1 else 0]
        outcome[row, REWARD] = _reward(table, goal, x) if least >= 0 else 0.0
        outcome[row, CONSTRAINT], outcome[row, COST], outcome[row, OUTSIDE] = least, not least >= 0, outside
        elapsed[row] += 1


@kernel
def add_plan_rewards(
    hold: int, period: float, repeats: int, table: Floats, goal: Floats, states: Floats, plans: Floats, totals: Floats
) -> None:
    for row in range(len(plans)):
        x = states[row]
        for step in range(plans.shape[1] * repeats):
            call(hold, (x, plans[row, step // repeats], period, 1))
            if _is_outside(table, x):
                break
            totals[row] += _reward(table, goal, x)


@kernel
def observe(table: Floats, states: Floats, observations: NDArray[np.float32]) -> None:
    for row in range(len(states)):
        for i in range(states.shape[1]):
            observations[row, i] = min(max(states[row, i], table[LOW, i]), table[HIGH, i])
