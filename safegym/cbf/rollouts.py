"""Follow the paper's policy, the vertex that raises V fastest, from many starts: compiled, or in torch on a GPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.cbf import barriers
from safegym.cbf.backups import LIE, LOWEST, Backup, Certificate, Model, Rollouts, advance, new_rollouts, update
from safegym.cbf.network import CBF
from safegym.codegen import executors, integrator
from safegym.codegen.integrator import Stepping
from safegym.codegen.jit import copy, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, SingleMatrix, Vector
from safegym.codegen.threads import over_rows
from safegym.systems.plant import compile_plant

MOST_CELLS = 2**22
"""The most rollout steps held in memory at once."""


@kernel
def _roll_rows(
    model: Model,
    backup: Backup,
    work: Rollouts,
    going: Indices,
    lowest: Vector,
    starts: Matrix,
    floor: float,
    escape: float,
    marks: Indices,
    clearances: SingleMatrix,
    values: SingleMatrix,
    marked: Cube,
) -> None:
    least, value, mark = work.least, work.at.value, 0
    for row in going:
        copy(starts[row], work.x[row])
    update(model, work, going, 1, False, LIE)
    copy(work.at.c, least)
    copy(work.at.c, lowest)
    for step in range(clearances.shape[1]):
        if mark < len(marks) and step == marks[mark]:
            for row in range(len(starts)):
                copy(work.x[row], marked[row, mark])
            mark += 1
        count = 0
        for row in going:
            if mark == len(marks) and value[row] > lowest[row] + escape:
                least[row] = min(least[row], value[row])
            elif least[row] > floor:
                going[count], count = row, count + 1
        going = going[:count]
        advance(model, backup, work, going, 1)
        for row in going:
            lowest[row] = lowest[row] if lowest[row] < least[row] else least[row]
            least[row] = lowest[row] if step == 0 else least[row]
        for row in range(len(starts)):
            above = least[row] > floor
            clearances[row, step], values[row, step] = (least[row], value[row]) if above else (floor, floor)


class Trajectories(NamedTuple):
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
) -> Trajectories:
    """Follow the CBF's policy from each start, until c falls to `floor`.

    To save time, a rollout past its last mark may also stop once V is `escape` above the least c so far; V then
    stands for the rest.
    """
    if starts.device.type != "cpu":
        return roll_out_in_torch(cbf, starts, stepping, steps, reserve, floor, marks)
    plant = compile_plant(cbf.system.equations, stepping, -np.inf)
    model = Model(cbf.system.control_set.compiled, (Certificate(plant, barriers.compile_barrier(cbf), (), np.inf),))
    backup = Backup(LOWEST, reserve, damped=False)
    x, at = starts.double().contiguous().numpy(), np.array(marks, np.int64)
    results = *np.empty((2, len(x), steps), np.float32), np.empty((len(x), len(marks), x.shape[1]))

    def roll(rows: slice) -> None:
        memory = new_rollouts(model, *x[rows].shape), np.arange(len(x[rows])), np.empty(len(x[rows]))
        _roll_rows(model, backup, *memory, x[rows], floor, escape, at, *(part[rows] for part in results))

    over_rows(roll, len(x), 32)
    return Trajectories(*(torch.from_numpy(part).to(starts.dtype) for part in results))


@torch.no_grad()
def roll_out_in_torch(
    cbf: CBF, x: Tensor, stepping: Stepping, steps: int, reserve: float, floor: float, marks: tuple[int, ...] = ()
) -> Trajectories:
    """`roll_out` for any device. It never waits for the device, so rows at the floor are carried along."""
    controls, plant = cbf.system.control_set, cbf.system.functions("torch")
    vertices = x.new_tensor(controls.reduced_vertices(reserve))
    (clearances, values), marked = x.new_empty(2, len(x), steps), x.new_empty(len(x), len(marks), x.shape[1])
    start, gains = cbf.system.c(x), cbf.lie(x)[2]
    going = start > floor
    for step in range(steps):
        if step in marks:
            marked[:, marks.index(step)] = x
        control = vertices[(gains @ vertices.T).argmax(1)]
        components, least = integrator.hold(plant, stepping, x.unbind(1), control.unbind(1))
        end = executors.stack(components, least)
        value, _, gains = cbf.lie(end)
        least = torch.minimum(least, start) if step == 0 else least
        x = torch.where(going[:, None], end, x)
        going = going & (least > floor)
        clearances[:, step], values[:, step] = torch.where(going, least, floor), torch.where(going, value, floor)
    return Trajectories(clearances, values, marked)


def stays_safe(cbf: CBF, starts: Tensor, stepping: Stepping, horizon: float, reserve: float = 0.0) -> Tensor:
    """Whether c stays positive from each start under the CBF's own policy."""
    steps = max(1, round(horizon / stepping.period))
    parts = starts.split(max(1, MOST_CELLS // steps))
    return torch.cat([roll_out(cbf, part, stepping, steps, reserve, 0.0).clearances[:, -1] > 0 for part in parts])


def values(cbf: CBF, states: Tensor) -> Tensor:
    """V without gradients, by the fastest route for the device."""
    if states.device.type == "cpu":
        return torch.from_numpy(
            barriers.value(barriers.compile_barrier(cbf), states.double().contiguous().numpy())
        ).float()
    with torch.no_grad():
        return torch.cat([cbf(part) for part in states.split(2**18)])
