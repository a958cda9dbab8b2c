"""Compute the SHAP values of a matrix in chunks, with every pass over the rows on the device."""

from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.explain import accumulate_shap_values
from gpuboost.backends.cuda.program_builder import (
    DEFAULT_BLOCK_THREADS,
    WARP_SIZE,
    CudaProgram,
    get_program,
)
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.backends.cuda.staging import (
    copy_in_parallel,
    download_pinned,
    stage_matrix,
    stage_sparse_rows,
)
from gpuboost.data.sparse import SparseMatrix
from gpuboost.model.shap_plan import TraversalPlan
from gpuboost.utils.threads import split_range

CHUNK_BYTES = 384 << 20  # of device memory for a chunk's values, keys, sums and results
# A chunk of wide rows may be this many times larger, if most threads would otherwise be idle.
_MAX_CHUNK_GROWTH = 4
_MIN_THREADS_PER_MULTIPROCESSOR = 512
_MAX_POOLED_BYTES = 128 << 20  # of staged values and results; CuPy would keep them page-locked


def get_layout_program(dtype: np.dtype) -> CudaProgram:
    return get_program("shap_layout", Value=dtype)


def _split_rows(
    driver: CudaDriver, n_rows: int, row_bytes: int, threads_per_row: int
) -> list[slice]:
    """Return row ranges of nearly equal size. A row needs ``row_bytes`` of device memory."""
    max_rows = max(CHUNK_BYTES // row_bytes, 1)
    min_threads = _MIN_THREADS_PER_MULTIPROCESSOR * driver.n_multiprocessors
    rows_for_occupancy = min_threads // threads_per_row
    if max_rows < min(n_rows, rows_for_occupancy):
        free_bytes, _ = driver.get_memory_info()
        max_bytes = min(_MAX_CHUNK_GROWTH * CHUNK_BYTES, free_bytes // 2)
        max_rows = max(max_rows, min(rows_for_occupancy, max_bytes // row_bytes))
    n_chunks = divide_rounding_up(n_rows, max_rows)
    return [slice(*split_range(n_rows, index, n_chunks)) for index in range(n_chunks)]


def _compute_keys(
    driver: CudaDriver,
    matrix: Any,
    rows: slice,
    used_features: DeviceArray,
    column_to_used_feature: DeviceArray,
) -> DeviceArray:
    """Return the uint64 keys (n_used_features, n_rows) of ``rows`` of a dense or sparse matrix."""
    n_rows = rows.stop - rows.start
    keys = driver.empty((len(used_features), n_rows), np.uint64)
    arguments = {
        "used_features": used_features,
        "n_used_features": len(used_features),
        "n_rows": n_rows,
        "keys": keys,
    }
    program = get_layout_program(matrix.dtype)
    if isinstance(matrix, SparseMatrix):
        arguments |= stage_sparse_rows(driver, matrix, rows)
        arguments["column_to_used_feature"] = column_to_used_feature
        n_threads = n_rows * DEFAULT_BLOCK_THREADS // WARP_SIZE
        driver.launch_kernel(program, "compute_sparse_keys", n_threads, arguments)
    else:
        arguments |= stage_matrix(driver, matrix[rows])
        driver.launch_kernel(program, "compute_keys", len(used_features) * n_rows, arguments)
    return keys


def write_contributions(
    driver: CudaDriver,
    matrix: Any,
    traversal_plan: TraversalPlan,
    n_ranges: int,
    biases: np.ndarray,
    results: np.ndarray,
) -> None:
    """Write SHAP values to the float64 host array ``results`` (n_rows, n_outputs, n_features + 1).

    The last column receives ``biases``, which has shape (1 or n_rows, n_outputs). The trees of each
    output are divided into ``n_ranges`` ranges, which different threads traverse.
    """
    _, n_outputs, n_columns = results.shape
    n_features = n_columns - 1
    host_used_features = traversal_plan.packed_forest.used_features
    n_used_features = len(host_used_features)
    used_feature_indices = np.full(n_features, -1, np.int32)
    used_feature_indices[host_used_features["column"]] = np.arange(n_used_features)
    column_to_used_feature = driver.upload_array(used_feature_indices)
    used_features = driver.upload_array(host_used_features)
    range_offsets = traversal_plan.compute_range_offsets(n_ranges)
    program = get_layout_program(matrix.dtype)

    def launch_chunk(rows: slice) -> DeviceArray:
        n_rows = rows.stop - rows.start
        keys = _compute_keys(driver, matrix, rows, used_features, column_to_used_feature)
        sums = driver.zeros((n_outputs * n_ranges, n_used_features, n_rows), np.float64)
        accumulate_shap_values(driver, keys, traversal_plan, range_offsets, sums)
        chunk_biases = biases if len(biases) == 1 else biases[rows]
        chunk_results = driver.empty((n_rows, n_outputs, n_columns), np.float64)
        arguments = {
            "sums": sums,
            "n_outputs": n_outputs,
            "n_ranges": n_ranges,
            "n_used_features": n_used_features,
            "n_rows": n_rows,
            "column_to_used_feature": column_to_used_feature,
            "n_features": n_features,
            "biases": driver.upload_array(chunk_biases),
            "n_bias_rows": len(chunk_biases),
            "results": chunk_results,
        }
        n_threads = n_rows * n_outputs * n_columns
        driver.launch_kernel(program, "gather_contributions", n_threads, arguments)
        return chunk_results

    # The host copies a chunk out of pinned memory while the device computes the next.
    pending_copies: list[tuple[np.ndarray, np.ndarray]] = []

    def finish_pending_copy() -> None:
        if pending_copies:
            pinned_results, target = pending_copies.pop()
            copy_in_parallel(pinned_results, target, driver.n_threads)

    threads_per_row = n_outputs * n_ranges
    result_and_value_bytes = 8 * (n_outputs + 1) * n_columns
    sum_and_key_bytes = 8 * (threads_per_row + 1) * n_used_features
    row_bytes = result_and_value_bytes + sum_and_key_bytes
    for rows in _split_rows(driver, len(matrix), row_bytes, threads_per_row):
        chunk_results = launch_chunk(rows)
        finish_pending_copy()
        pending_copies.append((download_pinned(driver, chunk_results), results[rows]))
        del chunk_results  # so that the next chunk reuses its memory
    finish_pending_copy()
    if results.nbytes + len(matrix) * n_columns * 8 > _MAX_POOLED_BYTES:
        driver.release_pinned_memory()
