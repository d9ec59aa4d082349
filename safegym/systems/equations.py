"""Run a system's Python on symbols, and derive from the result every equation that the executors need."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy

from safegym import math
from safegym.codegen import executors
from safegym.codegen.executors import FUNCTION_NAMES, function_source
from safegym.math import Scalar, primitives
from safegym.systems import mirrors
from safegym.systems.variables import Named, State

if TYPE_CHECKING:
    from safegym.systems.system import System

_SYNONYMS = {sympy.Abs: primitives.absolute, sympy.Min: math.minimum, sympy.Max: math.maximum, sympy.sign: math.sign}
_USE_MATH = f"Use arithmetic, abs and the functions of safegym.math: {', '.join(math.__all__)}."
PROBES = 4096


def significant(value: float) -> float:
    """The value to two digits: derived settings should be readable, and the same on every machine."""
    return float(f"{value:.2g}")


def symbols(name: str, count: int) -> tuple[sympy.Symbol, ...]:
    return tuple(sympy.Symbol(f"{name}[{index}]", real=True) for index in range(count))


def _call(where: str, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's method, and explain the Python that symbols cannot follow."""
    try:
        return method(*arguments)
    except TypeError as error:
        if "truth value" in str(error):
            raise TypeError(
                f"{where} branches on a state or control, with if, min, max, and or or. Write "
                "where(x.v > 0, a, b), minimum(a, b), maximum(a, b) or clip(v, low, high), from safegym.math."
            ) from error
        raise TypeError(f"{where} cannot be compiled: {error}. {_USE_MATH}") from error
    except (AttributeError, ArithmeticError) as error:
        raise ValueError(f"{where} failed: {error}") from error


def _expression(where: str, value: Any) -> sympy.Expr:
    expression = sympy.sympify(value, strict=True) if isinstance(value, int | float | np.number) else value
    if not isinstance(expression, sympy.Expr):
        raise TypeError(f"{where} must be one number, got {value!r}; write a limit as a difference, such as 1 - x.p")
    if expression.has(sympy.nan, sympy.zoo, sympy.oo, -sympy.oo, sympy.I):
        raise ValueError(f"{where} is not a finite real number; look for a division by zero in the parameters")
    for function, synonym in _SYNONYMS.items():
        expression = expression.replace(function, synonym)
    for call in expression.atoms(sympy.Function):
        if type(call).__name__ not in FUNCTION_NAMES:
            raise TypeError(f"{where} uses {type(call).__name__}, which cannot be compiled. {_USE_MATH}")
    return expression


def _scaled(state: State, value: Scalar) -> Scalar:
    return (value - (state.high + state.low) / 2) / ((state.high - state.low) / 2)


def _bounded(value: sympy.Expr) -> sympy.Expr:
    """The value within ±1, levelling off at ±2: a network never extrapolates freely, yet its policy has a slope."""
    size = primitives.absolute(value)
    return primitives.select(size - 1, primitives.select(value, 1, -1) * (2 - 1 / math.maximum(size, 1.0)), value)


