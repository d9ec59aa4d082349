"""How much room a path has to spare in a scene, as machine code."""

import numpy as np

from safegym.codegen.jit import copy, inlined, inner
from safegym.codegen.structs import Matrix, Struct, Vector
from safegym.filters.paths import FENCE_BALLS, FIRST_STEP, FLOOR, FLOOR_RISE, LEAST_C, SWELL, SWELL_RISE, Fence
from safegym.systems.obstacles import BALL, CLEAR, CONE, HIT, KIND, RADIUS, VELOCITY

_TUBE, _GROWTH, _FALL, NOTES = range(4)
"""What is noted for each point of a path. The third is the most that any room can have fallen by then."""
_ROUNDING = 1e-6
"""As a share of the body's radius."""
_MOST_WANDER = 0.75
"""The room that is left for an obstacle to change its course is at most this share of the two radii."""


class Margins(Struct):
    """What one kind of attempt asks of a path."""

    reserve: float
    """Of the backup that makes the path."""
    radius: float
    gap: float
    clearance: float
    """The least distance from an obstacle, and the least c."""
    flare: float
    slip: float
    wander: float
    """The gap grows by these shares of the way travelled, of the path's changes of speed, and of an obstacle's way."""
    tube: Matrix
    lingering: float
    """See `Repertoire`."""
    hope: float
    """The room that is credited for each second, so that a late conflict ranks above an early one."""
    forgives: bool
    """Whether a robot that is already too close may move in any way that takes it no closer."""
    needs_sight: bool
    """Whether the path must lie within what was seen."""
    unit: float
    """The length that one unit of c counts as."""
    far: float
    """More room than this is of no interest."""
    period: float


@inlined
def _length(x: float, y: float, z: float) -> float:
    return np.sqrt(x * x + y * y + z * z)


@inlined
def _counts_start(wanted: Margins) -> bool:
    """Nothing can be done about it, so it has no say between controls or between plans."""
    return not wanted.forgives and wanted.hope == 0


@inlined
def _survey(wanted: Margins, points: Matrix, notes: Matrix, remaining: float) -> float:
    """Note each point's margins, and return the room to spare in c."""
    notes[0, _FALL], way, bends, spare, last = 0.0, 0.0, 0.0, np.inf, len(points) - 1
    clearance = min(wanted.clearance, points[0, LEAST_C] * (1 - _ROUNDING)) if wanted.forgives else wanted.clearance
    notes[0, _TUBE], notes[0, _GROWTH], vx, vy, vz = wanted.tube[0, 0], 0.0, 0.0, 0.0, 0.0
    if _counts_start(wanted):
        spare = (points[0, LEAST_C] - wanted.tube[1, 0] - clearance) * wanted.unit
    for i in range(1, last + 1):
        dx, dy, dz = points[i, 0] - points[i - 1, 0], points[i, 1] - points[i - 1, 1], points[i, 2] - points[i - 1, 2]
        step, seconds = _length(dx, dy, dz), i * wanted.period
        way, bends, vx, vy, vz = way + step, bends + (_length(dx - vx, dy - vy, dz - vz) if i > 1 else 0.0), dx, dy, dz
        notes[i, _TUBE] = wanted.tube[0, 0] + (wanted.tube[0, 1] - wanted.hope) * seconds + wanted.tube[0, 2] * way
        notes[i, _GROWTH] = wanted.flare * way + wanted.slip * bends / 2
        widening = notes[i, _TUBE] - notes[i - 1, _TUBE] + notes[i, _GROWTH] - notes[i - 1, _GROWTH]
        notes[i, _FALL] = notes[i - 1, _FALL] + step + max(widening, 0.0)
        fall = (
            wanted.tube[1, 0] + wanted.tube[1, 1] * (seconds + wanted.lingering * (i == last)) + wanted.tube[1, 2] * way
        )
        room = (points[i, LEAST_C] - fall - max(clearance, 0.0)) * wanted.unit + wanted.hope * seconds
        spare = min(spare, room) if room == room else -np.inf
    notes[last, _TUBE] += wanted.tube[0, 1] * wanted.lingering + (remaining if remaining < np.inf else 0.0)
    return spare


