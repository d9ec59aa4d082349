"""Structs outside their process: as an object file's constants, or as an image that is copied to a caller's memory."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.array_utils import byte_bounds

from safegym.codegen import routines
from safegym.codegen.structs import Struct, pack

ALIGNMENT = 64
"""A cache line, across which a vector load costs double."""
POINTER, _BYTE, _WORD = ir.IntType(8).as_pointer(), ir.IntType(8), ir.IntType(64)
_WORD_SIZE = 8


def _arrays(item: Any) -> Iterator[Any]:
    if isinstance(item, np.ndarray):
        yield from [item] * (item.size > 0)
    elif not isinstance(item, int):
        for part in item if isinstance(item, tuple) else pack(item):
            yield from _arrays(part)


class _Block:
    """Arrays that overlap, and must go on doing so."""

    def __init__(self, array: Any) -> None:
        self.start, self.content, self.alignment = byte_bounds(array)[0], bytearray(), _WORD_SIZE
        self.is_constant = False

    def add(self, array: Any, is_constant: bool) -> None:
        offset = byte_bounds(array)[0] - self.start
        self.content[offset : offset + array.nbytes] = array.tobytes()
        self.is_constant |= is_constant
        # Only networks are read by whole vectors.
        self.alignment = ALIGNMENT if array.dtype == np.float32 else self.alignment


def _blocks(constant: Struct, variable: Struct) -> dict[int, _Block]:
    """By the address of each of their arrays."""
    found = [(array, root is constant) for root in (constant, variable) for array in _arrays(root)]
    blocks: dict[int, _Block] = {}
    block = None
    for array, is_constant in sorted(found, key=lambda pair: byte_bounds(pair[0])):
        if block is None or array.ctypes.data >= block.start + len(block.content):
            block = _Block(array)
        block.add(array, is_constant)
        blocks[array.ctypes.data] = block
    return blocks


class Image:
    """Writes one struct, with all that it leads to, as constants of a module, and lays another out in memory.

    Args:
        define: Gives the module's function for the routine at an address.
        reserved: The bytes to leave free at the start of the memory.
    """

    def __init__(
        self,
        module: Any,
        constant: Struct,
        variable: Struct,
        pointer_size: int,
        define: Callable[[int], Any],
        reserved: int,
    ) -> None:
        self._module, self._pointer_size, self._define = module, pointer_size, define
        self._blocks, self._memory = _blocks(constant, variable), bytearray(reserved)
        self._places: dict[Any, Any] = {}
        self._pointers: dict[int, Any] = {}
        self.constant, self.variable = self._place(constant, True), self._place(variable, False)
        """A pointer, and an offset in the memory."""
        self.size = len(self._memory)

    def _global(self, value: Any, alignment: int) -> Any:
        variable = ir.GlobalVariable(self._module, value.type, self._module.get_unique_name("data"))
        variable.initializer, variable.align, variable.linkage = value, alignment, "private"
        variable.global_constant = variable.unnamed_addr = True
        return variable.bitcast(POINTER)

    def _bytes(self, content: bytes | bytearray, alignment: int, is_constant: bool) -> Any:
        if is_constant:
            return self._global(ir.ArrayType(_BYTE, len(content))(bytearray(content)), alignment)
        self._memory += bytes(-len(self._memory) % alignment) + content
        return len(self._memory) - len(content)

    def _record(self, words: list[Any], size: int, is_constant: bool) -> Any:
        """Numbers and pointers, with `size` bytes for each. A narrower pointer comes first, as a low half does."""
        places = [
            None if isinstance(word, int) and not routines.is_address(word) else self._place(word, is_constant)
            for word in words
        ]
        if is_constant:
            padding = [ir.IntType(32)(0)] * (size > self._pointer_size)
            parts = ([_WORD(word)] if at is None else [at, *padding] for word, at in zip(words, places, strict=True))
            return self._global(ir.Constant.literal_struct([one for part in parts for one in part]), _WORD_SIZE)
        numbers = (word if at is None else 0 for word, at in zip(words, places, strict=True))
        start = self._bytes(b"".join(one.to_bytes(size, "little", signed=True) for one in numbers), _WORD_SIZE, False)
        self._pointers |= {start + size * index: at for index, at in enumerate(places) if at is not None}
        return start

    def _place(self, item: Any, is_constant: bool) -> Any:
        """Where a routine, an array, a struct or a tuple of structs is: a constant pointer, or an offset."""
        if isinstance(item, np.ndarray):
            if not item.size:
                return self._bytes(bytes(_WORD_SIZE), _WORD_SIZE, True)
            block = self._blocks[item.ctypes.data]
            if block not in self._places:
                self._places[block] = self._bytes(block.content, block.alignment, block.is_constant)
            start, offset = self._places[block], item.ctypes.data - block.start
            return start.gep([_WORD(offset)]) if block.is_constant else start + offset
        if item not in self._places:
            if isinstance(item, int):
                self._places[item] = self._define(item).bitcast(POINTER)
            elif isinstance(item, tuple):
                self._places[item] = self._record(list(item), self._pointer_size, is_constant)
            else:
                self._places[item] = self._record(pack(item, self._pointer_size), _WORD_SIZE, is_constant)
        return self._places[item]

    def write(self, builder: Any, memory: Any) -> None:
        """Write the instructions that set up some aligned memory."""
        fill = self._module.declare_intrinsic("llvm.memset", [POINTER, _WORD])
        move = self._module.declare_intrinsic("llvm.memcpy", [POINTER, POINTER, _WORD])
        is_volatile = ir.IntType(1)(0)

        def at(offset: int) -> Any:
            return builder.gep(memory, [_WORD(offset)])

        builder.call(fill, [memory, _BYTE(0), _WORD(self.size), is_volatile])
        # Most of it is zeros, which need no room in the file.
        for run in re.finditer(rb"[^\0](?:\0{0,%d}[^\0])*" % ALIGNMENT, self._memory):
            builder.call(move, [at(run.start()), self._bytes(run[0], 1, True), _WORD(len(run[0])), is_volatile])
        for offset, place in self._pointers.items():
            pointer = at(place) if isinstance(place, int) else place
            builder.store(pointer, builder.bitcast(at(offset), POINTER.as_pointer()))
