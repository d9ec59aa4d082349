"""A CBF's own policy, the vertex that raises V fastest, as machine code that moves many rollouts in step."""

from typing import NamedTuple

import numpy as np

from safegym.arrays import Flags, Floats, Rows
from safegym.cbf.compiled import Barrier, Readings, compile_cbf, evaluate, new_readings
from safegym.cbf.frozen import AnyCBF
from safegym.codegen import native
from safegym.codegen.integrator import Stepping
from safegym.codegen.native import call, copy, inner

EVERYONE, GOING, AGAIN, COUNTS = range(4)
"""The rows of `Walkers.lists`."""


class Policy(NamedTuple):
    """A barrier, the vertices to choose from, and how each is held."""

    barrier: Barrier
    vertices: Floats
    center: Floats
    is_box: bool
    damped: bool
    hold: int
    period: float
    substeps: int


class Walkers(NamedTuple):
    """The memory of some rollouts, with a row for each."""

    x: Floats
    at: Readings
    least: Floats
    """The least c on the way from `previous_x`."""
    control: Floats
    """The control that led to x."""
    previous_x: Floats
    previous_gains: Floats
    lists: Rows
    """All rows; and room for those still going, for those that take a period again, and for a count in each."""
    holds: Flags
    """Room for each rollout's verdict."""


def is_damped(stepping: Stepping) -> bool:
    """The paper's policy, on Euler steps, is the plain best vertex; the filter's backup, on RK4 periods, is damped."""
    return stepping.method == "rk4"


def compile_policy(cbf: AnyCBF, stepping: Stepping, reserve: float) -> Policy:
    controls, hold = cbf.system.control_set, native.address(cbf.system.equations, stepping.method)
    vertices, center = controls.reduced_vertices(reserve), controls.vertices.mean(0)
    timing = float(stepping.period), stepping.substeps
    return Policy(compile_cbf(cbf), vertices, center, controls.is_box, is_damped(stepping), hold, *timing)


def new_walkers(policy: Policy, count: int, states: int) -> Walkers:
    x, u = (count, states), (count, len(policy.center))
    lists, at = np.arange(count)[None].repeat(4, 0), new_readings(policy.barrier, *u)
    return Walkers(
        np.empty(x), at, np.empty(count), np.empty(u), np.empty(x), np.empty(u), lists, np.empty(count, bool)
    )


@inner
def best_vertex(vertices: Floats, is_box: bool, gains: Floats) -> int:
    """The index of the vertex that maximises gains·u."""
    best, highest = 0, -np.inf
    if is_box:
        # A box's vertices are listed in binary order.
        for j in range(len(gains)):
            best = 2 * best + (gains[j] > 0)
        return best
    for index in range(len(vertices)):
        rate = 0.0
        for j in range(len(gains)):
            rate += vertices[index, j] * gains[j]
        if rate > highest:
            best, highest = index, rate
    return best


@inner
def place(policy: Policy, walkers: Walkers, states: Floats) -> None:
    """Put the first walkers at the states, and take their readings."""
    for row in range(len(states)):
        copy(states[row], walkers.x[row])
    evaluate(policy.barrier, walkers.x, walkers.lists[EVERYONE][: len(states)], walkers.at)
    copy(walkers.at.c[: len(states)], walkers.least)


@inner
def hold(policy: Policy, x: Floats, control: Floats) -> float:
    """Move x on by one period of the control, and return the least c on the way."""
    return call(policy.hold, (x, control, policy.period, policy.substeps))


@inner
def _damp(policy: Policy, control: Floats, previous_gains: Floats, gains: Floats) -> bool:
    """If the control carried the plant past the crest of V, scale it back to where V's slope is about zero."""
    overshot, before, after = False, 0.0, 0.0
    for j in range(len(control)):
        push = control[j] - policy.center[j]
        before, after = before + previous_gains[j] * push, after + gains[j] * push
        if policy.is_box:
            # A box's controls are independent, so each is scaled by its own slopes.
            if after < 0:
                control[j], overshot = policy.center[j] + push * before / (before - after), True
            before, after = 0.0, 0.0
    if after < 0:
        for j in range(len(control)):
            control[j] += (control[j] - policy.center[j]) * after / (before - after)
    return overshot or after < 0


@inner
def advance(policy: Policy, vertices: Floats, walkers: Walkers, rows: Rows) -> None:
    """Move the walkers in `rows` on by one period of the policy.

    With strong actuators, whole periods of one vertex make the plant chatter, and what a rollout shows then hangs
    on rounding. The damped policy settles instead.
    """
    x, gains, control = walkers.x, walkers.at.gains, walkers.control
    for row in rows:
        copy(vertices[best_vertex(vertices, policy.is_box, gains[row])], control[row])
        copy(x[row], walkers.previous_x[row])
        copy(gains[row], walkers.previous_gains[row])
        walkers.least[row] = hold(policy, x[row], control[row])
    evaluate(policy.barrier, x, rows, walkers.at)
    again, count = walkers.lists[AGAIN], 0
    for row in rows:
        if policy.damped and _damp(policy, control[row], walkers.previous_gains[row], gains[row]):
            copy(walkers.previous_x[row], x[row])
            walkers.least[row] = hold(policy, x[row], control[row])
            again[count], count = row, count + 1
    if count:
        evaluate(policy.barrier, x, again[:count], walkers.at)
