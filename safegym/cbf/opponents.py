"""The opponent of a backup policy, as machine code: the plant's errors at their worst, and an estimate that flatters.

It goes by a costate, the direction in which a rollout's least c rises. A small network gives that for a learned backup,
and V's own gradient for any other. The backup sees the state moved along the costate by the whole of its noise.
"""

import functools
from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import sines
from safegym.cbf.frozen import Policy
from safegym.cbf.sines import Network, Signals
from safegym.codegen import executors, routines
from safegym.codegen.emitter import Value
from safegym.codegen.jit import call, inlined
from safegym.codegen.programs import Program
from safegym.codegen.routines import SharedTable, Table
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.codegen.tape import Tape
from safegym.systems import game
from safegym.systems.equations import Equations
from safegym.systems.sensitivity import prediction_error
from safegym.systems.system import System


class Opponent(Struct):
    networks: tuple[Network, ...]
    """From the backup's features to the costate in those features, if it is learned."""
    pull_back: int
    choose: int
    displace: int


class Moves(Struct):
    """The memory of an opponent, with a row for each state."""

    costate: Matrix
    shift: Matrix
    """The estimate less the true state."""
    signals: Signals


def bounds(system: System, dt: float, allowance: float) -> Floats:
    """One row: the low ends of w, its high ends, and the noise; all wider by the share `allowance`."""
    return np.r_[*system.errors.widened(allowance), (1 + allowance) * prediction_error(system, dt)][None]


def whims(system: System, count: int, rng: np.random.Generator) -> Floats:
    """Random costates, under which the errors are steady."""
    return rng.standard_normal((count, len(system.states))) / (system.region.high - system.region.low)


def with_benefit_of_doubt(system: System, dt: float) -> Floats:
    """Bounds under which a rollout starts from the best state that the estimate allows, not from the worst."""
    return np.r_[*system.errors.widened(0.0), -prediction_error(system, dt)][None]


@functools.lru_cache(maxsize=64)
def _pull_back(inputs: Program) -> int:
    text = inputs.source("features")

    def pull_back(plain: Any, states: Table, slopes: Table, costate: Table) -> None:
        x = (tape := Tape(plain)).watch(states.read(inputs.states))
        features = executors.run(text, tape.functions).features(x)
        costate.write(*tape.pull_back(features, slopes.read(len(features)), x))

    return routines.address("pull_back" + text, lambda: ("", pull_back))


@functools.lru_cache(maxsize=64)
def _routines(equations: Equations) -> tuple[int, int]:
    text, nx, nw = game.source(equations), len(equations.x), len(equations.w)

    def choose(
        plant: Any, states: Table, controls: Table, costates: Table, given: SharedTable, errors: Table, shift: Table
    ) -> None:
        x, u, costate = states.read(nx), controls.read(len(equations.u)), costates.read(nx)
        errors.write(*game.worst(plant, given.take(nw), given.take(nw), x, u, costate))
        shift.write(*(plant.select(slope, noise, -noise) for slope, noise in zip(costate, given.take(nx), strict=True)))

    def displace(plant: Any, states: Table, shift: Table, out: Table, c: Table, sign: Value) -> None:
        moved = plant.wrap(plant.saturate(plant.shift(states.read(nx), shift.read(nx), sign)))
        out.write(*moved)
        c.write(plant.constraint(moved))

    return (
        routines.address("choose" + text, lambda: (text, choose)),
        routines.address("displace" + text, lambda: (text, displace)),
    )


def compile_opponents(equations: Equations, policy: Policy | None) -> tuple[Opponent, ...]:
    """One, or none for a plant without errors and for a backup that is yet to meet any."""
    if not equations.errors.are_bounded or (policy and not policy.opponent):
        return ()
    networks = (sines.compile_network(policy.opponent),) if policy else ()
    return (Opponent(networks, _pull_back(policy.inputs) if policy else 0, *_routines(equations)),)


def new_moves(opponents: list[Opponent], policy_signals: Signals, costate: Floats) -> Moves:
    """The opponent's network reads the features that were sensed for the backup's."""
    networks = [network for opponent in opponents for network in opponent.networks]
    own = sines.new_signals(networks, len(costate)) if networks else policy_signals
    signals = Signals(policy_signals.features, own.outputs, own.seeds, own.slopes, own.work)
    return Moves(costate, np.zeros_like(costate), signals)


@inlined
def aim(opponent: Opponent, seen: Matrix, rows: Indices, moves: Moves) -> None:
    for network in opponent.networks:
        sines.run(network, moves.signals, rows, False)
        call(opponent.pull_back, rows, (seen, moves.signals.outputs, moves.costate))


@inlined
def choose(opponent: Opponent, given: Matrix, seen: Matrix, u: Matrix, rows: Indices, moves: Moves, w: Matrix) -> None:
    """Write the errors for the next period, and the shift of the estimate after it."""
    call(opponent.choose, rows, (seen, u, moves.costate, given, w, moves.shift))


@inlined
def displace(opponent: Opponent, x: Matrix, sign: float, rows: Indices, moves: Moves, out: Matrix, c: Vector) -> None:
    """From true states to their estimates, or with a negative sign the other way. Also write c there."""
    call(opponent.displace, rows, (x, moves.shift, out, c, sign))
