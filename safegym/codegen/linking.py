"""Compile a function only as far as its callers need.

numba optimises each function together with all that it calls, and makes machine code of the whole. For calls nested
five deep, that is a third of a cold start, and only the outermost result is ever run.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class LinkedOnly(JITCodeLibrary):
    """IR for other libraries to link, with no machine code of its own."""

    @property
    def codegen(self) -> Any:
        """numba asks for it to store a Python environment beside the machine code."""
        return SimpleNamespace(set_env=lambda *_: None)

    def finalize(self) -> None:
        # Its own code only, before the rest is linked in. With no pass at all, batches run a fifth slower.
        super()._optimize_final_module()
        super().finalize()

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class InnerCompiler(Compiler):
    library_class: type[LinkedOnly] = LinkedOnly

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()
