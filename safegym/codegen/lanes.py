"""A numba type for 32 float32 values held in vector registers.

numba keeps a loop's accumulators in memory when it cannot prove that arrays do not overlap, which makes a small
matrix-vector product several times slower. LLVM maps this type to whatever vector width the processor has.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from safegym.codegen.jit import intrinsic

WIDTH = 32
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """array[index : index + WIDTH]"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *values), align=4, typ=_VECTOR)

    return _LANES(array, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """array[index : index + WIDTH] = lanes"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, _LANES), generate


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """The value in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _LANES(types.float32), generate


@intrinsic
def rint(typing_context: Any, lanes: Any) -> Any:
    """The nearest whole numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        prototype = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"llvm.rint.v{WIDTH}f32"), values)

    return _LANES(_LANES), generate


@intrinsic
def total(typing_context: Any, lanes: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        prototype = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        add = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.vector.reduce.fadd.v{WIDTH}f32")
        return builder.call(add, [ir.FloatType()(0), values[0]], fastmath=("reassoc",))

    return types.float32(_LANES), generate


def _define(python_operator: Any, instruction: str) -> None:
    type_callable(python_operator)(lambda _: lambda a, b: _LANES if a == b == _LANES else None)

    @lower_builtin(python_operator, _LANES, _LANES)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values, flags=("contract",))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
