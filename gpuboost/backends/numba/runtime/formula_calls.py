"""Call formulas from compiled loops. Their traces are emitted as LLVM IR, which skips Numba's
type inference and lowering.
"""

from functools import cache
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from gpuboost.backends.numba.runtime.numba_internals import emit_data_pointer, emit_tuple_members
from gpuboost.codegen.llvm_emitter import emit_llvm_instructions
from gpuboost.codegen.tracer import Formula, SymbolicArray, Trace, trace_formula


def _convert_argument_types(trace: Trace, actual_types: tuple) -> list[Any]:
    """Return the types to call with: scalars are converted, and arrays and structs must match."""
    argument_types = []
    for argument, actual_type in zip(trace.arguments, actual_types, strict=True):
        declared_type = numba.from_dtype(argument.dtype)
        if isinstance(argument, SymbolicArray):
            is_valid = actual_type.dtype == declared_type and actual_type.layout == "C"
            argument_types.append(actual_type)
        else:
            is_valid = not argument.dtype.names or actual_type == declared_type
            argument_types.append(declared_type)
        if not is_valid:
            raise numba.TypingError(f"{trace.name} cannot take {actual_type} as {argument.name}")
    return argument_types


@cache
def jit_formula(formula: Formula) -> Any:
    """Make ``formula`` callable from compiled code. It is traced only on a disk cache miss."""
    get_trace = cache(lambda: trace_formula(formula))

    def call_formula(_: Any, *actual_types: Any) -> Any:
        trace = get_trace()
        argument_types = _convert_argument_types(trace, actual_types)
        result_types = [numba.from_dtype(result.dtype) for result in trace.results]
        if len(result_types) > 1:
            result_type = types.BaseTuple.from_types(result_types)
        else:
            result_type = result_types[0] if result_types else numba.void

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            argument_values = [
                emit_data_pointer(context, builder, argument_type, value)
                if isinstance(argument_type, types.Array)
                else value
                for argument_type, value in zip(
                    argument_types, emit_tuple_members(builder, values[0]), strict=True
                )
            ]
            results = emit_llvm_instructions(builder, trace, argument_values)
            if len(results) > 1:
                return context.make_tuple(builder, result_type, results)
            return results[0] if results else context.get_dummy_value()

        return result_type(types.StarArgTuple.from_types(argument_types)), generate_code

    return intrinsic(call_formula)
