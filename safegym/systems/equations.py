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


def _stand_in(system: System, parameters: dict[str, Any]) -> System:
    """The system with other values, or symbols, for some parameters. Only its equations may be asked for."""
    if not parameters:
        return system
    stand_in = object.__new__(type(system))
    vars(stand_in).update(system.parameters | parameters, states=system.states, controls=system.controls)
    return stand_in


class Equations:
    """ẋ = rates(x, u, w) and c(x), symbolically; f and g are for the model's own w. See `Errors` for w."""

    def __init__(self, system: System) -> None:
        declared = system.declared
        self.states, self.name, self.errors = system.states, system.name, declared.errors
        self.x, self.u = symbols("x", len(system.states)), symbols("u", len(system.controls))
        self.w, self.nominal = symbols("w", len(self.errors.nominal)), self.errors.nominal
        self.region, self.quaternion = system.region, system.region.quaternion
        self.limits = system.control_set.low, system.control_set.high
        self.walls: dict[int, sympy.Expr] = {}
        """For each state whose range joins c, its part of c."""
        if system is declared:
            self._trace_dynamics(system)
            self._trace_constraint(system)
        else:
            self._add_actuators(declared)
        model = [rate.xreplace(dict(zip(self.w, map(sympy.Float, self.nominal), strict=True))) for rate in self.rates]
        self.f = [rate.xreplace(dict.fromkeys(self.u, sympy.S.Zero)) for rate in model]
        self.g = [[rate.diff(control) for control in self.u] for rate in model]

    def _trace_dynamics(self, system: System) -> None:
        errors, names, w, felt = self.errors, self.region.names, iter(self.w), list(self.u)
        model = _stand_in(system, dict(zip(errors.parameters, w, strict=False)))
        for j in errors.offset:
            felt[j] += next(w)
        x, u = Named(system.states, self.x), Named(system.controls, felt)
        rates = traced(f"{self.name}.dynamics", model.dynamics, x, u)
        rates = list(rates) if isinstance(rates, Sequence | np.ndarray | sympy.MatrixBase) else [rates]
        if len(rates) != len(names):
            raise ValueError(
                f"{self.name}.dynamics must return one rate for each of {', '.join(names)}, but returned {len(rates)}"
            )
        self.rates = [
            self.periodic(as_expression(f"{self.name}.dynamics: the rate of {name!r}", rate))
            for name, rate in zip(names, rates, strict=True)
        ]
        for i in errors.disturbed:
            self.rates[i] += next(w)
        for name, rate in zip(names, self.rates, strict=True):
            parts = [*map(rate.diff, self.u), *(choice.args[0] for choice in rate.atoms(primitives.select))]
            for control, symbol in zip(system.controls, self.u, strict=True):
                if any(part.has(symbol) for part in parts):
                    raise ValueError(
                        f"{self.name}.dynamics: the rate of {name!r} is not affine in the control {control.name!r}. "
                        "Make the nonlinear term the control, or make this control a state and its rate the control."
                    )

    def written_constraints(self, system: System) -> list[sympy.Expr]:
        where, x = f"{self.name}.constraint", Named(system.states, self.x)
        parts = [traced(where, part, x, system) for part in system.constraints] or [traced(where, system.constraint, x)]
        return [as_expression(where, part) for part in parts]

    def _own_constraint(self, system: System) -> sympy.Expr:
        return math.minimum(*map(self.periodic, self.written_constraints(system)))

    def _trace_constraint(self, system: System) -> None:
        self.c = self.own_c = self._own_constraint(system)
        for name, symbol, *ends in zip(self.errors.parameters, self.w, self.errors.low, self.errors.high, strict=False):
            if any(self._own_constraint(_stand_in(system, {name: float(end)})) != self.c for end in ends):
                raise ValueError(
                    f"{self.name}: uncertainty.parameters: {name!r} is part of the constraint, which must be known. "
                    "Write the constraint with its most cautious value, as a parameter of its own."
                )
            if not any(rate.has(symbol) for rate in self.rates):
                raise ValueError(f"{self.name}: uncertainty.parameters: the dynamics do not depend on {name!r}")
        if walls := [
            i for i, s in enumerate(self.states) if system.enclosed and s.enclosed and self.region.can_leave[i]
        ]:
            self._enclose(walls)

    def _add_actuators(self, declared: System) -> None:
        """The declared plant feels its lagging actuators' states, which follow the controls."""
        own = declared.equations
        pairs = list(zip(declared.lagging, self.x[len(own.x) :], strict=True))
        self.rates = [rate.xreplace({self.u[j]: actuator for j, actuator in pairs}) for rate in own.rates]
        self.rates += [(self.u[j] - actuator) / self.errors.lags[j] for j, actuator in pairs]
        self.c, self.own_c = own.c, own.own_c

    def periodic(self, expression: sympy.Expr) -> sympy.Expr:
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
        self.walls = {i: height * (1 - primitives.absolute(scaled(self.states[i], self.x[i]))) for i in indices}
        self.c = math.minimum(self.c, *self.walls.values())

    @functools.cached_property
    def relevant(self) -> list[int]:
        """The states that can ever influence c, or where a body is. V does not depend on the others."""
        reached, frontier = set(), self.c.free_symbols | {self.x[i] for i in self.region.position}
        while frontier:
            reached |= frontier
            indices = {i for i, symbol in enumerate(self.x) if symbol in frontier}
            indices |= set(self.quaternion) if indices & set(self.quaternion) else set()
            frontier = set().union(*({self.x[i]} | self.rates[i].free_symbols for i in indices)) - reached
        return [i for i, symbol in enumerate(self.x) if symbol in reached]

    @property
    def sensed(self) -> list[int]:
        """Those that a network is shown. It must act alike wherever a body is, unless c says otherwise."""
        return [i for i in self.relevant if i not in self.region.position or self.c.has(self.x[i])]

    @property
    def is_constrained(self) -> bool:
        """Whether there is a constraint, beside any obstacles."""
        return bool(self.c.free_symbols)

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
                f"nominal = {tuple(self.nominal.tolist())}\n",
                function_source("rate(x, u, w=nominal)", self.rates),
                function_source("drift(x)", self.f),
                function_source("gains(x)", [gain for row in self.g for gain in row]),
                function_source("constraint(x)", self.c),
                function_source("shift(x, k, h)", [v + h * k for v, k in zip(x, slope, strict=True)]),
                function_source("saturate(x)", saturated),
                function_source("wrap(x)", wrapped),
            ]
        )
