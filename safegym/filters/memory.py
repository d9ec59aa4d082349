"""What a control loop remembers between two calls of the filter, as one row of numbers.

The row holds the watch's box and the last control to arrive; then the lagging actuators' states; then the controls
under way, the oldest first. For an exact plant it is empty.
"""

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.cbf.backups import Model, Rollouts, rows_under
from safegym.codegen.jit import call, copy, inlined, inner
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.filters import watch
from safegym.systems.plant import constraint, hold
from safegym.systems.sensitivity import growth
from safegym.systems.system import System


class Layout(Struct):
    breach: int
    """The column with the index of the state that left its bounds, or −1."""
    actuators: int
    queue: int
    """The columns at which these start."""
    delay: int
    lagging: Indices
    decay: Vector
    """What is left of each lagging actuator's gap to its control after a period."""
    watch: int
    watch_table: Matrix


def layout(system: System, dt: float) -> Layout:
    extended, errors, nx = system.extended, system.errors, len(system.states)
    breach, lagging = len(extended.states) + nx, np.array(system.lagging, np.int64)
    actuators = breach + 1 + len(system.controls)
    routine, table = 0, np.empty((1, 0))
    if system.uncertainty:
        routine, table = watch.routine(extended.equations), np.c_[growth(extended, dt), errors.noise].reshape(1, -1)
    decay = np.exp(-dt / errors.lags[lagging])
    return Layout(breach, actuators, actuators + len(lagging), errors.delay, lagging, decay, routine, table)


def _controls(system: System, name: str, given: ArrayLike | None, shape: tuple[int, ...]) -> Floats:
    controls = system.control_set
    values = controls.middle if given is None else np.asarray(given, float)
    if values.shape[-1:] != shape[-1:] or values.shape != shape[len(shape) - values.ndim :]:
        raise ValueError(f"{name} must have shape {shape[1:]}, or {shape} with one for each state; got {values.shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} is not finite: {values}")
    return np.broadcast_to(values.clip(controls.low, controls.high), shape)


def new_memory(
    system: System, rows: int, under_way: ArrayLike | None = None, actuators: ArrayLike | None = None
) -> Floats:
    """Rows that know nothing of the state. What is not given is at the middle of the control range."""
    count, delay = len(system.controls), system.errors.delay
    for name, given, needed in (("under_way", under_way, delay), ("actuators", actuators, system.errors.lags.any())):
        if given is not None and not needed:
            raise ValueError(
                f"{name} was given, but {system.name} declares no {'delay' if name == 'under_way' else 'lag'}"
            )
    if not system.uncertainty:
        return np.empty((rows, 0))
    box = np.r_[system.extend(system.region.rest), [watch.ANYWHERE] * len(system.states), -1, system.control_set.middle]
    felt = _controls(system, "actuators", actuators, (rows, count))[:, system.lagging]
    queue = _controls(system, "under_way", under_way, (rows, delay, count)).reshape(rows, delay * count)
    return np.ascontiguousarray(np.hstack([np.broadcast_to(box, (rows, len(box))), felt, queue]))


@inlined
def recall_actuators(plan: Layout, memory: Vector, state: Vector) -> None:
    for k in range(len(plan.lagging)):
        state[len(state) - len(plan.lagging) + k] = memory[plan.actuators + k]


@inner
def compare(model: Model, plan: Layout, memory: Matrix, work: Rollouts, rows: Indices, members: int) -> None:
    """Run the watch on the estimates in `work.starts`."""
    plant, size = model.cbfs[0].plant, work.x.shape[1]
    for row in rows:
        copy(memory[row, :size], work.x[row])
        copy(memory[row, plan.breach + 1 : plan.actuators], work.control[row])
        copy(work.starts[row * members], work.previous_x[row])
    hold(plant, work.x, work.control, plant.nominal, work.least, rows)
    call(plan.watch, rows, (memory, work.x, work.previous_x, plan.watch_table, plant.period))


@inner
def anticipate(
    model: Model, plan: Layout, memory: Matrix, work: Rollouts, chosen: Indices, members: int, least: Vector
) -> None:
    """Move `work.starts` on to when a new control would arrive, and write each member's least c on any way."""
    count = work.control.shape[1]
    for first in range(plan.queue, plan.queue + plan.delay * count, count):
        for index, cbf in enumerate(model.cbfs):
            rows = rows_under(model, work, chosen, members, index)
            for row in rows:
                copy(memory[row // members, first : first + count], work.control[row])
            if first == plan.queue:
                constraint(cbf.plant, work.starts, work.control, least, rows)
            hold(cbf.plant, work.starts, work.control, cbf.plant.nominal, work.least, rows)
            for row in rows:
                least[row] = min(least[row], work.least[row])


@inlined
def remember(plan: Layout, memory: Vector, control: Vector) -> None:
    """Send the control on its way, and let the oldest one arrive."""
    count, arrived = len(control), memory[plan.breach + 1 : plan.actuators]
    copy(memory[plan.queue : plan.queue + count] if plan.delay else control, arrived)
    if plan.delay:
        copy(memory[plan.queue + count :], memory[plan.queue :])
        copy(control, memory[len(memory) - count :])
    for k, j in enumerate(plan.lagging):
        memory[plan.actuators + k] = arrived[j] + plan.decay[k] * (memory[plan.actuators + k] - arrived[j])
