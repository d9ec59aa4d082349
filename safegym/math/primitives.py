"""Piecewise functions as opaque SymPy nodes.

SymPy's own Min, Max, Abs and Piecewise reason about their arguments, which takes seconds on a robot's
equations and gives derivatives with complex parts. The class names are the names in the generated code.
"""

from typing import Any

import sympy


class Primitive(sympy.Function):
    is_real = True


class select(Primitive):
    """select(s, a, b) is a where s > 0, and b elsewhere."""

    @classmethod
    def eval(cls, switch: Any, if_positive: Any, otherwise: Any) -> Any:
        if switch.is_number:
            return if_positive if switch > 0 else otherwise
        return if_positive if if_positive == otherwise else None

    def _eval_derivative(self, symbol: Any) -> Any:
        switch, if_positive, otherwise = self.args
        return select(switch, if_positive.diff(symbol), otherwise.diff(symbol))


class minimum(Primitive):
    def _eval_derivative(self, symbol: Any) -> Any:
        a, b = self.args
        return select(a - b, b.diff(symbol), a.diff(symbol))


class maximum(Primitive):
    def _eval_derivative(self, symbol: Any) -> Any:
        a, b = self.args
        return select(b - a, b.diff(symbol), a.diff(symbol))


class absolute(Primitive):
    def fdiff(self, argindex: int = 1) -> Any:
        return select(self.args[0], 1, select(-self.args[0], -1, 0))


class logaddexp(Primitive):
    def fdiff(self, argindex: int = 1) -> Any:
        return sympy.exp(self.args[argindex - 1] - self, evaluate=False)


class wrap_angle(Primitive):
    """The same angle in [−π, π]."""

    def fdiff(self, argindex: int = 1) -> Any:
        return sympy.S.One
