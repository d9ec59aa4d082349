"""A learned backup policy as machine code: a rest point's linear controller, and a network that corrects it.

The network's share fades to nothing as the state enters the terminal set, where the linear controller acts alone.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from safegym.cbf import sines
from safegym.cbf.frozen import Policy
from safegym.cbf.sines import Network, Signals
from safegym.codegen import routines
from safegym.codegen.emitter import Value
from safegym.codegen.jit import call, inlined, inner
from safegym.codegen.programs import Program
from safegym.codegen.routines import SharedTable, SingleTable, Table
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.systems.equations import Equations
from safegym.systems.projection import FINITE, Controls, draw_in, snap

C, DEPTH, DISTANCE, LINEAR = range(4)
"""What is sensed at a state: c; a depth, at least 1 in the terminal set; d; then the linear controller's actions."""
DEEPEST = 8.0
_LINEAR_LIMIT = 1.5
"""The linear controller's action is cut off here, so that the network can overrule it."""


class Law(Struct):
    network: Network
    routine: int
    """Writes the features, and what is sensed."""
    parameters: Matrix
    clearance: float
    """That of the terminal set; infinite if there is none."""
    can_rest: bool
    travel: float
    """See `Rest`."""


def source(equations: Equations, inputs: Program, chart: Program | None) -> str:
    return equations.plant_source + inputs.source("features") + (chart.source("chart") if chart else "")


def sensed(plant: SimpleNamespace, x: Any, controls: int, parameters: SharedTable, clearance: Any) -> list[Any]:
    c = plant.constraint(x)
    if not hasattr(plant, "chart"):
        return [c, 0.0, 0.0, *[0.0] * controls]
    z = plant.chart([*x, *parameters.take(len(x))])

    def times_z(first: int = 0) -> Any:
        return sum(part * weight for part, weight in zip(z[first:], parameters.take(len(z))[first:], strict=True))

    linear = [-times_z() + action for action in parameters.take(controls)]
    distance = plant.sqrt(sum(times_z(row) ** 2 for row in range(len(z))))
    # Where the clearance and d are both zero, any safe state is at full depth.
    needed = distance * parameters.take(1)[0] + clearance + 1e-300
    depth = plant.minimum(1 / plant.maximum(distance, 1 / DEEPEST), c / plant.maximum(needed, c / DEEPEST))
    return [c, depth, distance, *(plant.maximum(plant.minimum(a, _LINEAR_LIMIT), -_LINEAR_LIMIT) for a in linear)]


@functools.lru_cache(maxsize=64)
def _routine(equations: Equations, inputs: Program, chart: Program | None) -> int:
    def sense(
        plant: Any, states: Table, parameters: SharedTable, features: SingleTable, out: Table, clearance: Value
    ) -> None:
        x = states.read(inputs.states)
        features.write(*sines.padded_features(plant.features(x)))
        out.write(*sensed(plant, x, len(equations.u), parameters, clearance))

    text = source(equations, inputs, chart)
    return routines.address("sense" + text, lambda: (text, sense))


def compile_law(equations: Equations, policy: Policy, clearance: float) -> Law:
    rest, network = policy.rest, sines.compile_network(policy.layers)
    parts = (rest.state, rest.action, rest.gain, rest.shape, rest.drift) if rest else ((),)
    parameters = np.concatenate([np.ravel(part) for part in parts], dtype=float)[None]
    routine = _routine(equations, policy.inputs, rest and rest.chart)
    return Law(
        network,
        routine,
        parameters,
        clearance if policy.can_rest else math.inf,
        policy.can_rest,
        rest.travel if rest else 0.0,
    )


@inlined
def sense(law: Law, states: Matrix, rows: Indices, signals: Signals, out: Matrix) -> None:
    call(law.routine, rows, (states, law.parameters, signals.features, out, law.clearance))


@inlined
def network_share(depth: float) -> float:
    return min(max(1 - depth, 0.0), 1.0) if not math.isnan(depth) else 1.0


@inlined
def wanted_action(sensed: Vector, outputs: Vector, j: int) -> float:
    return sensed[LINEAR + j] + (0.0 if sensed[DEPTH] >= 1 else network_share(sensed[DEPTH]) * outputs[j])


@inner
def steer(
    controls: Controls, network: Network, reserve: float, signals: Signals, at: Matrix, rows: Indices, out: Matrix
) -> None:
    """Write the policy's control for the rows, given what was sensed there. A choice can leave no reserve."""
    is_needed = False
    for row in rows:
        is_needed |= not at[row, DEPTH] >= 1
    sines.run(network, signals, rows[: len(rows) if is_needed else 0], False)
    for row in rows:
        for j in range(out.shape[1]):
            out[row, j] = wanted_action(at[row], signals.outputs[row], j)
        draw_in(controls, reserve if at[row, DEPTH] < 1 and controls.kind != FINITE else 0.0, out[row])
        if controls.kind == FINITE:
            snap(controls, out[row])
