"""The C library's functions, as kernels around the filter's own. Their pointers arrive as numbers."""

import math

import numpy as np

from safegym.codegen.jit import array_at, copy, inlined, inner, kernel
from safegym.codegen.objects import Entry
from safegym.codegen.structs import Cube, Indices, Matrix, Struct, Vector
from safegym.filters import avoidance, decision
from safegym.filters.avoidance import Course, Search, new_search
from safegym.filters.decision import UNSAFE, Filter, Workspace, new_workspace, propose
from safegym.filters.memory import new_memory
from safegym.filters.paths import LANES
from safegym.filters.safety import SafetyFilter
from safegym.systems import scans
from safegym.systems.obstacles import COLUMNS, CONE, KIND, LARGEST, NOTHING, RADIUS, VELOCITY
from safegym.systems.scene import MAX_OBSTACLES

BAD_STATE, BAD_CONTROL, BAD_SCENE, BAD_MEMORY = range(-1, -5, -1)
_ADDRESS, _COUNT = range(2)

_decide, _decide_in_scene = inner(decision.decide.function), inner(avoidance.decide_in_scene.function)
_find_fault = inner(scans.find_fault)


class Library(Struct):
    core: Filter
    courses: tuple[Course, ...]
    """One if the system has a body."""
    fresh: Vector
    """A loop's memory after a reset."""
    names: Indices
    """The bytes of "" and of each state's name, each padded with zeros to the same length."""


class Loop(Struct):
    work: Workspace
    searches: tuple[Search, ...]
    memory: Matrix
    spare_memory: Matrix
    """For a question, which must leave the loop as it was."""
    state: Cube
    wanted: Matrix
    control: Matrix
    nothing: Matrix
    outcome: Matrix
    last_value: Vector
    scene: Indices
    """Where the caller's obstacles are, and their number; −1 until they are given."""


def structs(safety: SafetyFilter, rollouts: int) -> tuple[Library, Loop]:
    """With memory for so many rollouts in step, or as many as a body's paths need."""
    system, core, courses = safety.system, safety._core, (safety._course,) if safety._course else ()
    memory, controls = new_memory(system, 1), len(system.controls)
    names = [b"", *(name.encode() for name in system.region.names)]
    padded = np.array(names, f"S{8 * (max(map(len, names)) // 8 + 1)}")
    return Library(core, courses, memory[0].copy(), padded.view(np.int64)), Loop(
        work=new_workspace(core, LANES if courses else rollouts * len(safety.cbfs)),
        searches=tuple(new_search(course, len(system.extended.states), controls) for course in courses),
        memory=memory,
        spare_memory=memory.copy(),
        state=np.zeros((1, 1, len(system.states))),
        wanted=np.zeros((1, controls)),
        control=np.zeros((1, controls)),
        nothing=np.zeros((1, 0)),
        outcome=np.zeros((1, 2)),
        last_value=np.full(1, np.nan),
        scene=np.array([0, -1], np.int64),
    )


@inner
def _are_below(values: Vector, limit: float) -> bool:
    are_below = True
    for value in values:
        are_below &= abs(value) < limit
    return are_below


@inner
def _is_scene(course: Course, obstacles: Matrix) -> bool:
    """Whether a `Scene` for this body could have these rows."""
    is_valid, is_solid = True, len(course.route.position) == 3
    for index in range(len(obstacles)):
        row, kind = obstacles[index], obstacles[index, KIND]
        for axis in range(3):
            is_valid &= (abs(row[axis]) < LARGEST) & (abs(row[VELOCITY + axis]) < LARGEST)
        is_valid &= (row[RADIUS] >= 0) & ((row[RADIUS] < LARGEST) | (kind == CONE))
        is_valid &= 0 <= kind <= NOTHING and kind == np.int32(kind)
        is_valid &= is_solid | ((row[2] == 0) & (row[VELOCITY + 2] == 0))
    return is_valid


@inlined
def _take_state(loop: Loop, x: int) -> None:
    copy(array_at(x, loop.state.shape[2], np.float64), loop.state[0, 0])


@inner
def _run(library: Library, loop: Loop, x: int, wanted: Matrix, control: Matrix) -> int:
    if not x:
        return BAD_STATE
    _take_state(loop, x)
    if len(library.courses):
        course, scenes = (
            library.courses[0],
            array_at(loop.scene[_ADDRESS], (1, loop.scene[_COUNT], COLUMNS), np.float64),
        )
        # The obstacles are the caller's, who may have changed them.
        if loop.scene[_COUNT] < 0 or not _is_scene(course, scenes[0]):
            return BAD_SCENE
        is_valid = _decide_in_scene(
            library.core,
            course,
            loop.work,
            loop.searches[0],
            loop.state,
            scenes,
            loop.memory,
            wanted,
            control,
            loop.outcome,
        )
    else:
        is_valid = _decide(library.core, loop.work, loop.state, loop.memory, wanted, control, loop.outcome)
    return int(loop.outcome[0, 0]) if is_valid else BAD_STATE


