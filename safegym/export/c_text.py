"""The header and the example of a C library. A system's own words enter them only through `quoted`."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from safegym.codegen.targets import Target, host_cpu
from safegym.export import effort, entries
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterStatus
from safegym.systems.obstacles import CONE, LARGEST
from safegym.systems.scene import MAX_OBSTACLES
from safegym.systems.variables import Variable

_STATUSES = {
    "PASSED": (FilterStatus.PASSED, "The control is the one asked for."),
    "CORRECTED": (FilterStatus.CORRECTED, "The QP changed it, or it was clipped to the limits."),
    "BACKUP": (FilterStatus.BACKUP, "The check refused the QP's control, so a backup policy acts."),
    "UNSAFE": (FilterStatus.UNSAFE, "A best effort: no control passed the check, or the plant left its model."),
    "BAD_STATE": (entries.BAD_STATE, "x is null or not finite, or its quaternion is far from unit length."),
    "BAD_CONTROL": (entries.BAD_CONTROL, "A control is null or not finite."),
    "BAD_SCENE": (entries.BAD_SCENE, "The obstacles or the scan are not valid, or a body has no scene."),
    "BAD_MEMORY": (entries.BAD_MEMORY, "The memory is null, or was not reset at this address for this filter."),
}

_HEADER = """\
/*
$summary
 */
#ifndef SAFEGYM_FILTER_H
#define SAFEGYM_FILTER_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

$constants

enum {
$statuses
};

/* The bytes of memory that one control loop needs: SAFEGYM_MEMORY_SIZE. */
size_t safegym_memory_size(void);

/* Prepare the memory, which may have any alignment. It must then stay where it is, and serve one thread at a time.
 * Controls under way and lagging actuators start at the middle of the control range. */
void safegym_reset(void *memory);

/* Call this once in each period with the state's estimate x and the wanted control u, and send `control`, which may be
 * the same array as u. Returns a status. A negative one leaves `control` and the loop as they were. */
int safegym_filter(void *memory, const double *x, const double *u, double *control);

/* 1 if the filter can keep x safe, given the controls under way; 0 if not; negative for bad input. */
int safegym_admits(void *memory, const double *x);

/* V at x when a new control would arrive; with a body, the room to spare in the scene. NaN for bad input. */
double safegym_value(void *memory, const double *x);

/* The value that the last call of safegym_filter found, at no further cost. NaN before the first. */
double safegym_last_value(void *memory);

/* The name of the state that left its declared uncertainty at the last call of safegym_filter, or "".
 * Null for bad memory. */
const char *safegym_breach(void *memory);

/* Start afresh in memory that was reset before, as after a pause. `under_way` has the SAFEGYM_DELAY controls that are
 * still to arrive, the oldest first, and `actuators` has what each actuator now delivers. Either may be null, for the
 * middle of the range, and must be if the plant has no delay or no lag. Returns 0, or a negative status. */
int safegym_restart(void *memory, const double *under_way, const double *actuators);
$scenes
#ifdef __cplusplus
}
#endif

#endif
"""

_SCENES = f"""
/* A ball in the world's frame, expected to keep its velocity. In the plane, each third component is 0. Its numbers
 * must be less than {LARGEST:g} in size, and its radius not negative. */
typedef struct {{
    double position[3], radius, velocity[3];
    double kind; /* 0 for a ball. Other kinds tell what was seen. */
}} safegym_obstacle;

/* Initialises a row which says that nothing is missing within this distance. The robot can always stop within it. */
#define SAFEGYM_REACH(distance) {{{{-1, 0, 0}}, (distance), {{0, 0, 0}}, {CONE}}}

/* Give the scene for the calls that follow: 0 to {MAX_OBSTACLES} obstacles. They are not copied, but read at each call,
 * so keep the array alive, and update it as you like between calls. Returns 0, or a negative status. Until a valid
 * scene is given, after a reset or a bad one, every call fails with SAFEGYM_BAD_SCENE. */
int safegym_set_scene(void *memory, const safegym_obstacle *obstacles, size_t count);
"""

_SCANS = """
/* A planar lidar's pose in the world, and the fields of a ROS LaserScan. */
typedef struct {
    double x, y, yaw, angle_min, angle_increment, range_min, range_max;
} safegym_lidar;

/* Write a scan as at most beams + 1 obstacles, and return their number, or SAFEGYM_BAD_SCENE. A range of +inf is
 * clear, one of -inf is too close to measure, and NaN says nothing. The robot stays within what the scan shows. */
int safegym_from_scan(const safegym_lidar *lidar, const float *ranges, size_t beams, safegym_obstacle *obstacles);
"""

_EXAMPLE = """\
/* One period of a control loop. Build it with:
 *
 *     $command
 */
#include <stdio.h>

#include "safegym_filter.h"

static unsigned char memory[SAFEGYM_MEMORY_SIZE];

