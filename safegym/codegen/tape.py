"""Reverse-mode differentiation of machine code: numbers that note how they were computed."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from safegym.codegen import executors

Pullback = Callable[[Any], Any]


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Taped) else number


class Taped:
    def __init__(self, tape: Tape, value: Any, *parents: tuple[Any, Pullback]) -> None:
        self.tape, self.value = tape, value
        self.gradient: Any = None
        self.parents: list[tuple[Taped, Pullback]] = [
            (parent, pullback) for parent, pullback in parents if isinstance(parent, Taped)
        ]
        tape.numbers.append(self)

    def __add__(self, other: Any) -> Taped:
        return Taped(self.tape, self.value + _value(other), (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other: Any) -> Taped:
        a, b = self.value, _value(other)
        return Taped(self.tape, a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, Taped):
            return self.tape.functions["exp"](exponent * self.tape.functions["log"](self))
        return Taped(self.tape, self.value**exponent, (self, lambda g: g * exponent * self.value ** (exponent - 1)))

    def __rpow__(self, base: float) -> Any:
        return self.tape.functions["exp"](self * self.tape.plain.log(base))

    def __neg__(self) -> Taped:
        return self * -1.0

    def __sub__(self, other: Any) -> Taped:
        return self + -other

    def __rsub__(self, other: Any) -> Taped:
        return -self + other

    def __truediv__(self, other: Any) -> Taped:
        return self * other**-1

    def __rtruediv__(self, other: Any) -> Any:
        return self**-1 * other

    __radd__, __rmul__ = __add__, __mul__


class Tape:
    """`plain` has an executor's elementary functions, and `functions` the same for taped numbers."""

    def __init__(self, plain: SimpleNamespace) -> None:
        self.plain, self.numbers = plain, list[Taped]()
        p = plain

        def either(switch: Any) -> tuple[Pullback, Pullback]:
            return lambda g: p.select(switch, g, 0.0), lambda g: p.select(switch, 0.0, g)

        # From a function's result and arguments, the pullback to each argument.
        rules: dict[str, Callable[..., Sequence[Pullback]]] = {
            "sin": lambda y, a: [lambda g: g * p.cos(a)],
            "cos": lambda y, a: [lambda g: -g * p.sin(a)],
            "tan": lambda y, a: [lambda g: g * (1 + y * y)],
            "tanh": lambda y, a: [lambda g: g * (1 - y * y)],
            "atan": lambda y, a: [lambda g: g / (1 + a * a)],
            "atan2": lambda y, a, b: [lambda g: g * b / (a * a + b * b), lambda g: -g * a / (a * a + b * b)],
            "exp": lambda y, a: [lambda g: g * y],
            "log": lambda y, a: [lambda g: g / a],
            "sqrt": lambda y, a: [lambda g: p.select(y, 0.5 * g / y, 0.0)],
            "absolute": lambda y, a: [lambda g: p.select(a, g, -g)],
            "minimum": lambda y, a, b: either(b - a),
            "maximum": lambda y, a, b: either(a - b),
            "logaddexp": lambda y, a, b: [lambda g: g * p.exp(a - y), lambda g: g * p.exp(b - y)],
            "select": lambda y, switch, a, b: [lambda g: 0 * g, *either(switch)],
            "rint": lambda y, a: [],
        }
        self.functions = {name: self._taped(getattr(p, name), rules[name]) for name in executors.LIBRARY_FUNCTIONS}

    def _taped(self, function: Callable[..., Any], rule: Callable[..., Sequence[Pullback]]) -> Callable[..., Any]:
        def apply(*arguments: Any) -> Taped:
            values = [_value(argument) for argument in arguments]
            result = function(*values)
            return Taped(self, result, *zip(arguments, rule(result, *values), strict=False))

        return apply

    def watch(self, values: Sequence[Any]) -> list[Taped]:
        return [Taped(self, value) for value in values]

    def pull_back(self, results: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Taped]) -> list[Any]:
        """The gradient of seeds·results in the inputs."""
        total = sum(seed * result for result, seed in zip(results, seeds, strict=True) if isinstance(result, Taped))
        if isinstance(total, Taped):
            total.gradient = 1.0
        for number in reversed(self.numbers):
            for parent, pullback in number.parents if number.gradient is not None else ():
                part = pullback(number.gradient)
                parent.gradient = part if parent.gradient is None else parent.gradient + part
        return [0.0 if number.gradient is None else number.gradient for number in inputs]
