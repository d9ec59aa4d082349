"""A CBF's own policy, the vertex that raises V fastest, and its rollouts: compiled on the CPU, in torch on a GPU."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safegym.cbf.compiled import Barrier, Singles, compile_cbf, evaluate, workspace
from safegym.systems import executors, native
from safegym.systems.integrator import Stepping
from safegym.systems.native import Floats, call, inner, kernel
from safegym.systems.scalar import minimum

if TYPE_CHECKING:
    from safegym.cbf.network import CBF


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


class Walker(NamedTuple):
    """The memory of one rollout."""

    work: Singles
    x: Floats
    gains: Floats
    """L_gV at x."""
    control: Floats
    """The control that led to x."""
    previous_x: Floats
    previous_gains: Floats


def is_damped(stepping: Stepping) -> bool:
    """The paper's policy, on Euler steps, is the plain best vertex; the filter's backup, on RK4 periods, is damped."""
    return stepping.method == "rk4"


def compile_policy(cbf: "CBF", stepping: Stepping, reserve: float) -> Policy:
    controls, hold = cbf.system.control_set, native.address(cbf.system.equations, stepping.method)
    vertices, center = controls.reduced_vertices(reserve), controls.vertices.mean(0)
    timing = float(stepping.period), stepping.substeps
    return Policy(compile_cbf(cbf), vertices, center, controls.is_box, is_damped(stepping), hold, *timing)


@kernel
def new_walker(policy: Policy, states: int) -> Walker:
    x, u = np.empty((2, states)), np.empty((3, len(policy.center)))
    return Walker(workspace(policy.barrier), x[0], u[0], u[1], x[1], u[2])


@inner
def best_vertex(vertices: Floats, is_box: bool, gains: Floats) -> int:
    """The index of the vertex that maximises gains·u."""
    best, highest = 0, -np.inf
    if is_box:
        # A box's vertices are listed in binary order.
        for gain in gains:
            best = 2 * best + (gain > 0)
        return best
    for index in range(len(vertices)):
        rate = 0.0
        for j in range(len(gains)):
            rate += vertices[index, j] * gains[j]
        if rate > highest:
            best, highest = index, rate
    return best


@inner
def copy(source: Floats, target: Floats) -> None:
    """Slice assignment would allocate, in case the two overlap."""
    for i in range(len(source)):
        target[i] = source[i]


@inner
def place(policy: Policy, walker: Walker, x: Floats) -> tuple[float, float, float]:
    """Put the walker at x, and return V, L_fV and c there."""
    copy(x, walker.x)
    return evaluate(policy.barrier, walker.work, walker.x, walker.gains)


@inner
def _damp(policy: Policy, walker: Walker) -> bool:
    """If the control carried the plant past the crest of V, scale it back to where V's slope is about zero."""
    overshot, before, after = False, 0.0, 0.0
    for j in range(len(walker.control)):
        push = walker.control[j] - policy.center[j]
        before, after = before + walker.previous_gains[j] * push, after + walker.gains[j] * push
        if policy.is_box:
            # A box's controls are independent, so each is scaled by its own slopes.
            if after < 0:
                walker.control[j], overshot = policy.center[j] + push * before / (before - after), True
            before, after = 0.0, 0.0
    if after < 0:
        for j in range(len(walker.control)):
            walker.control[j] += (walker.control[j] - policy.center[j]) * after / (before - after)
    return overshot or after < 0


@inner
def advance(policy: Policy, vertices: Floats, walker: Walker) -> tuple[float, float]:
    """Move the walker on by one period of the policy. Return the least c on the way, and V at the end.

    With strong actuators, whole periods of one vertex make the plant chatter, and what a rollout shows then hangs
    on rounding. The damped policy settles instead.
    """
    copy(vertices[best_vertex(vertices, policy.is_box, walker.gains)], walker.control)
    copy(walker.x, walker.previous_x)
    copy(walker.gains, walker.previous_gains)
    least = call(policy.hold, (walker.x, walker.control, policy.period, policy.substeps))
    value = evaluate(policy.barrier, walker.work, walker.x, walker.gains)[0]
    if policy.damped and _damp(policy, walker):
        copy(walker.previous_x, walker.x)
        least = call(policy.hold, (walker.x, walker.control, policy.period, policy.substeps))
        value = evaluate(policy.barrier, walker.work, walker.x, walker.gains)[0]
    return least, value


