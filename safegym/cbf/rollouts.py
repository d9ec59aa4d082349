"""Follow the paper's policy, the vertex that raises V fastest, from many starts: compiled, or in torch on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.arrays import Floats
from safegym.cbf import barriers, opponents
from safegym.cbf.backups import LIE, LOWEST, Backup, Certificate, Model, Rollouts, advance, begin, new_rollouts
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.network import CBF
from safegym.codegen import executors, integrator
from safegym.codegen.integrator import Stepping
from safegym.codegen.jit import copy, kernel
from safegym.codegen.structs import Cube, Indices, Matrix, SingleMatrix, Vector
from safegym.codegen.threads import idle, over_rows
from safegym.systems import game
from safegym.systems.plant import compile_plant
from safegym.systems.sensitivity import prediction_error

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
    marked: Cube,
) -> None:
    least, value, mark = work.least, work.at.value, 0
    for row in going:
        copy(starts[row], work.starts[row])
    begin(model, backup, work, going, 1, LIE)
    copy(work.at.c, least)
    copy(work.at.c, lowest)
    for step in range(clearances.shape[1]):
        if mark < len(marks) and step == marks[mark]:
            for row in range(len(starts)):
                copy(work.seen[row], marked[row, mark])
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
            clearances[row, step] = least[row] if least[row] > floor else floor


class Trajectories(NamedTuple):
    clearances: Tensor
    """The least c in each period, with the start's in the first, (N, steps). From `floor` on, a row stays there."""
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
    meanwhile: Callable[[], object] = idle,
) -> Trajectories:
    """Follow the CBF's policy from each start, until c falls to `floor`.

    To save time, a rollout past its last mark may also stop once V is `escape` above the least c so far; V then
    stands for the rest. `meanwhile` runs beside the rollouts, which do not see what it does to the weights.
    """
    system = cbf.system.extended
    starts = system.extend(starts)
    if starts.device.type != "cpu":
        queued = roll_out_in_torch(cbf, starts, stepping, steps, reserve, floor, marks)
        meanwhile()
        return queued
    plant, against = (
        compile_plant(system.equations, stepping, -np.inf),
        opponents.compile_opponents(system.equations, None),
    )
    barrier = barriers.compile_barrier(cbf)
    model = Model(system.control_set.compiled, (Certificate(plant, barrier, barrier, (), against, np.inf),))
    backup = Backup(LOWEST, reserve, False, opponents.bounds(system, cbf.tuning.dt, 0.0), np.empty((0, 0)))
    x, at = starts.double().contiguous().numpy(), np.array(marks, np.int64)
    results = np.empty((len(x), steps), np.float32), np.empty((len(x), len(marks), x.shape[1]))

    def roll(rows: slice) -> None:
        memory = new_rollouts(model, *x[rows].shape), np.arange(len(x[rows])), np.empty(len(x[rows]))
        _roll_rows(model, backup, *memory, x[rows], floor, escape, at, *(part[rows] for part in results))

    over_rows(roll, len(x), 8, meanwhile)
    return Trajectories(*(torch.from_numpy(part).to(starts.dtype) for part in results))


@torch.no_grad()
def roll_out_in_torch(
    cbf: CBF, x: Tensor, stepping: Stepping, steps: int, reserve: float, floor: float, marks: tuple[int, ...] = ()
) -> Trajectories:
    """`roll_out` for any device. It never waits for the device, so rows at the floor are carried along."""
    system = cbf.system.extended
    plant, vertices = (
        executors.load(game.source(system.equations), "torch"),
        x.new_tensor(system.control_set.reduced_vertices(reserve)),
    )
    low, high = system.errors.low.tolist(), system.errors.high.tolist()
    noise = x.new_tensor(prediction_error(system, cbf.tuning.dt))
    clearances, marked = x.new_empty(len(x), steps), x.new_empty(len(x), len(marks), x.shape[1])

    def displaced(states: Tensor, shift: Tensor) -> Tensor:
        return executors.stack(plant.wrap(plant.saturate((states + shift).unbind(1))), states[:, 0])

    seen, going = x, x.new_ones(len(x), dtype=torch.bool)
    for step in range(steps):
        if step in marks:
            marked[:, marks.index(step)] = seen
        gains, costate = cbf.guidance(seen)
        control, w = vertices[(gains @ vertices.T).argmax(1)].unbind(1), None
        if costate:
            w = game.worst(plant, low, high, seen.unbind(1), control, costate)
            shift = torch.where(torch.stack(list(costate), 1) > 0, noise, -noise)
            x = displaced(x, -shift) if step == 0 else x
        components, least = integrator.hold(plant, stepping, x.unbind(1), control, w)
        least = torch.minimum(least, system.c(x)) if step == 0 else least
        x = torch.where(going[:, None], executors.stack(components, least), x)
        seen, going = displaced(x, shift) if costate else x, going & (least > floor)
        clearances[:, step] = torch.where(going, least, floor)
    return Trajectories(clearances, marked)


def stays_safe(cbf: CBF, starts: Tensor, stepping: Stepping, horizon: float, reserve: float = 0.0) -> Tensor:
    """Whether c stays positive from each start under the CBF's own policy."""
    steps = max(1, round(horizon / stepping.period))
    parts = starts.split(max(1, MOST_CELLS // steps))
    return torch.cat([roll_out(cbf, part, stepping, steps, reserve, 0.0).clearances[:, -1] > 0 for part in parts])


def values(cbf: CBF | FrozenCBF, states: Tensor) -> Tensor:
    """V without gradients, by the fastest route for the device."""
    if states.device.type == "cpu" or isinstance(cbf, FrozenCBF):
        return torch.from_numpy(
            barriers.value(barriers.compile_barrier(cbf), cbf.system.extend(states).double().contiguous().numpy())
        ).float()
    with torch.no_grad():
        return torch.cat([cbf(part) for part in states.split(2**18)])


def as_states(cbf: CBF | FrozenCBF, x: Floats) -> Tensor:
    """In the type and on the device of the CBF's weights."""
    return next(cbf.parameters()).new_tensor(x) if isinstance(cbf, CBF) else torch.tensor(x, dtype=torch.float32)
