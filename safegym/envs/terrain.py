"""A field of round obstacles as machine code: its layout, a body's gap to it, and a lidar's view of it."""

import math

import numpy as np

from safegym.codegen.jit import inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector, Verdicts
from safegym.envs.draws import uniform
from safegym.systems.obstacles import RADIUS

BORDER = 0.08
"""The share of the field's length that lies behind the start, and beyond the goal."""
_SIDES = 0.25
"""The same at each side, so that going round the field is a long way."""
_THROWS = 2000


class Terrain(Struct):
    position: Indices
    heading: Indices
    """The states that give it: an angle, a quaternion, or none for a frame that is parallel to the world's."""
    radius: float
    """The body's."""
    field: Matrix
    """Its low and its high corner."""
    count: int
    radii: Vector
    """The least and the greatest of the obstacles'."""
    passage: float
    room: float
    arrival: float
    beams: Matrix
    """Their cosines and their sines, in the robot's frame."""
    reach: float
    """The lidar's range."""


@inner
def _across(terrain: Terrain, axis: int, share: float) -> float:
    return terrain.field[0, axis] + share * (terrain.field[1, axis] - terrain.field[0, axis])


@inner
def _is_free(obstacles: Matrix, x: float, y: float, radius: float) -> bool:
    for k in range(len(obstacles)):
        if (obstacles[k, 0] - x) ** 2 + (obstacles[k, 1] - y) ** 2 < (obstacles[k, RADIUS] + radius) ** 2:
            return False
    return True


@kernel
def lay_out(
    terrain: Terrain,
    rows: Indices,
    seeds: Indices,
    is_forced: bool,
    starts: Matrix,
    goals: Matrix,
    out: Cube,
    fits: Verdicts,
) -> None:
    """For each seed, draw a start's position unless it is forced, and its row's goal and obstacles."""
    for k, row in enumerate(rows):
        first, second = terrain.position[0], terrain.position[1]
        side = _across(terrain, 1, _SIDES + (1 - 2 * _SIDES) * uniform(seeds, k))
        if not is_forced:
            starts[k, first], starts[k, second] = _across(terrain, 0, BORDER), side
        goals[row, 0] = _across(terrain, 0, 1 - BORDER)
        goals[row, 1] = _across(terrain, 1, _SIDES + (1 - 2 * _SIDES) * uniform(seeds, k))
        placed, misses = 0, 0
        while placed < terrain.count and misses < _THROWS:
            x, y = _across(terrain, 0, uniform(seeds, k)), _across(terrain, 1, uniform(seeds, k))
            radius = terrain.radii[0] + (terrain.radii[1] - terrain.radii[0]) * uniform(seeds, k)
            to_start = (x - starts[k, first]) ** 2 + (y - starts[k, second]) ** 2
            to_goal = (x - goals[row, 0]) ** 2 + (y - goals[row, 1]) ** 2
            leaves_room = min(to_start, to_goal) >= (radius + terrain.room) ** 2
            misses += 1
            if leaves_room and _is_free(out[row, :placed], x, y, radius + terrain.passage):
                out[row, placed, 0], out[row, placed, 1], out[row, placed, RADIUS] = x, y, radius
                placed, misses = placed + 1, 0
        fits[k] = placed == terrain.count


@inner
def gap(terrain: Terrain, obstacles: Matrix, x: float, y: float, dx: float, dy: float) -> float:
    """The least distance between the body and any obstacle, as it moves straight from (x, y) by (dx, dy)."""
    least, inverse = np.inf, 1 / max(dx * dx + dy * dy, 1e-300)
    for k in range(len(obstacles)):
        ox, oy = obstacles[k, 0] - x, obstacles[k, 1] - y
        share = min(max((ox * dx + oy * dy) * inverse, 0.0), 1.0)
        least = min(least, math.sqrt((ox - share * dx) ** 2 + (oy - share * dy) ** 2) - obstacles[k, RADIUS])
    return least - terrain.radius


@inner
def heading(terrain: Terrain, x: Vector) -> float:
    states = terrain.heading
    if len(states) < 4:
        return x[states[0]] if len(states) else 0.0
    w, i, j, k = x[states[0]], x[states[1]], x[states[2]], x[states[3]]
    return math.atan2(2 * (w * k + i * j), w * w + i * i - j * j - k * k)


@inner
def cast(terrain: Terrain, obstacles: Matrix, x: float, y: float, angle: float, ranges: Vector) -> None:
    """Write each beam's distance to the first obstacle: at most the lidar's range, and zero from within one."""
    cos, sin, cosines, sines = math.cos(angle), math.sin(angle), terrain.beams[0], terrain.beams[1]
    ranges[:] = terrain.reach
    for k in range(len(obstacles)):
        ox, oy, radius = obstacles[k, 0] - x, obstacles[k, 1] - y, obstacles[k, RADIUS]
        tangent = ox * ox + oy * oy - radius * radius
        if tangent <= 0:
            ranges[:] = 0.0
        elif tangent < terrain.reach * (terrain.reach + 2 * radius):
            ahead, left, length = cos * ox + sin * oy, cos * oy - sin * ox, math.sqrt(tangent)
            for beam in range(len(ranges)):
                along = ahead * cosines[beam] + left * sines[beam]
                if along >= length:
                    ranges[beam] = min(ranges[beam], along - math.sqrt(max(along * along - tangent, 0.0)))