@kernel
def _roll_rows(
    policy: Policy,
    starts: Floats,
    floor: float,
    escape: float,
    marks: NDArray[np.int64],
    clearances: Singles,
    values: Singles,
    marked: Floats,
) -> None:
    walker = new_walker(policy, starts.shape[1])
    for row in range(len(starts)):
        value, _, least = place(policy, walker, starts[row])
        start, lowest, mark = least, least, 0
        for step in range(clearances.shape[1]):
            if mark < len(marks) and step == marks[mark]:
                copy(walker.x, marked[row, mark])
                mark += 1
            if mark == len(marks) and value > lowest + escape:
                least = min(least, value)
            elif least > floor:
                least, value = advance(policy, policy.vertices, walker)
                least = minimum(least, start) if step == 0 else least
                lowest = min(lowest, least)
            clearances[row, step], values[row, step] = (least, value) if least > floor else (floor, floor)


class Rollouts(NamedTuple):
    clearances: Tensor
    """The least c in each period, with the start's in the first, (N, steps). From `floor` on, a row stays there."""
    values: Tensor
    """V at the end of each period, (N, steps), or `floor` as above."""
    states: Tensor
    """The states at the start of the marked periods, (N, marks, nx)."""


def roll_out(
    cbf: "CBF",
    starts: Tensor,
    stepping: Stepping,
    steps: int,
    reserve: float,
    floor: float,
    marks: tuple[int, ...] = (),
    escape: float = np.inf,
) -> Rollouts:
    """Follow the CBF's policy from each start, until c falls to `floor`.

    To save time, a rollout past its last mark may also stop once V is `escape` above the least c so far; V then
    stands for the rest.
    """
    if starts.device.type != "cpu":
        return roll_out_in_torch(cbf, starts, stepping, steps, reserve, floor, marks)
    policy, x, at = compile_policy(cbf, stepping, reserve), starts.double().contiguous().numpy(), np.array(marks, int)
    results = *np.empty((2, len(x), steps), np.float32), np.empty((len(x), len(marks), x.shape[1]))
    native.over_rows(
        lambda rows: _roll_rows(policy, x[rows], floor, escape, at, *(part[rows] for part in results)), len(x), 32
    )
    return Rollouts(*(torch.from_numpy(part).to(starts.dtype) for part in results))


@torch.no_grad()
def roll_out_in_torch(
    cbf: "CBF", x: Tensor, stepping: Stepping, steps: int, reserve: float, floor: float, marks: tuple[int, ...] = ()
) -> Rollouts:
    """`roll_out` for any device. It never waits for the device, so rows at the floor are carried along."""
    controls, hold = cbf.system.control_set, getattr(cbf.system.functions("torch"), f"hold_{stepping.method}")
    vertices, center = x.new_tensor(controls.reduced_vertices(reserve)), x.new_tensor(controls.vertices.mean(0))

    def held(control: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        components, least = hold(x.unbind(1), control.unbind(1), stepping.period, stepping.substeps)
        end = executors.stack(components, least)
        value, _, gains = cbf.lie(end)
        return end, least, value, gains

    (clearances, values), marked = x.new_empty(2, len(x), steps), x.new_empty(len(x), len(marks), x.shape[1])
    start, gains = cbf.system.c(x), cbf.lie(x)[2]
    going = start > floor
    for step in range(steps):
        if step in marks:
            marked[:, marks.index(step)] = x
        push = vertices[(gains @ vertices.T).argmax(1)] - center
        before = gains * push
        end, least, value, gains = held(center + push)
        if is_damped(stepping):
            before, after = (part if controls.is_box else part.sum(1, keepdim=True) for part in (before, gains * push))
            end, least, value, gains = held(center + push * torch.where(after < 0, before / (before - after), 1.0))
        least = torch.minimum(least, start) if step == 0 else least
        x = torch.where(going[:, None], end, x)
        going = going & (least > floor)
        clearances[:, step], values[:, step] = torch.where(going, least, floor), torch.where(going, value, floor)
    return Rollouts(clearances, values, marked)
