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
    is_box: bool
    hold: int
    period: float
    substeps: int


def compile_policy(cbf: "CBF", stepping: Stepping, reserve: float) -> Policy:
    controls, hold = cbf.system.control_set, native.address(cbf.system.equations, stepping.method)
    vertices = controls.reduced_vertices(reserve)
    return Policy(compile_cbf(cbf), vertices, controls.is_box, hold, float(stepping.period), stepping.substeps)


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
def follow(policy: Policy, x: Floats, gains: Floats) -> float:
    """Advance x by one period under the best vertex for `gains`, and return the least c on the way."""
    control = policy.vertices[best_vertex(policy.vertices, policy.is_box, gains)]
    return call(policy.hold, (x, control, policy.period, policy.substeps))


@inner
def copy(source: Floats, target: Floats) -> None:
    """Slice assignment would allocate, in case the two overlap."""
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def _roll_rows(
    policy: Policy,
    starts: Floats,
    floor: float,
    marks: NDArray[np.int64],
    clearances: Singles,
    values: Singles,
    marked: Floats,
) -> None:
    work, x, gains = workspace(policy.barrier), np.empty(starts.shape[1]), np.empty(policy.vertices.shape[1])
    for row in range(len(starts)):
        copy(starts[row], x)
        least, value, mark = np.inf, 0.0, 0
        for step in range(clearances.shape[1]):
            if mark < len(marks) and step == marks[mark]:
                copy(x, marked[row, mark])
                mark += 1
            if least > floor:
                value, _, c = evaluate(policy.barrier, work, x, gains)
                least = minimum(follow(policy, x, gains), c)
            clearances[row, step], values[row, step] = (least, value) if least > floor else (floor, floor)


class Rollouts(NamedTuple):
    clearances: Tensor
    """The least c in each period, its start included, (N, steps). From `floor` on, a row stays there."""
    values: Tensor
    """V at the start of each period, (N, steps), or `floor` as above."""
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
) -> Rollouts:
    """Follow the CBF's policy from each start, until c falls to `floor`."""
    if starts.device.type != "cpu":
        return roll_out_in_torch(cbf, starts, stepping, steps, reserve, floor, marks)
    policy, x, at = compile_policy(cbf, stepping, reserve), starts.double().contiguous().numpy(), np.array(marks, int)
    results = *np.empty((2, len(x), steps), np.float32), np.empty((len(x), len(marks), x.shape[1]))
    native.over_rows(lambda rows: _roll_rows(policy, x[rows], floor, at, *(part[rows] for part in results)), len(x), 32)
    return Rollouts(*(torch.from_numpy(part).to(starts.dtype) for part in results))


@torch.no_grad()
def roll_out_in_torch(
    cbf: "CBF", x: Tensor, stepping: Stepping, steps: int, reserve: float, floor: float, marks: tuple[int, ...] = ()
) -> Rollouts:
    """`roll_out` for any device. It never waits for the device, so rows at the floor are carried along."""
    vertices = x.new_tensor(cbf.system.control_set.reduced_vertices(reserve))
    hold = getattr(cbf.system.functions("torch"), f"hold_{stepping.method}")
    (clearances, values), marked = x.new_empty(2, len(x), steps), x.new_empty(len(x), len(marks), x.shape[1])
    going = torch.ones_like(x[:, 0], dtype=torch.bool)
    for step in range(steps):
        if step in marks:
            marked[:, marks.index(step)] = x
        value, _, gains = cbf.lie(x)
        control = vertices[(gains @ vertices.T).argmax(1)]
        end, least = hold(x.unbind(1), control.unbind(1), stepping.period, stepping.substeps)
        least = torch.minimum(least, cbf.system.c(x))
        x = torch.where(going[:, None], executors.stack(end, least), x)
        going = going & (least > floor)
        clearances[:, step], values[:, step] = torch.where(going, least, floor), torch.where(going, value, floor)
    return Rollouts(clearances, values, marked)
