"""Run a user's Python on symbols, and explain whatever cannot be compiled."""

from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from safegym import math
from safegym.codegen.executors import ARITIES
from safegym.math import primitives

_SYNONYMS: dict[Any, Any] = {
    sympy.Abs: primitives.absolute,
    sympy.Min: math.minimum,
    sympy.Max: math.maximum,
    sympy.sign: math.sign,
}
_USE_MATH = f"Use arithmetic, abs and the functions of safegym.math: {', '.join(math.__all__)}."


def symbols(name: str, count: int) -> tuple[sympy.Symbol, ...]:
    return tuple(sympy.Symbol(f"{name}[{index}]", real=True) for index in range(count))


def traced(where: str, method: Callable[..., Any], *arguments: Any) -> Any:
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


def as_expression(where: str, value: Any) -> sympy.Expr:
    expression = sympy.sympify(value, strict=True) if isinstance(value, int | float | np.number) else value
    if not isinstance(expression, sympy.Expr):
        raise TypeError(f"{where} must be one number, got {value!r}; write a limit as a difference, such as 1 - x.p")
    if expression.has(sympy.nan, sympy.zoo, sympy.oo, -sympy.oo, sympy.I):
        raise ValueError(f"{where} is not a finite real number; look for a division by zero in the parameters")
    for function, synonym in _SYNONYMS.items():
        expression = expression.replace(function, synonym)
    for call in expression.atoms(sympy.Function):
        if type(call).__name__ not in ARITIES:
            raise TypeError(f"{where} uses {type(call).__name__}, which cannot be compiled. {_USE_MATH}")
    return expression