class Equations:
    """A system's equations, symbolically."""

    def __init__(self, system: "System") -> None:
        self._system, self.states, self.name = system, system.states, type(system).__name__
        self.x, self.u = symbols("x", len(system.states)), symbols("u", len(system.controls))
        names = [state.name for state in system.states]
        self.region, self.quaternion = system.region, system.region.quaternion
        x, u = Named(system.states, self.x), Named(system.controls, self.u)

        rates = _call(f"{self.name}.dynamics", system.dynamics, x, u)
        rates = list(rates) if isinstance(rates, Sequence | np.ndarray | sympy.MatrixBase) else [rates]
        if len(rates) != len(names):
            raise ValueError(
                f"{self.name}.dynamics must return one rate for each of {', '.join(names)}, but returned {len(rates)}"
            )
        self.rates = [
            _expression(f"{self.name}.dynamics: the rate of {name!r}", rate)
            for name, rate in zip(names, rates, strict=True)
        ]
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
        parts = [_call(where, part, x, system) for part in system.constraints] or [_call(where, system.constraint, x)]
        self.c = math.minimum(*(_expression(where, part) for part in parts))
        if walls := [
            i for i, s in enumerate(self.states) if system.enclosed and s.enclosed and self.region.can_leave[i]
        ]:
            self._enclose(walls)

    def _enclose(self, indices: Sequence[int]) -> None:
        """Join these states' ranges to c as tents whose height follows c's own, so that their units do not matter."""
        c = self.sampled([self.c])
        safe = c[np.isfinite(c) & (c > 0)]
        height = significant(4 * safe.mean()) if len(safe) else 1.0
        tents = [height * (1 - primitives.absolute(_scaled(self.states[i], self.x[i]))) for i in indices]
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

    @functools.cached_property
    def features(self) -> list[sympy.Expr]:
        """What a network sees of the state. CBF files depend on this encoding, so it is part of their format."""
        features = []
        for i in self.relevant:
            if self.states[i].periodic:
                features += [math.cos(self.x[i]), math.sin(self.x[i])]
            elif i not in self.quaternion:
                features.append(_bounded(_scaled(self.states[i], self.x[i])))
        if set(self.quaternion) & set(self.relevant):
            # The rotation matrix is the same for q and −q.
            features += list(sympy.Quaternion(*(self.x[i] for i in self.quaternion), norm=1).to_rotation_matrix())

        # V turns on how fast the states in c move, and on how the controls change that. Where these are nonlinear,
        # as a world-frame velocity is in body-frame states, the network is spared learning them.
        speeds = [self.f[i] for i in self.relevant if self.c.has(self.x[i])]
        motions = speeds + [self._along(speed, column) for speed in speeds for column in zip(*self.g, strict=True)]
        folded = mirrors.folded(self._system, features + motions)
        motions = [motion for motion in folded[len(features) :] if motion is not None]
        features = [plain if signed is None else signed for plain, signed in zip(features, folded, strict=False)]
        known = self.sampled([1, *features])
        for motion, column in zip(motions, self.sampled(motions).T, strict=True):
            novel = column - known @ np.linalg.lstsq(known, column)[0]
            if novel.std() > 0.2 * column.std() > 1e-9 * np.abs(column).max():
                known = np.c_[known, column]
                features.append(_bounded((motion - column.mean()) / (2 * column.std())))
        return features

    def _along(self, expression: sympy.Expr, field: Sequence[sympy.Expr]) -> sympy.Expr:
        """The Lie derivative."""
        return sum(
            (expression.diff(v) * rate for v, rate in zip(self.x, field, strict=True) if rate != 0), sympy.S.Zero
        )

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
                function_source("rate(x, u)", self.rates),
                function_source("drift(x)", self.f),
                function_source("gains(x)", [gain for row in self.g for gain in row]),
                function_source("constraint(x)", self.c),
                function_source("shift(x, k, h)", [v + h * k for v, k in zip(x, slope, strict=True)]),
                function_source("saturate(x)", saturated),
                function_source("wrap(x)", wrapped),
            ]
        )

    @functools.cached_property
    def feature_source(self) -> str:
        return function_source("features(x)", self.features)

    @functools.cached_property
    def lie_source(self) -> str:
        """Python for a barrier V = c − r(features). Given w = ∂r/∂features, `lie` gives L_fV and then L_gV."""
        weights = symbols("w", len(self.features))
        linearised = self.c - sum(w * feature for w, feature in zip(weights, self.features, strict=True))
        gradient = [linearised.diff(symbol) for symbol in self.x]
        fields = [self.f, *zip(*self.g, strict=True)]
        lie = [sum(slope * rate for slope, rate in zip(gradient, field, strict=True)) for field in fields]
        return function_source("lie(x, w)", lie)
