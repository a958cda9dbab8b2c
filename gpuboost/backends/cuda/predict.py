"""Launch the prediction kernels on a host, device or sparse matrix.

A thread block predicts a *tile* of rows at a time, and keeps their keys in shared memory if they
fit.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuboost.backends.cuda import chunks, compact_forest
from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.blocks import get_value_variants
from gpuboost.backends.cuda.compact_forest import CompactForest, get_compact_forest
from gpuboost.backends.cuda.driver import MAX_SHARED_BYTES, CudaDriver
from gpuboost.backends.cuda.program_builder import CudaProgram, get_program
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.backends.cuda.staging import download_into, stage_matrix, stage_sparse_rows
from gpuboost.backends.links import apply_link
from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.links import Link
from gpuboost.model.packed_forest import OUTPUTS_PER_CHUNK, PackedForest

BLOCK_THREADS = 512  # a power of two
# With few rows, tiles shrink until each multiprocessor has this many, down to MIN_TILE_ROWS.
MIN_TILES_PER_MULTIPROCESSOR = 2
MIN_TILE_ROWS = 8
# With vector leaves, a pass over a tile writes all its margins, so it should cover many trees.
MAX_VECTOR_TILE_ROWS = 32


def get_predict_program(
    dtype: np.dtype,
    has_shared_keys: bool,
    has_narrow_nodes: bool = True,
    has_categories: bool = False,
    is_sparse: bool = False,
    has_vector_leaves: bool = False,
) -> CudaProgram:
    return get_program(
        "predict_sparse" if is_sparse else "predict",
        BLOCK_THREADS=BLOCK_THREADS,
        TREES_PER_GROUP=compact_forest.TREES_PER_GROUP,
        HAS_SHARED_KEYS=has_shared_keys,
        HAS_NARROW_NODES=has_narrow_nodes,
        HAS_CATEGORIES=has_categories or not has_shared_keys,
        HAS_VECTOR_LEAVES=has_vector_leaves,
        OUTPUTS_PER_CHUNK=OUTPUTS_PER_CHUNK,
        TreeGroup=compact_forest.TREE_GROUP,
        UsedFeature=compact_forest.USED_FEATURE,
        **get_value_variants(dtype),
    )


def _choose_tile(
    row_bytes: int, n_rows: int, n_multiprocessors: int, has_vector_leaves: bool
) -> tuple[int, int, bool]:
    """Return the rows per tile, a block's bytes of shared memory, and whether that holds the keys.

    ``row_bytes`` is the size of one row's keys. In a tile of fewer than ``BLOCK_THREADS`` rows,
    several threads process each row, and combine their leaf values through a shared buffer.
    """
    leaf_buffer_bytes = 8 * BLOCK_THREADS * compact_forest.TREES_PER_GROUP
    max_rows = max(n_rows // (MIN_TILES_PER_MULTIPROCESSOR * n_multiprocessors), MIN_TILE_ROWS)
    if has_vector_leaves:
        max_rows = min(max_rows, MAX_VECTOR_TILE_ROWS, BLOCK_THREADS // 2)
    if max_rows >= BLOCK_THREADS and row_bytes * BLOCK_THREADS <= MAX_SHARED_BYTES:
        return BLOCK_THREADS, row_bytes * BLOCK_THREADS, True
    max_shared_rows = (MAX_SHARED_BYTES - leaf_buffer_bytes) // row_bytes
    max_rows = min(max_rows, max_shared_rows, BLOCK_THREADS // 2)
    if max_rows == 0:
        return 1, leaf_buffer_bytes, False
    tile_rows = 1 << (max_rows.bit_length() - 1)  # rounded down to a power of two
    return tile_rows, leaf_buffer_bytes + row_bytes * tile_rows, True


def _compute_margins(
    driver: CudaDriver,
    forest: CompactForest,
    matrix_arguments: dict[str, Any],
    n_rows: int,
    base_margins: np.ndarray,
) -> DeviceArray:
    """Return the margins (n_outputs, n_rows) of the rows in ``matrix_arguments``."""
    dtype = matrix_arguments["values"].dtype
    is_sparse = "row_offsets" in matrix_arguments
    n_used_features = len(forest.used_columns)
    tile_rows, shared_bytes, has_shared_keys = _choose_tile(
        n_used_features * dtype.itemsize, n_rows, driver.n_multiprocessors, forest.has_vector_leaves
    )
    n_blocks = divide_rounding_up(n_rows, tile_rows)
    n_global_keys = 0
    if not has_shared_keys:
        n_blocks = min(max(n_blocks, 1), 2 * driver.n_multiprocessors)
        n_global_keys = n_blocks * n_used_features
    margins = driver.empty((len(base_margins), n_rows), np.float64)
    arguments = {
        **matrix_arguments,
        **forest.kernel_arguments,
        "global_keys": driver.empty((n_global_keys,), f"u{dtype.itemsize}"),
        "tile_shift": tile_rows.bit_length() - 1,
        "base_margins": forest.upload_base_margins(driver, base_margins),
        "n_base_rows": base_margins.shape[1],
        "margins": margins,
        "n_rows": n_rows,
        "n_outputs": len(base_margins),
    }
    program = get_predict_program(
        dtype,
        has_shared_keys,
        forest.has_narrow_nodes,
        forest.has_categories,
        is_sparse,
        forest.has_vector_leaves,
    )
    kernel_name = "predict_sparse" if is_sparse else "predict_dense"
    driver.launch_kernel(program, kernel_name, n_blocks * BLOCK_THREADS, arguments, shared_bytes)
    return margins


def _slice_base_margins(base_margins: np.ndarray, rows: slice) -> np.ndarray:
    return base_margins if base_margins.shape[1] == 1 else base_margins[:, rows]


def _upload_sparse_chunks(
    driver: CudaDriver, matrix: SparseMatrix, forest: CompactForest, output_row_bytes: int
) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Yield row ranges of bounded size, each with the kernel arguments that describe it."""
    row_offsets = matrix.csr.indptr.astype(np.int64)
    column_arguments = {
        "column_to_used_feature": driver.upload_array(forest.column_to_used_feature),
        "last_column": len(forest.column_to_used_feature) - 1,
    }
    max_entries = chunks.CHUNK_BYTES // matrix.dtype.itemsize
    max_rows = chunks.CHUNK_BYTES // max(output_row_bytes, 8)
    first_row = 0
    while first_row < len(matrix):
        max_offset = row_offsets[first_row] + max_entries
        end_row = int(np.searchsorted(row_offsets, max_offset, "right")) - 1
        end_row = max(min(end_row, first_row + max_rows), first_row + 1)
        rows = slice(first_row, end_row)
        yield rows, stage_sparse_rows(driver, matrix, rows) | column_arguments
        first_row = end_row


