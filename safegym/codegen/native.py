"""Compile a system's equations to machine code with numba, cached on disk.

Each system yields a few small C functions. The kernels that step, roll out and filter take their addresses,
so those kernels are compiled once for all systems.
"""

import contextlib
import functools
import gc
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numba.extending
import numpy as np
import platformdirs
from llvmlite import ir
from numba import types
from numba.core import cgutils

from safegym.arrays import Floats
from safegym.codegen import executors, integrator, scalar
from safegym.files import write_whole
from safegym.math import primitives

_njit: Any = functools.partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
intrinsic: Any = numba.extending.intrinsic


@functools.cache
def _compiled_sources() -> str:
    """A digest of the package's compiled code. numba's cache notices a change only in a function's own file."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    helper = re.compile(rb"(?m)^ *@(inlined|inner|intrinsic|jit)$")
    return hashlib.sha256(b"".join(filter(helper.search, sources))).hexdigest()[:12]


def kernel(function: Callable[..., Any]) -> Any:
    """Compiled code that Python calls, with arrays to work in and to write to.

    Compiled code makes no arrays, so it need not count references, which is slow to compile and to run.
    Call it with one set of types only: two processes that cache different ones at once can mix their files up.
    """
    function.__qualname__ += f"_{_compiled_sources()}"
    return _njit(function, cache=True, nogil=True)


def inner(function: Callable[..., Any]) -> Any:
    """Compiled code that only kernels call."""
    return _njit(function, no_cpython_wrapper=True)


def inlined(function: Callable[..., Any]) -> Any:
    """Code that is compiled only as part of its callers. Every level of `inner` compiles all below it once more."""
    return _njit(function, inline="always")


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


_DOUBLES, _SINGLES = types.CPointer(types.float64), types.CPointer(types.float32)
_SIGNATURES = {
    "euler": types.float64(_DOUBLES, _DOUBLES, types.float64, types.int64),
    "rk4": types.float64(_DOUBLES, _DOUBLES, types.float64, types.int64),
    "encode": types.float64(_DOUBLES, _SINGLES),
    "differentiate": types.float64(_DOUBLES, _SINGLES, types.float64, _DOUBLES),
}

_HEADER = """from safegym.codegen.integrator import integrators
from safegym.codegen.scalar import *


"""
_HOLD = """def {method}(x, u, period, substeps):
    ({x}), least = hold_{method}(({x}), ({u}), period, substeps)
    return least


"""
_BARRIER = """def encode(x, out):
    {features} = features(x)
    return constraint(x)


def differentiate(x, w, gain, out):
    drift, {gains} = lie(x, ({weights}))
    return drift
"""


def cache_folder() -> Path:
    return Path(os.environ.get("SAFEGYM_CACHE") or platformdirs.user_cache_dir("safegym"))


def _items(pattern: str, count: int) -> str:
    return " ".join(pattern.format(index) + "," for index in range(count))


def _cache_name(source: str, *modules: ModuleType) -> str:
    """A name that changes with the source, and with the modules that give it its meaning."""
    return "safegym_" + hashlib.sha256("".join([source, *map(inspect.getsource, modules)]).encode()).hexdigest()[:24]


@functools.lru_cache(maxsize=64)
def _lie_source(equations: Any) -> str:
    """Kept on disk, since differentiating can take a second of each start."""
    name = _cache_name(equations.plant_source + equations.feature_source, executors, primitives)
    path = cache_folder() / f"{name}.txt"
    if not path.exists():
        write_whole(path, equations.lie_source)
    return path.read_text()


@functools.cache
def _module(source: str) -> ModuleType:
    # numba caches only code that lives in a file, and does not notice changes in the files that it imports.
    name = _cache_name(source, integrator, scalar)
    path = cache_folder() / f"{name}.py"
    if not path.exists() or path.read_text() != source:
        write_whole(path, source)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _compiled(source: str, name: str) -> Any:
    return numba.cfunc(_SIGNATURES[name], cache=True, error_model="numpy")(getattr(_module(source), name))


def address(equations: Any, name: str) -> int:
    """Where one of a system's C functions lives in this process.

    - ``euler`` and ``rk4`` (x, u, period, substeps) advance x in place and return the least c.
    - ``encode`` (x, out) writes the network's features and returns c.
    - ``differentiate`` (x, w, gain, out) writes L_gV and returns L_fV, where ∂r/∂features is gain·w.
    """
    source = _HEADER + equations.plant_source
    if name in ("euler", "rk4"):
        source += "hold_euler, hold_rk4 = integrators(globals())\n\n\n"
        source += _HOLD.format(method=name, x=_items("x[{}]", len(equations.x)), u=_items("u[{}]", len(equations.u)))
    else:
        count = len(equations.features)
        source += equations.feature_source + _lie_source(equations)
        source += _BARRIER.format(
            features=_items("out[{}]", count),
            gains=_items("out[{}]", len(equations.u)),
            weights=_items("gain * w[{}]", count),
        )
    return int(_compiled(source, name).address)


@intrinsic
def call(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of arguments; an array is passed as a pointer to its data."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        passed = []
        for index, kind in enumerate(arguments):
            value = builder.extract_value(values[1], index)
            is_array = isinstance(kind, types.Array)
            passed.append(context.make_array(kind)(context, builder, value).data if is_array else value)
        prototype = ir.FunctionType(ir.DoubleType(), [value.type for value in passed])
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), passed)

    return types.float64(function, arguments), generate


@intrinsic
def copy(typing_context: Any, source: Any, target: Any) -> Any:
    """Copy one contiguous vector to the start of another. Slice assignment would allocate."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        origin, destination = (context.make_array(source)(context, builder, value) for value in values)
        cgutils.raw_memmove(builder, destination.data, origin.data, origin.nitems, origin.itemsize)

    is_plain = source.layout == target.layout == "C" and source.dtype == target.dtype
    return (types.void(source, target), generate) if is_plain else None


@kernel
def _hold_rows(hold: int, states: Floats, controls: Floats, period: float, substeps: int, least: Floats) -> None:
    for row in range(len(states)):
        least[row] = call(hold, (states[row], controls[row], period, substeps))


def hold_rows(hold: int, states: Floats, controls: Floats, period: float, substeps: int) -> Floats:
    """Advance each state in place under its control, and return the least c on its way."""
    least = np.empty(len(states))
    _hold_rows(hold, states, controls, period, substeps, least)
    return least