@inlined
def _approach(x: float, y: float, z: float, dx: float, dy: float, dz: float, most: float) -> tuple[float, float]:
    """The least distance from the origin of a point that moves by up to `most` times a step, and when that is."""
    square = dx * dx + dy * dy + dz * dz
    share = min(max(-(x * dx + y * dy + z * dz) / square, 0.0), most) if square > 0 else 0.0
    return _length(x + share * dx, y + share * dy, z + share * dz), share


@inlined
def _extent(wanted: Margins, points: Matrix, notes: Matrix, cx: float, cy: float, cz: float) -> float:
    """The furthest that the body with its margins gets from the straight line between the path's ends."""
    extent = 0.0
    for i in range(len(points)):
        x, y, z = points[0, 0] - points[i, 0], points[0, 1] - points[i, 1], points[0, 2] - points[i, 2]
        extent = max(extent, _approach(x, y, z, cx, cy, cz, 1.0)[0])
    last = len(points) - 1
    tube = max(notes[last, _TUBE] + wanted.hope * last * wanted.period, notes[0, _TUBE])
    return extent + wanted.radius + wanted.gap + tube + notes[last, _GROWTH]


@inlined
def _shadow_from_line(beam: Vector, x: float, y: float, cx: float, cy: float) -> float:
    """From the ends of a line to the shadow of a beam that ends at (x, y) from its start; zero if they may cross."""
    dx, dy = beam[VELOCITY], beam[VELOCITY + 1]
    is_beyond = min(x * dx + y * dy, (x - cx) * dx + (y - cy) * dy) < 0
    if is_beyond and (x * dy - y * dx) * ((x - cx) * dy - (y - cy) * dx) <= 0:
        return 0.0
    return min(_approach(x, y, 0.0, dx, dy, 0.0, np.inf)[0], _approach(x - cx, y - cy, 0.0, dx, dy, 0.0, np.inf)[0])


@inlined
def _spare_in_cone(wanted: Margins, points: Matrix, notes: Matrix, cone: Vector) -> float:
    spare = np.inf
    for i in range(1, len(points)):
        x, y, z = points[i, 0] - points[0, 0], points[i, 1] - points[0, 1], points[i, 2] - points[0, 2]
        away, along = _length(x, y, z), x * cone[VELOCITY] + y * cone[VELOCITY + 1] + z * cone[VELOCITY + 2]
        # However little is seen, a robot may stand where it is.
        allowed = max(
            cone[RADIUS] - wanted.radius - wanted.gap - notes[i, _TUBE] - notes[i, _GROWTH],
            100 * _ROUNDING * wanted.radius + abs(wanted.tube[0, 0]),
        )
        if along >= cone[0] * away and (away > allowed or cone[0] <= -1):
            spare = min(spare, allowed - away)
    return spare