def predict(
    driver: Any, matrix: Any, packed_forest: PackedForest, base_margins: np.ndarray, link: Link
) -> Any:
    """See ``Backend.predict``. The result is a CuPy array if ``matrix`` is on the device."""
    n_outputs = len(base_margins)
    forest = get_compact_forest(driver, packed_forest, matrix.dtype, n_outputs)

    def predict_rows(rows: slice, arguments: dict[str, Any]) -> DeviceArray:
        chunk_base_margins = _slice_base_margins(base_margins, rows)
        n_rows = rows.stop - rows.start
        margins = _compute_margins(driver, forest, arguments, n_rows, chunk_base_margins)
        return apply_link(driver, link, margins)

    all_rows = slice(0, len(matrix))
    if not isinstance(matrix, np.ndarray | SparseMatrix):
        results = driver.to_cupy(predict_rows(all_rows, stage_matrix(driver, matrix)))
        driver.synchronize()  # another library may own the matrix, and free it after this call
        return results
    predictions = np.empty((n_outputs, len(matrix)))
    if isinstance(matrix, SparseMatrix):
        for rows, arguments in _upload_sparse_chunks(driver, matrix, forest, 8 * n_outputs):
            download_into(driver, predict_rows(rows, arguments), predictions[:, rows])
        return predictions
    row_bytes = matrix.shape[1] * matrix.itemsize + 8 * n_outputs
    if len(matrix) * row_bytes <= chunks.CHUNK_BYTES:
        download_into(driver, predict_rows(all_rows, stage_matrix(driver, matrix)), predictions)
        return predictions
    with chunks.ChunkPipeline(driver, matrix, row_bytes) as matrix_chunks:
        for chunk in matrix_chunks:
            with chunk.stream:
                results = predict_rows(chunk.rows, chunk.kernel_arguments)
                chunk.copy_results(driver, results, predictions[:, chunk.rows])
    return predictions
