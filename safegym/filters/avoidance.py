"""The filter's decision among obstacles that are given at run time, as machine code.

A path that ends at rest, and clears a scene on its way, is safe in it for ever. So a control passes if some manoeuvre
follows it that does. No barrier could be learned for a scene that is unknown, so the room that the best manoeuvre has
to spare serves as one: its slopes in the control go into the QP.
"""

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.laws import DISTANCE, sense
from safegym.codegen.jit import copy, inlined, inner, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector
from safegym.filters.decision import BACKUP, CORRECTED, UNSAFE, Filter, Workspace, conclude, propose
from safegym.filters.gaps import NOTES, Margins, add_to_fence, clear_fence, raise_fence, spare
from safegym.filters.paths import LANES, LEAST_C, Paths, Route, most_steps, new_paths, trace
from safegym.systems.obstacles import BALL, KIND, VELOCITY
from safegym.systems.projection import dot, project

PLAN, LANE, ROOM, BINDING = range(4)
"""What is known of the plan that was last chosen."""
_REVISIONS, _NUDGE, _AIM = 3, 0.05, 0.1
"""A slope is measured over this share of a control's range, and a revision aims for this share of the gap to spare."""
_GROUP = LANES // 2
_STOP, _CLOSE_STOP, _RESUME, _COMPARE, _RESCUE, _PUSH, _RANK, _RANK_PUSHES, _LEAST_BAD = range(9)
"""The stages of a fallback. One that names no plans follows the best of the stage before it."""


class Course(Struct):
    route: Route
    stops: int
    coarse: int
    pushes: int
    """The plans are stops; from the first, escapes of a few lengths; from the second, of the others; then pushes."""
    escapes: int
    """They take turns among those plans."""
    leading: Margins
    admitting: Margins
    resuming: Margins
    rescuing: Margins
    comparing: Margins
    ranking: Margins
    """For a proposal; for the fallback; for that with a proposal's weaker backup; for a rescue that is no emergency;
    to find the plan with the most room; and to compare the plans that fail."""
    is_uncertain: bool
    patience: int
    """No further push is tried once a call has simulated this many periods."""


class Search(Struct):
    paths: Paths
    notes: Matrix
    start: Vector
    chosen: Vector
    control: Vector
    """The chosen plan's first."""
    fenced: Vector
    """For each escape, the period in which it met the fence."""
    spent: Indices
    """The periods of all plans that this call has tried."""


def new_search(course: Course, states: int, controls: int) -> Search:
    paths = new_paths(course.route, LANES, controls)
    notes, fenced = np.zeros((paths.points.shape[1], NOTES)), np.zeros(course.escapes)
    return Search(paths, notes, np.zeros(states), np.zeros(4), np.zeros(controls), fenced, np.zeros(1, np.int64))


@inlined
def _room(core: Filter, wanted: Margins, search: Search, lane: int, obstacles: Matrix) -> tuple[float, int]:
    paths = search.paths
    points, remaining = paths.points[lane, : paths.ends[lane] + 1], paths.remaining[lane]
    if np.isnan(remaining):
        return -np.inf, -1
    room, binding = spare(wanted, points, remaining, core.memory.delay * wanted.period, obstacles, search.notes)
    return (room, binding) if remaining < np.inf else (min(room, 0.0) - wanted.far / 4, binding)


@inner
def _escape(course: Course, plan: int) -> int:
    """Which escape a plan is, or −1."""
    return (plan - course.stops) % course.escapes if course.stops <= plan < course.pushes else -1


