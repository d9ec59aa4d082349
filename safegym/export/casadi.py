"""A system and a CBF as CasADi functions. This module needs the `casadi` extra.

Each function takes numbers, SX or MX, as column vectors, and has derivatives of any order. x is the extended state:
the declared states, and then one for each lagging actuator.
"""

from dataclasses import dataclass
from typing import Any

from safegym.cbf import inputs
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.storage import CBFSource, load_all
from safegym.codegen import executors, integrator
from safegym.systems.system import System

try:
    import casadi
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"export to CasADi needs safegym's casadi extra ({error}): in its clone, pip install '.[casadi]'"
    ) from None


@dataclass(frozen=True)
class CasadiSystem:
    """The nominal model: uncertain parameters have their own values, and there is no disturbance or delay."""

    f: casadi.Function
    """x to the drift, (nx)."""
    g: casadi.Function
    """x to the input matrix, (nx, nu)."""
    rate: casadi.Function
    """x and u to ẋ."""
    constraint: casadi.Function
    """x to c, which is positive where x is safe."""
    step: casadi.Function
    """x and u to the state `dt` seconds on, integrated, saturated and wrapped as in the env. u is not clipped."""
    dt: float
    states: tuple[str, ...]
    """The names of x's components."""


@dataclass(frozen=True)
class CasadiCBF:
    """The learned V alone, with no rollout check: keep `SafetyFilter` behind a controller that uses it."""

    value: casadi.Function
    """x to V, whose safe set is {V > 0}."""
    lie: casadi.Function
    """x to V, L_fV and L_gV (1, nu), at the worst errors."""
    states: tuple[str, ...]
    """The names of x's components."""


def _function(name: str, arguments: dict[str, Any], **results: Any) -> casadi.Function:
    dense = [casadi.densify(result) for result in results.values()]
    return casadi.Function(name, list(arguments.values()), dense, list(arguments), list(results))


def _column(components: Any) -> casadi.SX:
    return casadi.SX(casadi.vertcat(*components))


def from_system(system: System, dt: float | None = None) -> CasadiSystem:
    """The system's equations, and its step over `dt` seconds; by default its usual period."""
    if not isinstance(system, System):
        raise TypeError(f'system must be a System instance, such as make_system("DubinsCar"); got {system!r}')
    system = system.extended
    plant, stepping = system.functions("casadi"), system.stepping(dt)
    state, control = casadi.SX.sym("x", len(system.states)), casadi.SX.sym("u", len(system.controls))
    x, u, both = casadi.vertsplit(state), casadi.vertsplit(control), {"x": state, "u": control}
    return CasadiSystem(
        f=_function("f", {"x": state}, f=_column(plant.drift(x))),
        g=_function("g", {"x": state}, g=_column(plant.gains(x)).reshape((len(u), len(x))).T),
        rate=_function("rate", both, rate=_column(plant.rate(x, u))),
        constraint=_function("constraint", {"x": state}, c=plant.constraint(x)),
        step=_function("step", both, x_next=_column(integrator.hold(plant, stepping, x, u)[0])),
        dt=stepping.period,
        states=tuple(system.region.names),
    )


def _residual(cbf: FrozenCBF, features: casadi.MX) -> casadi.MX:
    """r. As MX, a layer is one matrix product rather than a node for each weight."""
    activation = features
    for layer in cbf.layers:
        phase = casadi.mtimes(casadi.DM(layer.weight.astype(float)), activation) + casadi.DM(layer.bias.astype(float))
        activation = casadi.sin(phase)
    return cbf.scale / cbf.beta * cbf.system.functions("casadi").logaddexp(cbf.beta * phase, 0.0)


def _around_network(cbf: FrozenCBF) -> tuple[casadi.Function, casadi.Function]:
    """x to the features and c; and x and ∂r/∂features to L_fV and L_gV."""
    system = cbf.system.extended
    state, slope = casadi.SX.sym("x", len(system.states)), casadi.SX.sym("slope", len(cbf.inputs.results))
    x = casadi.vertsplit(state)
    features = executors.load(cbf.inputs.source("features"), "casadi").features(x)
    functions = executors.load(inputs.lie_source(system.equations, cbf.inputs), "casadi")
    rates = _column(inputs.lie(functions, x, casadi.vertsplit(slope))[0])
    return (
        _function("features", {"x": state}, features=_column(features), c=system.functions("casadi").constraint(x)),
        _function("rates", {"x": state, "slope": slope}, LfV=rates[0], LgV=rates[1:].T),
    )


def from_cbf(cbf: CBFSource) -> CasadiCBF:
    """V and its Lie derivatives, for a CBF, a built-in system's name or a file."""
    frozen = load_all([cbf], None)[0].frozen()
    if frozen.formula:
        raise TypeError("a hand-written barrier has no network to export; write its h with CasADi's own symbols")
    names, (before, after) = tuple(frozen.system.extended.region.names), _around_network(frozen)
    x, seen = casadi.MX.sym("x", len(names)), casadi.MX.sym("features", len(frozen.inputs.results))
    r = _residual(frozen, seen)
    sloped = _function("residual", {"features": seen}, r=r, slope=casadi.gradient(r, seen))
    features, c = before(x)
    residual, slope = sloped(features)
    drift, gains = after(x, slope)
    return CasadiCBF(
        value=_function("value", {"x": x}, V=c - _residual(frozen, features)),
        lie=_function("lie", {"x": x}, V=c - residual, LfV=drift, LgV=gains),
        states=names,
    )