@inner
def spare(
    wanted: Margins, points: Matrix, remaining: float, start: float, obstacles: Matrix, notes: Matrix
) -> tuple[float, int]:
    """The least room to spare, and the obstacle that leaves least, or −1. The path begins `start` seconds from now.

    If the robot comes to rest, all that the obstacles will ever do counts.
    """
    least, binding, last, dt = (
        min(_survey(wanted, points, notes, remaining), wanted.far),
        -1,
        len(points) - 1,
        wanted.period,
    )
    cx, cy, cz = points[last, 0] - points[0, 0], points[last, 1] - points[0, 1], points[last, 2] - points[0, 2]
    extent = _extent(wanted, points, notes, cx, cy, cz)
    for index in range(len(obstacles)):
        row, kind = obstacles[index], obstacles[index, KIND]
        vx, vy, vz = (row[VELOCITY], row[VELOCITY + 1], row[VELOCITY + 2]) if kind == BALL else (0.0, 0.0, 0.0)
        ox, oy, oz = row[0] + start * vx, row[1] + start * vy, row[2] + start * vz
        x, y, z, reach = ox - points[0, 0], oy - points[0, 1], oz - points[0, 2], max(least + extent + row[RADIUS], 0.0)
        if kind == CONE and wanted.needs_sight:
            room = _spare_in_cone(wanted, points, notes, row)
            least, binding = (room, index) if room < least else (least, binding)
        if kind > (CLEAR if wanted.needs_sight else HIT):
            continue
        if vx == 0 and vy == 0 and vz == 0 and _approach(x, y, z, -cx, -cy, -cz, 1.0)[0] > reach:
            has_shadow = kind != BALL and wanted.needs_sight
            if not has_shadow or _shadow_from_line(row, x, y, cx, cy) > reach:
                continue
        radii, speed = wanted.radius + row[RADIUS], _length(vx, vy, vz)
        slack = _length(x, y, z) - radii - notes[0, _TUBE]
        gap = min(wanted.gap, max(slack - _ROUNDING * wanted.radius, 0.0)) if wanted.forgives else wanted.gap
        if _counts_start(wanted) and slack - gap < least:
            least, binding = slack - gap, index
        # The gap's growth is for what lies ahead, so it never takes more than half of the room that there is now.
        most_growth, pace, i = max(slack - wanted.gap, 0.0) / 2, (1 + wanted.wander) * speed * dt, 1
        while i <= last:
            seconds = i * dt
            x, y, z = (
                ox + seconds * vx - points[i, 0],
                oy + seconds * vy - points[i, 1],
                oz + seconds * vz - points[i, 2],
            )
            dx, dy, dz = (
                points[i, 0] - points[i - 1, 0],
                points[i, 1] - points[i - 1, 1],
                points[i, 2] - points[i - 1, 2],
            )
            # Back along the last period. Its start was the end of the one before.
            distance, share = _approach(x, y, z, dx - dt * vx, dy - dt * vy, dz - dt * vz, 1.0)
            distance = _length(x, y, z) if share == 1 else distance
            if kind != BALL and wanted.needs_sight:
                distance = min(
                    distance, _approach(x, y, z, row[VELOCITY], row[VELOCITY + 1], row[VELOCITY + 2], np.inf)[0]
                )
            if i == last and speed > 0 and remaining < np.inf:
                passing, later = _approach(x, y, z, vx, vy, vz, np.inf)
                distance, seconds = min(distance, passing + wanted.hope * later), seconds + later
            growth = notes[i, _GROWTH] + min(wanted.wander * speed * seconds, _MOST_WANDER * radii)
            room = distance - radii - notes[i, _TUBE] - gap - min(growth, most_growth)
            least, binding = (room, index) if room < least else (least, binding)
            # Skip the steps in which the room cannot fall that far. The last has margins of its own.
            limit, i = notes[i, _FALL] + i * pace + room - least, i + 1
            while i < last and notes[i, _FALL] + i * pace < limit:
                i += 1
    return least, binding


@inlined
def raise_fence(wanted: Margins, needed: float, fence: Fence) -> None:
    """Fence off paths of which `spare` would surely say that they have less room than is needed."""
    terms, dt = fence.terms, wanted.period
    needed -= _ROUNDING * wanted.radius
    terms[FLOOR] = wanted.tube[1, 0] + wanted.clearance + needed / wanted.unit
    terms[FLOOR_RISE] = (wanted.tube[1, 1] - wanted.hope / wanted.unit) * dt
    terms[SWELL] = wanted.radius + wanted.gap + wanted.tube[0, 0] + needed
    terms[SWELL_RISE] = (wanted.tube[0, 1] - wanted.hope) * dt
    terms[FIRST_STEP] = np.inf if wanted.forgives or needed == -np.inf else 0.0 if _counts_start(wanted) else 1.0


@inlined
def clear_fence(fence: Fence) -> None:
    for index in range(FENCE_BALLS):
        fence.balls[index, RADIUS] = -np.inf


@inlined
def add_to_fence(wanted: Margins, obstacle: Vector, start: float, fence: Fence) -> None:
    """An obstacle that was in one path's way is likely to be in the next one's. It takes the oldest one's place."""
    if obstacle[KIND] > HIT:
        return
    for index in range(FENCE_BALLS - 1, 0, -1):
        copy(fence.balls[index - 1], fence.balls[index])
    ball = fence.balls[0]
    ball[RADIUS] = obstacle[RADIUS]
    for axis in range(LEAST_C):
        speed = obstacle[VELOCITY + axis] if obstacle[KIND] == BALL else 0.0
        ball[axis], ball[VELOCITY + axis] = obstacle[axis] + start * speed, speed * wanted.period