@inner
def _try(
    core: Filter,
    course: Course,
    work: Workspace,
    search: Search,
    obstacles: Matrix,
    wanted: Margins,
    first: int,
    last: int,
    held: Vector,
    is_hasty: bool,
) -> bool:
    """Follow some plans, after a period of any held control, and choose the best if it beats the one chosen so far.

    Stop at the first group in which one passes, unless they are only being ranked. In haste, a path is given up once it
    can no longer pass, or rank first. That changes only which of the failures is chosen.
    """
    paths, rollouts, chosen = search.paths, work.trials.rollouts, search.chosen
    for escape in range(len(search.fenced)):
        search.fenced[escape] = np.inf
    for group in range(first, last, _GROUP):
        if is_hasty and group >= course.pushes and search.spent[0] >= course.patience:
            break
        lanes = 0
        for plan in range(group, min(group + _GROUP, last)):
            # All lengths of an escape begin alike.
            if _escape(course, plan) < 0 or course.route.plans[plan, 0] < search.fenced[_escape(course, plan)]:
                paths.plan[lanes] = plan
                copy(search.start, rollouts.x[lanes])
                copy(held, paths.first[lanes])
                lanes += 1
        to_beat = chosen[ROOM] if chosen[PLAN] >= 0 else -np.inf
        raise_fence(wanted, -np.inf if not is_hasty else to_beat if wanted.hope else 0.0, paths.fence)
        trace(core.check.model, course.route, rollouts, paths, lanes, wanted.reserve, min(len(held), 1), 0)
        noted = -1
        for lane in range(lanes):
            plan, end = paths.plan[lane], paths.ends[lane]
            room, binding = _room(core, wanted, search, lane, obstacles)
            if room > chosen[ROOM] or chosen[PLAN] < 0:
                chosen[PLAN], chosen[LANE], chosen[ROOM], chosen[BINDING] = plan, lane, room, binding
                copy(paths.first[lane], search.control)
            if np.isnan(paths.remaining[lane]) and _escape(course, plan) >= 0 and end <= course.route.plans[plan, 0]:
                search.fenced[_escape(course, plan)] = end
            if binding >= 0 and binding != noted:
                add_to_fence(wanted, obstacles[binding], core.memory.delay * wanted.period, paths.fence)
                noted = binding
            search.spent[0] += end
        if chosen[ROOM] >= 0 and wanted.hope == 0:
            return True
    return False


@inlined
def _linearise(
    core: Filter, course: Course, work: Workspace, search: Search, obstacles: Matrix, u: Vector, row: Vector
) -> None:
    """Write the inequality that the chosen plan should have room, from its slopes at the control u."""
    paths, rollouts, limits = search.paths, work.trials.rollouts, core.check.model.controls.limits
    for j in range(len(u)):
        paths.plan[j], nudge = int(search.chosen[PLAN]), _NUDGE * (limits[1, j] - limits[0, j])
        copy(search.start, rollouts.x[j])
        copy(u, paths.first[j])
        paths.first[j, j] += nudge if u[j] + nudge <= limits[1, j] else -nudge
    trace(core.check.model, course.route, rollouts, paths, len(u), course.leading.reserve, 1, 0)
    for j in range(len(u)):
        row[j] = (_room(core, course.leading, search, j, obstacles)[0] - search.chosen[ROOM]) / (
            paths.first[j, j] - u[j]
        )
    row[len(u)] = search.chosen[ROOM] - _AIM * course.admitting.gap - dot(u, row)


@inlined
def _leads(
    core: Filter,
    course: Course,
    work: Workspace,
    search: Search,
    obstacles: Matrix,
    plans: int,
    wanted: Vector,
    control: Vector,
) -> bool:
    """Whether some plan follows the control, or else a revision of it."""
    chosen, first, last = search.chosen, 0, 1
    for attempt in range(2 + _REVISIONS):
        if attempt == 1:
            first, last = 1, plans
        elif attempt:
            _linearise(core, course, work, search, obstacles, control, work.problem.inequalities[attempt - 1])
            copy(wanted, control)
            project(core.check.model.controls, work.problem, attempt, control)
            first, last = int(chosen[PLAN]), int(chosen[PLAN]) + 1
        chosen[PLAN] = chosen[PLAN] if attempt == 1 else -1
        if _try(core, course, work, search, obstacles, course.leading, first, last, control, False):
            return True
    return False


@inlined
def _fall_back(
    core: Filter, course: Course, work: Workspace, search: Search, obstacles: Matrix, is_calm: bool, rescues: bool
) -> int:
    """Choose a plan to follow at once, and return the status."""
    stops, nothing, every = course.stops, search.control[:0], len(course.route.plans)
    for stage in range(_LEAST_BAD + 1 if rescues else _RESUME + 1):
        best = int(search.chosen[PLAN])
        wanted, first, last = course.rescuing, best, best + 1
        if stage == _STOP:
            wanted, first, last = course.admitting, 0, stops
        elif stage == _CLOSE_STOP:
            # Where nothing moves, a stop that is only a little too close is better than any escape.
            first, last = 0, stops if is_calm and rescues else 0
        elif stage == _RESUME:
            wanted, first, last = course.resuming, 0, course.pushes
        elif stage == _COMPARE:
            # Noise may let a worse plan pass than the one that the last check vouched for, so only the best will do.
            wanted, first, last = course.comparing, 0, course.pushes if course.is_uncertain else 0
        elif stage == _RESCUE and not course.is_uncertain:
            first, last = 0, course.coarse
        elif stage == _PUSH:
            first, last = course.pushes, every
        elif stage == _RANK:
            wanted, first, last = course.ranking, 0, course.coarse
        elif stage == _RANK_PUSHES:
            wanted, first, last = course.ranking, course.pushes, every
        search.chosen[PLAN] = best if stage == _RANK_PUSHES else -1
        if _try(core, course, work, search, obstacles, wanted, first, last, nothing, rescues and stage < _LEAST_BAD):
            return BACKUP
    return UNSAFE


