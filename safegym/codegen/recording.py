"""Kernels as LLVM IR that no optimiser has yet fitted to this processor.

numba optimises each function as it goes, and keeps only the result. So another process compiles the kernels once more,
into libraries that merely take notes.
"""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.core import cgutils
from numba.core.registry import cpu_target

from safegym.codegen import cache
from safegym.codegen.jit import Kernel, compiling, inner
from safegym.codegen.linking import InnerCompiler, LinkedOnly


class Recording(NamedTuple):
    modules: list[str]
    symbols: dict[str, str]
    """For each kernel's name, its function, which has numba's calling convention."""


class _Notebook(LinkedOnly):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.modules: list[Any] = []

    def add_ir_module(self, ir_module: Any) -> None:
        self.modules.append(ir_module)

    def finalize(self) -> None:
        self._finalized = True


def _take_notes(home: str, names: Sequence[str]) -> Recording:
    context = cpu_target.target_context
    context.refresh()
    context.codegen()._library_class = InnerCompiler.library_class = _Notebook
    libraries, symbols = [], {}
    for name in names:
        kernel = getattr(importlib.import_module(home), name)
        dispatcher, signature = inner(kernel.function), tuple(kernel.kinds.values())
        dispatcher.compile(signature)
        libraries.append(dispatcher.overloads[signature].library)
        symbols[name] = dispatcher.overloads[signature].fndesc.llvm_func_name
    for library in libraries:
        libraries += [other for other in dict.fromkeys(library._linking_libraries) if other not in libraries]
    # The one other library is numba's allocator, which kernels never call.
    modules = (module for library in libraries if isinstance(library, _Notebook) for module in library.modules)
    return Recording([cgutils.normalize_ir_text(str(module)) for module in modules], symbols)


def record(kernels: Sequence[Kernel]) -> Recording:
    """For kernels that one module defines."""
    (home,), names = {kernel.function.__module__ for kernel in kernels}, [one.function.__name__ for one in kernels]
    name = cache.name_for(repr(("recording", home, names)))
    if not (stored := cache.load(name)):
        search = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", "-m", __name__, home, *names]
        child = subprocess.run(command, capture_output=True, text=True, env=os.environ | search)
        if child.returncode:
            raise RuntimeError(f"could not compile {home} for export:\n{child.stderr.strip()}")
        cache.store(name, stored := json.loads(child.stdout.splitlines()[-1]))
    return Recording(*stored)


if __name__ == "__main__":
    with compiling():
        print(json.dumps(_take_notes(sys.argv[1], sys.argv[2:])))
