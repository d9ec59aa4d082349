"""The data that kernels take: arrays of declared kinds, and structs of them that are passed as one pointer."""

import dataclasses
import functools
import itertools
import struct
import typing
from typing import Annotated, Any, NoReturn, dataclass_transform

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, lower_getattr_generic, models, register_model, unbox

from safegym.arrays import Flags, Floats, Rows, Singles

Vector = Annotated[Floats, types.float64[::1]]
Matrix = Annotated[Floats, types.float64[:, ::1]]
Cube = Annotated[Floats, types.float64[:, :, ::1]]
SingleVector = Annotated[Singles, types.float32[::1]]
SingleMatrix = Annotated[Singles, types.float32[:, ::1]]
Indices = Annotated[Rows, types.int64[::1]]
Verdicts = Annotated[Flags, types.boolean[::1]]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_WORD = ir.IntType(64)
_ARRAY_HEADER = "data", "nitems", "itemsize"
"""The words of an array before its shape and strides."""


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__(name)
        self.fields, self.offsets, offset = fields, {}, 0
        for field, kind in fields.items():
            self.offsets[field] = offset
            offset += len(_ARRAY_HEADER) + 2 * kind.ndim if isinstance(kind, types.Array) else 1


def compiled_type(annotation: Any) -> Any:
    """numba's type for a scalar, an array alias above, a struct or a tuple of structs."""
    if typing.get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    if typing.get_origin(annotation) is tuple:
        return types.Array(compiled_type(annotation.__args__[0]), 1, "C")
    return _SCALARS.get(annotation) or annotation._numba_type_


def check_array(name: str, kind: Any, array: Any) -> None:
    """Compiled code trusts the layout that it is told, so a wrong one must not reach it."""
    if array.ndim != kind.ndim or array.dtype.char not in _codes(kind.dtype.name) or not array.flags.c_contiguous:
        raise TypeError(f"{name} must be a C-ordered {kind}, got {array.dtype} of shape {array.shape}")


@functools.cache
def _codes(dtype: str) -> str:
    """A 64-bit integer has two codes on some systems."""
    return "".join(code for code in "?fdlq" if np.dtype(code) == np.dtype(dtype))


@dataclass_transform(frozen_default=True, eq_default=False)
class Struct:
    """A frozen dataclass whose fields compiled code can read. It holds addresses, so it cannot leave its process."""

    _numba_type_: Any
    address: int

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False)
        fields = {name: compiled_type(annotation) for name, annotation in cls.__annotations__.items()}
        cls._numba_type_ = _StructType(f"{cls.__module__}.{cls.__name__}", fields)

    def __post_init__(self) -> None:
        words, kept = pack(self), []
        for place, word in enumerate(words):
            if isinstance(word, tuple):
                kept.append(word := np.array([member.address for member in word], np.int64))
            if not isinstance(word, int):
                words[place] = word.address if isinstance(word, Struct) else word.ctypes.data
        packed = np.array(words, np.int64)
        vars(self).update(_memory=(packed, kept), address=packed.ctypes.data)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds addresses, so it cannot be copied; build it again")


def pack(instance: Struct, pointer_size: int = 8) -> list[Any]:
    """A struct's 64-bit words. Each is a number, or what it points to: a struct, a tuple of them, or an array."""
    words: list[Any] = []
    for name, kind in instance._numba_type_.fields.items():
        value = getattr(instance, name)
        if isinstance(kind, types.Array) and isinstance(kind.dtype, _StructType):
            words += [tuple(value), len(value), pointer_size, len(value), pointer_size]
        elif isinstance(kind, types.Array):
            check_array(name, kind, value)
            words += [value, value.size, value.itemsize, *value.shape, *value.strides]
        elif kind == types.float64:
            words += struct.unpack("q", struct.pack("d", value))
        else:
            words.append(value if isinstance(kind, _StructType) else int(value))
    return words


register_model(_StructType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _WORD.as_pointer()))


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, owner: _StructType, name: str) -> Any:  # type: ignore[override]
        return owner.fields.get(name)


@lower_getattr_generic(_StructType)
def _load_field(context: Any, builder: Any, owner: _StructType, pointer: Any, name: str) -> Any:
    kind, offsets = owner.fields[name], itertools.count(owner.offsets[name])
    model = context.data_model_manager[kind]

    def load(item: Any) -> Any:
        """Word by word, so that the layout is the same where a pointer fills only half of one."""
        stored = builder.load(builder.bitcast(builder.gep(pointer, [_WORD(next(offsets))]), item.as_pointer()))
        # Otherwise every store to an array would make the compiler fetch the field again.
        stored.set_metadata("invariant.load", builder.module.add_metadata([]))
        return stored

    if not isinstance(kind, types.Array):
        return model.from_data(builder, load(model.get_data_type()))
    array = model.get_value_type()(None)
    for place in map(model.get_field_position, _ARRAY_HEADER):
        array = builder.insert_value(array, load(array.type.elements[place]), place)
    for place in itertools.product(map(model.get_field_position, ("shape", "strides")), range(kind.ndim)):
        array = builder.insert_value(array, load(_WORD), list(place))
    return array


@unbox(_StructType)
def _unbox(kind: _StructType, instance: Any, context: Any) -> Any:
    address = context.pyapi.object_getattr_string(instance, "address")
    pointer = context.pyapi.long_as_voidptr(address)
    context.pyapi.decref(address)
    return NativeValue(context.builder.bitcast(pointer, _WORD.as_pointer()))
