"""Run ``device="auto"`` on the CPU without waiting for Numba's compiler.

Work starts on the baseline backend if the Numba backend's loops are not cached. The two give
identical results, so a fit can move to the Numba backend between rounds.
"""

import importlib
import importlib.util
import os
import sys
import time
import warnings
from functools import cache, partial
from typing import Any, cast

import numpy as np

from gpuboost.backends import loop_cache
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.numpy.state import NumpyState
from gpuboost.backends.protocol import Backend, BinnedMatrix, HostAllocator, RoundState
from gpuboost.backends.workspace import Workspace
from gpuboost.devices import compiler_process
from gpuboost.devices.cost import CostEstimate
from gpuboost.parameters.n_jobs import resolve_thread_count

_NUMBA_MODULE = "gpuboost.backends.numba"

# Time on the baseline backend, over the whole process.
_SECONDS_BEFORE_BACKGROUND_COMPILATION = 1.0
_SECONDS_BEFORE_BLOCKING_COMPILATION = 40.0  # by then, about the compilation time has been lost
_baseline_seconds = 0.0
_retry_time = 0.0  # before this, small predictions do not look for cached loops

_MAX_BASELINE_INFERENCE_SECONDS = 8.0  # a call that would take longer waits for the compiler
_CACHE_POLL_SECONDS = 1.0
_MAX_ROUND_SECONDS = 5.0  # a longer interval between rounds is assumed to be idle time


@cache
def import_numba_backend() -> Any:
    """Return the Numba backend's module, or the message of its ``ImportError``."""
    try:
        return importlib.import_module(_NUMBA_MODULE)
    except ImportError as error:
        return str(error)


def _create_baseline_backend(n_threads: int) -> Backend:
    from gpuboost.backends.baseline import BaselineBackend

    return BaselineBackend(n_threads)


def _record_baseline_time(seconds: float, n_threads: int) -> None:
    global _baseline_seconds
    _baseline_seconds += seconds
    compiler_process.record_baseline_run()
    may_use_every_core = n_threads >= resolve_thread_count(None)
    if may_use_every_core and _baseline_seconds >= _SECONDS_BEFORE_BACKGROUND_COMPILATION:
        compiler_process.start_background_compilation()


class TieredTrainingBackend:
    """A ``Backend`` that starts as the baseline, and moves each workspace to Numba when it can."""

    def __init__(self, n_threads: int) -> None:
        self._baseline = _create_baseline_backend(n_threads)
        self._numba: Backend | None = None
        self._allocate: HostAllocator = np.empty
        self._last_round_time = self._last_poll_time = time.monotonic()

    def __getattr__(self, name: str) -> Any:
        """Settings, and so the plan of every workspace, are the baseline's."""
        attribute = getattr(self._baseline, name)
        is_final = self._numba is None or not callable(attribute) or name == "create_state"
        return attribute if is_final else partial(self._call_tier, name)

    def _call_tier(self, name: str, *arguments: Any, **options: Any) -> Any:
        is_baseline_workspace = any(
            isinstance(getattr(argument, "backend_state", None), NumpyState)
            for argument in arguments[:1]
        )
        tier = self._baseline if is_baseline_workspace else self._numba
        return getattr(tier, name)(*arguments, **options)

    def build_tiles(
        self, columns: np.ndarray, bin_counts: np.ndarray, allocate: HostAllocator
    ) -> BinnedMatrix:
        """Leave the tiles to ``_move_workspace``."""
        self._allocate = allocate
        return BinnedMatrix(columns, bin_counts)

    def _should_load_numba(self) -> bool:
        now = time.monotonic()
        round_seconds = min(now - self._last_round_time, _MAX_ROUND_SECONDS)
        _record_baseline_time(round_seconds, self._baseline.n_threads)
        self._last_round_time = now
        if _baseline_seconds >= _SECONDS_BEFORE_BLOCKING_COMPILATION:
            return True
        if now - self._last_poll_time < _CACHE_POLL_SECONDS:
            return False
        self._last_poll_time = now
        return loop_cache.has_marker(loop_cache.TRAINING_MARKER)

    def _move_workspace(self, workspace: Workspace, numba_backend: Backend) -> None:
        binned_matrix = workspace.binned_matrix
        if isinstance(binned_matrix.columns, np.ndarray):
            workspace.binned_matrix = numba_backend.build_tiles(
                binned_matrix.columns, binned_matrix.bin_counts, self._allocate
            )
        workspace.backend_state = numba_backend.create_state(workspace)
        if not workspace.sampled_features_stride:  # else each tree selects its own features
            numba_backend.select_features(workspace, workspace.sampled_features)

    def write_round_state(self, workspace: Workspace, state: RoundState) -> None:
        """No backend state is live here, between two trees."""
        if self._numba is None and self._should_load_numba():
            module_or_error = import_numba_backend()
            if not isinstance(module_or_error, str):
                self._numba = module_or_error.NumbaBackend(self._baseline.n_threads)
        if self._numba is not None and isinstance(workspace.backend_state, NumpyState):
            self._move_workspace(workspace, self._numba)
        self._baseline.write_round_state(workspace, state)


