"""Compile loops and formulas with Numba, and cache them on disk.

A function is *specialized* by binding some of its global names. Its module declares each such name
as ``unbound_placeholder`` or as a flag, and the keyword passed to a ``jit_`` function must match.
"""

import types
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Any

import numba
import numpy as np

from gpuboost.backends.numba.runtime.formula_calls import jit_formula
from gpuboost.backends.numba.runtime.intrinsics import prefetch_l1
from gpuboost.backends.numba.runtime.numba_internals import enable_disk_cache, is_dispatcher
from gpuboost.backends.numba.runtime.pipeline import InternalCompiler, LoopCompiler
from gpuboost.utils import threads
from gpuboost.utils.source_hash import compute_source_hash

JitFunction = Callable[..., Any]

# For functions that Python never calls.
_INTERNAL_OPTIONS = {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "pipeline_class": InternalCompiler,
}
_CACHE_LINE_BYTES = 64
_MAX_PREFETCHED_LINES = 256


def jit_inline(function: JitFunction) -> JitFunction:
    """Compile ``function`` into the loops that call it."""
    return numba.njit(function, forceinline=True, **_INTERNAL_OPTIONS)


def _get_cache_key(value: Any) -> tuple[str, Any]:
    """Identify a function or a flag in a way that is stable across processes.

    ``__qualname__`` distinguishes methods of the same name in one module. The result of
    ``bind_formula`` has only ``__name__``, and a flag has neither.
    """
    name = getattr(value, "__name__", value)
    return getattr(value, "__module__", ""), getattr(value, "__qualname__", name)


def specialize_function(function: JitFunction, **bindings: Any) -> JitFunction:
    """Return a copy of ``function`` whose globals are overridden by ``bindings``.

    A value is a formula, a compiled function or a flag. The copy's name is the key of Numba's disk
    cache, so it includes the bindings and the source hash: Numba does not detect edits to inlined
    functions.
    """
    function_globals = dict(function.__globals__) if bindings else function.__globals__
    for name, value in bindings.items():
        is_formula = callable(value) and not is_dispatcher(value)
        function_globals[name] = jit_formula(value) if is_formula else value
    specialized = types.FunctionType(function.__code__, function_globals)
    cache_keys = [_get_cache_key(value) for value in (function, *bindings.values())]
    digest = sha256(repr(cache_keys).encode()).hexdigest()[:10]
    specialized.__name__ = f"{function.__name__}_{digest}_{compute_source_hash()}"
    specialized.__qualname__ = specialized.__name__
    return specialized


@cache
def jit_internal(function: JitFunction, **bindings: Any) -> JitFunction:
    """Specialize and compile a function that only other compiled code calls."""
    return numba.njit(specialize_function(function, **bindings), **_INTERNAL_OPTIONS)


@cache
def jit_inline_specialized(function: JitFunction, **bindings: Any) -> JitFunction:
    """Specialize ``function``, and compile it into the loops that call it."""
    return jit_inline(specialize_function(function, **bindings))


@cache
def jit_nogil(function: JitFunction, **bindings: Any) -> JitFunction:
    """Specialize and compile a function that Python calls. It runs without the GIL."""
    options = {
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "pipeline_class": LoopCompiler,
    }
    dispatcher = numba.njit(specialize_function(function, **bindings), **options)
    enable_disk_cache(dispatcher)
    return dispatcher


def unbound_placeholder(*arguments: Any) -> Any:
    """The initial value of a global name that ``specialize_function`` binds."""
    raise TypeError("This global name must be bound by specialize_function before it is called")


split_range = jit_inline(threads.split_range)


@jit_inline
def prefetch_array(array: np.ndarray) -> None:
    """Prefetch a small array that another core wrote, so that its cache misses overlap."""
    step = max(_CACHE_LINE_BYTES // array.itemsize, 1)
    for index in range(0, min(array.size, _MAX_PREFETCHED_LINES * step), step):
        prefetch_l1(array, index)
        prefetch_l1(array, index + 1)
