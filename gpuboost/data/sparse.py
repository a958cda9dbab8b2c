"""The encoded matrix of a sparse table: CSR arrays and the value of the implicit entries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

_DENSE_BLOCK_BYTES = 32 << 20


def to_canonical_csr(X: Any, copy: bool) -> Any:
    """Convert any SciPy format to CSR with sorted, unique column indices. ``X`` is not modified."""
    if X.ndim != 2:
        raise ValueError(f"X must be 2-D, not of shape {X.shape}. Reshape your data.")
    try:
        csr = X.tocsr(copy=copy)
        is_view = csr is X
        if is_view:  # a new object has no cached, possibly stale, flags about the index order
            csr = type(X)((X.data, X.indices, X.indptr), X.shape)
        csr.check_format(full_check=True)  # compiled loops do not check bounds
    except ValueError as error:
        raise ValueError(f"X is not a valid sparse matrix: {error}") from None
    if not csr.has_canonical_format:
        if is_view:
            csr = csr.copy()
        csr.sum_duplicates()
    return csr


@dataclass(frozen=True)
class SparseMatrix:
    """A float matrix in CSR format whose implicit entries equal ``fill_value``."""

    csr: Any  # a SciPy CSR array of floats
    fill_value: Any  # 0, or NaN if implicit entries are missing values

    def __len__(self) -> int:
        return self.csr.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.csr.shape

    @property
    def dtype(self) -> np.dtype:
        return self.csr.dtype

    def get_csr_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row offsets (int64), the column indices (int32) and the values."""
        # Always writable int32, so that Numba compiles a single signature.
        column_indices = np.require(self.csr.indices, np.int32, "W")
        return self.csr.indptr.astype(np.int64), column_indices, self.csr.data

    def iter_dense_blocks(self, column_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row slices, each with a dense block of the selected columns, of bounded size."""
        selected_columns = self.csr[:, column_indices]
        rows_per_block = _DENSE_BLOCK_BYTES // (8 * len(column_indices)) + 1
        for offset in range(0, len(self), rows_per_block):
            entries = selected_columns[offset : offset + rows_per_block].tocoo()
            block = np.full(entries.shape, self.fill_value, self.dtype)
            block[entries.row, entries.col] = entries.data
            yield slice(offset, offset + len(block)), block

    def transform_columns(
        self, column_indices: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]
    ) -> "SparseMatrix":
        """Return a copy with ``transform`` applied to dense blocks of the selected columns."""
        entries = self.csr.tocoo()
        is_unchanged = ~np.isin(entries.col, column_indices)
        value_chunks = [entries.data[is_unchanged]]
        row_chunks = [entries.row[is_unchanged]]
        column_chunks = [entries.col[is_unchanged]]
        for row_slice, block in self.iter_dense_blocks(column_indices):
            block = transform(block)
            is_explicit = ~np.isnan(block) if np.isnan(self.fill_value) else block != 0
            block_rows, block_columns = np.nonzero(is_explicit)
            value_chunks.append(block[block_rows, block_columns])
            row_chunks.append(row_slice.start + block_rows)
            column_chunks.append(column_indices[block_columns])
        coordinates = (np.concatenate(row_chunks), np.concatenate(column_chunks))
        csr = scipy.sparse.csr_array((np.concatenate(value_chunks), coordinates), self.shape)
        return SparseMatrix(csr, self.fill_value)


def to_dense(matrix: Any) -> np.ndarray:
    """Return a dense copy of a host array or a ``SparseMatrix``."""
    if not isinstance(matrix, SparseMatrix):
        return np.array(matrix)
    n_columns = matrix.shape[1]
    blocks = [block for _, block in matrix.iter_dense_blocks(np.arange(n_columns))]
    return np.concatenate([np.empty((0, n_columns), matrix.dtype), *blocks])
