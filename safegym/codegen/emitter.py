"""Numbers that write LLVM instructions as Python computes with them. Each stands for several rows at once."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INTEGER = ir.IntType(64)


def _operator(instruction: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        operands = self.ir, self.emitter.lift(other)
        return Value(self.emitter, getattr(self.emitter.builder, instruction)(*operands[:: -1 if reflected else 1]))

    return apply


class Value:
    """A vector of float64. Nothing is reordered or fused unasked, so a row's result is the same at any width."""

    def __init__(self, emitter: Emitter, value: Any) -> None:
        self.emitter, self.ir = emitter, value

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", reflected=True)

    def __neg__(self) -> Value:
        return Value(self.emitter, self.emitter.builder.fneg(self.ir))

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, Value) or 2 * exponent != int(2 * exponent):
            return self.emitter.intrinsic("pow", self, exponent)
        if exponent < 0:
            return 1.0 / self**-exponent
        if exponent != int(exponent):
            return self ** int(exponent) * self.emitter.intrinsic("sqrt", self)
        if exponent < 2:
            return self if exponent else 1.0
        return (self * self) ** (exponent // 2) * self ** (exponent % 2)

    def __rpow__(self, base: float) -> Value:
        return self.emitter.intrinsic("pow", base, self)


class Emitter:
    """Writes into a function, on vectors of `width` numbers."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width
        self.numbers, self.integers = ir.VectorType(ir.DoubleType(), width), ir.VectorType(INTEGER, width)

    def lift(self, value: Any) -> Any:
        """The LLVM value of a `Value` or a number."""
        return value.ir if isinstance(value, Value) else self.numbers([float(value)] * self.width)

    def vector(self, scalars: Sequence[Any]) -> Value:
        result = self.numbers(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            result = self.builder.insert_element(result, scalar, INTEGER(lane))
        return Value(self, result)

    def splat(self, scalar: Any) -> Value:
        first = self.vector([scalar]).ir
        return Value(self, self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), self.width)(None)))

    def scalars(self, value: Any) -> list[Any]:
        return [self.builder.extract_element(self.lift(value), INTEGER(lane)) for lane in range(self.width)]

    def intrinsic(self, name: str, *values: Any) -> Value:
        prototype = ir.FunctionType(self.numbers, [self.numbers] * len(values))
        function = cgutils.get_or_insert_function(self.builder.module, prototype, f"llvm.{name}.v{self.width}f64")
        return Value(self, self.builder.call(function, [self.lift(value) for value in values]))

    def choose(self, a: Any, comparison: str, b: Any, if_true: Any, otherwise: Any) -> Value:
        """A comparison with a NaN is false."""
        holds = self.builder.fcmp_ordered(comparison, self.lift(a), self.lift(b))
        return Value(self, self.builder.select(holds, self.lift(if_true), self.lift(otherwise)))

    def on_bits(self, value: Any, *operations: tuple[str, int]) -> Value:
        """The number whose bits are the value's after some integer instructions, each with a constant."""
        bits = self.builder.bitcast(self.lift(value), self.integers)
        for instruction, operand in operations:
            bits = getattr(self.builder, instruction)(bits, self.integers([operand] * self.width))
        return Value(self, self.builder.bitcast(bits, self.numbers))

    def loop(self, going: Callable[..., Value], body: Callable[..., Sequence[Any]], *state: Any) -> list[Value]:
        """Replace the state with ``body(*state)`` while ``going(*state)`` is positive in any row."""
        builder, entry = self.builder, self.builder.block
        test, inside, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = [Value(self, builder.phi(self.numbers)) for _ in state]
        mask = builder.bitcast(builder.fcmp_ordered(">", going(*current).ir, self.lift(0)), ir.IntType(self.width))
        builder.cbranch(builder.icmp_unsigned("!=", mask, mask.type(0)), inside, after)
        builder.position_at_end(inside)
        for variable, first, following in zip(current, state, body(*current), strict=True):
            variable.ir.add_incoming(self.lift(first), entry)
            variable.ir.add_incoming(self.lift(following), builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return current
