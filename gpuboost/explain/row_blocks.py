"""Blocks of the rows to explain: their used features as float64, and as keys on a backend."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.codegen.tracer import I64, F64Array, I32Array, U64Array
from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.keys import encode_key64


def _encode_keys(
    key_index: I64,
    values: F64Array,
    is_category: I32Array,
    n_used_features: I64,
    n_rows: I64,
    keys: U64Array,
) -> None:
    """Encode ``values`` (n_rows, n_used_features) as ``keys`` (n_used_features, n_rows)."""
    feature_index = key_index // n_rows
    row_index = key_index % n_rows
    value = values[row_index * n_used_features + feature_index]
    keys[key_index] = encode_key64(value, is_category[feature_index] != 0)


def iter_row_blocks(
    matrix: Any, columns: np.ndarray, max_rows: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each block's row slice, and its ``columns`` as a C-contiguous float64 array."""
    dense_chunks: Iterable[tuple[slice, np.ndarray]]
    column_selector: slice | np.ndarray
    if isinstance(matrix, SparseMatrix):
        dense_chunks = matrix.iter_dense_blocks(columns)
        column_selector = slice(None)
    else:
        dense_chunks = [(slice(0, None), matrix)]
        column_selector = columns
    for chunk_rows, chunk in dense_chunks:
        for start in range(0, len(chunk), max_rows):
            block = chunk[start : start + max_rows, column_selector]
            first_row = chunk_rows.start + start
            yield slice(first_row, first_row + len(block)), np.array(block, np.float64, order="C")


def encode_block_keys(backend: Backend, used_features: np.ndarray, block: np.ndarray) -> Array:
    """Return the keys (n_used_features, n_rows) of ``block`` (n_rows, n_used_features)."""
    n_rows, n_used_features = block.shape
    keys = backend.empty((n_used_features, n_rows), np.uint64)
    values = backend.upload_array(block)
    is_category = backend.upload_array(used_features["is_category"].copy())
    backend.launch_elementwise(
        _encode_keys, block.size, values, is_category, n_used_features, n_rows, keys, cost=5
    )
    return keys
