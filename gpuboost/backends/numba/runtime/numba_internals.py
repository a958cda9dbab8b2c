"""Every use of a private Numba API. Check here first when a Numba release breaks the backend.

That covers ``numba.core``, dispatcher attributes, compile results, the calling convention and the
compiler lock. Other modules use only ``numba``, ``numba.extending`` and llvmlite.
"""

import os
import pickle
from hashlib import sha256
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils, serialize
from numba.core.caching import NullCache, _cache_log
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from gpuboost.backends.loop_cache import get_cache_directories, handle_cache_miss
from gpuboost.utils.disk_cache import read_cache_entry, write_cache_entry

_INT64 = ir.IntType(64)
# What threads call: error = entry_point(thread_index, n_threads, arguments_address). The result is
# 0, the address of Numba's exception record, or UNKNOWN_ERROR if the failure has no such record.
_ENTRY_POINT_TYPE = ir.FunctionType(_INT64, [_INT64, _INT64, _INT64])
UNKNOWN_ERROR = 1
_VECTORIZATION_WIDTH = 16

# A child forked while another thread compiles would wait for that thread's lock forever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def is_dispatcher(function: Any) -> bool:
    """Return whether ``function`` is already decorated by ``numba.njit``."""
    return hasattr(function, "py_func")


class _LoopCache(NullCache):
    """A dispatcher's disk cache, with one file per signature.

    Numba's own cache ignores a read-only directory, fails on a truncated file, and has an index
    file that concurrent processes overwrite. It is also tied to the path of the installation.
    """

    def __init__(self, function_name: str) -> None:
        self._function_name = function_name  # it includes the source hash

    def _get_entry_name(self, signature: Any, codegen: Any) -> str:
        key = repr((signature, codegen.magic_tuple()))
        return f"{self._function_name}-{sha256(key.encode()).hexdigest()[:16]}.nbc"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        name = self._get_entry_name(signature, target_context.codegen())
        content = read_cache_entry(get_cache_directories(), name)
        if content is None:
            handle_cache_miss(name)
            return None
        _cache_log("[cache] data loaded from %r", name)  # prints if NUMBA_DEBUG_CACHE is set
        target_context.refresh()
        return CompileResult._rebuild(target_context, *pickle.loads(content))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if compile_result.library.has_dynamic_globals:  # addresses in this process
            return
        name = self._get_entry_name(signature, compile_result.codegen)
        write_cache_entry(get_cache_directories(), name, serialize.dumps(compile_result._reduce()))


def enable_disk_cache(dispatcher: Any) -> None:
    dispatcher._cache = _LoopCache(dispatcher.__name__)


def declare_function(module: ir.Module, function_type: ir.FunctionType, name: str) -> ir.Function:
    return cgutils.get_or_insert_function(module, function_type, name)


