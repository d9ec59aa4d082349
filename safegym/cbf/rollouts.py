"""Follow a CBF's own policy from many starts: compiled on the CPU, in torch on a GPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.arrays import Floats, Rows, Singles
from safegym.cbf import compiled
from safegym.cbf.network import CBF
from safegym.cbf.policy import GOING, Policy, Walkers, advance, compile_policy, is_damped, new_walkers, place
from safegym.codegen import executors
from safegym.codegen.integrator import Stepping
from safegym.codegen.native import copy, kernel
from safegym.codegen.scalar import minimum
from safegym.codegen.threads import over_rows

MOST_CELLS = 2**22
"""The most rollout steps held in memory at once."""


@kernel
def _roll_rows(
    policy: Policy,
    walkers: Walkers,
    lowest: Floats,
    starts: Floats,
    floor: float,
    escape: float,
    marks: Rows,
    clearances: Singles,
    values: Singles,
    marked: Floats,
) -> None:
    going, least, value, mark = walkers.lists[GOING], walkers.least, walkers.at.value, 0
    place(policy, walkers, starts)
    copy(least, lowest)
    for step in range(clearances.shape[1]):
        if mark < len(marks) and step == marks[mark]:
            for row in range(len(starts)):
                copy(walkers.x[row], marked[row, mark])
            mark += 1
        count = 0
        for walker in going:
            if mark == len(marks) and value[walker] > lowest[walker] + escape:
                least[walker] = min(least[walker], value[walker])
            elif least[walker] > floor:
                going[count], count = walker, count + 1
        going = going[:count]
        advance(policy, policy.vertices, walkers, going)
        for walker in going:
            lowest[walker] = minimum(lowest[walker], least[walker])
            least[walker] = lowest[walker] if step == 0 else least[walker]
        for row in range(len(starts)):
            above = least[row] > floor
            clearances[row, step], values[row, step] = (least[row], value[row]) if above else (floor, floor)


class Rollouts(NamedTuple):
    clearances: Tensor
    """The least c in each period, with the start's in the first, (N, steps). From `floor` on, a row stays there."""
    values: Tensor
    """V at the end of each period, (N, steps), or `floor` as above."""
    states: Tensor
    """The states at the start of the marked periods, (N, marks, nx)."""


def roll_out(
    cbf: CBF,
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

    def roll(rows: slice) -> None:
        walkers, lowest = new_walkers(policy, *x[rows].shape), np.empty(len(x[rows]))
        _roll_rows(policy, walkers, lowest, x[rows], floor, escape, at, *(part[rows] for part in results))

    over_rows(roll, len(x), 16)
    return Rollouts(*(torch.from_numpy(part).to(starts.dtype) for part in results))


@torch.no_grad()
def roll_out_in_torch(
    cbf: CBF, x: Tensor, stepping: Stepping, steps: int, reserve: float, floor: float, marks: tuple[int, ...] = ()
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


def stays_safe(cbf: CBF, starts: Tensor, stepping: Stepping, horizon: float, reserve: float = 0.0) -> Tensor:
    """Whether c stays positive from each start under the CBF's own policy."""
    steps = max(1, round(horizon / stepping.period))
    parts = starts.split(max(1, MOST_CELLS // steps))
    return torch.cat([roll_out(cbf, part, stepping, steps, reserve, 0.0).clearances[:, -1] > 0 for part in parts])


def values(cbf: CBF, states: Tensor) -> Tensor:
    """V without gradients, by the fastest route for the device."""
    if states.device.type == "cpu":
        return torch.from_numpy(compiled.value(compiled.compile_cbf(cbf), states.double().contiguous().numpy())).float()
    with torch.no_grad():
        return torch.cat([cbf(part) for part in states.split(2**18)])
