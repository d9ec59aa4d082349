"""Kernels and their structs as an object file for C programs.

Beside the kernels it has ``size_t PREFIX_memory_size(void)`` and ``void PREFIX_reset(void *memory)``. The memory
starts, once aligned, with a stamp. That tells whether it was reset for this object at this address, and which CPU's
code to run.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from safegym.codegen import routines, runtime
from safegym.codegen.images import ALIGNMENT, POINTER, Image
from safegym.codegen.jit import Kernel, compiling
from safegym.codegen.recording import Recording
from safegym.codegen.structs import Struct
from safegym.codegen.targets import Target

_WORD, _STAMP_SIZE = ir.IntType(64), 8


class Entry(NamedTuple):
    """A kernel as a C function. An int is a size_t or a pointer there, and may be returned as an int too.

    If the kernel starts with the constant struct and the variable one, the function has the memory in their place.
    """

    name: str
    kernel: Kernel
    refusal: float
    """What it returns for memory that was not reset."""

    @property
    def has_memory(self) -> bool:
        return not all(isinstance(kind, types.Number) for kind in self.kernel.kinds.values())

    def prototype(self, integer: Any) -> Any:
        kinds = {int: integer, float: ir.DoubleType()}
        *parameters, result = (kinds[kind] for kind in self.kernel.function.__annotations__.values() if kind in kinds)
        return ir.FunctionType(result, [POINTER] * self.has_memory + parameters)


class ObjectFile(NamedTuple):
    content: bytes
    memory_size: int


def _linked(texts: Sequence[str], target: Target, cpu: str, context: Any) -> Any:
    heading = f'target triple = "{target.triple}"\ntarget datalayout = "{target.machine.target_data}"\n'
    attributes = f'nounwind "target-cpu"="{cpu}"' + ' "tune-cpu"="generic"' * cpu.startswith("x86-64")
    whole = binding.parse_assembly(heading, context)
    for text in texts:
        text = re.sub(r"(?m)^target (triple|datalayout).*$", "", text)
        whole.link_in(
            binding.parse_assembly(heading + re.sub(r"(?m)^define .*$", rf"\g<0> {attributes}", text), context)
        )
    return whole


def _hide_all_but(module: Any, names: Sequence[str]) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in names and symbol.linkage != binding.Linkage.private:
            symbol.linkage = "internal"


def _wrap(module: Any, name: str, entry: Entry, symbol: str, image: Image, integer: Any) -> None:
    """A function that takes aligned memory, and calls the kernel by numba's convention."""
    function = ir.Function(module, entry.prototype(integer), name)
    builder, returned = ir.IRBuilder(function.append_basic_block()), function.ftype.return_type
    arguments = [builder.zext(one, _WORD) if one.type == integer else one for one in function.args]
    if entry.has_memory:
        arguments[:1] = image.constant, builder.gep(arguments[0], [_WORD(image.variable)])
    result = builder.alloca(_WORD if returned == integer else returned)
    arguments = [result, builder.alloca(POINTER), *arguments]
    kernel = ir.Function(module, ir.FunctionType(ir.IntType(32), [one.type for one in arguments]), symbol)
    has_raised = builder.icmp_signed("!=", builder.call(kernel, arguments), ir.IntType(32)(0))
    value = builder.trunc(builder.load(result), integer) if returned == integer else builder.load(result)
    builder.ret(builder.select(has_raised, returned(entry.refusal), value))


def _code_for(
    cpu: str,
    target: Target,
    entries: Sequence[Entry],
    recording: Recording,
    structs: tuple[Struct, Struct],
    together: int,
    context: Any,
) -> tuple[Any, int]:
    """A module with ``NAME.CPU`` for reset and each entry, and the size of its memory."""
    module, integer = ir.Module(), ir.IntType(8 * target.pointer_size)

    def define(address: int) -> Any:
        return routines.define_again(module, module.get_unique_name("routine"), address, together)

    image = Image(module, *structs, target.pointer_size, define, _STAMP_SIZE)
    reset = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), f"reset.{cpu}")
    builder = ir.IRBuilder(reset.append_basic_block())
    image.write(builder, reset.args[0])
    builder.ret_void()
    for entry in entries:
        _wrap(module, f"{entry.name}.{cpu}", entry, recording.symbols[entry.kernel.function.__name__], image, integer)
    code = _linked([str(module), *recording.modules], target, cpu, context)
    _hide_all_but(code, [reset.name, *(f"{entry.name}.{cpu}" for entry in entries)])
    _optimise(code, target)
    return code, image.size