@inlined
def _is_way_clear(course: Course, search: Search, now: Vector, obstacles: Matrix, delay: int) -> bool:
    """Whether the controls under way keep clear, along a straight line."""
    points = search.paths.points[0, : min(delay + 1, search.paths.points.shape[1])]
    for step in range(len(points)):
        points[step, LEAST_C] = np.inf
        for axis, i in enumerate(course.route.position):
            points[step, axis] = now[i] + (search.start[i] - now[i]) * step / (len(points) - 1)
    return spare(course.admitting, points, np.inf, 0.0, obstacles, search.notes)[0] >= 0


@inlined
def _is_doubtful(core: Filter, work: Workspace) -> bool:
    """Where V is negative, a pass may be a fluke, so the backup acts until it has the robot in hand."""
    rollouts = work.trials.rollouts
    if not work.room[0] > 0:
        return False
    sense(core.check.model.cbfs[0].laws[0], rollouts.starts, work.every[:1], rollouts.signals, rollouts.sensed)
    return not rollouts.sensed[0, DISTANCE] <= 1


@inlined
def _is_still(obstacles: Matrix) -> bool:
    is_still = True
    for row in range(len(obstacles)):
        for axis in range(VELOCITY, KIND if obstacles[row, KIND] == BALL else 0):
            is_still &= obstacles[row, axis] == 0
    return is_still


@kernel
def decide_in_scene(
    core: Filter,
    course: Course,
    work: Workspace,
    search: Search,
    states: Cube,
    scenes: Cube,
    memory: Matrix,
    wanted: Matrix,
    controls: Matrix,
    outcomes: Matrix,
) -> bool:
    """As `decide`, with a scene's table for all rows or for each. The value is the room to spare."""
    has_controls = wanted.shape[1] > 0
    for row in range(len(states)):
        rows, obstacles = slice(row, row + 1), scenes[row if len(scenes) > 1 else 0]
        if not propose(core, work, states[rows], memory[rows], wanted[rows], controls[rows], outcomes[rows]):
            return False
        copy(work.trials.rollouts.starts[0], search.start)
        clear_fence(search.paths.fence)
        search.spent[0] = 0
        is_calm, status = not course.is_uncertain and _is_still(obstacles), CORRECTED
        plans = course.stops if is_calm else course.coarse
        may_lead = has_controls and not _is_doubtful(core, work)
        if not (may_lead and _leads(core, course, work, search, obstacles, plans, wanted[row], controls[row])):
            status = _fall_back(core, course, work, search, obstacles, is_calm, has_controls)
            copy(search.control[: controls.shape[1]], controls[row])
        if not has_controls and memory.shape[1] and core.memory.delay:
            status = status if _is_way_clear(course, search, states[row, 0], obstacles, core.memory.delay) else UNSAFE
        outcomes[row, 0], outcomes[row, 1] = status, search.chosen[ROOM]
        conclude(core, work, 1, memory[rows], wanted[rows], controls[rows], outcomes[rows])
    return True


def most_periods(course: Course, controls: int) -> int:
    """The most periods of the plant that one call simulates."""
    steps, pushes = most_steps(course.route), len(course.route.plans) - course.pushes
    leading = course.coarse + _REVISIONS * (controls + 1)
    rescuing = course.pushes + 1 if course.is_uncertain else course.coarse
    falling_back = 2 * course.stops + course.pushes + rescuing + course.coarse + 1
    return (leading + falling_back) * steps + min(2 * pushes * steps, course.patience + _GROUP * steps)


def chosen_path(course: Course, search: Search) -> Floats:
    """After a call for one state: the body's positions under the control that it returned, and then under its plan."""
    lane = int(search.chosen[LANE])
    return search.paths.points[lane, : search.paths.ends[lane] + 1, : len(course.route.position)].copy()
