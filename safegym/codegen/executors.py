"""Print traced equations as Python, and run that one text on NumPy arrays, torch tensors or symbols.

The generated functions take and return sequences of components, so a batch is laid out component-first.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
from sympy.printing.str import StrPrinter

from safegym.math import primitives

_ELEMENTARY = ("sin", "cos", "tan", "tanh", "atan", "atan2", "exp", "log", "sqrt")
_PRIMITIVE = ("absolute", "minimum", "maximum", "logaddexp", "select")
LIBRARY_FUNCTIONS = (*_ELEMENTARY, *_PRIMITIVE, "rint")
"""What an executor provides."""
ARITIES = dict.fromkeys((*_ELEMENTARY, "absolute", "wrap_angle"), 1) | {"select": 3}
"""What generated code may call."""
ARITIES |= dict.fromkeys(("atan2", "minimum", "maximum", "logaddexp"), 2)


class _Printer(StrPrinter):
    """Every number as an exact float, and whole exponents stay whole."""

    def _print(self, expr: Any, **settings: Any) -> str:
        if isinstance(expr, sympy.Expr) and expr.is_number and not expr.has(primitives.Primitive):
            return repr(float(expr))
        return str(super()._print(expr, **settings))

    def _print_Pow(self, expr: Any, rational: bool = False) -> str:
        if expr.exp.is_Integer and expr.exp > 0:
            return f"({self._print(expr.base)})**{int(expr.exp)}"
        return str(super()._print_Pow(expr, rational))


def function_source(signature: str, result: Any) -> str:
    """A function that returns `result`, an expression or a list of them, with common terms computed once."""
    several = isinstance(result, list)
    expressions = [sympy.sympify(part) for part in (result if several else [result])]
    shared, reduced = sympy.cse(expressions, symbols=sympy.numbered_symbols("t", real=True), order="none")
    show = _Printer({"order": "none"}).doprint
    lines = [f"{name} = {show(value)}" for name, value in shared]
    lines.append(f"return ({' '.join(show(part) + ',' * several for part in reduced)})")
    return f"def {signature}:\n" + "".join(f"    {line}\n" for line in lines) + "\n\n"


def _numpy_functions() -> dict[str, Callable[..., Any]]:
    functions = {name: getattr(np, name) for name in LIBRARY_FUNCTIONS}
    return functions | {"select": lambda switch, a, b: np.where(switch > 0, a, b)}


def _sympy_functions() -> dict[str, Callable[..., Any]]:
    return {name: getattr(sympy if name in _ELEMENTARY else primitives, name) for name in ARITIES}


def _torch_functions() -> dict[str, Callable[..., Any]]:
    import torch

    def on_tensors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            like = next((value for value in values if isinstance(value, torch.Tensor)), None)
            if like is None:
                return float(plain[name](*values))
            return function(*(v if isinstance(v, torch.Tensor) else like.new_full((), v) for v in values))

        return call

    plain = _numpy_functions()
    own: dict[str, Any] = {"select": lambda s, a, b: torch.where(s > 0, a, b), "rint": torch.round}
    return {name: on_tensors(name, own.get(name) or getattr(torch, name)) for name in LIBRARY_FUNCTIONS}


def run(source: str, functions: dict[str, Callable[..., Any]]) -> SimpleNamespace:
    """What `source` defines, given an executor's functions, and those functions."""
    scope: dict[str, Any] = dict(functions)
    scope.setdefault("wrap_angle", lambda angle: angle - math.tau * functions["rint"](angle / math.tau))
    exec(source, scope)
    return SimpleNamespace(**scope)


@functools.lru_cache(maxsize=256)
def load(source: str, library: str) -> SimpleNamespace:
    """The functions in `source` for "numpy", "torch" or "sympy"."""
    return run(source, {"numpy": _numpy_functions, "torch": _torch_functions, "sympy": _sympy_functions}[library]())


def stack(components: Sequence[Any], like: Any, axis: int = -1) -> Any:
    """Join components, of which some may be constants, into one array with the shape and type of `like`."""
    if isinstance(like, np.ndarray | np.generic):
        return np.stack([np.broadcast_to(np.asarray(part, like.dtype), like.shape) for part in components], axis)
    import torch

    parts = [part.expand_as(like) if torch.is_tensor(part) else torch.full_like(like, part) for part in components]
    return torch.stack(parts, axis)
