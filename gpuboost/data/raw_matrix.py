"""A table's columns in their original dtypes, with the conversions that give a float matrix.

A GPU applies the conversions as it reads the columns, so the host never builds the float matrix.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

# The dtypes that the CUDA kernels can read.
RAW_DTYPES = [
    np.dtype(code) for code in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")
]


@dataclass(frozen=True, eq=False)
class RawMatrix:
    """A lazily decoded float matrix of shape (n_rows, n_columns)."""

    source: Any  # a 2-D array or a list of 1-D arrays, of RAW_DTYPES, on the host or on a GPU
    dtype: np.dtype  # float32 if that represents every column exactly, else float64
    missing_sentinels: np.ndarray  # float64 (n_columns,); NaN for a column without a sentinel
    row_indices: np.ndarray | None = None  # into `source`; None for all rows
    # For each column of category codes, the level index of each code, or NaN.
    level_indices: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_floats(cls, matrix: Any) -> "RawMatrix":
        """Wrap a matrix that needs no conversion."""
        return cls(matrix, matrix.dtype, np.full(matrix.shape[1], np.nan))

    def __len__(self) -> int:
        if self.row_indices is not None:
            return len(self.row_indices)
        return len(self.source[0] if isinstance(self.source, list) else self.source)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.missing_sentinels)

    def get_column(self, column_index: int) -> Any:
        """Return a view of one column of ``source``, without applying ``row_indices``."""
        if isinstance(self.source, list):
            return self.source[column_index]
        return self.source[:, column_index]

    def slice_rows(self, row_slice: slice) -> "RawMatrix":
        """Return a view of a range of rows."""
        if self.row_indices is not None:
            return replace(self, row_indices=self.row_indices[row_slice])
        if isinstance(self.source, list):
            return replace(self, source=[array[row_slice] for array in self.source])
        return replace(self, source=self.source[row_slice])

    def get_source_row_indices(self, row_indices: np.ndarray | None) -> np.ndarray | None:
        """Map row indices of the matrix to row indices of ``source``. None means all rows."""
        if row_indices is None:
            return self.row_indices
        if self.row_indices is None:
            return row_indices
        return self.row_indices[row_indices]