@kernel
def filter_control(library: Library, loop: Loop, x: int, u: int, control: int) -> int:
    count = loop.wanted.shape[1]
    if not u or not control or not _are_below(array_at(u, count, np.float64), np.inf):
        return BAD_CONTROL
    copy(array_at(u, count, np.float64), loop.wanted[0])
    status = _run(library, loop, x, loop.wanted, loop.control)
    if status >= 0:
        copy(loop.control[0], array_at(control, count, np.float64))
        loop.last_value[0] = loop.outcome[0, 1]
    return status


@kernel
def admits(library: Library, loop: Loop, x: int) -> int:
    status = _run(library, loop, x, loop.nothing, loop.nothing)
    return status if status < 0 else int(status != UNSAFE)


@kernel
def value(library: Library, loop: Loop, x: int) -> float:
    if len(library.courses) or not x:
        return loop.outcome[0, 1] if _run(library, loop, x, loop.nothing, loop.nothing) >= 0 else np.nan
    _take_state(loop, x)
    copy(loop.memory[0], loop.spare_memory[0])
    is_valid = propose(library.core, loop.work, loop.state, loop.spare_memory, loop.wanted, loop.control, loop.outcome)
    return loop.outcome[0, 1] if is_valid else np.nan


@kernel
def last_value(library: Library, loop: Loop) -> float:
    return loop.last_value[0]


@kernel
def breach(library: Library, loop: Loop) -> int:
    index = int(loop.memory[0, library.core.memory.breach]) if loop.memory.shape[1] else -1
    return int(library.names[(index + 1) * (len(library.names) // (loop.state.shape[2] + 1)) :].ctypes.data)


@kernel
def restart(library: Library, loop: Loop, under_way: int, actuators: int) -> int:
    layout, limits, memory = library.core.memory, library.core.check.model.controls.limits, loop.memory[0]
    count = limits.shape[1]
    queue = array_at(under_way, layout.delay * count if under_way else 0, np.float64)
    felt = array_at(actuators, count if actuators else 0, np.float64)
    is_unused = (under_way != 0 and layout.delay == 0) or (actuators != 0 and len(layout.lagging) == 0)
    if is_unused or not _are_below(queue, np.inf) or not _are_below(felt, np.inf):
        return BAD_CONTROL
    copy(library.fresh, memory)
    for j in range(count):
        for place in range(j, len(queue), count):
            memory[layout.queue + place] = min(max(queue[place], limits[0, j]), limits[1, j])
    for k, j in enumerate(layout.lagging[: len(felt)]):
        memory[layout.actuators + k] = min(max(felt[j], limits[0, j]), limits[1, j])
    return 0


@kernel
def set_scene(library: Library, loop: Loop, obstacles: int, count: int) -> int:
    is_valid = 0 <= count <= MAX_OBSTACLES and (obstacles != 0 or count == 0)
    is_valid = is_valid and _is_scene(library.courses[0], array_at(obstacles, (count, COLUMNS), np.float64))
    # After a bad scene, the one before it is out of date.
    loop.scene[_ADDRESS], loop.scene[_COUNT] = obstacles, count if is_valid else -1
    return 0 if is_valid else BAD_SCENE


@kernel
def from_scan(lidar: int, ranges: int, beams: int, obstacles: int) -> int:
    if not (lidar and ranges and obstacles and 0 < beams < MAX_OBSTACLES):
        return BAD_SCENE
    fields = array_at(lidar, scans.FIELDS, np.float64)
    fault = _find_fault(beams, fields[scans.ANGLE_INCREMENT], fields[scans.RANGE_MIN], fields[scans.RANGE_MAX])
    if fault or not _are_below(fields, LARGEST):
        return BAD_SCENE
    table = array_at(obstacles, (beams + 1, COLUMNS), np.float64)
    return scans.write(array_at(ranges, beams, np.float32), fields, table)


COMMON = (
    Entry("filter", filter_control, BAD_MEMORY),
    Entry("admits", admits, BAD_MEMORY),
    Entry("value", value, math.nan),
    Entry("last_value", last_value, math.nan),
    Entry("breach", breach, 0),
    Entry("restart", restart, BAD_MEMORY),
)
SET_SCENE, FROM_SCAN = Entry("set_scene", set_scene, BAD_MEMORY), Entry("from_scan", from_scan, BAD_SCENE)
