"""Expressions of the state as plain data, which a file can hold and which can never run code of its own."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Self

import pydantic
import sympy

from safegym.codegen.executors import ARITIES

MAX_STEPS = 100_000
_OPERATORS = {"add": " + ", "multiply": " * ", "power": " ** "}
_OPERATIONS = {sympy.Add: "add", sympy.Mul: "multiply", sympy.Pow: "power"}

Step = float | tuple[str, tuple[pydantic.NonNegativeInt, ...]]
"""A number; ("state", (i,)); or an operator or a function, with the earlier steps that are its arguments."""


class Program(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    states: pydantic.PositiveInt
    steps: Annotated[tuple[Step, ...], pydantic.Field(max_length=MAX_STEPS)]
    results: Annotated[tuple[pydantic.NonNegativeInt, ...], pydantic.Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _is_well_formed(self) -> Self:
        arities = ARITIES | dict.fromkeys(_OPERATORS, 2) | {"state": 1}
        for index, step in enumerate(self.steps):
            if isinstance(step, tuple):
                name, arguments = step
                if arities.get(name) != len(arguments) or max(arguments) >= (self.states if name == "state" else index):
                    raise ValueError(f"step {index}, {step}, is not a known function of earlier steps")
        if max(self.results) >= len(self.steps):
            raise ValueError("a result is not among the steps")
        return self

    @classmethod
    def of(cls, expressions: Sequence[Any], x: Sequence[sympy.Symbol]) -> Self:
        steps: dict[Step, int] = {}

        def number(step: Step) -> int:
            return steps.setdefault(step, len(steps))

        @functools.cache
        def visit(node: Any) -> int:
            if node.is_number:
                return number(float(node))
            if node.is_Symbol:
                return number(("state", (x.index(node),)))
            arguments = tuple(map(visit, node.args))
            if type(node) in _OPERATIONS:
                return functools.reduce(lambda a, b: number((_OPERATIONS[type(node)], (a, b))), arguments)
            return number((type(node).__name__, arguments))

        results = tuple(visit(sympy.sympify(expression)) for expression in expressions)
        return cls(states=len(x), steps=tuple(steps), results=results)

    def source(self, function: str) -> str:
        """Python for ``function(x)``, which returns the results."""
        names, lines = [], []
        for index, step in enumerate(self.steps):
            names.append(f"t{index}" if isinstance(step, tuple) else f"({step!r})")
            if isinstance(step, tuple):
                lines.append(f"t{index} = {self._expression(*step, names)}")
        lines.append("return " + " ".join(f"{names[result]}," for result in self.results))
        return f"def {function}(x):\n" + "".join(f"    {line}\n" for line in lines) + "\n\n"

    def _expression(self, name: str, arguments: tuple[int, ...], names: list[str]) -> str:
        if name == "state":
            return f"x[{arguments[0]}]"
        operands = [names[argument] for argument in arguments]
        # A whole exponent stays whole, so that SymPy knows the power of a negative number to be real.
        if name == "power" and isinstance(exponent := self.steps[arguments[1]], float) and exponent.is_integer():
            operands[1] = str(int(exponent))
        return _OPERATORS[name].join(operands) if name in _OPERATORS else f"{name}({', '.join(operands)})"
