"""Find the columns of a numeric array that have only missing values.

Throughout, ``missing`` is the missing-value sentinel or None, and ``row_indices`` selects the rows
to examine, or all rows if it is None.
"""

from typing import Any

import numpy as np
import scipy.sparse

from gpuboost.data.adapters.columns import get_float_precision, to_float_array
from gpuboost.data.column_encoding import encode_numeric_values
from gpuboost.utils.device_arrays import activate_array_device, to_host

_FIRST_BLOCK_ROWS = 16
_MAX_BLOCK_VALUES = 1 << 22


def _is_missing(values: np.ndarray, missing: float | None) -> np.ndarray:
    """Return a mask of the missing values of a host array."""
    precision = get_float_precision(values.dtype)
    return np.isnan(encode_numeric_values(to_float_array(values), precision, missing))


def _find_empty_sparse_columns(
    csr: Any, missing: float | None, is_implicit_missing: bool
) -> np.ndarray:
    n_rows, n_columns = csr.shape
    is_missing_entry = _is_missing(csr.data, missing)
    if is_implicit_missing or _is_missing(np.zeros(1, csr.dtype), missing)[0]:
        is_empty = np.ones(n_columns, bool)
        is_empty[csr.indices[~is_missing_entry]] = False
        return np.flatnonzero(is_empty)
    return np.flatnonzero(np.bincount(csr.indices[is_missing_entry], minlength=n_columns) == n_rows)


def _find_empty_dense_columns(
    array: Any, missing: float | None, row_indices: np.ndarray | None
) -> np.ndarray:
    """Read blocks of increasing size, and each column only up to its first non-missing value."""
    n_rows = len(array) if row_indices is None else len(row_indices)
    candidates = np.arange(array.shape[1])
    offset = 0
    while len(candidates) and offset < n_rows:
        max_block_rows = _MAX_BLOCK_VALUES // len(candidates) + 1
        stop = offset + min(max(offset, _FIRST_BLOCK_ROWS), max_block_rows)
        if row_indices is not None:
            block = array[row_indices[offset:stop, None], candidates]
        elif len(candidates) == array.shape[1]:  # a slice needs no gather kernel on a GPU
            block = array[offset:stop]
        else:
            block = array[offset:stop, candidates]
        candidates = candidates[_is_missing(to_host(block), missing).all(axis=0)]
        offset = stop
    return candidates


def find_empty_columns(
    array: Any,
    missing: float | None,
    row_indices: np.ndarray | None,
    is_implicit_missing: bool = False,
) -> list[int]:
    """Return the ascending indices of the all-missing columns of a NumPy, CuPy or CSR array."""
    if scipy.sparse.issparse(array):
        csr = array if row_indices is None else array[row_indices]
        return _find_empty_sparse_columns(csr, missing, is_implicit_missing).tolist()
    if array.dtype.kind != "f" and missing is None:
        return []
    with activate_array_device(array):
        return _find_empty_dense_columns(array, missing, row_indices).tolist()