def _optimise(module: Any, target: Target) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # Both gain speed for size, and a microcontroller is short of flash.
    options.loop_vectorization = options.loop_unrolling = not target.is_microcontroller
    builder = binding.create_pass_builder(target.machine, options)
    builder.getModulePassManager().run(module, builder)


def _interface(prefix: str, target: Target, entries: Sequence[Entry], memory_size: int, seal: int) -> Any:
    """The functions that C calls."""
    module, integer = ir.Module(), ir.IntType(8 * target.pointer_size)

    def begin(name: str, prototype: Any) -> Any:
        return ir.IRBuilder(ir.Function(module, prototype, f"{prefix}_{name}").append_basic_block())

    def finish(builder: Any, value: Any) -> None:
        builder.ret_void() if value is None or value.type == ir.VoidType() else builder.ret(value)

    def forward(name: str, prototype: Any, refusal: Any) -> None:
        builder = begin(name, prototype)
        memory, *rest = builder.function.args
        with builder.if_then(builder.icmp_unsigned("==", memory, POINTER(None))):
            finish(builder, refusal)
        memory = builder.gep(memory, [builder.and_(builder.neg(builder.ptrtoint(memory, _WORD)), _WORD(ALIGNMENT - 1))])
        stamp, own = (
            builder.bitcast(memory, _WORD.as_pointer()),
            builder.add(builder.ptrtoint(memory, _WORD), _WORD(seal)),
        )
        if name != "reset":
            level = builder.sub(builder.load(stamp), own)
        elif len(target.cpus) > 1:
            level = builder.call(ir.Function(module, ir.FunctionType(_WORD, []), "processor_level"), [])
        else:
            level = _WORD(0)
        for index, cpu in enumerate(target.cpus):
            with builder.if_then(builder.icmp_unsigned("==", level, _WORD(index))):
                value = builder.call(ir.Function(module, prototype, f"{name}.{cpu}"), [memory, *rest])
                if name == "reset":
                    builder.store(builder.add(own, level), stamp)
                finish(builder, value)
        finish(builder, refusal)

    begin("memory_size", ir.FunctionType(integer, [])).ret(integer(memory_size))
    forward("reset", ir.FunctionType(ir.VoidType(), [POINTER]), None)
    for entry in entries:
        prototype = entry.prototype(integer)
        if entry.has_memory:
            forward(entry.name, prototype, prototype.return_type(entry.refusal))
        else:
            builder = begin(entry.name, prototype)
            builder.ret(
                builder.call(ir.Function(module, prototype, f"{entry.name}.{target.cpus[0]}"), builder.function.args)
            )
    return module


@global_compiler_lock
def build(
    prefix: str,
    target: Target,
    entries: Sequence[Entry],
    recording: Recording,
    structs: tuple[Struct, Struct],
    together: int,
) -> ObjectFile:
    """The first struct is constant, and the second as `reset` leaves it. Routines move `together` rows at once."""
    context, parts = binding.create_context(), []
    with compiling():
        for cpu in target.cpus:
            own = [entry for entry in entries if entry.has_memory or cpu == target.cpus[0]]
            code, size = _code_for(cpu, target, own, recording, structs, together, context)
            parts.append(code)
        size += ALIGNMENT - 1
        seal = int.from_bytes(hashlib.sha256(prefix.encode() + parts[0].as_bitcode()).digest()[:7])
        whole = _linked([str(_interface(prefix, target, entries, size, seal))], target, target.cpus[0], context)
        for part in parts:
            whole.link_in(part)
        public = [f"{prefix}_{name}" for name in ("memory_size", "reset", *(entry.name for entry in entries))]
        _hide_all_but(whole, public)
        # Each CPU's code came with a copy of the weights.
        passes = binding.create_new_module_pass_manager()
        passes.add_constant_merge_pass()
        passes.run(whole, binding.create_pass_builder(target.machine, binding.create_pipeline_tuning_options()))
        support = binding.parse_assembly(runtime.source(target), context)
        support.triple, support.data_layout = whole.triple, whole.data_layout
        whole.link_in(support)
        _hide_all_but(whole, public)
        whole.verify()
        return ObjectFile(target.machine.emit_object(whole), size)
