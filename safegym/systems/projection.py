"""A control set as machine code: its extreme point along a direction, and its nearest member under inequalities."""

import numpy as np

from safegym.codegen.jit import copy, inlined, inner, kernel
from safegym.codegen.structs import Indices, Matrix, Struct, Vector

BOX, POLYTOPE, FINITE = range(3)
_TOLERANCE = 1e-9
"""In normalised controls."""
SLACK = 0.01
"""Conflicting inequalities all give way by one slack, which costs as much at this size as a whole unit of control."""


class Controls(Struct):
    kind: int
    limits: Matrix
    """The low and the high limit of each control."""
    vertices: Matrix
    center: Vector
    faces: Matrix
    """A polytope's rows (a, b), each for a·action + b ≥ 0."""


class Problem(Struct):
    """The memory of one QP. Its unknowns are the normalised controls, and then the slack."""

    inequalities: Matrix
    """The caller's rows (a, b), each for a·u + b ≥ 0 in physical units."""
    normals: Matrix
    offsets: Vector
    """``normals @ point + offsets ≥ 0``: the lower limits, the upper ones, the faces, and the caller's rows."""
    point: Vector
    active: Indices
    multipliers: Vector
    basis: Matrix
    triangle: Matrix
    """The active normals are ``triangle @ basis``, with an orthonormal basis."""
    ratios: Vector


def new_problem(controls: Controls, rows: int) -> Problem:
    count = len(controls.center)
    fixed = np.vstack([np.c_[np.eye(count), np.ones(count)], np.c_[-np.eye(count), np.ones(count)], controls.faces])
    table, size = np.vstack([fixed, np.zeros((rows, count + 1))]), count + 1
    return Problem(
        inequalities=np.zeros((rows, size)),
        normals=np.c_[table[:, :-1], np.zeros(len(table))],
        offsets=table[:, -1].copy(),
        point=np.zeros(size),
        active=np.zeros(size + 1, np.int64),
        multipliers=np.zeros(size + 1),
        basis=np.zeros((size + 1, size)),
        triangle=np.zeros((size + 1, size + 1)),
        ratios=np.zeros(size + 1),
    )


@inner
def dot(a: Vector, b: Vector) -> float:
    """Over the length of a."""
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inlined
def extreme_point(controls: Controls, direction: Vector) -> int:
    """The index of the vertex that maximises direction·u."""
    best, highest = 0, -np.inf
    if controls.kind == BOX:
        # A box's vertices are listed in binary order.
        for j in range(len(controls.center)):
            best = 2 * best + (direction[j] > 0)
        return best
    for index in range(len(controls.vertices)):
        reach = dot(controls.vertices[index], direction)
        if reach > highest:
            best, highest = index, reach
    return best


@inlined
def _orthogonalise(problem: Problem, place: int) -> None:
    """Split the active normal at `place` into its parts along the basis before it, and the next basis vector."""
    rest = problem.basis[place]
    copy(problem.normals[problem.active[place]], rest)
    for i in range(place):
        along = problem.triangle[place, i] = dot(problem.basis[i], rest)
        for j in range(len(rest)):
            rest[j] -= along * problem.basis[i, j]
    length = problem.triangle[place, place] = np.sqrt(dot(rest, rest))
    for j in range(len(rest)):
        rest[j] = rest[j] / length if length > _TOLERANCE else 0.0


@inner
def _solve(problem: Problem, rows: int) -> bool:
    """Move the point to the nearest that meets the first `rows` rows, and say whether there is one.

    This is Goldfarb and Idnani's dual active-set method (1983), for the identity as Hessian.
    """
    point, active, multipliers, ratios = problem.point, problem.active, problem.multipliers, problem.ratios
    count, factored, is_entering = 0, 0, False
    for _ in range(8 * (rows + len(point))):
        if not is_entering:
            worst = -_TOLERANCE
            for row in range(rows):
                value = dot(point, problem.normals[row]) + problem.offsets[row]
                if value < worst:
                    worst, active[count], multipliers[count], is_entering = value, row, 0.0, True
            if not is_entering:
                return True
        for place in range(factored, count + 1):
            _orthogonalise(problem, place)
        length, entering = problem.triangle[count, count], active[count]
        deficit = -dot(point, problem.normals[entering]) - problem.offsets[entering]
        # The entering row's multiplier grows until that row holds, or until an active one's falls to zero.
        step, leaving = deficit / length**2 if length > _TOLERANCE else np.inf, count
        for i in range(count - 1, -1, -1):
            ratios[i] = problem.triangle[count, i]
            for later in range(i + 1, count):
                ratios[i] -= problem.triangle[later, i] * ratios[later]
            ratios[i] /= problem.triangle[i, i]
            if ratios[i] > 0 and multipliers[i] / ratios[i] < step:
                step, leaving = multipliers[i] / ratios[i], i
        if not step < np.inf:
            return False
        for j in range(len(point)):
            point[j] += step * length * problem.basis[count, j]
        for i in range(count):
            multipliers[i] -= step * ratios[i]
        multipliers[count] += step
        if leaving == count:
            count, factored, is_entering = count + 1, count + 1, False
        else:
            for i in range(leaving, count):
                active[i], multipliers[i] = active[i + 1], multipliers[i + 1]
            count, factored = count - 1, leaving
    return False


@inlined
def _normalise(controls: Controls, problem: Problem, row: int, place: int) -> bool:
    """Enter one of the caller's rows. If no control meets it, ease it until one just does, and return False."""
    given, normal, limits = problem.inequalities[row], problem.normals[place], controls.limits
    count = len(controls.center)
    reach = dot(controls.vertices[extreme_point(controls, given)], given)
    offset = max(given[count], -reach)
    for j in range(count):
        normal[j] = given[j] * (limits[1, j] - limits[0, j]) / 2
        offset += given[j] * (limits[1, j] + limits[0, j]) / 2
    normal[count] = 0.0
    length = np.sqrt(dot(normal, normal))
    is_usable = 0 < length < np.inf and offset == offset
    for j in range(count):
        normal[j] = normal[j] / length if is_usable else 0.0
    problem.offsets[place] = offset / length if is_usable else 0.0
    return reach + given[count] >= 0


