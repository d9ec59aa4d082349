"""Compile each function once, and only as far as its callers need.

numba compiles a function again for each constant that it is called with. It also optimises each function together with
all that it calls, and makes machine code of the whole, though only the outermost result is ever run.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import InlineOverloads, NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes, MakeFunctionToJitFunction, WithLifting

_NEEDLESS = WithLifting, InlineClosureLikes, MakeFunctionToJitFunction, NopythonRewrites, InlineOverloads
"""Kernels have no ``with``, no closure and no array expression."""


class Library(JITCodeLibrary):
    """Optimises its own code with the parts that it inlines, and only then links the rest."""

    is_inlined = False

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def finalize(self) -> None:
        self.called: list[Library] = []
        for library in dict.fromkeys(self._linking_libraries):
            if isinstance(library, Library) and not library.is_inlined:
                self.called.append(library)
            else:
                self._final_module.link_in(library._get_module_for_linking(), preserve=True)
                self.called += library.called if isinstance(library, Library) else []
        if not self.is_inlined:
            options = binding.create_pipeline_tuning_options(speed_level=2)
            # The loops are short, or have vectors of their own, so these would only make more code.
            options.loop_vectorization = options.loop_unrolling = False
            builder = binding.create_pass_builder(self._codegen._tm, options)
            builder.getModulePassManager().run(self._final_module, builder)
        self._linking_libraries = [] if self.is_inlined else self.called
        super().finalize()


class LinkedOnly(Library):
    """IR for other libraries to link, with no machine code of its own."""

    @property
    def codegen(self) -> Any:
        """numba asks for it to store a Python environment beside the machine code."""
        return SimpleNamespace(set_env=lambda *_: None)

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class KernelCompiler(Compiler):
    library_class: type[Library] = Library

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.is_inlined = self.state.flags.forceinline
        self.state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _NEEDLESS]
        return [pipeline]


class InnerCompiler(KernelCompiler):
    library_class: type[Library] = LinkedOnly


class Dispatcher(CPUDispatcher):
    """Takes a constant argument as any value of its type."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)