def emit_tuple_members(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    return cgutils.unpack_tuple(builder, value)


def emit_data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def emit_element_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return the address of ``array.flat[index]``, where ``array, index = values[:2]``."""
    data = emit_data_pointer(context, builder, signature.args[0], values[0])
    return builder.gep(data, [values[1]])


def _emit_borrowed_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Return ``value`` with no reference counts on its arrays, as threads would contend on them."""
    if isinstance(value_type, types.Array):
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        return array._getvalue()
    if isinstance(value_type, types.BaseTuple):
        members = cgutils.unpack_tuple(builder, value)
        borrowed_members = [
            _emit_borrowed_value(context, builder, member_type, member)
            for member_type, member in zip(value_type, members, strict=True)
        ]
        return context.make_tuple(builder, value_type, borrowed_members)
    return value


@intrinsic
def run_vectorized_loop(
    typing_context: Any, body: Any, begin: Any, end: Any, arguments: Any
) -> Any:
    """Call ``body(index, *arguments)`` for each index in [begin, end), vectorized 16 wide.

    By default, LLVM limits the width to what one register holds of the loop's widest type.
    """
    body_signature = body.get_call_type(typing_context, (numba.uint64, *arguments), {})

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _, begin_value, end_value, arguments_value = values
        compile_result = body.dispatcher.get_compile_result(body_signature)
        context.add_linking_libs([compile_result.library])
        borrowed_arguments = _emit_borrowed_value(context, builder, arguments, arguments_value)
        body_values = cgutils.unpack_tuple(builder, borrowed_arguments)
        with cgutils.for_range(builder, end_value, begin_value) as loop:
            context.call_internal_no_propagate(
                builder, compile_result.fndesc, body_signature, [loop.index, *body_values]
            )
            latch_block = builder.block
        module = builder.module
        width_hint = module.add_metadata(
            ["llvm.loop.vectorize.width", cgutils.int32_t(_VECTORIZATION_WIDTH)]
        )
        loop_metadata = module.add_metadata([builder.function.name + latch_block.name, width_hint])
        # LLVM requires the first operand of loop metadata to be the node itself.
        loop_metadata.operands = loop_metadata, width_hint
        latch_block.terminator.set_metadata("llvm.loop", loop_metadata)

    return numba.void(body, numba.int64, numba.int64, arguments), generate_code


@intrinsic
def call_entry_point(
    _: Any, entry_point: Any, thread_index: Any, n_threads: Any, arguments_address: Any
) -> Any:
    """Call an address that ``create_entry_point`` returned, and return its error, or 0."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], _ENTRY_POINT_TYPE.as_pointer())
        return builder.call(function, values[1:])

    return numba.int64(numba.int64, numba.int64, numba.int64, numba.int64), generate_code


@intrinsic
def create_entry_point(typing_context: Any, body: Any, arguments: Any) -> Any:
    """Wrap ``body(thread_index, n_threads, *arguments)`` in a function that any thread can call.

    Returns its address, the address of the arguments, and their size in 8-byte words. The arguments
    are on the calling function's stack, and that function's caller keeps the arrays alive.
    """
    body_signature = body.get_call_type(typing_context, (numba.int64, numba.int64, *arguments), {})

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compile_result = body.dispatcher.get_compile_result(body_signature)
        context.add_linking_libs([compile_result.library])
        borrowed_arguments = _emit_borrowed_value(context, builder, arguments, values[1])
        arguments_pointer = cgutils.alloca_once_value(builder, borrowed_arguments)

        module = builder.module
        entry_point = ir.Function(module, _ENTRY_POINT_TYPE, module.get_unique_name("entry"))
        entry_point.linkage = "internal"
        thread_index, n_threads, arguments_address = entry_point.args
        entry_builder = ir.IRBuilder(entry_point.append_basic_block())
        loaded_arguments = entry_builder.load(
            entry_builder.inttoptr(arguments_address, arguments_pointer.type)
        )
        body_values = cgutils.unpack_tuple(entry_builder, loaded_arguments)
        status, _ = context.call_internal_no_propagate(
            entry_builder,
            compile_result.fndesc,
            body_signature,
            [thread_index, n_threads, *body_values],
        )
        record_address = entry_builder.ptrtoint(status.excinfoptr, _INT64)
        other_error = entry_builder.select(status.is_error, _INT64(UNKNOWN_ERROR), _INT64(0))
        entry_builder.ret(entry_builder.select(status.is_user_exc, record_address, other_error))

        n_argument_bytes = context.get_abi_sizeof(context.get_value_type(arguments))
        results = [
            builder.ptrtoint(entry_point, _INT64),
            builder.ptrtoint(arguments_pointer, _INT64),
            _INT64((n_argument_bytes + 7) // 8),
        ]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(numba.int64, 3)(body, arguments), generate_code


@intrinsic
def raise_exception_record(_: Any, address: Any) -> Any:
    """Raise the exception whose record an entry point returned. Raise each record only once."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        record = builder.inttoptr(values[0], callconv.excinfo_ptr_t)
        status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, record)
        context.call_conv.return_status_propagate(builder, status)

    return numba.void(numba.int64), generate_code
