"""Find the rows that are copies of each other, from hashes of their encoded features."""

from typing import Any

import numpy as np

from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.random import derive_seed, generate_permutation, hash_counter

_VALUES_PER_CHUNK = 1 << 15  # bounds the temporary arrays of the hash
_MIN_DISTINCT_ROWS = 32  # with fewer, a validation set of unseen rows measures extrapolation
_MIN_FREQUENT_ROW_COUNT = 12


def _hash_values(values: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return a hash of each value and its column. That of zero is 0, as for an implicit entry."""
    values = np.where(np.isnan(values), np.nan, values).astype(np.float64)  # one NaN bit pattern
    bits = values.view(np.uint64)
    column_seeds = hash_counter(column_indices.astype(np.uint64))
    return hash_counter((bits ^ (bits >> np.uint64(32))) + column_seeds) * (values != 0)


def hash_rows(matrix: Any) -> np.ndarray:
    """Return a uint64 hash of each row of a host array or a ``SparseMatrix``."""
    n_rows, n_columns = matrix.shape
    is_sparse = isinstance(matrix, SparseMatrix)
    values_per_row = matrix.csr.nnz // max(n_rows, 1) if is_sparse else n_columns
    rows_per_chunk = _VALUES_PER_CHUNK // max(values_per_row, 1) + 1
    column_indices = np.arange(n_columns)
    if is_sparse:
        fill_hashes = _hash_values(np.full(n_columns, matrix.fill_value), column_indices)
    hashes = np.empty(n_rows, np.uint64)
    for offset in range(0, n_rows, rows_per_chunk):
        rows = slice(offset, offset + rows_per_chunk)
        if is_sparse:
            chunk = matrix.csr[rows]
            entry_hashes = _hash_values(chunk.data, chunk.indices) - fill_hashes[chunk.indices]
            running_sums = np.append(np.uint64(0), np.cumsum(entry_hashes))
            hashes[rows] = np.diff(running_sums[chunk.indptr]) + fill_hashes.sum()
        else:
            hashes[rows] = _hash_values(matrix[rows], column_indices).sum(axis=1)
    return hashes


def count_distinct(values: np.ndarray) -> int:
    """Return the number of distinct values in a 1-D array."""
    sorted_values = np.sort(values)
    return int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1])) + bool(len(values))


def are_repeats_expected(values: np.ndarray) -> bool:
    """Return whether the rows of ``values`` repeat because the columns have few values.

    New rows then repeat the training rows too. The reference is a table whose columns are shuffled
    independently, which removes copies and keeps the repeats that are due to chance.
    """
    n_rows = len(values)
    n_distinct = count_distinct(hash_rows(values))
    if n_distinct <= _MIN_DISTINCT_ROWS:
        return True
    is_constant = (values == values[0]).all(axis=0) | np.isnan(values).all(axis=0)
    varying_columns = np.flatnonzero(~is_constant)
    if len(varying_columns) == 1:  # a shuffle would change nothing
        return False
    shuffled_hashes = np.zeros(n_rows, np.uint64)
    for column_index in varying_columns.tolist():
        row_order = generate_permutation(derive_seed(column_index), n_rows)
        shuffled_hashes += _hash_values(values[row_order, column_index], np.array([column_index]))
        n_expected = count_distinct(shuffled_hashes)  # further columns only increase it
        if n_distinct < 0.7 * n_expected or n_rows - n_distinct > 1.5 * (n_rows - n_expected):
            return False
    return True


def group_duplicates(row_hashes: np.ndarray, label_hashes: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row that has its features.

    A frequent row whose labels vary was observed repeatedly, not copied, so each of its occurrences
    gets its own index.
    """
    _, first_rows, set_indices, set_sizes = np.unique(
        row_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    group_ids = first_rows[set_indices]
    has_other_label = label_hashes != label_hashes[group_ids]
    has_varying_labels = np.bincount(set_indices[has_other_label], minlength=len(set_sizes)) > 0
    is_frequent = has_varying_labels & (set_sizes >= _MIN_FREQUENT_ROW_COUNT)
    return np.where(is_frequent[set_indices], np.arange(len(group_ids)), group_ids)