int main(void) {
    static const char *const statuses[] = {"PASSED", "CORRECTED", "BACKUP", "UNSAFE"};
    static const char *const names[] = SAFEGYM_CONTROL_NAMES;
    /* On a robot, these come from its estimator and its policy. */
    const double x[SAFEGYM_STATES] = $state;
    const double u[SAFEGYM_CONTROLS] = SAFEGYM_CONTROL_HIGH;
    double control[SAFEGYM_CONTROLS];
$obstacles
    safegym_reset(memory);
$set_scene    if (safegym_admits(memory, x) != 1) puts("the filter cannot promise to keep this state safe");

    int status = safegym_filter(memory, x, u, control);
    if (status < 0) {
        printf("bad input: %d\\n", status);
        return 1;
    }
    printf("%s, value %g\\n", statuses[status], safegym_last_value(memory));
    for (int j = 0; j < SAFEGYM_CONTROLS; j++) printf("%s: wanted %g, send %g\\n", names[j], u[j], control[j]);
    return 0;
}
"""


def quoted(text: str) -> str:
    """A string literal in ASCII that is also harmless within a comment: no trigraph, splice or delimiter survives."""
    risky = rb'[^ -~]|["\\?]|\*(?=/)|(?<=/)\*'
    escaped = re.sub(risky, lambda found: b"\\%03o" % found[0][0], str(text).encode(errors="backslashreplace"))
    return f'"{escaped.decode()}"'


def _braced(items: Iterable[Any]) -> str:
    return "{" + ", ".join(quoted(item) if isinstance(item, str) else repr(float(item)) for item in items) + "}"


def _filled(template: str, prefix: str, **parts: str) -> str:
    """In one pass, so that nothing within a part is taken for a name or a gap."""
    names = {"safegym_": f"{prefix}_", "SAFEGYM_": f"{prefix.upper()}_"}
    return re.sub(r"safegym_|SAFEGYM_|\$(\w+)", lambda found: names.get(found[0]) or parts[found[1]], template)


def _table(array: str, variables: Sequence[Variable]) -> list[str]:
    rows = [(f"{array}[{i}]", quoted(one.name), quoted(one.unit)) for i, one in enumerate(variables)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
    return [f"    {row}  {one.low:g} to {one.high:g}" for row, one in zip(cells, variables, strict=True)]


def _summary(safety: SafetyFilter, target: Target, cost: effort.Effort) -> str:
    system, controls = safety.system, safety.system.control_set
    limits = "limit" if controls.is_box else "limit, though not every control within the limits is allowed"
    check = "It checks each control by a rollout." if safety.verify else "It is the plain QP, which promises nothing."
    work = (
        f"The checks of one call simulate at most {cost.periods} control periods"
        + ", and compare each with every obstacle" * bool(system.body)
        + f". The slowest of {effort.SAMPLES} calls at states from the whole domain"
        + f", among {cost.obstacles} obstacles," * bool(system.body)
        + f" took {1e3 * cost.seconds:.2g} ms. That was from Python, on the machine that wrote this file "
        f"({host_cpu()}), so measure it again on the robot."
    )
    linking = (
        f"The object file is for {target.triple} ({', '.join(target.cpus)}). It needs libm alone, allocates nothing "
        "and has no mutable globals, so threads with memory of their own may call it at once."
    )
    lines = [
        f"A safety filter for {quoted(system.name)}, written by safegym, for a control period of {safety.dt:g} s.",
        check,
        "",
        "The states, with their units and their domain:",
        *_table("x", system.states),
        f"The controls, with their units and each one's {limits}:",
        *_table("u", system.controls),
        "",
        *textwrap.wrap(work, 117),
        "",
        *textwrap.wrap(linking, 117, break_on_hyphens=False),
    ]
    return "\n".join(f" * {line}".rstrip() for line in lines)


def header(safety: SafetyFilter, prefix: str, target: Target, memory_size: int, cost: effort.Effort) -> str:
    system, size = safety.system, len(safety.system.region.position) if safety.system.body else 0
    constants = {
        "STATES": len(system.states),
        "CONTROLS": len(system.controls),
        "PERIOD": f"{float(safety.dt)!r} /* seconds */",
        "DELAY": f"{system.errors.delay} /* periods */",
        "BODY": f"{size} /* its dimensions; 0 if the system takes no scene */",
        "MEMORY_SIZE": memory_size,
        "MOST_PERIODS": cost.periods,
    }
    for kind, variables in (("STATE", system.states), ("CONTROL", system.controls)):
        for column, field in (("NAMES", "name"), ("UNITS", "unit"), ("LOW", "low"), ("HIGH", "high")):
            constants[f"{kind}_{column}"] = _braced(getattr(variable, field) for variable in variables)
    own = prefix.upper()
    statuses = (f"    /* {meaning} */\n    {own}_{name} = {int(code)}" for name, (code, meaning) in _STATUSES.items())
    return _filled(
        _HEADER,
        prefix,
        summary=_summary(safety, target, cost),
        constants="\n".join(f"#define {own}_{name} {value}" for name, value in constants.items()),
        statuses=",\n".join(statuses),
        scenes=_filled(_SCENES * bool(size) + _SCANS * (size == 2), prefix),
    )


def example(safety: SafetyFilter, prefix: str, target: Target) -> str:
    system = safety.system
    states = np.vstack([system.region.rest, system.region.spread(effort.SAMPLES)])
    state, obstacles, set_scene = states[safety.admits(states).argmax()], "", ""
    if system.body:
        centre = np.zeros(3)
        centre[: len(system.region.position)] = state[system.region.position]
        centre[0] += 4 * system.body.radius
        ball = f"{{{_braced(centre)}, {system.body.radius!r}, {{0, 0, 0}}, 0}}"
        obstacles = f"    const {prefix}_obstacle obstacles[] = {{{ball}}};\n"
        set_scene = f"    {prefix}_set_scene(memory, obstacles, 1);\n"
    return _filled(
        _EXAMPLE,
        prefix,
        command=build_command(prefix, target),
        state=_braced(state),
        obstacles=obstacles,
        set_scene=set_scene,
    )


def build_command(prefix: str, target: Target) -> str:
    return f"{target.compiler} {prefix}_example.c {prefix}_filter.o -lm -o {prefix}_example"