@inlined
def _to_actions(controls: Controls, control: Vector, point: Vector) -> None:
    low, high = controls.limits[0], controls.limits[1]
    for j in range(len(control)):
        point[j] = (2 * control[j] - low[j] - high[j]) / (high[j] - low[j])
    point[len(control)] = 0.0


@inlined
def _distance(controls: Controls, a: Vector, b: Vector) -> float:
    total = 0.0
    for j in range(len(a)):
        total += ((a[j] - b[j]) / (controls.limits[1, j] - controls.limits[0, j])) ** 2
    return total


@inlined
def _choose(controls: Controls, problem: Problem, first: int, last: int, control: Vector) -> bool:
    """Of a finite set, the nearest among the members that fall least short of the rows."""
    best, least, nearest = 0, np.inf, np.inf
    for index in range(len(controls.vertices)):
        choice, shortfall = controls.vertices[index], _TOLERANCE
        _to_actions(controls, choice, problem.point)
        for row in range(first, last):
            shortfall = max(shortfall, -dot(problem.point, problem.normals[row]) - problem.offsets[row])
        distance = _distance(controls, choice, control)
        if shortfall < least or (shortfall == least and distance < nearest):
            best, least, nearest = index, shortfall, distance
    copy(controls.vertices[best], control)
    return least == _TOLERANCE


@inner
def project(controls: Controls, problem: Problem, rows: int, control: Vector) -> bool:
    """Move a control to the nearest allowed one that meets the first `rows` inequalities, and say whether it does.

    Distances are between normalised controls. An allowed control that meets them keeps its exact value. Inequalities
    that conflict get slack; the limits never do.
    """
    limits, count, is_met, is_feasible = controls.limits, len(control), True, True
    for j in range(count):
        control[j] = min(max(control[j], limits[0, j]), limits[1, j])
    for row in range(rows):
        is_met &= dot(control, problem.inequalities[row]) + problem.inequalities[row, count] >= 0
    if is_met and controls.kind == BOX:
        return True
    first = 2 * count + len(controls.faces)
    for row in range(rows):
        is_feasible &= _normalise(controls, problem, row, first + row)
    if controls.kind == FINITE:
        return _choose(controls, problem, first, first + rows, control) and is_feasible
    _to_actions(controls, control, problem.point)
    for row in range(2 * count, first):
        is_met &= dot(problem.point, problem.normals[row]) + problem.offsets[row] >= -_TOLERANCE
    if is_met:
        return True
    for _ in range(2):
        if _solve(problem, first + rows):
            break
        is_feasible = False
        _to_actions(controls, control, problem.point)
        for row in range(first, first + rows):
            problem.normals[row, count] = SLACK
    for j in range(count):
        action, low, high = problem.point[j], limits[0, j], limits[1, j]
        within = (low + high + action * (high - low)) / 2
        control[j] = high if action > 1 - _TOLERANCE else within if action > _TOLERANCE - 1 else low
    return is_feasible


@kernel
def project_rows(controls: Controls, problem: Problem, wanted: Matrix) -> bool:
    """`project` each row in place under all of the problem's inequalities, and say whether every row meets them."""
    is_met = True
    for row in range(len(wanted)):
        is_met &= project(controls, problem, len(problem.inequalities), wanted[row])
    return is_met


@inner
def draw_in(controls: Controls, reserve: float, action: Vector) -> None:
    """Turn an action into a control that leaves a reserve: clip it, and draw it towards the centre of a polytope.

    Unlike `project` this takes no search, and a backup policy need only be some fixed law.
    """
    limits, center, count, share = controls.limits, controls.center, len(action), 1.0
    for j in range(count):
        action[j] = min(max(action[j], reserve - 1), 1 - reserve)
    for face in range(len(controls.faces)):
        here = at_center = controls.faces[face, count]
        for j in range(count):
            here += controls.faces[face, j] * action[j]
            at_center += (
                controls.faces[face, j] * (2 * center[j] - limits[0, j] - limits[1, j]) / (limits[1, j] - limits[0, j])
            )
        if here < reserve * at_center:
            share = min(share, (1 - reserve) * at_center / (at_center - here))
    for j in range(count):
        control = (limits[0, j] + limits[1, j] + action[j] * (limits[1, j] - limits[0, j])) / 2
        action[j] = min(max(control + (1 - share) * (center[j] - control), limits[0, j]), limits[1, j])


@inlined
def snap(controls: Controls, control: Vector) -> None:
    """Move a control to the nearest of a finite set's choices."""
    best, nearest = 0, np.inf
    for index in range(len(controls.vertices)):
        distance = _distance(controls, controls.vertices[index], control)
        if distance < nearest:
            best, nearest = index, distance
    copy(controls.vertices[best], control)


@inlined
def allow(controls: Controls, control: Vector) -> None:
    """Draw a control within the limits into the set, as a backup does its action."""
    if controls.kind == FINITE:
        snap(controls, control)
    elif controls.kind != BOX:
        for j in range(len(control)):
            low, high = controls.limits[0, j], controls.limits[1, j]
            control[j] = (2 * control[j] - low - high) / (high - low)
        draw_in(controls, 0.0, control)


@kernel
def draw_rows_in(controls: Controls, reserve: float, actions: Matrix) -> None:
    for row in range(len(actions)):
        draw_in(controls, reserve, actions[row])
