"""A barrier as machine code: V and its Lie derivatives at many states."""

import functools
from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import formulas, sines
from safegym.cbf.formulas import Formula
from safegym.cbf.frozen import AnyCBF, Layer
from safegym.cbf.inputs import lie as lie_and_gradient
from safegym.cbf.inputs import lie_source
from safegym.cbf.sines import Network, Signals
from safegym.codegen import routines
from safegym.codegen.emitter import Value
from safegym.codegen.jit import call, copy, inner, kernel
from safegym.codegen.programs import Program
from safegym.codegen.routines import SharedTable, SingleTable, Table
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.codegen.threads import over_rows
from safegym.systems.equations import Equations

_CHUNK = 256
"""The rows whose signals stay in the processor's cache."""


class Barrier(Struct):
    """V = c − scale·softplus(network(features)), or a `Formula`. The routines hold all that is particular to it."""

    network: Network
    scale: float
    beta: float
    encode: int
    """Writes the features. It is 0 for a formula, whose network is never run."""
    finish: int
    """Writes V and c, given the network's output."""
    differentiate: int
    """Writes L_fV and L_gV in the worst case, given its slopes too."""
    table: Matrix
    """A formula's grid, as one row."""


class Evaluation(Struct):
    """V, c and the Lie derivatives, with a row for each state."""

    value: Vector
    c: Vector
    lie: Matrix
    """L_gV, and then L_fV."""
    costate: Matrix
    """V's gradient, if the plant has errors."""
    signals: Signals


@functools.lru_cache(maxsize=64)
def encoder(inputs: Program) -> int:
    """The routine from states to a network's features."""

    def encode(functions: Any, states: Table, features: SingleTable) -> None:
        features.write(*sines.padded_features(functions.features(states.read(inputs.states))))

    source = inputs.source("features")
    return routines.address(source, lambda: (source, encode))


@functools.lru_cache(maxsize=64)
def _routines(equations: Equations, inputs: Program) -> tuple[int, int]:
    def finish(
        plant: Any, states: Table, z: Table, value: Table, c: Table, scale: Value, beta: Value, _: SharedTable
    ) -> None:
        constraint = plant.constraint(states.read(inputs.states))
        value.write(constraint - scale * plant.logaddexp(beta * z.read(1)[0], 0.0) / beta)
        c.write(constraint)

    def differentiate(
        plant: Any,
        states: Table,
        z: Table,
        slopes: SingleTable,
        lie: Table,
        costate: Table,
        scale: Value,
        beta: Value,
        _: SharedTable,
    ) -> None:
        gain = scale / (1 + plant.exp(-beta * z.read(1)[0]))
        given = [gain * slope for slope in slopes.read(len(inputs.results))]
        (drift, *gains), gradient = lie_and_gradient(plant, states.read(inputs.states), given)
        costate.write(*gradient)
        lie.write(*gains, drift)

    plant, errors = equations.plant_source, equations.errors
    key = repr(
        (
            plant,
            inputs.source("features"),
            errors.described(),
            errors.are_bounded and np.ravel(equations.limits).tolist(),
        )
    )
    return (
        routines.address("finish" + plant, lambda: (plant, finish)),
        routines.address(key, lambda: (lie_source(equations, inputs), differentiate)),
    )


def _formula_routines(formula: Formula, size: int) -> tuple[int, int]:
    """They take the same arguments as a network's."""

    def finish(
        plant: Any, states: Table, z: Table, value: Table, c: Table, scale: Value, beta: Value, table: SharedTable
    ) -> None:
        x = states.read(size)
        value.write(formula.sloped(plant, x, table.pick)[0])
        c.write(plant.constraint(x))

    def differentiate(
        plant: Any,
        states: Table,
        z: Table,
        slopes: SingleTable,
        lie: Table,
        costate: Table,
        scale: Value,
        beta: Value,
        table: SharedTable,
    ) -> None:
        _, *gradient = formula.sloped(plant, x := states.read(size), table.pick)
        drift, *gains = formulas.lie(plant, x, gradient)
        costate.write(*gradient)
        lie.write(*gains, drift)

    return (
        routines.address("finish" + formula.key, lambda: (formula.source, finish)),
        routines.address("differentiate" + formula.key, lambda: (formula.source, differentiate)),
    )


def compile_barrier(source: AnyCBF) -> Barrier:
    """It takes states of the extended system."""
    cbf, table = source.frozen(), np.empty((1, 0))
    if formula := cbf.formula:
        layers: tuple[Layer, ...] = (Layer(np.zeros((1, 1), np.float32), np.zeros(1, np.float32)),) * 2
        addresses = 0, *_formula_routines(formula, cbf.inputs.states)
        table = formula.grid.values[None] if formula.grid else table
    else:
        layers, addresses = cbf.layers, (encoder(cbf.inputs), *_routines(cbf.system.extended.equations, cbf.inputs))
    return Barrier(sines.compile_network(layers), cbf.scale, cbf.beta, *addresses, table)


@inner
def evaluate(barrier: Barrier, states: Matrix, rows: Indices, out: Evaluation, with_lie: bool) -> None:
    signals, settings = out.signals, (barrier.scale, barrier.beta, barrier.table)
    if barrier.encode:
        call(barrier.encode, rows, (states, signals.features))
        sines.run(barrier.network, signals, rows, with_lie)
    call(barrier.finish, rows, (states, signals.outputs, out.value, out.c, *settings))
    if with_lie:
        call(barrier.differentiate, rows, (states, signals.outputs, signals.slopes, out.lie, out.costate, *settings))


def new_evaluation(networks: list[Network], rows: int, states: int, controls: int) -> Evaluation:
    tables = np.zeros((rows, controls + 1)), np.zeros((rows, states))
    return Evaluation(np.zeros(rows), np.zeros(rows), *tables, sines.new_signals(networks, rows))


@kernel
def evaluate_rows(barrier: Barrier, states: Matrix, every: Indices, work: Evaluation, out: Matrix) -> None:
    """Write V into the first column, and L_gV, L_fV and the gradient into any others."""
    for first in range(0, len(states), len(every)):
        count = min(len(every), len(states) - first)
        evaluate(barrier, states[first : first + count], every[:count], work, out.shape[1] > 1)
        for row in range(count):
            out[first + row, 0] = work.value[row]
            if out.shape[1] > 1:
                copy(work.lie[row], out[first + row, 1:])
                copy(work.costate[row], out[first + row, 1 + work.lie.shape[1] :])


def _table(barrier: Barrier, states: Floats, controls: int, columns: int) -> Floats:
    out, every = np.empty((len(states), columns)), np.arange(min(max(len(states), 1), _CHUNK))

    def fill(rows: slice) -> None:
        work = new_evaluation([barrier.network], len(every), states.shape[1], controls)
        evaluate_rows(barrier, states[rows], every, work, out[rows])

    over_rows(fill, len(states), 1024)
    return out


def lie(barrier: Barrier, states: Floats, controls: int) -> tuple[Floats, Floats, Floats]:
    """V (N,), L_fV (N,) and L_gV (N, controls) at C-ordered float64 states."""
    table = _table(barrier, states, controls, 2 + controls + states.shape[1])
    return table[:, 0], table[:, 1 + controls], table[:, 1 : 1 + controls]


def costate(barrier: Barrier, states: Floats, controls: int) -> Floats:
    """V's gradient (N, nx), for a plant with errors."""
    return _table(barrier, states, controls, 2 + controls + states.shape[1])[:, 2 + controls :]


def value(barrier: Barrier, states: Floats) -> Floats:
    return _table(barrier, states, 0, 1)[:, 0]
