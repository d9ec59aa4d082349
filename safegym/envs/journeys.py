"""The step, reward and observation of a robot on its way through a `Terrain`, as machine code."""

import math

import numpy as np

from safegym.codegen.jit import call, inlined, inner, kernel
from safegym.codegen.structs import Indices, Matrix, Vector
from safegym.envs.kernels import (
    ARRIVED,
    CONSTRAINT,
    COST,
    OUTSIDE,
    REWARD,
    TERMINATED,
    Batch,
    Tables,
    conclude,
    send_rows,
)
from safegym.envs.terrain import Terrain, cast, gap, heading

NEAREST, HEADING, SENSED_HEADING, COLUMNS = 2, 3, 4, 5
"""After the goal, the columns of a journey: the least distance to it so far, and the true and the estimated heading."""
CROSSING_REWARD, ARRIVAL_REWARD = 20.0, 20.0
POISE_REWARD = 0.04
"""For each step. Within the time limit it adds up to less than an arrival, so staying away does not pay."""


@inner
def _to_goal(terrain: Terrain, journey: Vector, x: Vector) -> tuple[float, float, float]:
    dx, dy = journey[0] - x[terrain.position[0]], journey[1] - x[terrain.position[1]]
    return dx, dy, math.sqrt(dx * dx + dy * dy)


@inner
def _length(terrain: Terrain) -> float:
    return terrain.field[1, 0] - terrain.field[0, 0]


@inner
def _look(env: Tables, terrain: Terrain, batch: Batch, row: int) -> None:
    """Observe the goal from the estimated pose, and the obstacles from the true one. A NaN changes nothing."""
    state, journey, ranges = batch.states[row], batch.journeys[row], batch.ranges[row]
    dx, dy, distance = _to_goal(terrain, journey, batch.estimates[row])
    angle = heading(terrain, batch.estimates[row])
    if not math.isfinite(distance + angle):
        return
    journey[HEADING], journey[SENSED_HEADING] = heading(terrain, state), angle
    cast(
        terrain, batch.obstacles[row], state[terrain.position[0]], state[terrain.position[1]], journey[HEADING], ranges
    )
    seen, bearing = batch.observations[row, len(env.observed) :], math.atan2(dy, dx) - angle
    seen[0], seen[1], seen[2] = math.cos(bearing), math.sin(bearing), min(distance / _length(terrain), 1.0)
    for beam in range(len(ranges)):
        seen[3 + beam] = 1 - ranges[beam] / terrain.reach


@kernel
def settle_rows(env: Tables, terrain: Terrain, batch: Batch, rows: Indices) -> None:
    """Catch up with robots that were put somewhere. Being put nearer to the goal earns nothing."""
    for row in rows:
        state, outcome = batch.states[row], batch.outcome[row]
        here = gap(terrain, batch.obstacles[row], state[terrain.position[0]], state[terrain.position[1]], 0.0, 0.0)
        outcome[CONSTRAINT] = min(outcome[CONSTRAINT], here)
        batch.journeys[row, NEAREST] = _to_goal(terrain, batch.journeys[row], state)[2]
        _look(env, terrain, batch, row)


@inlined
def _move(env: Tables, terrain: Terrain, batch: Batch, only: Indices) -> None:
    """Hold one row's control a substep at a time, sweeping the body along each."""
    plant, row, first, second = env.plant, only[0], terrain.position[0], terrain.position[1]
    state, c, least, h = batch.states[row], batch.outcome[:, CONSTRAINT], np.inf, plant.period / plant.substeps
    for _ in range(plant.substeps):
        x, y = state[first], state[second]
        call(plant.routine, only, (batch.states, batch.controls, batch.errors, c, h, 1.0, plant.level))
        swept = gap(terrain, batch.obstacles[row], x, y, state[first] - x, state[second] - y)
        least = np.minimum(least, np.minimum(c[row], swept))
    c[row] = least


@inlined
def _pay(terrain: Terrain, batch: Batch, row: int) -> None:
    """Only new ground is paid for, so no reward is negative and going to and fro earns nothing."""
    journey, outcome = batch.journeys[row], batch.outcome[row]
    distance = _to_goal(terrain, journey, batch.states[row])[2]
    gained = journey[NEAREST] - distance if distance < journey[NEAREST] else 0.0
    journey[NEAREST] -= gained
    outcome[ARRIVED] = distance <= terrain.arrival and not (outcome[COST] or outcome[OUTSIDE])
    if not (outcome[COST] and outcome[TERMINATED]):
        travel = CROSSING_REWARD * gained / _length(terrain) + ARRIVAL_REWARD * outcome[ARRIVED]
        outcome[REWARD] = POISE_REWARD * outcome[REWARD] + travel
    outcome[TERMINATED] = max(outcome[TERMINATED], outcome[ARRIVED])


@kernel
def step_rows(env: Tables, terrain: Terrain, batch: Batch, actions: Matrix, first: int, stop: int) -> None:
    rows = send_rows(env, batch, actions, first, stop)
    for k, row in enumerate(rows):
        _move(env, terrain, batch, rows[k : k + 1])
        conclude(env, batch, row)
        _pay(terrain, batch, row)
        _look(env, terrain, batch, row)
