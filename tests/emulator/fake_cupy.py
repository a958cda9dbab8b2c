"""The subset of CuPy that the CUDA backend uses, on the CPU.

Like CuPy, it does not check kernel arguments against the kernel's signature.
"""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace

import numpy as np

from tests.emulator import streams
from tests.emulator.arrays import (
    OutOfMemoryError,
    array,
    ascontiguousarray,
    call_counts,
    empty,
    ndarray,
    pool,
    zeros,
)
from tests.emulator.compiler import compile_kernels, load_runtime
from tests.emulator.memory import POISON, Allocation

__all__ = ["array", "ascontiguousarray", "call_counts", "empty", "ndarray", "pool", "zeros"]
__version__ = "emulated"
_seeds = itertools.count(1)
_DEFAULT_MAX_SHARED_BYTES = 48 << 10


class KernelFault(RuntimeError):
    """An invalid launch, or undefined behavior in a kernel."""


def set_schedule_seed(value):
    """Seed the order in which later launches run their blocks and threads."""
    global _seeds
    _seeds = itertools.count(1 + 1_000_003 * value % 2**30)


def from_dlpack(tensor):
    return tensor.__dlpack__(stream=streams.get_current_stream())


def asarray(exporter):
    """Support only the CUDA array interface, whose test double holds the emulated array."""
    return exporter.__cuda_array_interface__["array"]


def get_default_memory_pool():
    return SimpleNamespace(
        malloc="default pool",
        free_bytes=lambda: 0,
        get_limit=lambda: 0,
        used_bytes=lambda: pool.used,
        free_all_blocks=lambda: setattr(pool, "cached", 0),
    )


def get_default_pinned_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: call_counts.update(["free pinned blocks"]))


def _encode_argument(argument):
    if isinstance(argument, ndarray):
        return np.uint64(argument._view.ctypes.data).tobytes()
    if isinstance(argument, np.generic | int | float):
        return np.array(argument).tobytes()
    raise TypeError(f"Unsupported type {type(argument)}")


class RawKernel:
    """A compiled kernel. Calling it enqueues a launch on the current stream."""

    def __init__(self, library, name):
        self._name = name
        self._entry_point = getattr(library, f"run_{name}")
        self._static_shared_bounds = (ctypes.c_void_p * 2)()
        library.get_static_shared_bounds(self._static_shared_bounds)
        self._dynamic_shared = {}  # allocations by size
        self.max_dynamic_shared_size_bytes = _DEFAULT_MAX_SHARED_BYTES
        self.kernel = SimpleNamespace(ptr=0)

    def __call__(self, grid, block, args, *, shared_mem=0):
        (n_blocks,) = grid
        (n_threads,) = block
        if shared_mem > self.max_dynamic_shared_size_bytes or n_threads > 1024 or n_threads % 32:
            raise KernelFault(f"{self._name}: CUDA_ERROR_INVALID_VALUE")
        streams.get_current_stream().enqueue(
            lambda: self._run_kernel(n_blocks, n_threads, args, shared_mem)
        )

    def _run_kernel(self, n_blocks, n_threads, args, shared_mem):
        call_counts[self._name] += 1
        packed_arguments = b"".join(_encode_argument(argument).ljust(8, b"\0") for argument in args)
        values = np.frombuffer(packed_arguments, "u8")
        pointers = values.ctypes.data + 8 * np.arange(len(args))
        if shared_mem not in self._dynamic_shared:
            self._dynamic_shared[shared_mem] = Allocation(shared_mem)
        shared_allocation = self._dynamic_shared[shared_mem]
        error_message = load_runtime().emulator_launch(
            self._entry_point,
            ctypes.c_void_p(pointers.ctypes.data),
            max(n_blocks, 1),
            n_threads,
            self._static_shared_bounds,
            ctypes.c_void_p(shared_allocation.bytes.ctypes.data),
            ctypes.c_size_t(shared_mem),
            next(_seeds),
        )
        if error_message:
            raise KernelFault(f"{self._name}: {error_message.decode()}")
        allocations = [argument._allocation for argument in args if isinstance(argument, ndarray)]
        allocations.append(shared_allocation)
        if not all(allocation.is_intact() for allocation in allocations):
            raise KernelFault(f"{self._name}: write out of bounds")


class RawModule:
    """CUDA source that is compiled for the CPU."""

    def __init__(self, *, code, options):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self._library = compile_kernels(code, options)

    def get_function(self, name):
        return RawKernel(self._library, name)


_DEVICE_PROPERTIES = {
    "name": b"emulated GPU",
    "major": 7,
    "minor": 5,
    "multiProcessorCount": 3,
    "sharedMemPerBlockOptin": 64 << 10,
}
cuda = SimpleNamespace(
    Device=lambda device_id: contextlib.nullcontext(),
    Stream=streams.Stream,
    Event=lambda disable_timing=False: SimpleNamespace(synchronize=lambda: None),
    get_elapsed_time=lambda start, end: float("nan"),  # the emulator provides no timings
    get_allocator=lambda: "default pool",
    get_current_stream=streams.get_current_stream,
    alloc_pinned_memory=lambda size: bytearray([POISON]) * size,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
    driver=SimpleNamespace(occupancyMaxActiveBlocksPerMultiprocessor=lambda *kernel: 1),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDevice=lambda: 0,
        pointerGetAttributes=lambda address: SimpleNamespace(device=0),
        deviceGetPCIBusId=lambda device_id: "0000:00:00.0",
        getDeviceProperties=lambda device_id: _DEVICE_PROPERTIES,
        driverGetVersion=lambda: 13000,
        memGetInfo=lambda: (pool.capacity - pool.used, pool.capacity),
    ),
)
