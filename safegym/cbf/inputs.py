"""What a network sees of the state. A fit derives it once, and the CBF's file keeps it."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy

from safegym import math
from safegym.codegen import executors
from safegym.codegen.programs import Program
from safegym.codegen.tracing import symbols
from safegym.math import primitives
from safegym.systems import game, mirrors
from safegym.systems.equations import Equations, scaled
from safegym.systems.system import System


def _bounded(value: sympy.Expr) -> sympy.Expr:
    """The value within ±1, levelling off at ±2: a network never extrapolates freely, yet its policy has a slope."""
    size = primitives.absolute(value)
    return primitives.select(size - 1, primitives.select(value, 1, -1) * (2 - 1 / math.maximum(size, 1.0)), value)


def along(expression: sympy.Expr, x: Sequence[sympy.Symbol], field: Sequence[sympy.Expr]) -> sympy.Expr:
    """The Lie derivative."""
    return sum((expression.diff(v) * rate for v, rate in zip(x, field, strict=True) if rate != 0), sympy.S.Zero)


def bounded(system: System, indices: Sequence[int]) -> list[sympy.Expr]:
    """Some states, each scaled to ±1 over its range."""
    return [_bounded(scaled(system.states[i], system.equations.x[i])) for i in indices]


def features(system: System, mirrored: bool) -> list[sympy.Expr]:
    """The states that can influence c, and some of their rates; if `mirrored`, the same at a state's images."""
    equations = system.equations
    x, quaternion = equations.x, equations.quaternion
    features = []
    for i in equations.sensed:
        if equations.states[i].periodic:
            features += [math.cos(x[i]), math.sin(x[i])]
        elif i not in quaternion:
            features += bounded(system, [i])
    if set(quaternion) & set(equations.relevant):
        # The rotation matrix is the same for q and −q.
        features += list(sympy.Quaternion(*(x[i] for i in quaternion), norm=1).to_rotation_matrix())

    # V turns on how fast the states in c move, and on how the controls change that. Where these are nonlinear,
    # as a world-frame velocity is in body-frame states, the network is spared learning them.
    speeds = [equations.f[i] for i in equations.relevant if equations.c.has(x[i]) or i in system.region.position]
    motions = speeds + [along(speed, x, column) for speed in speeds for column in zip(*equations.g, strict=True)]
    folded = mirrors.folded(system, features + motions) if mirrored else features + motions
    motions = [motion for motion in folded[len(features) :] if motion is not None]
    features = [plain if signed is None else signed for plain, signed in zip(features, folded, strict=False)]
    known = equations.sampled([1, *features])
    for motion, column in zip(motions, equations.sampled([1, *motions]).T[1:], strict=True):
        novel = column - known @ np.linalg.lstsq(known, column)[0]
        if novel.std() > 0.2 * column.std() > 1e-9 * np.abs(column).max():
            known = np.c_[known, column]
            features.append(_bounded((motion - column.mean()) / (2 * column.std())))
    return features or [sympy.S.Zero]


@functools.lru_cache(maxsize=32)
def derive(system: System) -> Program:
    """V's inputs. Version-1 files left theirs to this rule."""
    return Program.of(features(system.extended, mirrored=True), system.extended.equations.x)


@functools.lru_cache(maxsize=64)
def lie_source(equations: Equations, inputs: Program) -> str:
    """Python for a barrier V = c − r(features), for `lie`."""
    features = executors.load(inputs.source("features"), "sympy").features(equations.x)
    slopes = symbols("s", len(features))
    linearised = equations.c - sum(slope * feature for slope, feature in zip(slopes, features, strict=True))
    gradient = [linearised.diff(symbol) for symbol in equations.x]
    if equations.errors.are_bounded:
        ends = f"low, high = {equations.errors.low.tolist()}, {equations.errors.high.tolist()}\n"
        return game.source(equations) + ends + executors.function_source("costate(x, s)", gradient)
    fields = [equations.f, *zip(*equations.g, strict=True)]
    lie = [sum(slope * rate for slope, rate in zip(gradient, field, strict=True)) for field in fields]
    return executors.function_source("lie(x, s)", lie)


def lie(functions: SimpleNamespace, x: Any, slopes: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Given ∂r/∂features: L_fV and then L_gV, in the worst case; and for a plant with errors, V's gradient."""
    if hasattr(functions, "lie"):
        return functions.lie(x, slopes), ()
    # A constant would not do as an executor's number.
    costate = [part + 0 * slopes[0] for part in functions.costate(x, slopes)]
    low, high = ([end + 0 * slopes[0] for end in ends] for ends in (functions.low, functions.high))
    return game.lie(functions, low, high, x, costate), costate
