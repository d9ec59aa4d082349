"""The functions that a system's equations may use, beside arithmetic, ``**`` and ``abs``.

They take plain numbers, or the symbols that `System` passes to ``dynamics`` and ``constraint``.
"""

import functools
import math
from collections.abc import Callable
from math import pi
from typing import Any

import sympy

from safegym.math import primitives
from safegym.math.naming import noted

__all__ = [
    "atan",
    "atan2",
    "clip",
    "cos",
    "exp",
    "log",
    "maximum",
    "minimum",
    "norm",
    "pi",
    "sign",
    "sin",
    "softmin",
    "sqrt",
    "tan",
    "tanh",
    "where",
]

type Scalar = Any
"""A number, or a symbolic expression of states and controls."""


def _elementary(symbolic: Callable[..., Scalar], numeric: Callable[..., float]) -> Callable[..., Scalar]:
    def function(*values: Scalar) -> Scalar:
        return symbolic(*values) if any(isinstance(value, sympy.Basic) for value in values) else numeric(*values)

    return function


sin = _elementary(sympy.sin, math.sin)
cos = _elementary(sympy.cos, math.cos)
tan = _elementary(sympy.tan, math.tan)
tanh = _elementary(sympy.tanh, math.tanh)
atan = _elementary(sympy.atan, math.atan)
atan2 = _elementary(sympy.atan2, math.atan2)
exp = _elementary(sympy.exp, math.exp)
log = _elementary(sympy.log, math.log)
sqrt = _elementary(sympy.sqrt, math.sqrt)
_lesser = _elementary(primitives.minimum, min)
_greater = _elementary(primitives.maximum, max)
_logaddexp = _elementary(primitives.logaddexp, lambda a, b: max(a, b) + math.log1p(math.exp(-abs(a - b))))


def minimum(*values: Scalar, **named: Scalar) -> Scalar:
    """The least of the values. In a constraint, a keyword names its part for `SafetyFilter.explain`."""
    return noted(functools.reduce(_lesser, (*values, *named.values())), values, named)


def maximum(*values: Scalar) -> Scalar:
    """The greatest of the values."""
    return functools.reduce(_greater, values)


def clip(value: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """The value, held between low and high."""
    return minimum(maximum(value, low), high)


def softmin(*values: Scalar, sharpness: float, **named: Scalar) -> Scalar:
    """−log Σ exp(−sharpness·value) / sharpness: smooth, and never above the minimum."""
    terms = [-sharpness * value for value in (*values, *named.values())]
    return noted(-functools.reduce(_logaddexp, terms) / sharpness, values, named)


def norm(*values: Scalar) -> Scalar:
    """The Euclidean length, with a gradient that stays finite at zero."""
    return sqrt(sum(value**2 for value in values) + 1e-18)


def where(condition: Any, if_true: Scalar, if_false: Scalar) -> Scalar:
    """Choose by one comparison, such as ``x.v > 0``: the form of ``if`` that can be compiled."""
    if isinstance(condition, sympy.StrictGreaterThan | sympy.StrictLessThan):
        return primitives.select(condition.gts - condition.lts, if_true, if_false)
    if isinstance(condition, sympy.GreaterThan | sympy.LessThan):
        return primitives.select(condition.lts - condition.gts, if_false, if_true)
    if isinstance(condition, sympy.Basic) and condition.free_symbols:
        raise TypeError(f"where takes one comparison by <, <=, > or >=, not {condition}; nest calls to combine several")
    return if_true if condition else if_false


def sign(value: Scalar) -> Scalar:
    """−1, 0 or 1."""
    return where(value > 0, 1.0, where(value < 0, -1.0, 0.0))
