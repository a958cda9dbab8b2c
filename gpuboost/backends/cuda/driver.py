"""Open a device, allocate and copy memory, and compile and launch kernels, through CuPy.

CuPy does not check kernel arguments, so ``launch_kernel`` checks them against the signature.
Operations are enqueued on the caller's current stream, so they follow the caller's earlier work.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray, convert_kernel_argument
from gpuboost.backends.cuda.graphs import (
    CudaGraph,
    Launch,
    LaunchRecording,
    RecordedGraph,
    WhileLoop,
    run_launches,
)
from gpuboost.backends.cuda.program_builder import NVRTC_OPTIONS, CudaProgram, get_program
from gpuboost.backends.cuda.replay_queue import ReplayQueue
from gpuboost.utils.cupy_import import import_cupy
from gpuboost.utils.device_errors import DeviceOutOfMemoryError, DeviceUnavailableError

MAX_SHARED_BYTES = 64 << 10  # the maximum that a block requests, and all that a T4 has
_MAX_ASYNC_UPLOAD_BYTES = 1 << 20  # a larger `upload_array` synchronizes


def _view_as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _run_counted_launch(operation_counts: Counter[str], launch: Launch) -> None:
    operation_counts["launches"] += 1
    launch()


def _copy_memory(source: Any, target: Any) -> None:
    target.data.copy_from_device_async(source.data, source.nbytes)


def _clear_memory(memory: Any) -> None:
    memory.data.memset_async(0, memory.nbytes)


class CudaDriver:
    """The memory, streams and compiled kernels of one GPU.

    A ``device_id`` of None selects CuPy's current device. The constructor raises
    ``DeviceUnavailableError`` if the device cannot be used.
    """

    def __init__(self, device_id: int | None) -> None:
        self._cupy = import_cupy()
        runtime = self._cupy.cuda.runtime
        try:
            n_devices = runtime.getDeviceCount()
            self.device_id = runtime.getDevice() if device_id is None else device_id
            if self.device_id >= n_devices:
                raise DeviceUnavailableError(
                    f"there is no GPU {device_id}: this machine has {n_devices}", has_gpu=True
                )
            properties = runtime.getDeviceProperties(self.device_id)
        except RuntimeError as error:
            if not runtime.driverGetVersion():
                raise DeviceUnavailableError(
                    "no NVIDIA driver is installed", has_gpu=False
                ) from error
            has_gpu = "NoDevice" not in str(error)  # CUDA_VISIBLE_DEVICES="" gives NoDevice
            raise DeviceUnavailableError(f"CUDA finds no usable GPU ({error})", has_gpu) from error
        device_name = properties["name"].decode()
        if properties["sharedMemPerBlockOptin"] < MAX_SHARED_BYTES:
            raise DeviceUnavailableError(
                f"the {device_name} has less than 64 KB of shared memory per block", has_gpu=True
            )
        self.n_multiprocessors: int = properties["multiProcessorCount"]
        self.device_description = (
            f"{device_name}, sm_{properties['major']}{properties['minor']}, "
            f"driver {runtime.driverGetVersion()}, CuPy {self._cupy.__version__}"
        )
        self.device_key = f"{self.device_id} {self.device_description}"
        self.n_threads = 1  # of the host
        # The numbers of launches and synchronizations, and the bytes uploaded and downloaded.
        self.operation_counts: Counter[str] = Counter()
        # For each active profile, every launch's kernel name, start event and end event.
        self.profile_stack: list[list[tuple[str, Any, Any]]] = []
        self._modules: dict[CudaProgram, Any] = {}
        self._kernels: dict[tuple[CudaProgram, str, int], tuple[Any, int]] = {}
        self._thread_local = threading.local()
        self._recording: LaunchRecording | None = None
        self.replay_queue: ReplayQueue | None = None

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make this device current, and raise ``DeviceOutOfMemoryError`` if its memory runs out."""
        with self._cupy.cuda.Device(self.device_id):
            try:
                yield
            except MemoryError as error:
                if not self._is_device_error(error):
                    raise
                _, total_bytes = self.get_memory_info()
                raise DeviceOutOfMemoryError(str(error), total_bytes) from None

    def _is_device_error(self, error: MemoryError) -> bool:
        if isinstance(error, self._cupy.cuda.memory.OutOfMemoryError):
            return True
        # RMM's allocator raises a plain `MemoryError` with the C++ exception's text.
        return type(error) is MemoryError and "std::bad_alloc" in str(error)

    def get_compiler_version(self) -> tuple[int, int]:
        return self._cupy.cuda.nvrtc.getVersion()

    def get_memory_info(self) -> tuple[int, int]:
        """Return the bytes that CuPy can still allocate and the total, within its pool's limit."""
        free_bytes, total_bytes = self._cupy.cuda.runtime.memGetInfo()
        pool = self._cupy.get_default_memory_pool()
        limit_bytes = min(pool.get_limit() or total_bytes, total_bytes)
        return min(free_bytes + pool.free_bytes(), limit_bytes - pool.used_bytes()), limit_bytes

    def can_allocate(self, n_bytes: int) -> bool:
        """Return whether an allocation of ``n_bytes`` would succeed.

        ``memGetInfo`` counts the free blocks of another library's pool, such as RMM's, as used.
        With such an allocator, this attempts the allocation.
        """
        free_bytes, _ = self.get_memory_info()
        if n_bytes <= free_bytes:
            return True
        if self._cupy.cuda.get_allocator() == self._cupy.get_default_memory_pool().malloc:
            return False
        try:
            self._allocate_bytes(n_bytes)
        except MemoryError:
            return False
        return True

    def release_memory(self) -> None:
        self._cupy.get_default_memory_pool().free_all_blocks()

    def release_pinned_memory(self) -> None:
        self._cupy.get_default_pinned_memory_pool().free_all_blocks()

    def synchronize(self, stream: Any = None) -> None:
        """Block until ``stream`` (None for the current stream) is idle."""
        self._check_not_recording("synchronize")
        self._flush_replays()
        self.operation_counts["synchronizations"] += 1
        if stream is None:
            stream = self._cupy.cuda.get_current_stream()
        stream.synchronize()

    def get_copy_streams(self) -> list[Any]:
        """Return this thread's two streams. They are reused, since CuPy pools memory by stream."""
        if not hasattr(self._thread_local, "streams"):
            self._thread_local.streams = [
                self._cupy.cuda.Stream(non_blocking=True) for _ in range(2)
            ]
        return self._thread_local.streams

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialized page-locked host array, for asynchronous transfers."""
        n_items = math.prod(shape)
        memory = self._cupy.cuda.alloc_pinned_memory(n_items * dtype.itemsize)
        return np.frombuffer(memory, dtype, n_items).reshape(shape)

    def _allocate_bytes(self, n_bytes: int) -> Any:
        return self._cupy.empty(n_bytes, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        dtype = np.dtype(dtype)
        n_bytes = math.prod(shape) * dtype.itemsize
        if self._recording is None:
            return DeviceArray(self._allocate_bytes(n_bytes), shape, dtype)
        memory, lease = self._recording.lease_buffer(n_bytes, self._allocate_bytes)
        return DeviceArray(memory, shape, dtype, lease)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.fill_zeros(array)
        return array

    def fill_zeros(self, array: DeviceArray) -> None:
        if array.memory.nbytes:
            self._enqueue_launch(partial(_clear_memory, array.memory))

    def upload_async(self, array: np.ndarray) -> DeviceArray:
        """Enqueue an upload. Keep the contiguous ``array`` alive and unchanged until it ends."""
        target = self.empty(array.shape, array.dtype)
        self.operation_counts["uploaded bytes"] += array.nbytes
        if array.size:
            target.memory.set(_view_as_bytes(array))
        return target

    def upload_into_async(self, array: np.ndarray, target: DeviceArray) -> None:
        """Like ``upload_async``, into an existing ``target`` of the same size."""
        self._flush_replays()
        self.operation_counts["uploaded bytes"] += array.nbytes
        target.memory.set(_view_as_bytes(array))

    def upload_array(self, array: np.ndarray) -> DeviceArray:
        """Return a device copy. The caller may modify ``array`` afterwards."""
        self._check_not_recording("upload")
        contiguous_array = np.ascontiguousarray(array)
        if 0 < contiguous_array.nbytes <= _MAX_ASYNC_UPLOAD_BYTES:  # CuPy makes a pinned copy
            self.operation_counts["uploaded bytes"] += contiguous_array.nbytes
            return DeviceArray(
                self._cupy.array(_view_as_bytes(contiguous_array)), array.shape, array.dtype
            )
        target = self.upload_async(contiguous_array)
        if contiguous_array.nbytes:
            self.synchronize()
        return target

    def download_async(self, array: DeviceArray, target: np.ndarray) -> None:
        """Enqueue a download into ``target``, a contiguous host array of the same size."""
        self._flush_replays()
        self.operation_counts["downloaded bytes"] += target.nbytes
        if target.nbytes:
            array.memory.get(out=_view_as_bytes(target), blocking=False)

    def download_arrays(self, arrays: list[DeviceArray]) -> list[np.ndarray]:
        """Return copies on the host, after one synchronization of the current stream."""
        self._check_not_recording("download")
        targets = [np.empty(array.shape, array.dtype) for array in arrays]
        for array, target in zip(arrays, targets, strict=True):
            self.download_async(array, target)
        if any(target.nbytes for target in targets):
            self.synchronize()
        return targets

    def download_array(self, array: DeviceArray) -> np.ndarray:
        return self.download_arrays([array])[0]

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise TypeError(
                f"Cannot copy `source` of dtype {source.dtype} and shape {source.shape} "
                f"to `target` of dtype {target.dtype} and shape {target.shape}"
            )
        if source.memory.nbytes:
            self._enqueue_launch(partial(_copy_memory, source.memory, target.memory))

    def to_cupy(self, array: DeviceArray) -> Any:
        """Return a CuPy view."""
        self._flush_replays()
        return array.memory.view(array.dtype).reshape(array.shape)

    def from_cupy(self, array: Any) -> DeviceArray:
        """Return a view of a CuPy array, or a copy if it is not C-contiguous."""
        array = self._cupy.ascontiguousarray(array)
        return DeviceArray(array.reshape(-1).view(np.uint8), array.shape, array.dtype)

    def to_user_array(self, array: DeviceArray) -> Any:
        return self.to_cupy(array).copy()

    def from_user_array(self, array: Any, dtype: Any) -> DeviceArray:
        return self.from_cupy(self._cupy.array(array, dtype, order="C"))

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def _check_not_recording(self, action: str) -> None:
        if self._recording is not None:
            raise RuntimeError(f"Cannot {action} while launches are being recorded")

    def _enqueue_launch(self, launch: Launch) -> None:
        """Run ``launch`` now, or append it to the active recording."""
        counted_launch = partial(_run_counted_launch, self.operation_counts, launch)
        if self._recording is None:
            self._flush_replays()
            counted_launch()
        else:
            self._recording.launches.append(counted_launch)

    def _build_graph(self, launches: list[Launch]) -> Launch | None:
        """Return a function that replays ``launches`` as one graph, or None if that fails."""
        launch_count = self.operation_counts["launches"]  # captured launches do not count
        try:
            graph = CudaGraph(self._cupy, self.get_copy_streams()[0], launches)
        except Exception:  # see `CudaGraph`; a kernel error recurs in the direct launches
            return None
        finally:
            self.operation_counts["launches"] = launch_count
        return partial(_run_counted_launch, self.operation_counts, graph.launch)

    def record_graph(self, operation: Callable[[], Any]) -> RecordedGraph:
        """Record the launches of ``operation`` without running them.

        If no graph can be built, a replay launches the kernels one by one.
        """
        recording = LaunchRecording()
        self._recording = recording
        try:
            result = operation()
        finally:
            self._recording = None
        launches = recording.launches
        launch = self._build_graph(launches) or partial(run_launches, launches)
        return RecordedGraph(launch, launches, result)

    @contextmanager
    def share_launches(self) -> Iterator[None]:
        """See ``Backend.share_launches``."""
        self.replay_queue = queue = ReplayQueue(self._cupy, self._build_graph)
        try:
            yield
        finally:
            self.replay_queue = None
            queue.flush()

    def _flush_replays(self) -> None:
        """Call this before enqueuing anything that may use a workspace's arrays."""
        if self.replay_queue is not None and self.replay_queue.pending_graphs:
            self.replay_queue.flush()

    def repeat_while(self, flag: DeviceArray, operation: Callable[[], Any]) -> None:
        """See ``LossguideBackend.repeat_while``. In a recording, this adds a ``WhileLoop``."""

        def read_flag() -> bool:
            return bool(self.download_array(flag)[0])

        def bind_condition(handle: int) -> Launch:
            arguments = {"handle": handle, "flag": flag}
            return self._bind_kernel(get_program("condition"), "set_condition", 1, arguments, 0)

        if self._recording is None:
            while read_flag():
                operation()
            return
        launches = self._recording.launches
        body_offset = len(launches)
        operation()
        launches[body_offset:] = [WhileLoop(launches[body_offset:], read_flag, bind_condition)]

    @contextmanager
    def profile_kernels(self) -> Iterator[Counter[str]]:
        """Yield a counter that holds each kernel's milliseconds on exit. Replay is disabled."""
        milliseconds: Any = Counter()
        self.profile_stack.append([])
        try:
            yield milliseconds
        finally:
            events = self.profile_stack.pop()
        for kernel_name, start_event, end_event in events:
            end_event.synchronize()
            milliseconds[kernel_name] += self._cupy.cuda.get_elapsed_time(start_event, end_event)

    def _record_event(self) -> Any:
        return self._cupy.cuda.get_current_stream().record(self._cupy.cuda.Event())

    def _get_kernel(
        self, program: CudaProgram, kernel_name: str, shared_bytes: int
    ) -> tuple[Any, int]:
        """Return a compiled kernel, and the number of its blocks that the device runs at once."""
        cache_key = (program, kernel_name, shared_bytes)
        if cache_key not in self._kernels:
            if program not in self._modules:
                self._modules[program] = self._cupy.RawModule(
                    code=program.source, options=NVRTC_OPTIONS
                )
            kernel = self._modules[program].get_function(kernel_name)
            if shared_bytes:
                kernel.max_dynamic_shared_size_bytes = MAX_SHARED_BYTES
            threads_per_block = program.signatures[kernel_name].threads_per_block
            occupancy = self._cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                kernel.kernel.ptr, threads_per_block, shared_bytes
            )
            max_resident_blocks = max(occupancy, 1) * self.n_multiprocessors
            self._kernels[cache_key] = (kernel, max_resident_blocks)
        return self._kernels[cache_key]

    def _bind_kernel(
        self,
        program: CudaProgram,
        kernel_name: str,
        n_threads: int,
        arguments: dict[str, Any],
        shared_bytes: int,
    ) -> Launch:
        """Check ``arguments``, and return a function that launches the kernel with them."""
        threads_per_block, parameters = program.signatures[kernel_name]
        parameter_names = [parameter.name for parameter in parameters]
        if arguments.keys() != set(parameter_names):
            raise TypeError(f"{kernel_name} takes {parameter_names}, not {list(arguments)}")
        values = tuple(
            convert_kernel_argument(kernel_name, parameter, arguments[parameter.name])
            for parameter in parameters
        )
        kernel, max_resident_blocks = self._get_kernel(program, kernel_name, shared_bytes)
        # Not `divide_rounding_up`, which would add a Python call to every replayed round.
        n_requested_blocks = (n_threads + threads_per_block - 1) // threads_per_block
        n_blocks = min(max(n_requested_blocks, 1), max_resident_blocks)
        return partial(kernel, (n_blocks,), (threads_per_block,), values, shared_mem=shared_bytes)

    def launch_kernel(
        self,
        program: CudaProgram,
        kernel_name: str,
        n_threads: int,
        arguments: dict[str, Any],
        shared_bytes: int = 0,
    ) -> None:
        """Launch a kernel with ``arguments``, which are keyed by parameter name.

        ``n_threads`` is rounded up to whole blocks, at least one, and limited to the blocks that
        the device runs at once: every kernel uses a grid-stride loop. ``shared_bytes`` is the
        dynamic shared memory per block.
        """
        launch = self._bind_kernel(program, kernel_name, n_threads, arguments, shared_bytes)
        if not self.profile_stack:
            self._enqueue_launch(launch)
            return
        start_event = self._record_event()
        self._enqueue_launch(launch)
        end_event = self._record_event()
        label = program.profile_label or kernel_name
        self.profile_stack[-1].append((label, start_event, end_event))
