"""A system's equations as SymPy expressions, and as the Python text that every executor runs."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy

from safegym import math
from safegym.codegen import executors
from safegym.codegen.executors import function_source
from safegym.codegen.tracing import as_expression, symbols, traced
from safegym.errors import unknown
from safegym.math import Scalar, primitives
from safegym.systems.variables import Named, State

if TYPE_CHECKING:
    from safegym.systems.system import System

PROBES = 4096


def significant(value: float) -> float:
    """The value to two digits: derived settings should be readable, and the same on every machine."""
    return float(f"{value:.2g}")


def scaled(state: State, value: Scalar) -> Scalar:
    return (value - (state.high + state.low) / 2) / ((state.high - state.low) / 2)


def _with_symbols(system: "System", parameters: dict[str, sympy.Symbol]) -> "System":
    """A stand-in for the system, for its `dynamics` alone, in which some parameters are symbols."""
    floats = [name for name, value in system.parameters.items() if isinstance(value, float)]
    for name in parameters.keys() - floats:
        raise ValueError(f"{system.name}: {unknown('float parameter', name, floats)}")
    stand_in = object.__new__(type(system))
    vars(stand_in).update(system.parameters | parameters, states=system.states, controls=system.controls)
    return stand_in


class Equations:
    """ẋ = f(x, w) + g(x, w)u and c(x), symbolically.

    w is what is given only at run time: the values of some `parameters`, then what is added to the rates of the
    `disturbed` states. For an exact plant it is empty.
    """

    def __init__(self, system: "System", parameters: Sequence[str] = (), disturbed: Sequence[str] = ()) -> None:
        self.states, self.name = system.states, type(system).__name__
        self.x, self.u = symbols("x", len(system.states)), symbols("u", len(system.controls))
        self.w = symbols("w", len(parameters) + len(disturbed))
        names = [state.name for state in system.states]
        self.region, self.quaternion = system.region, system.region.quaternion
        x, u = Named(system.states, self.x), Named(system.controls, self.u)
        model = _with_symbols(system, dict(zip(parameters, self.w, strict=False))) if parameters else system
        self.nominal = np.array([system.parameters[name] for name in parameters] + [0.0] * len(disturbed))
        """The w of the system as declared."""

        rates = traced(f"{self.name}.dynamics", model.dynamics, x, u)
        rates = list(rates) if isinstance(rates, Sequence | np.ndarray | sympy.MatrixBase) else [rates]
        if len(rates) != len(names):
            raise ValueError(
                f"{self.name}.dynamics must return one rate for each of {', '.join(names)}, but returned {len(rates)}"
            )
        self.rates = [
            self._periodic(as_expression(f"{self.name}.dynamics: the rate of {name!r}", rate))
            for name, rate in zip(names, rates, strict=True)
        ]
        for name, push in zip(disturbed, self.w[len(parameters) :], strict=True):
            self.rates[self.region.index(name)] += push
        self.f = [rate.xreplace(dict.fromkeys(self.u, sympy.S.Zero)) for rate in self.rates]
        self.g = [[rate.diff(control) for control in self.u] for rate in self.rates]
        for name, rate, row in zip(names, self.rates, self.g, strict=True):
            switches = [choice.args[0] for choice in rate.atoms(primitives.select)]
            for control, symbol in zip(system.controls, self.u, strict=True):
                if any(part.has(symbol) for part in [*row, *switches]):
                    raise ValueError(
                        f"{self.name}.dynamics: the rate of {name!r} is not affine in the control {control.name!r}. "
                        "Make the nonlinear term the control, or make this control a state and its rate the control."
                    )
        where = f"{self.name}.constraint"
        parts = [traced(where, part, x, system) for part in system.constraints] or [traced(where, system.constraint, x)]
        self.c = self.own_c = math.minimum(*(self._periodic(as_expression(where, part)) for part in parts))
        if walls := [
            i for i, s in enumerate(self.states) if system.enclosed and s.enclosed and self.region.can_leave[i]
        ]:
            self._enclose(walls)

    def _periodic(self, expression: sympy.Expr) -> sympy.Expr:
        """The expression, made the same for an angle and for that angle with whole turns added."""
        for state, angle in zip(self.states, self.x, strict=True):
            if state.periodic and expression.xreplace({angle: angle + 2 * sympy.pi}) != expression:
                expression = expression.xreplace({angle: primitives.wrap_angle(angle)})
        return expression

    def _enclose(self, indices: Sequence[int]) -> None:
        """Join these states' ranges to c as tents whose height follows c's own, so that their units do not matter."""
        c = self.sampled([self.c])
        safe = c[np.isfinite(c) & (c > 0)]
        height = significant(4 * safe.mean()) if len(safe) else 1.0
        tents = [height * (1 - primitives.absolute(scaled(self.states[i], self.x[i]))) for i in indices]
        self.c = math.minimum(self.c, *tents)

    @functools.cached_property
    def relevant(self) -> list[int]:
        """The states that can ever influence c. V does not depend on the others."""
        reached, frontier = set(), self.c.free_symbols
        while frontier:
            reached |= frontier
            indices = {i for i, symbol in enumerate(self.x) if symbol in frontier}
            indices |= set(self.quaternion) if indices & set(self.quaternion) else set()
            frontier = set().union(*({self.x[i]} | self.rates[i].free_symbols for i in indices)) - reached
        return [i for i, symbol in enumerate(self.x) if symbol in reached]

    def sampled(self, expressions: list[Any], states: np.ndarray | None = None) -> np.ndarray:
        """The expressions at the states, by default spread over the domain, (states, len(expressions))."""
        x = (self.region.spread(PROBES) if states is None else states).T
        with np.errstate(all="ignore"):
            return executors.stack(executors.load(function_source("values(x)", expressions), "numpy").values(x), x[0])

    @functools.cached_property
    def plant_source(self) -> str:
        """Python for the plant, over sequences of components."""
        x, slope, h = self.x, symbols("k", len(self.x)), sympy.Symbol("h")
        saturated = [math.clip(v, s.low, s.high) if s.saturated else v for s, v in zip(self.states, x, strict=True)]
        wrapped = [primitives.wrap_angle(v) if s.periodic else v for s, v in zip(self.states, x, strict=True)]
        for i in self.quaternion:
            wrapped[i] = x[i] / math.norm(*(x[j] for j in self.quaternion))
        return "".join(
            [
                function_source("rate(x, u, w=())", self.rates),
                function_source("drift(x, w=())", self.f),
                function_source("gains(x, w=())", [gain for row in self.g for gain in row]),
                function_source("constraint(x)", self.c),
                function_source("shift(x, k, h)", [v + h * k for v, k in zip(x, slope, strict=True)]),
                function_source("saturate(x)", saturated),
                function_source("wrap(x)", wrapped),
            ]
        )
