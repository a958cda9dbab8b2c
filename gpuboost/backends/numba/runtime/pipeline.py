"""Numba compiler pipelines that take less time. Like ``numba_internals``, this uses private APIs.

By default, Numba optimizes every function and generates its machine code, and then does both again
in each caller. Here only a function that Python calls is optimized, with its callees linked in.
"""

import gc
import threading
from typing import Any

import llvmlite.binding as llvm
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder

from gpuboost.backends.loop_cache import compiling_thread_ids

# For language features that the loops do not use: closures, `with`, `literal_unroll` and others.
_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    untyped_passes.LiteralPropagationSubPipelinePass,
    typed_passes.NopythonRewrites,
)


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM IR that is linked into its callers, and has no machine code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        builder = llvm.create_pass_builder(self._codegen._tm, llvm.PipelineTuningOptions())
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.add_dead_code_elimination_pass()
        manager.run(module, builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class LoopCompiler(CompilerBase):
    """Compiles a function that Python calls."""

    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        # The compiler allocates millions of long-lived objects, which each collection would scan.
        was_enabled = gc.isenabled()
        gc.disable()
        compiling_thread_ids.append(threading.get_ident())
        try:
            result = super().compile_extra(function)
        finally:
            compiling_thread_ids.pop()
            if was_enabled:
                gc.enable()
        if not self.state.flags.no_compile:
            # A linked callee needs its environment to build the arguments of an exception.
            for environment in result._find_referenced_environments():
                result.codegen.set_env(environment.env_name, environment)
        return result


class InternalCompiler(LoopCompiler):
    """Compiles a function that only other compiled code calls."""

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), function.__qualname__)
        state.flags.no_compile = True
        result = super().compile_extra(function)
        # Callers find the library by this key, which must be a unique built-in function.
        entry_point = object().__sizeof__
        state.targetctx.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)
