"""Compile loops with numba. They take structs and the addresses of generated routines, so one build serves all systems.

Compiled code makes no arrays and calls nothing outside itself: Python hands it its memory.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_origin

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from safegym.codegen.cache import KernelCache
from safegym.codegen.linking import Dispatcher, InnerCompiler, KernelCompiler
from safegym.codegen.structs import Struct, check_array, compiled_type

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
intrinsic: Any = numba.extending.intrinsic


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Pause the garbage collector, whose passes over the compiler's many objects take an eighth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Kernel:
    """Compiled code that Python calls. Its annotations are its one signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.kinds = {name: compiled_type(kind) for name, kind in function.__annotations__.items() if name != "return"}

    @functools.cached_property
    def unchecked(self) -> Callable[..., Any]:
        """The machine code itself, for a caller in a hurry that has made sure of its arrays."""
        dispatcher: Any = Dispatcher(self.function, {}, _OPTIONS | {"nogil": True}, KernelCompiler)
        dispatcher._cache, self._dispatcher = KernelCache(self.function), dispatcher
        with compiling():
            return dispatcher.compile(tuple(self.kinds.values()))

    def __call__(self, *arguments: Any) -> Any:
        for (name, kind), argument in zip(self.kinds.items(), arguments, strict=True):
            if isinstance(kind, types.Array):
                check_array(name, kind, argument)
            elif isinstance(argument, Struct) and argument._numba_type_ != kind:
                raise TypeError(f"{name} must be a {kind}")
        return self.unchecked(*arguments)


kernel = Kernel


def inner(function: Callable[..., Any], **options: Any) -> Any:
    """Compiled code that only kernels call."""
    return Dispatcher(function, {}, _OPTIONS | {"no_cpython_wrapper": True} | options, InnerCompiler)


def inlined(function: Callable[..., Any]) -> Any:
    """Small code that is optimised as part of its callers."""
    # With no allocator, numba lets no function return a new view of an array. Its own inlining is far slower.
    returns_array = get_origin(function.__annotations__["return"]) is Annotated
    return inner(function, inline="always") if returns_array else inner(function, forceinline=True)


@intrinsic
def call(typing_context: Any, address: Any, rows: Any, arguments: Any) -> Any:
    """Run a routine of `codegen.routines` on some rows of the arrays in `arguments`. A lone row serves for all."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        indices = context.make_array(rows)(context, builder, values[1])
        passed = [indices.data, indices.nitems]
        for index, kind in enumerate(arguments):
            value = builder.extract_value(values[2], index)
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                length, stride = (builder.extract_value(part, 0) for part in (array.shape, array.strides))
                is_shared = builder.icmp_signed("==", length, length.type(1))
                passed += [array.data, builder.select(is_shared, stride.type(0), stride)]
            else:
                passed.append(value)
        prototype = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(values[0], prototype.as_pointer()), passed)

    return types.void(address, rows, arguments), generate


@intrinsic
def array_at(typing_context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """A C program's memory as an array. The shape is a length or a tuple."""
    is_vector = isinstance(shape, types.Integer)
    kind = types.Array(dtype.instance_type, 1 if is_vector else len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        lengths = [values[1]] if is_vector else cgutils.unpack_tuple(builder, values[1])
        size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        strides = list(itertools.accumulate(lengths[:0:-1], builder.mul, initial=size))[::-1]
        populate_array(array, builder.inttoptr(values[0], array.data.type), lengths, strides, size, None)
        return array._getvalue()

    return kind(types.intp, types.intp if is_vector else types.UniTuple(types.intp, kind.ndim), dtype), generate


@intrinsic
def copy(typing_context: Any, source: Any, target: Any) -> Any:
    """Copy one contiguous vector to the start of another. Slice assignment would allocate."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        origin, destination = (context.make_array(source)(context, builder, value) for value in values)
        cgutils.raw_memmove(builder, destination.data, origin.data, origin.nitems, origin.itemsize)

    is_plain = source.layout == target.layout == "C" and source.dtype == target.dtype
    return (types.void(source, target), generate) if is_plain else None
