"""The paths of a body under its manoeuvres, as machine code. Several are followed in step, each in a lane."""

import numpy as np

from safegym.cbf.backups import Model, Rollouts
from safegym.cbf.laws import DEPTH, DISTANCE, C, sense, steer
from safegym.codegen.jit import copy, inlined, inner, kernel
from safegym.codegen.routines import WIDTH
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector
from safegym.systems.obstacles import COLUMNS, RADIUS, VELOCITY
from safegym.systems.plant import hold
from safegym.systems.projection import allow

LANES = 2 * WIDTH
LEAST_C = 3
"""After a point's three coordinates, the least c in the period that led to it."""


class Route(Struct):
    """What is needed to follow a plan."""

    position: Indices
    plans: Matrix
    """A `Manoeuvre.row` for each."""
    steps: int
    """The periods that a robot has for its stop."""
    travel: float
    """In the terminal set, the body moves no further than this times d."""
    tolerance: float
    """A path ends once that is less than this."""
    floor: float
    """A path is given up once c is below this."""


class Fence(Struct):
    """A quick sign that a path is of no use, so that it need not be followed to its end."""

    balls: Matrix
    """Some obstacles, with velocities for each step. One that is not in use has a radius of minus infinity."""
    terms: Vector
    """The least c and the growth of every ball, each at the start and for each step; and the first step that counts."""


FLOOR, FLOOR_RISE, SWELL, SWELL_RISE, FIRST_STEP, TERMS = range(6)
FENCE_BALLS = 6


class Paths(Struct):
    plan: Indices
    first: Matrix
    """The control of the first period."""
    points: Cube
    ends: Indices
    remaining: Vector
    """How far the body may yet move after the last point; infinite if it has not come to rest, and NaN if fenced."""
    going: Indices
    fence: Fence


def most_steps(route: Route) -> int:
    """The periods of the longest path."""
    return route.steps + int(route.plans[:, 0].max(where=np.isfinite(route.plans[:, 0]), initial=0)) + 1


def new_paths(route: Route, lanes: int, controls: int) -> Paths:
    plan, ends, going = np.zeros((3, lanes), np.int64)
    points = np.zeros((lanes, most_steps(route) + 1, LEAST_C + 1))
    fence = Fence(np.zeros((FENCE_BALLS, COLUMNS)), np.full(TERMS, np.inf))
    return Paths(plan, np.zeros((lanes, controls)), points, ends, np.zeros(lanes), going, fence)


@inlined
def _is_fenced(fence: Fence, point: Vector, step: int) -> bool:
    if step < fence.terms[FIRST_STEP]:
        return False
    is_fenced = point[LEAST_C] < fence.terms[FLOOR] + step * fence.terms[FLOOR_RISE]
    for index in range(FENCE_BALLS):
        ball, square = fence.balls[index], 0.0
        for axis in range(LEAST_C):
            square += (ball[axis] + step * ball[VELOCITY + axis] - point[axis]) ** 2
        is_fenced |= square < max(ball[RADIUS] + fence.terms[SWELL] + step * fence.terms[SWELL_RISE], 0.0) ** 2
    return is_fenced


@inlined
def _has_ended(
    route: Route, paths: Paths, sensed: Vector, lane: int, step: int, elapsed: int, least_steps: int
) -> bool:
    """`elapsed` counts the periods of the plan itself."""
    periods, remaining = route.plans[paths.plan[lane], 0], route.travel * sensed[DISTANCE]
    is_stopping, is_last = (
        elapsed >= periods or periods == np.inf,
        elapsed >= route.steps + (periods if periods < np.inf else 0),
    )
    is_resting = is_stopping and sensed[DEPTH] >= 1
    paths.ends[lane], paths.remaining[lane] = step, remaining if is_resting else np.inf
    if least_steps:
        return step >= least_steps
    return is_last or (is_resting and remaining <= route.tolerance) or not sensed[C] > route.floor


@inner
def trace(
    model: Model, route: Route, work: Rollouts, paths: Paths, lanes: int, reserve: float, holds: int, steps: int
) -> None:
    """Follow each lane's plan from `work.x`, under `work.errors`, with `work.moves.shift` for noise.

    If `holds` is 1, the lane's first control comes before the plan. Unless `steps` is 0, all go on for just so long.
    """
    cbf, going, seen, size = model.cbfs[0], paths.going[:lanes], work.previous_x, work.x.shape[1]
    for lane in range(lanes):
        going[lane] = lane
    for step in range(paths.points.shape[1]):
        for lane in going:
            plan = route.plans[paths.plan[lane]]
            for i in range(size):
                seen[lane, i] = (
                    work.x[lane, i] + work.moves.shift[lane, i] - (plan[1 + i] if 0 <= step - holds < plan[0] else 0.0)
                )
            for axis, i in enumerate(route.position):
                paths.points[lane, step, axis] = work.x[lane, i]
        sense(cbf.laws[0], seen, going, work.signals, work.sensed)
        count = 0
        for lane in going:
            paths.points[lane, step, LEAST_C] = work.least[lane] if step else work.sensed[lane, C]
            if _is_fenced(paths.fence, paths.points[lane, step], step):
                paths.ends[lane], paths.remaining[lane] = step, np.nan
            elif step == 0 or not _has_ended(route, paths, work.sensed[lane], lane, step, step - holds, steps):
                going[count], count = lane, count + 1
        going = going[:count]
        if not count:
            return
        steer(model.controls, cbf.laws[0].network, reserve, work.signals, work.sensed, going, work.control)
        for lane in going:
            plan, control = route.plans[paths.plan[lane]], work.control[lane]
            is_overridden = False
            for j in range(len(control) if step - holds < plan[0] else 0):
                is_overridden |= not np.isnan(plan[1 + size + j])
                control[j] = control[j] if np.isnan(plan[1 + size + j]) else plan[1 + size + j]
            if is_overridden:
                allow(model.controls, control)
            if step == 0:
                copy(paths.first[lane] if holds else control, control if holds else paths.first[lane])
        hold(cbf.plant, work.x, work.control, work.errors, work.least, going)


@kernel
def trace_rows(
    model: Model, route: Route, work: Rollouts, paths: Paths, lanes: int, reserve: float, steps: int
) -> None:
    trace(model, route, work, paths, lanes, reserve, 0, steps)