class TieredInferenceBackend:
    """A ``Backend`` whose operations run on Numba if they are cached, else on the baseline."""

    def __init__(self, n_threads: int) -> None:
        self._n_threads = n_threads
        self._numba = import_numba_backend().NumbaBackend(n_threads) if can_load_loops() else None
        self._tier = self._numba or _create_baseline_backend(n_threads)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._tier, name)
        is_compiled = callable(attribute) and name in vars(type(self._tier))
        return partial(self._call_tier, name) if is_compiled else attribute

    def _call_tier(self, name: str, *arguments: Any, **options: Any) -> Any:
        """An operation must not write to its arguments before its last loop."""
        if self._numba is not None:
            try:
                with loop_cache.limit_compilation(0):
                    return getattr(self._numba, name)(*arguments, **options)
            except loop_cache.CompilationDeferred:
                self._numba = None
                postpone_loading()
        start_time = time.monotonic()
        result = getattr(_create_baseline_backend(self._n_threads), name)(*arguments, **options)
        _record_baseline_time(time.monotonic() - start_time, self._n_threads)
        return result


def postpone_loading() -> None:
    """Call this after a cache miss, so that not every small call pays for one."""
    global _retry_time
    _retry_time = time.monotonic() + _CACHE_POLL_SECONDS


@cache
def is_numba_enabled() -> bool:
    is_installed = all(map(importlib.util.find_spec, ("numba", "llvmlite")))
    return is_installed and os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")


@cache
def _was_cache_filled_at_first_use() -> bool:
    return loop_cache.has_cached_loops()


def can_load_loops() -> bool:
    """Return whether a small prediction should look for cached loops.

    A server that starts with an empty cache never does, as importing Numba would stall a request.
    """
    return (
        is_numba_enabled()
        and time.monotonic() >= _retry_time
        and (_NUMBA_MODULE in sys.modules or _was_cache_filled_at_first_use())
        and not isinstance(import_numba_backend(), str)
        and not loop_cache.compiling_thread_ids  # loading needs the compiler's lock
    )


def must_wait_for_compiler(device: str | None, cost: CostEstimate) -> bool:
    return device == "cpu" or cost.baseline_seconds > _MAX_BASELINE_INFERENCE_SECONDS


def is_numba_usable() -> bool:
    return is_numba_enabled() and not isinstance(import_numba_backend(), str)


def select_cpu_backend(device: str | None, n_threads: int, cost: CostEstimate) -> Backend:
    """Return the Numba backend, a tiered one, or NumPy if Numba is missing or disabled."""
    if is_numba_enabled() and not must_wait_for_compiler(device, cost):
        if not cost.is_training:
            return cast(Backend, TieredInferenceBackend(n_threads))
        compiler_process.wait_for_installment()
        _was_cache_filled_at_first_use()  # before this fit's child process adds to the cache
        if not loop_cache.has_marker(loop_cache.TRAINING_MARKER):
            return cast(Backend, TieredTrainingBackend(n_threads))
    module_or_error = import_numba_backend()
    if not isinstance(module_or_error, str):
        return module_or_error.NumbaBackend(n_threads) if is_numba_enabled() else NumpyBackend()
    if device == "cpu":
        raise ImportError(f'device="cpu" needs Numba ({module_or_error}); device="numpy" does not')
    warnings.warn(f"gpuboost is using its slow NumPy backend: {module_or_error}", stacklevel=4)
    return NumpyBackend()
