"""Flatten or copy a host or GPU matrix in either row-major or column-major order."""

from typing import Any

import numpy as np

from gpuboost.parameters.n_jobs import resolve_thread_count
from gpuboost.utils.threads import run_in_threads, split_range

_MIN_BYTES_PER_THREAD = 8 << 20


def is_column_major(matrix: Any) -> bool:
    return matrix.strides[0] < matrix.strides[1]


def copy_array(matrix: Any) -> Any:
    """Return a copy in the same memory order. A large host array is copied by several threads."""
    if type(matrix) is not np.ndarray or matrix.nbytes < 2 * _MIN_BYTES_PER_THREAD:
        return matrix.copy(order="K")
    destination = np.empty_like(matrix)

    def copy_rows(thread_index: int, thread_count: int) -> None:
        start, stop = split_range(len(matrix), thread_index, thread_count)
        destination[start:stop] = matrix[start:stop]

    n_threads = min(resolve_thread_count(None), matrix.nbytes // _MIN_BYTES_PER_THREAD)
    run_in_threads(copy_rows, n_threads)
    return destination


def flatten_with_strides(matrix: Any) -> tuple[Any, int, int]:
    """Return ``matrix`` as a 1-D array, with its row stride and its column stride in elements.

    One compiled loop can then read both memory orders. A host array is returned read-only.
    """
    if is_column_major(matrix):
        values = matrix.T.ravel()
        row_stride = 1
        column_stride = len(matrix)
    else:
        values = matrix.ravel()
        row_stride = matrix.shape[1]
        column_stride = 1
    if isinstance(values, np.ndarray):
        values = values.view()
        values.flags.writeable = False
    return values, row_stride, column_stride
