"""Which part of a system's constraint is the least at a state, in words."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sympy

from safegym import math
from safegym.arrays import Floats
from safegym.codegen import executors
from safegym.codegen.tracing import as_expression
from safegym.math import primitives
from safegym.math.naming import Notes, noted, taking_notes
from safegym.systems.system import System

_LONGEST = 60
"""The characters of an expression that stand for a part without a name."""


class _Part(NamedTuple):
    name: str
    expression: sympy.Expr
    parts: tuple[_Part, ...]


def _traced(given: Any) -> sympy.Expr:
    return as_expression("a part of the constraint", given)


def _pieces(expression: sympy.Expr, notes: Notes) -> list[tuple[str, Any]]:
    if expression in notes:
        return notes[expression]
    # A margin or a positive factor does not change which part is the least.
    shifted = expression.as_coeff_Add()[1]
    factor, scaled = shifted.as_coeff_Mul()
    for core in (shifted, scaled if factor > 0 else shifted):
        if len(notes.get(core, ())) > 1:
            return notes[core]
        if isinstance(core, primitives.minimum):
            return [("", argument) for argument in core.args]
    return []


def _split(name: str, given: Any, notes: Notes) -> _Part:
    expression = _traced(given)
    pieces, others = _pieces(expression, notes), {key: note for key, note in notes.items() if key != expression}
    return _Part(name, expression, tuple(_split(*piece, others) for piece in pieces))


def _flat(part: _Part) -> list[sympy.Expr]:
    return [part.expression, *(expression for inner in part.parts for expression in _flat(inner))]


@functools.lru_cache(maxsize=64)
def _tree(system: System) -> tuple[_Part, list[sympy.Expr], Callable[..., Any]]:
    equations = system.equations
    with taking_notes() as notes:
        parts = equations.written_constraints(system)
        for i, tent in equations.walls.items():
            state, x = system.states[i], equations.x[i]
            ends = {f"{state.name} <= {state.high:g}": state.high - x, f"{state.name} >= {state.low:g}": x - state.low}
            parts.append(noted(tent, (), {f"the bound {end}": room for end, room in ends.items()}))
        whole = math.minimum(*parts)
    root = _split("", whole, {_traced(key): note for key, note in notes.items()})
    expressions = _flat(root)
    numeric = [equations.periodic(expression) for expression in expressions]
    return root, expressions, executors.load(executors.function_source("parts(x)", numeric), "numpy").parts


@functools.lru_cache(maxsize=256)
def _as_text(system: System, expression: sympy.Expr) -> str:
    names = dict(zip(system.equations.x, map(sympy.Symbol, system.region.names), strict=True))
    numbers = {number: sympy.Symbol(f"{float(number):g}") for number in expression.atoms(sympy.Float) if number > 0}
    text = sympy.sstr(expression.xreplace(names | numbers), full_prec=False).replace("absolute(", "abs(")
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def least_part(system: System, x: Floats) -> str:
    """At one state: a keyword of a minimum, a ready-made constraint, a state's bound, or else the expression."""
    part, expressions, evaluate = _tree(system)
    with np.errstate(all="ignore"):
        values = dict(zip(expressions, np.nan_to_num(evaluate(x), nan=-np.inf), strict=True))
    names = []
    while part.parts:
        part = min(part.parts, key=lambda inner: values[inner.expression])
        names += [part.name] * bool(part.name)
    return ": ".join(names) or _as_text(system, part.expression)
