"""Trace a function and compile it with llvmlite, in tens of milliseconds.

A *kernel* is a formula that may also use ``control_flow``. It is specialized on the dtypes of its
arguments, and on the values of those that are functions or Python booleans. Arrays must be
C-contiguous, and are indexed as flat arrays with no bounds check.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from gpuboost.backends.baseline.control_flow import ACTIVE_TRACE
from gpuboost.codegen.llvm_emitter import emit_llvm_instructions, get_llvm_type
from gpuboost.codegen.tracer import Symbol, SymbolicArray, Trace
from gpuboost.utils.threads import run_in_threads, split_range

_POINTER = ir.IntType(8).as_pointer()
# In NumPy's C ABI, an array's data pointer directly follows the object header.
_DATA_POINTER_INDEX = object.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
_MIN_NANOSECONDS_PER_THREAD = 200_000

RecordedCall = tuple[Callable[..., None], tuple]  # a compiled function and its arguments
_recorded_calls: ContextVar[list[RecordedCall] | None] = ContextVar("recorded_calls", default=None)

# A child forked while another thread compiles would wait for llvmlite's lock forever.
_compiler_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiler_lock.acquire,
        after_in_parent=_compiler_lock.release,
        after_in_child=_compiler_lock.release,
    )


def _is_constant(value: Any) -> bool:
    return type(value) is bool or callable(value)


def _trace_kernel(function: Callable[..., None], arguments: tuple) -> Trace:
    trace = Trace(function.__name__)
    for index, value in enumerate(arguments):
        # A constant keeps its position in the compiled function, which ignores it.
        is_object = isinstance(value, np.ndarray) or _is_constant(value)
        argument_class = SymbolicArray if is_object else Symbol
        trace.arguments.append(argument_class(trace, f"argument{index}", np.asarray(value).dtype))
    token = ACTIVE_TRACE.set(trace)
    try:
        pairs = zip(arguments, trace.arguments, strict=True)
        function(*(value if _is_constant(value) else symbol for value, symbol in pairs))
    finally:
        ACTIVE_TRACE.reset(token)
    return trace


def _emit_module(trace: Trace, arguments: tuple) -> ir.Module:
    """Return a module with one function, which takes arrays as Python objects."""
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    parameter_types = [
        get_llvm_type(symbol.dtype) if isinstance(symbol, Symbol) else _POINTER.as_pointer()
        for symbol in trace.arguments
    ]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameter_types), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    values = [
        builder.load(builder.gep(parameter, [ir.IntType(64)(_DATA_POINTER_INDEX)]))
        if isinstance(argument, np.ndarray)
        else parameter
        for parameter, argument in zip(function.args, arguments, strict=True)
    ]
    emit_llvm_instructions(builder, trace, values)
    builder.ret_void()
    return module


def _compile_kernel(function: Callable[..., None], arguments: tuple) -> Any:
    """Return a ctypes function, which releases the GIL."""
    trace = _trace_kernel(function, arguments)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(str(_emit_module(trace, arguments)))
    module.data_layout = str(machine.target_data)
    tuning_options = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning_options.loop_unrolling = False
    tuning_options.loop_interleaving = False
    tuning_options.slp_vectorization = True
    pass_builder = llvm.create_pass_builder(machine, tuning_options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    parameter_types = [
        np.ctypeslib.as_ctypes_type(symbol.dtype)
        if isinstance(symbol, Symbol)
        else ctypes.py_object
        for symbol in trace.arguments
    ]
    compiled: Any = ctypes.CFUNCTYPE(None, *parameter_types)(engine.get_function_address("kernel"))
    compiled.engine = engine  # owns the machine code
    return compiled


class Kernel:
    """A decorator that compiles a function on its first call with each combination of types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._specializations: dict[tuple, Any] = {}

    def __call__(self, *arguments: Any) -> None:
        key = []
        for value in arguments:
            if not isinstance(value, np.ndarray):
                key.append(value if type(value) is bool or callable(value) else type(value))
            elif value.flags.c_contiguous:
                key.append(value.dtype)
            else:
                raise ValueError(f"Argument {len(key)} of {self._function} is not C-contiguous")
        compiled = self._specializations.get(tuple(key))
        if compiled is None:
            with _compiler_lock:
                if tuple(key) not in self._specializations:
                    self._specializations[tuple(key)] = _compile_kernel(self._function, arguments)
            compiled = self._specializations[tuple(key)]
        compiled(*arguments)
        calls = _recorded_calls.get()
        if calls is not None:
            calls.append((compiled, arguments))


@contextmanager
def record_calls() -> Iterator[list[RecordedCall]]:
    """Run the body's kernels on the calling thread, and append each call to the yielded list."""
    calls: list[RecordedCall] = []
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def run_in_ranges(
    function: Callable[..., None], max_threads: int, n_items: int, cost: float, *arguments: Any
) -> None:
    """Call ``function(begin, end, *arguments)`` on threads, for ranges that cover ``n_items``.

    ``cost`` estimates the nanoseconds per item.
    """
    n_threads = min(max_threads, n_items, int(n_items * cost / _MIN_NANOSECONDS_PER_THREAD))
    if n_threads < 2 or _recorded_calls.get() is not None:
        function(0, n_items, *arguments)
        return

    def run_range(thread_index: int, thread_count: int) -> None:
        function(*split_range(n_items, thread_index, thread_count), *arguments)

    run_in_threads(run_range, n_threads)
