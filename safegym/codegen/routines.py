"""Turn Python that computes with `Value`s into C functions over chosen rows of arrays, cached on disk."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from safegym.codegen import cache, executors
from safegym.codegen.elementary import Elementary
from safegym.codegen.emitter import INTEGER, Emitter, Value
from safegym.codegen.jit import compiling
from safegym.codegen.linking import Library

WIDTH = 8
"""The rows that move through a routine together. A lone row takes a scalar copy of the same instructions."""
_BYTE = ir.IntType(8)


class Table:
    """An array argument of float64. The routine sees the columns of the current rows."""

    item: Any = ir.DoubleType()

    def __init__(self, emitter: Emitter, rows: Sequence[Any], data: Any, stride: Any) -> None:
        self._emitter, builder = emitter, emitter.builder
        starts = (builder.gep(data, [builder.mul(row, stride)]) for row in rows)
        self._rows = [builder.bitcast(start, self.item.as_pointer()) for start in starts]

    def _cells(self, column: int) -> list[Any]:
        return [self._emitter.builder.gep(row, [INTEGER(column)]) for row in self._rows]

    def read(self, columns: int) -> tuple[Value, ...]:
        builder = self._emitter.builder
        cells = map(self._cells, range(columns))
        return tuple(self._emitter.vector([builder.fpext(builder.load(c), Table.item) for c in own]) for own in cells)

    def write(self, *values: Any) -> None:
        """Only after every `read` of the same array: the last row may stand in several places."""
        builder = self._emitter.builder
        for column, value in enumerate(values):
            for cell, scalar in zip(self._cells(column), self._emitter.scalars(value), strict=True):
                builder.store(builder.fptrunc(scalar, self.item), cell)


class SingleTable(Table):
    """An array argument of float32."""

    item = ir.FloatType()


class SharedTable(Table):
    """An array argument of one row, which serves all."""

    _taken = 0

    def take(self, count: int) -> list[Value]:
        """The next columns."""
        self._taken += count
        cells = (
            self._emitter.builder.gep(self._rows[0], [INTEGER(column)])
            for column in range(self._taken - count, self._taken)
        )
        return [self._emitter.splat(self._emitter.builder.load(cell)) for cell in cells]

    def pick(self, column: Value) -> Value:
        """For each row, the entry in its own column, which must exist."""
        builder = self._emitter.builder
        cells = (builder.gep(self._rows[0], [builder.fptosi(at, INTEGER)]) for at in self._emitter.scalars(column))
        return self._emitter.vector([builder.load(cell) for cell in cells])


Routine = Callable[..., None]
"""``routine(functions, *arguments)``, each argument annotated as a kind of `Table` or a float `Value`.

`functions` has what the source defines, the elementary functions, the integrators and the emitter's `loop`.
"""


def _define(module: Any, name: str, source: str, routine: Routine, together: int = WIDTH) -> Any:
    kinds = [kind for kind in routine.__annotations__.values() if kind in (Table, SingleTable, SharedTable, Value)]
    parts = [[ir.DoubleType()] if kind is Value else [_BYTE.as_pointer(), INTEGER] for kind in kinds]
    prototype = ir.FunctionType(ir.VoidType(), [INTEGER.as_pointer(), INTEGER, *(t for part in parts for t in part)])
    function = ir.Function(module, prototype, name)
    entry, test, choice, end = (function.append_basic_block() for _ in range(4))
    blocks = {width: function.append_basic_block() for width in sorted({1, together})}
    indices, count, *rest = function.args
    builder = ir.IRBuilder(entry)
    last = builder.sub(count, INTEGER(1))
    builder.branch(test)

    builder.position_at_end(test)
    first = builder.phi(INTEGER)
    first.add_incoming(INTEGER(0), entry)
    following = builder.add(first, INTEGER(together))
    builder.cbranch(builder.icmp_signed("<", first, count), choice, end)
    builder.position_at_end(choice)
    builder.cbranch(builder.icmp_signed("==", first, last), blocks[1], blocks[together])
    for width, block in blocks.items():
        builder.position_at_end(block)
        emitter, given = Emitter(builder, width), iter(rest)
        places = (builder.add(first, INTEGER(lane)) for lane in range(width))
        places = (builder.select(builder.icmp_signed("<", place, last), place, last) for place in places)
        rows = [builder.load(builder.gep(indices, [place])) for place in places]
        arguments = [
            emitter.splat(next(given)) if kind is Value else kind(emitter, rows, next(given), next(given))
            for kind in kinds
        ]
        elementary = Elementary(emitter)
        scope = {name: getattr(elementary, name) for name in executors.LIBRARY_FUNCTIONS}
        routine(executors.run(source, scope | {"loop": emitter.loop}), *arguments)
        first.add_incoming(following, builder.block)
        builder.branch(test)
    ir.IRBuilder(end).ret_void()
    return function


_libraries: dict[str, Any] = {}
"""Machine code lives as long as its library."""
_builds: dict[int, Callable[[], tuple[str, Routine]]] = {}
"""By address."""


@global_compiler_lock
def address(key: str, build: Callable[[], tuple[str, Routine]]) -> int:
    """Where a routine lives in this process, for `jit.call`.

    `build` gives the generated source and the routine. It runs only if nothing is cached under `key`.
    """
    name, context = "safegym_" + cache.name_for(key), cpu_target.target_context
    if name not in _libraries:
        if stored := cache.load(name):
            library = context.codegen().unserialize_library(stored)
        else:
            library = Library(context.codegen(), name)
            library.enable_object_caching()
            module = library.create_ir_module(name)
            with compiling():
                _define(module, name, *build())
                library.add_ir_module(module)
                cache.store(name, library.serialize_using_object_code())
        _libraries[name] = library
    found = int(_libraries[name].get_pointer_to_function(name))
    _builds.setdefault(found, build)
    return found


def is_address(number: int) -> bool:
    return number in _builds


def define_again(module: Any, name: str, address: int, together: int) -> Any:
    """Write the routine that lives at an address into another module, moving so many rows together."""
    return _define(module, name, *_builds[address](), together)
