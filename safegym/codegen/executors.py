"""Print traced equations as Python, and run that one text on NumPy, torch, SymPy or CasADi.

The generated functions take and return sequences of components, so a batch is laid out component-first.
"""

import ast
import functools
import math
import sys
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
_DROPPED = 1e-8
"""The optimiser in torch's ONNX exporter takes a term this small for zero."""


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


def _torch_functions(**replacements: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    import torch

    def on_tensors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            like = next((value for value in values if isinstance(value, torch.Tensor)), None)
            if like is None:
                return float(plain[name](*values))
            return function(*(v if isinstance(v, torch.Tensor) else like.new_full((), v) for v in values))

        return call

    plain = _numpy_functions()
    own: dict[str, Any] = {"select": lambda s, a, b: torch.where(s > 0, a, b), "rint": torch.round} | replacements
    return {name: on_tensors(name, own.get(name) or getattr(torch, name)) for name in LIBRARY_FUNCTIONS}


def _logaddexp(library: Any, larger: Any, a: Any, b: Any) -> Any:
    """Without overflow. `larger` cancels, so its kink at a = b reaches no derivative."""
    return larger + library.log(library.exp(a - larger) + library.exp(b - larger))


def _onnx_functions() -> dict[str, Callable[..., Any]]:
    """For torch's exporter, whose own logaddexp overflows and whose atan2(0, −1) is −π.

    onnxruntime has tan and atan only in float32.
    """
    import torch

    def tan(angle: Any) -> Any:
        return angle.sin() / angle.cos() if angle.dtype == torch.float64 else angle.tan()

    def atan(slope: Any) -> Any:
        if slope.dtype != torch.float64:
            return slope.atan()
        rough, slope = slope.float().atan().double(), slope.clamp(-sys.maxsize, sys.maxsize)
        # What is left of the angle is so small that it equals its tangent.
        return rough + (slope * rough.cos() - rough.sin()) / (rough.cos() + slope * rough.sin())

    def atan2(y: Any, x: Any) -> Any:
        angle = atan(torch.where(x == 0, y.sign() * sys.maxsize, y / x))
        return torch.where(x < 0, torch.where(y < 0, angle - math.pi, angle + math.pi), angle)

    return _torch_functions(
        tan=tan, atan=atan, atan2=atan2, logaddexp=lambda a, b: _logaddexp(torch, torch.maximum(a, b), a, b)
    )


class _KeepSmallTerms(ast.NodeTransformer):
    """Writes a + ε as ε − (−a), which ONNX's optimiser leaves alone. Such terms keep a divisor from zero."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub):
            terms = node.left, node.right if isinstance(node.op, ast.Add) else ast.UnaryOp(ast.USub(), node.right)
            for term, other in (terms, terms[::-1]):
                size = term
                while isinstance(size, ast.UnaryOp):
                    size = size.operand
                if isinstance(size, ast.Constant) and isinstance(size.value, float) and size.value <= _DROPPED:
                    return ast.BinOp(term, ast.Sub(), ast.UnaryOp(ast.USub(), other))
        return node


def _casadi_functions() -> dict[str, Callable[..., Any]]:
    import casadi

    return {name: getattr(casadi, name) for name in _ELEMENTARY} | {
        "absolute": casadi.fabs,
        # At a tie, fmin and fmax average the two slopes, where the printed derivatives take the first.
        "minimum": lambda a, b: casadi.if_else(a > b, b, a),
        "maximum": lambda a, b: casadi.if_else(b > a, b, a),
        "logaddexp": lambda a, b: _logaddexp(casadi, casadi.fmax(a, b), a, b),
        "select": lambda switch, a, b: casadi.if_else(switch > 0, a, b),
        "rint": lambda value: value - casadi.remainder(value, 1.0),
    }


_LIBRARIES: dict[str, Callable[[], dict[str, Callable[..., Any]]]] = {
    "numpy": _numpy_functions,
    "torch": _torch_functions,
    "onnx": _onnx_functions,
    "sympy": _sympy_functions,
    "casadi": _casadi_functions,
}


def is_exporting() -> bool:
    """Whether `torch.onnx.export` is recording a graph, in which nothing may depend on a tensor's values."""
    exporter = sys.modules.get("torch.onnx")
    return exporter is not None and exporter.is_in_onnx_export()


def run(source: str, functions: dict[str, Callable[..., Any]]) -> SimpleNamespace:
    """What `source` defines, given an executor's functions, and those functions."""
    scope: dict[str, Any] = dict(functions)
    scope.setdefault("wrap_angle", lambda angle: angle - math.tau * functions["rint"](angle / math.tau))
    exec(source, scope)
    return SimpleNamespace(**scope)


@functools.lru_cache(maxsize=256)
def _load(source: str, library: str) -> SimpleNamespace:
    if library == "onnx":
        source = ast.unparse(_KeepSmallTerms().visit(ast.parse(source)))
    return run(source, _LIBRARIES[library]())


def load(source: str, library: str) -> SimpleNamespace:
    """The functions in `source` for "numpy", "torch", "sympy" or "casadi"."""
    return _load(source, "onnx" if library == "torch" and is_exporting() else library)


def stack(components: Sequence[Any], like: Any, axis: int = -1) -> Any:
    """Join components, of which some may be constants, into one array with the shape and type of `like`."""
    if isinstance(like, np.ndarray | np.generic):
        return np.stack([np.broadcast_to(np.asarray(part, like.dtype), like.shape) for part in components], axis)
    import torch

    parts = [part.expand_as(like) if torch.is_tensor(part) else torch.full_like(like, part) for part in components]
    return torch.stack(parts, axis)
