"""Select the backend for the ``device`` parameter. A backend is imported only if selected."""

import copy
import importlib
import os
import re
import warnings
from typing import Any

from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import Backend
from gpuboost.devices.cost import UNKNOWN_COST, CostEstimate
from gpuboost.devices.cpu_tiers import select_cpu_backend
from gpuboost.parameters.n_jobs import resolve_thread_count
from gpuboost.utils.device_errors import DeviceUnavailableError

# Below this `CostEstimate.operation_count`, "auto" does not initialize the GPU. The CPU needs tens
# of milliseconds for such a workload, less than it takes to create a CUDA context.
_MIN_GPU_OPERATION_COUNT = 10_000_000


class NoGPUError(RuntimeError, ValueError):
    """``device`` names a GPU that cannot be used."""


# Backends that this process has opened, and those that it inherited. CUDA does not survive `fork`.
_opened_backends: dict[int, Backend] = {}
_inherited_backends: list[Backend] = []
# By device ID: a backend that passed its self-test, or a permanent failure. The key is None
# if there is no current device, as without CuPy or a driver.
_gpu_cache: dict[int | None, Backend | DeviceUnavailableError] = {}
_warned_device_ids: set[int | None] = set()  # device IDs that a fallback warning has covered

# CUDA errors that depend on what else is using the GPU, in runtime and driver API spelling.
_TRANSIENT_CUDA_ERRORS = (
    "cudaErrorMemoryAllocation",
    "cudaErrorDevicesUnavailable",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUDA_ERROR_DEVICE_UNAVAILABLE",
)


def _reset_gpu_cache_after_fork() -> None:
    # Keep references to the parent's backends, since freeing them would call CUDA.
    _inherited_backends.extend(_opened_backends.values())
    _gpu_cache.clear()
    _warned_device_ids.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_gpu_cache_after_fork)


def _get_current_device_id() -> int | None:
    """Return the calling thread's current CUDA device, or None if it cannot be queried."""
    try:
        return importlib.import_module("cupy").cuda.runtime.getDevice()
    except (ImportError, RuntimeError):
        return None


def _is_transient_failure(error: DeviceUnavailableError) -> bool:
    if isinstance(error.__cause__, MemoryError):
        return True
    return any(error_name in str(error) for error_name in _TRANSIENT_CUDA_ERRORS)


def _get_gpu_backend(device_id: int | None) -> Backend | DeviceUnavailableError:
    """Return the self-tested backend of ``device_id``, or the error that makes it unusable.

    None means the current device, which is queried on every call. Transient failures are retried.
    """
    if _inherited_backends:
        return DeviceUnavailableError(
            'CUDA was in use before this process forked; use the "spawn" start method',
            has_gpu=True,
        )
    if device_id is None and None not in _gpu_cache:
        device_id = _get_current_device_id()
    if device_id in _gpu_cache:
        return _gpu_cache[device_id]

    from gpuboost.backends.cuda import CudaBackend
    from gpuboost.devices.self_test import run_self_test

    try:
        backend = CudaBackend(device_id)
        _opened_backends[backend.device_id] = backend
        run_self_test(backend)
    except DeviceUnavailableError as error:
        # Copy the error, because its traceback would keep the caller's data alive.
        failure = DeviceUnavailableError(str(error), error.has_gpu)
        if not _is_transient_failure(error):
            _gpu_cache[device_id] = failure
        return failure
    _gpu_cache[backend.device_id] = backend
    return backend


def _get_usable_gpu_backend(device_id: int | None) -> Backend | None:
    """Return the backend of ``device_id``, or None. Warn once if a GPU exists but is unusable."""
    result = _get_gpu_backend(device_id)
    if not isinstance(result, DeviceUnavailableError):
        return result
    if result.has_gpu and device_id not in _warned_device_ids:
        _warned_device_ids.add(device_id)
        warnings.warn(f"gpuboost is using the CPU: {result}", stacklevel=4)
    return None


def _parse_device(device: str | None) -> tuple[bool, int | None]:
    """Return whether ``device`` requests a GPU, and its device ID if it names one."""
    if device is None:
        return False, None
    if isinstance(device, str):
        if device in ("auto", "cpu", "numpy"):
            return False, None
        match = re.fullmatch(r"(?:cuda|gpu)(?::([0-9]+))?", device)
        if match:
            device_id = None if match[1] is None else int(match[1])
            return True, device_id
    raise ValueError(f'device must be "auto", "cuda", "cuda:N", "cpu" or "numpy", not {device!r}')


def get_available_device(device: str | None) -> str | None:
    """Return ``device``, or "auto" if it requests a GPU that this process cannot use."""
    is_cuda, device_id = _parse_device(device)
    if is_cuda and isinstance(_get_gpu_backend(device_id), DeviceUnavailableError):
        return "auto"
    return device


def _copy_with_thread_count(gpu_backend: Any, n_threads: int) -> Backend:
    backend = copy.copy(gpu_backend)  # a shallow copy, which reuses the compiled kernels
    backend.n_threads = n_threads
    return backend


def select_backend(
    device: str | None,
    n_jobs: int | None,
    cost: CostEstimate = UNKNOWN_COST,
    device_id: int | None = None,
) -> Backend:
    """Select a backend. Raise ``NoGPUError`` if ``device`` requests an unusable GPU.

    ``device_id`` is the GPU that already holds the data, if any. It is the default GPU for "cuda",
    and "auto" prefers it regardless of ``cost``.
    """
    is_cuda, requested_device_id = _parse_device(device)
    n_threads = resolve_thread_count(n_jobs)
    if is_cuda:
        result = _get_gpu_backend(device_id if requested_device_id is None else requested_device_id)
        if isinstance(result, DeviceUnavailableError):
            raise NoGPUError(f"device={device!r} cannot be used: {result}")
        return _copy_with_thread_count(result, n_threads)
    if device == "numpy":
        return NumpyBackend()
    is_large_workload = cost.operation_count >= _MIN_GPU_OPERATION_COUNT
    if device != "cpu" and (is_large_workload or device_id is not None):
        gpu_backend = _get_usable_gpu_backend(device_id)
        if gpu_backend:
            return _copy_with_thread_count(gpu_backend, n_threads)
    return select_cpu_backend(device, n_threads, cost)
