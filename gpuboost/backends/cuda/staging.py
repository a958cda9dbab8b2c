"""Copy whole arrays between pageable host memory and the device, through a pinned buffer.

Several threads perform the host-side copy: with the page faults of a new array, it is slower than
the transfer to or from the device.
"""

from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.data.sparse import SparseMatrix
from gpuboost.data.strides import is_column_major
from gpuboost.utils.threads import run_in_threads, split_range

_MIN_BYTES_PER_THREAD = 1 << 20


def _copy_range(thread_index: int, n_threads: int, source: np.ndarray, target: np.ndarray) -> None:
    """Copy one thread's range of the first axis or, if that is too short, of the longest axis."""
    axis = 0 if len(source) >= n_threads else int(np.argmax(source.shape))
    start, stop = split_range(source.shape[axis], thread_index, n_threads)
    index = (slice(None),) * axis + (slice(start, stop),)
    target[index] = source[index]


def copy_in_parallel(source: np.ndarray, target: np.ndarray, max_threads: int) -> None:
    """Copy between host arrays of the same shape and any strides."""
    n_threads = max(min(max_threads, source.nbytes // _MIN_BYTES_PER_THREAD), 1)
    run_in_threads(_copy_range, n_threads, source, target)


def upload_in_parallel(driver: CudaDriver, source: np.ndarray) -> DeviceArray:
    """Return a C-contiguous device copy. The caller may modify ``source`` afterwards."""
    if source.nbytes <= _MIN_BYTES_PER_THREAD:
        return driver.upload_array(source)
    pinned_buffer = driver.allocate_pinned(source.shape, source.dtype)
    copy_in_parallel(source, pinned_buffer, driver.n_threads)
    device_array = driver.upload_async(pinned_buffer)
    driver.synchronize()
    return device_array


def stage_matrix(driver: CudaDriver, matrix: Any) -> dict[str, Any]:
    """Return the kernel arguments for a dense host or device matrix, keeping its memory order."""
    if is_column_major(matrix):
        source = matrix.T
        strides = {"row_stride": 1, "column_stride": len(matrix)}
    else:
        source = matrix
        strides = {"row_stride": matrix.shape[1], "column_stride": 1}
    if isinstance(matrix, np.ndarray):
        values = upload_in_parallel(driver, source)
    else:
        values = driver.from_cupy(source)
    return {"values": values, **strides}


def stage_sparse_rows(driver: CudaDriver, matrix: SparseMatrix, rows: slice) -> dict[str, Any]:
    """Upload ``rows`` in CSR format, and return their kernel arguments."""
    row_offsets = matrix.csr.indptr[rows.start : rows.stop + 1].astype(np.int64)
    entry_range = slice(row_offsets[0], row_offsets[-1])
    column_indices = matrix.csr.indices[entry_range].astype(np.int32, copy=False)
    return {
        "row_offsets": driver.upload_array(row_offsets - entry_range.start),
        "columns": upload_in_parallel(driver, column_indices),
        "values": upload_in_parallel(driver, matrix.csr.data[entry_range]),
        "implicit_value": matrix.dtype.type(matrix.fill_value),
    }


def download_pinned(driver: CudaDriver, source: DeviceArray) -> np.ndarray:
    """Return a copy of ``source`` in pinned memory. This synchronizes the current stream."""
    if 0 in source.shape:
        return np.empty(source.shape, source.dtype)
    pinned_buffer = driver.allocate_pinned(source.shape, source.dtype)
    driver.download_async(source, pinned_buffer)
    driver.synchronize()
    return pinned_buffer


def download_into(driver: CudaDriver, source: DeviceArray, target: np.ndarray) -> None:
    """Copy ``source`` to ``target``, which may have any strides."""
    copy_in_parallel(download_pinned(driver, source), target, driver.n_threads)
