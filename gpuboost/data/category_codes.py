"""Categorical features given as small non-negative integers in a numeric array.

The codes are mapped to level indices on the device that holds the array, host or GPU. Callers skip
the mapping for a column whose codes are already 0, 1, 2 and so on.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuboost.data.schema import MAX_LEVELS, ColumnSchema
from gpuboost.data.sparse import SparseMatrix
from gpuboost.utils.device_arrays import to_host
from gpuboost.utils.threads import run_in_threads

_ROWS_PER_BLOCK = 1 << 16


def are_category_codes(levels: Iterable[Any]) -> bool:
    """Return whether every level is an integer value in [0, ``MAX_LEVELS``)."""
    return all(
        not isinstance(level, str) and 0 <= level < MAX_LEVELS and level % 1 == 0
        for level in levels
    )


def find_unique_values(matrix: Any, column_indices: list[int], n_threads: int) -> list[np.ndarray]:
    """Return the sorted unique values, without NaN, of each column in ``column_indices``."""
    if not column_indices:
        return []
    rows_per_block = _ROWS_PER_BLOCK if isinstance(matrix, np.ndarray) else len(matrix)
    block_offsets = range(0, len(matrix), rows_per_block)
    blocks_by_column: list[list[np.ndarray]] = [[] for _ in column_indices]

    def scan_blocks(thread_index: int, thread_count: int) -> None:
        for offset in block_offsets[thread_index::thread_count]:
            for unique_blocks, column_index in zip(blocks_by_column, column_indices, strict=True):
                values = matrix[offset : offset + rows_per_block, column_index]
                unique_blocks.append(to_host(np.unique(values)))

    if isinstance(matrix, SparseMatrix):
        for _, block in matrix.iter_dense_blocks(np.array(column_indices)):
            for unique_blocks, values in zip(blocks_by_column, block.T, strict=True):
                unique_blocks.append(np.unique(values))
    else:
        run_in_threads(scan_blocks, min(n_threads, len(block_offsets)))

    unique_values = []
    for unique_blocks in blocks_by_column:
        values = np.unique(np.concatenate(unique_blocks))
        unique_values.append(values[~np.isnan(values)] + 0.0)  # converts -0.0 to 0.0
    return unique_values


def recode_categories(matrix: Any, columns: dict[int, ColumnSchema]) -> Any:
    """Replace the codes in ``columns`` by their level indices, and any other value by NaN.

    ``columns`` is keyed by column index. Returns a copy, or ``matrix`` if ``columns`` is empty.
    """
    if not columns:
        return matrix
    if isinstance(matrix, SparseMatrix):
        block_columns = dict(enumerate(columns.values()))
        return matrix.transform_columns(
            np.array(list(columns)), lambda block: recode_categories(block, block_columns)
        )
    matrix = matrix.copy(order="K")
    for column_index, column in columns.items():
        values = matrix[:, column_index]
        n_codes = int(max(column.levels, default=0)) + 1
        level_indices = np.full(n_codes + 1, np.nan, matrix.dtype)  # the last is for invalid codes
        level_indices[np.array(column.levels, np.intp)] = np.arange(len(column.levels))
        is_valid = (values >= 0) & (values < n_codes) & (values == np.floor(values))
        lookup_table = np.asarray(level_indices, like=values)  # on the device of `matrix`
        matrix[:, column_index] = lookup_table[np.where(is_valid, values, n_codes).astype(np.int32)]
    return matrix
