"""The subset of ``cupy.ndarray`` that gpuboost uses. As in CuPy, NumPy operands are rejected."""

import contextlib
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.emulator import streams
from tests.emulator.memory import POISON, Allocation

# Launches by kernel name, and "upload", "download", "upload bytes" and "download bytes".
call_counts = Counter()
# In bytes. `cached` is the memory of freed arrays that CuPy's pool would still cache.
pool = SimpleNamespace(capacity=1 << 29, used=0, peak=0, cached=0)


class OutOfMemoryError(MemoryError):
    """An allocation exceeds ``pool.capacity``."""


def _free(n_bytes):
    pool.used -= n_bytes
    pool.cached += n_bytes


def _allocate(n_bytes):
    streams.get_current_stream().check_not_capturing("allocating")
    if pool.used + n_bytes > pool.capacity:
        raise OutOfMemoryError(f"Out of memory allocating {n_bytes:,} bytes.")
    allocation = Allocation(n_bytes)
    pool.used += n_bytes
    pool.peak = max(pool.peak, pool.used)
    weakref.finalize(allocation, _free, n_bytes)
    return allocation


def _unwrap_arrays(value):
    """Replace the device arrays in ``value`` with NumPy views, after synchronizing the stream."""
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap_arrays, value))
    if isinstance(value, ndarray):
        streams.get_current_stream().synchronize()
        return value._view
    return value


def _check_no_numpy_arrays(values):
    if any(isinstance(value, np.ndarray) and value.ndim for value in values):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")


def _create_device_array(values):
    """Return a new device array with the contents and memory order of ``values``."""
    if isinstance(values, tuple):
        return tuple(map(_create_device_array, values))
    order = "F" if np.isfortran(values) else "C"
    allocation = _allocate(values.nbytes)
    view = allocation.bytes.view(values.dtype).reshape(values.shape, order=order)
    view[...] = values
    return ndarray(allocation, view)


def _forward_method(name):
    """Return a method that calls NumPy's method ``name``. Creating a view does not synchronize."""

    def call_method(self, *arguments, **options):
        is_view = (
            name in ("view", "reshape", "ravel", "__getitem__")
            and self.flags.c_contiguous
            and not any(isinstance(argument, np.ndarray | tuple) for argument in arguments)
        )
        source = self._view if is_view else _unwrap_arrays(self)
        return self._wrap_result(getattr(source, name)(*_unwrap_arrays(arguments), **options))

    return call_method


class ndarray(NDArrayOperatorsMixin):
    """A device array: a NumPy ``view`` of an ``Allocation``."""

    device = contextlib.nullcontext()

    def __init__(self, allocation, view):
        self._allocation = allocation
        self._view = view
        for name in ("shape", "dtype", "nbytes", "itemsize", "ndim", "size", "strides", "flags"):
            setattr(self, name, getattr(view, name))

    def _wrap_result(self, result):
        result = np.asarray(result)
        if result.size == 0 or np.may_share_memory(result, self._view):
            return ndarray(self._allocation, result)
        return _create_device_array(result)

    view = _forward_method("view")
    reshape = _forward_method("reshape")
    ravel = _forward_method("ravel")
    astype = _forward_method("astype")
    copy = _forward_method("copy")
    argmax = _forward_method("argmax")
    __getitem__ = _forward_method("__getitem__")

    @property
    def T(self):
        return self._wrap_result(self._view.T)

    @property
    def data(self):
        def copy(source, size):
            streams.get_current_stream().enqueue(
                lambda: np.copyto(self._view[:size], source.view[:size])
            )

        def memset(value, size):
            streams.get_current_stream().enqueue(lambda: self._view[:size].fill(value))

        return SimpleNamespace(
            view=self._view,
            ptr=self._view.ctypes.data,
            copy_from_device_async=copy,
            memset_async=memset,
        )

    def __len__(self):
        return len(self._view)

    def __setitem__(self, index, values):
        _check_no_numpy_arrays([values])
        _unwrap_arrays(self)[index] = _unwrap_arrays(values)

    def __dlpack_device__(self):
        return 2, 0  # kDLCUDA, device 0

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs):
        _check_no_numpy_arrays(inputs)
        return _create_device_array(ufunc(*_unwrap_arrays(inputs)))

    def __array_function__(self, function, types, arguments, options):
        _check_no_numpy_arrays(() if function is np.asarray else arguments)
        return _create_device_array(function(*_unwrap_arrays(arguments), **options))

    def _enqueue_transfer(self, direction, host_array, operation):
        if not (
            isinstance(host_array, np.ndarray)
            and host_array.dtype == self.dtype
            and host_array.shape == self.shape
        ):
            raise TypeError(f"expected a NumPy array of dtype {self.dtype} and shape {self.shape}")
        streams.get_current_stream().check_not_capturing("copying to or from the host")
        call_counts[direction] += 1
        call_counts[f"{direction} bytes"] += self.nbytes
        streams.get_current_stream().enqueue(operation)

    def set(self, host_array):
        self._enqueue_transfer("upload", host_array, lambda: np.copyto(self._view, host_array))

    def get(self, *, out=None, blocking=True):
        out = np.empty(self.shape, self.dtype) if out is None else out
        self._enqueue_transfer("download", out, lambda: np.copyto(out, self._view))
        if blocking:
            streams.get_current_stream().synchronize()
        return out


def empty(size, dtype):
    assert dtype is np.uint8
    allocation = _allocate(size)
    return ndarray(allocation, allocation.bytes)


def zeros(size, dtype):
    result = empty(size, dtype)
    streams.get_current_stream().enqueue(lambda: result._view.fill(0))
    return result


def array(values, dtype=None, *, order="K"):
    if isinstance(values, ndarray):
        return _create_device_array(np.asarray(_unwrap_arrays(values), dtype, order=order))
    staging_array = np.array(values, dtype, order=order)  # CuPy's pinned copy
    result = _create_device_array(staging_array)
    result._allocation.bytes.fill(POISON)
    result.set(staging_array)
    return result


def ascontiguousarray(values):
    return values if values.flags.c_contiguous else array(values, order="C")
