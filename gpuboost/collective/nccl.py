"""An int64 allreduce across GPUs through NCCL, which reports errors and can be canceled.

NCCL blocks indefinitely when a rank is missing. Initialization therefore runs in a thread with a
timeout, and an allreduce is polled instead of synchronized.
"""

import importlib
import socket
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from gpuboost.collective.communicator import CollectiveAborted, Communicator

_INIT_TIMEOUT_SECONDS = 60.0
_INIT_POLL_SECONDS = 0.05
_CUDA_ERROR_NOT_READY = 600
# ncclSystemError and ncclRemoteError, as when a rank's process exits.
_NCCL_NETWORK_ERRORS = (2, 6)

# NCCL connects an algorithm's transports on first use, and chooses the algorithm by message size.
_WARM_UP_ELEMENT_COUNTS = (1, 1 << 20)


class NcclCommunicator:
    """One rank's NCCL communicator.

    Call ``abort`` to free it: CuPy's finalizer calls ncclCommDestroy, which waits for all ranks.
    """

    def __init__(self, cupy: Any, nccl: Any, handle: Any) -> None:
        self._cupy = cupy
        self._nccl = nccl
        self._handle = handle

    def allreduce_sum(self, buffer: Any, count: int, check_canceled: Callable[[], None]) -> None:
        """Sum ``count`` int64 values of the CuPy array ``buffer`` in place, and wait.

        Any exception, including one from ``check_canceled``, aborts the communicator. A network
        error raises ``CollectiveAborted``, so that training resumes as after a worker failure.
        """
        nccl = self._nccl
        runtime = self._cupy.cuda.runtime
        stream = self._cupy.cuda.get_current_stream().ptr
        pointer = buffer.data.ptr
        try:
            self._handle.allReduce(pointer, pointer, count, nccl.NCCL_INT64, nccl.NCCL_SUM, stream)
            # `Stream.done` is False for every CUDA error, so the status is read directly.
            while (status := runtime.streamQuery(stream)) == _CUDA_ERROR_NOT_READY:
                self._handle.check_async_error()
                check_canceled()
                time.sleep(0)
            runtime.check_status(status)
            self._handle.check_async_error()
        except BaseException as error:
            self.abort()
            if isinstance(error, nccl.NcclError) and error.status in _NCCL_NETWORK_ERRORS:
                raise CollectiveAborted(f"an NCCL allreduce failed ({error})") from error
            raise

    def abort(self) -> None:
        """Stop pending operations and free the communicator. Repeated calls do nothing."""
        self._handle.abort()


def _import_nccl() -> Any:
    """Return CuPy's NCCL module, or None if the library is not installed."""
    try:
        nccl = importlib.import_module("cupy.cuda.nccl")
    except ImportError:
        return None
    return nccl if nccl.available else None


def _initialize_with_timeout(
    backend: Any,
    nccl: Any,
    unique_id: bytes,
    communicator: Communicator,
    check_canceled: Callable[[], None],
) -> NcclCommunicator:
    """Return an NCCL communicator that has completed its warm-up allreduces.

    One that finishes initializing after a timeout or a cancellation is aborted.
    """
    cupy = backend._cupy
    future: Future[NcclCommunicator] = Future()
    abandon_event = threading.Event()

    def check_abandoned() -> None:
        if abandon_event.is_set():
            raise TimeoutError("NCCL initialization was abandoned")

    def initialize_communicator() -> None:
        try:
            with cupy.cuda.Device(backend.device_id), cupy.cuda.Stream(non_blocking=True):
                buffer = cupy.zeros(8 * max(_WARM_UP_ELEMENT_COUNTS), np.uint8)
                handle = nccl.NcclCommunicator(
                    communicator.world_size, unique_id, communicator.rank
                )
                nccl_communicator = NcclCommunicator(cupy, nccl, handle)
                if not abandon_event.is_set():
                    for count in _WARM_UP_ELEMENT_COUNTS:
                        nccl_communicator.allreduce_sum(buffer, count, check_abandoned)
            future.set_result(nccl_communicator)
        except Exception as error:
            future.set_exception(error)

    def abort_result(completed_future: Future[NcclCommunicator]) -> None:
        if completed_future.exception() is None:
            completed_future.result().abort()

    thread = threading.Thread(
        target=initialize_communicator, name="gpuboost-nccl-init", daemon=True
    )
    thread.start()
    deadline = time.monotonic() + _INIT_TIMEOUT_SECONDS
    try:
        while not wait([future], _INIT_POLL_SECONDS).done:
            check_canceled()
            if time.monotonic() > deadline:
                raise TimeoutError(f"initialization exceeded {_INIT_TIMEOUT_SECONDS:g} seconds")
    except BaseException:
        abandon_event.set()
        future.add_done_callback(abort_result)
        raise
    return future.result()


def _warn_about_fallback(communicator: Communicator, cause: str) -> None:
    if communicator.rank == 0:
        warnings.warn(f"NCCL failed, so histograms are summed over Dask: {cause}", stacklevel=2)


def create_nccl_communicator(
    backend: Any, communicator: Communicator, check_canceled: Callable[[], None]
) -> NcclCommunicator | None:
    """Return an NCCL communicator on every rank, or None on every rank.

    This is a collective operation over ``communicator``. NCCL must be installed and must initialize
    on every rank, and no two ranks may use the same GPU.
    """
    nccl = _import_nccl()
    bus_id = backend._cupy.cuda.runtime.deviceGetPCIBusId(backend.device_id)
    gpu_ids = communicator.allgather(None if nccl is None else (socket.gethostname(), bus_id))
    if None in gpu_ids or len(set(gpu_ids)) < communicator.world_size:
        return None
    unique_id = None
    failure = None
    if communicator.rank == 0:
        try:
            unique_id = nccl.get_unique_id()
        except nccl.NcclError as error:
            _warn_about_fallback(communicator, f"rank 0: {error}")
    unique_id = communicator.allgather(unique_id)[0]
    if unique_id is None:
        return None
    nccl_communicator = None
    try:
        nccl_communicator = _initialize_with_timeout(
            backend, nccl, unique_id, communicator, check_canceled
        )
    except Exception as error:
        check_canceled()
        failure = f"rank {communicator.rank}: {type(error).__name__}: {error}"
    is_usable = False
    try:
        failures = [message for message in communicator.allgather(failure) if message is not None]
        is_usable = not failures
    finally:
        if nccl_communicator is not None and not is_usable:
            nccl_communicator.abort()
    if is_usable:
        return nccl_communicator
    _warn_about_fallback(communicator, "; ".join(failures))
    return None
