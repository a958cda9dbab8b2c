"""Bin a dense matrix on the device, in one pass over its rows if its sample is representative.

A *key* is an unsigned integer that sorts like the float it encodes. Key 0 is the missing value.
See ``formulas.keys``.
"""

from typing import Any

import numpy as np

from gpuboost.backends.cuda import chunks
from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.blocks import (
    FLAGS_PER_PAGE,
    build_column_sources,
    get_binning_program,
    launch_on_columns,
)
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.edges import EdgeKeys, find_edge_keys
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.quantile_sketch import SketchPlan, check_bin_count, round_edges
from gpuboost.data.raw_matrix import RawMatrix
from gpuboost.formulas.keys import decode_keys
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges


def find_codes(
    driver: CudaDriver,
    matrix: RawMatrix,
    code_counts: dict[int, int],
    row_indices: np.ndarray | None = None,
) -> dict[int, np.ndarray] | None:
    """Return the category codes that occur in each column of ``code_counts``, in ascending order.

    ``code_counts`` maps a column index to its number of possible codes. Only ``rows`` are read
    (None for all). The result is None if a value is neither missing nor a valid code.
    """
    if not code_counts:
        return {}
    column_indices = np.array(list(code_counts))
    n_codes = sum(code_counts.values())
    n_pages = divide_rounding_up(n_codes, FLAGS_PER_PAGE)
    code_flags = driver.zeros((n_codes,), np.uint8)
    summary_flags = driver.zeros((n_pages + matrix.shape[1],), np.uint8)
    arguments = {
        "is_present": code_flags,
        "is_page_used": summary_flags[:n_pages],
        "has_invalid_values": summary_flags[n_pages:],
    }
    program = get_binning_program(matrix.dtype)
    sources = build_column_sources(matrix, column_indices, code_counts)
    launch_on_columns(
        driver, program, "mark_codes", matrix, column_indices, sources, row_indices, arguments
    )
    is_page_used, has_invalid_values = np.split(driver.download_array(summary_flags), [n_pages])
    if has_invalid_values.any():
        return None

    is_present = np.zeros(n_codes, bool)
    for page_offset in np.flatnonzero(is_page_used) * FLAGS_PER_PAGE:
        page = slice(page_offset, page_offset + FLAGS_PER_PAGE)
        is_present[page] = driver.download_array(code_flags[page])
    column_ends = np.cumsum(list(code_counts.values()))
    flags_by_column = np.split(is_present, column_ends[:-1])
    return {
        column_index: np.flatnonzero(flags)
        for column_index, flags in zip(code_counts, flags_by_column, strict=True)
    }


def _build_sources_and_levels(
    matrix: RawMatrix, column_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``COLUMN_SOURCE`` records, and the level indices that their codes refer to."""
    code_counts = {
        column_index: len(indices) for column_index, indices in matrix.level_indices.items()
    }
    level_indices = np.concatenate([np.empty(0, np.float32), *matrix.level_indices.values()])
    return build_column_sources(matrix, column_indices, code_counts), level_indices


def decode_columns(driver: CudaDriver, matrix: RawMatrix) -> DeviceArray:
    """Return the float values that ``matrix`` represents, with shape (n_columns, n_rows)."""
    values = driver.empty(matrix.shape[::-1], matrix.dtype)
    column_indices = np.arange(matrix.shape[1])
    sources, level_indices = _build_sources_and_levels(matrix, column_indices)
    arguments = {
        "level_indices": driver.upload_array(level_indices),
        "values": values,
        "n_rows": len(matrix),
    }
    program = get_binning_program(matrix.dtype)
    launch_on_columns(
        driver, program, "gather_values", matrix, column_indices, sources, None, arguments
    )
    return values


def decode_matrix(driver: CudaDriver, matrix: RawMatrix) -> Any:
    """Return ``decode_columns`` as a column-major CuPy array of shape (n_rows, n_columns)."""
    return driver.to_cupy(decode_columns(driver, matrix)).T


def _bin_columns(
    driver: CudaDriver,
    matrix: RawMatrix,
    column_indices: np.ndarray,
    bin_edges: BinEdges,
    binned_columns: DeviceArray,
    exact_keys: np.ndarray | None = None,
    is_checked: np.ndarray | None = None,
) -> np.ndarray:
    """Write the bins of ``column_indices`` to ``binned_columns`` (n_columns, n_rows).

    ``exact_keys`` has the only key that each bin is expected to hold. The result is a bool for each
    column: whether it ``is_checked`` and has an unknown code or a key outside ``exact_keys``.
    """
    if is_checked is None:
        is_checked = np.zeros(matrix.shape[1], bool)
    sources, level_indices = _build_sources_and_levels(matrix, column_indices)
    edge_keys = driver.upload_array(bin_edges.compute_edge_keys(matrix.dtype))
    # The kernel does not check a column whose flag is already set.
    mismatch_flags = driver.upload_array((~is_checked).view(np.uint8))
    code_bins = np.nan_to_num(level_indices + 1).astype(np.uint16)
    arguments = {
        "code_bins": driver.upload_array(code_bins),
        "edges": edge_keys,
        "exact_keys": edge_keys if exact_keys is None else driver.upload_array(exact_keys),
        "features": driver.upload_array(bin_edges.build_ordered_features()),
        "has_unknown_codes": mismatch_flags,
        "columns": binned_columns,
        "n_rows": len(matrix),
    }
    program = get_binning_program(matrix.dtype, bin_edges.dtype)
    launch_on_columns(
        driver, program, "bin_values", matrix, column_indices, sources, None, arguments
    )
    if not is_checked.any():
        return is_checked
    return is_checked & driver.download_array(mismatch_flags).view(bool)


def bin_matrix(driver: CudaDriver, matrix: Any, bin_edges: BinEdges) -> DeviceArray:
    """Return the bins (n_columns, n_rows) of ``matrix``, a ``RawMatrix`` or a float array."""
    if not isinstance(matrix, RawMatrix):
        matrix = RawMatrix.from_floats(matrix)
    binned_columns = driver.empty(matrix.shape[::-1], bin_edges.dtype)
    _bin_columns(driver, matrix, np.arange(len(binned_columns)), bin_edges, binned_columns)
    return binned_columns


def _count_nonempty_bins(batch: EdgeKeys, max_bins: int) -> np.ndarray:
    """Return the number of nonzero keys of each column of ``batch``."""
    key_offsets = compute_segment_offsets(np.minimum(batch.distinct_counts, max_bins))
    empty_indices = np.flatnonzero(batch.keys == 0)
    return np.diff(key_offsets - np.searchsorted(empty_indices, key_offsets))


def build_bin_edges(
    plan: SketchPlan, dtype: np.dtype, batches: list[EdgeKeys]
) -> tuple[BinEdges, np.ndarray]:
    """Return the edges of all columns, and the lowest key in each histogram bin.

    ``dtype`` is the float type that the keys encode. If a column is in several ``batches``, the
    last one is used. A categorical column has a bin for each level.
    """
    columns = plan.schema.columns
    edge_counts = np.array([len(column.levels) for column in columns])
    categorical_columns = np.flatnonzero(edge_counts).tolist()
    last_batch_indices = np.zeros(len(columns), np.intp)
    counts_by_batch = [_count_nonempty_bins(batch, plan.n_bins) for batch in batches]
    for batch_index, batch in enumerate(batches):
        edge_counts[batch.column_indices] = counts_by_batch[batch_index]
        last_batch_indices[batch.column_indices] = batch_index
    bin_counts = np.maximum(edge_counts, 1) + 1  # bin 0 holds the missing values
    check_bin_count(bin_counts)

    previous_values = np.full(bin_counts.sum(), np.nan)
    bin_edges = BinEdges(np.empty(bin_counts.sum()), bin_counts, previous_values)
    lower_edges = bin_edges.lower_edges
    first_value_bins = bin_edges.bin_offsets + 1
    lowest_keys = np.zeros(len(lower_edges), f"u{dtype.itemsize}")
    is_temporal = np.array([column.is_temporal for column in columns])
    for batch_index, batch in enumerate(batches):
        counts = counts_by_batch[batch_index]
        is_current = np.repeat(last_batch_indices[batch.column_indices] == batch_index, counts)
        bin_indices = concatenate_ranges(first_value_bins[batch.column_indices], counts)[is_current]
        key_indices = np.flatnonzero(batch.keys)[is_current]
        lowest_keys[bin_indices] = batch.keys[key_indices]
        edges = decode_keys(batch.keys[key_indices])
        previous_values[bin_indices] = decode_keys(batch.previous_keys[key_indices])
        if dtype == np.float64:
            rounded_edges = round_edges(edges, previous_values[bin_indices])
            is_temporal_edge = np.repeat(is_temporal[batch.column_indices], counts)[is_current]
            edges = np.where(is_temporal_edge, edges, rounded_edges)
        lower_edges[bin_indices] = edges + 0.0  # converts -0.0 to 0.0
    for column_index in categorical_columns:
        first_bin = first_value_bins[column_index]
        n_levels = edge_counts[column_index]
        lower_edges[first_bin : first_bin + n_levels] = np.arange(n_levels)
    lower_edges[bin_edges.bin_offsets] = np.nan
    lower_edges[first_value_bins] = -np.inf
    return bin_edges, lowest_keys


def _release_scratch_memory(driver: CudaDriver, matrix: RawMatrix) -> None:
    """Free pooled blocks, which CuPy cannot merge for the larger allocations that follow."""
    if len(matrix) * matrix.shape[1] * matrix.dtype.itemsize > chunks.CHUNK_BYTES:
        driver.release_memory()


def fit_bins(
    driver: CudaDriver, matrix: RawMatrix, plan: SketchPlan
) -> tuple[BinEdges, DeviceArray, bool]:
    """Return the edges, ``BinnedMatrix.columns``, and whether a category code has no level.

    The matrix is binned by the edges of its sample. A column with at most ``plan.n_bins`` distinct
    values in the sample must have a bin for every value. If it has values outside the sample, its
    edges are recomputed from all rows and it is binned again.
    """
    is_numeric = np.array([column.is_numeric for column in plan.schema.columns])
    all_columns = np.arange(len(is_numeric))
    sampled_rows = None if isinstance(plan.sampled_rows, slice) else plan.sampled_rows
    batches = find_edge_keys(
        driver, matrix, all_columns[is_numeric], sampled_rows, plan.sampled_weights, plan.n_bins
    )
    bin_edges, lowest_keys = build_bin_edges(plan, matrix.dtype, batches)

    is_checked = np.zeros(len(all_columns), bool)
    is_checked[list(matrix.level_indices)] = True
    if sampled_rows is not None:
        for batch in batches:
            is_checked[batch.column_indices] = batch.distinct_counts <= plan.n_bins
    _release_scratch_memory(driver, matrix)
    binned_columns = driver.empty(matrix.shape[::-1], bin_edges.dtype)
    has_unseen_values = _bin_columns(
        driver, matrix, all_columns, bin_edges, binned_columns, lowest_keys, is_checked
    )

    stale_columns = all_columns[has_unseen_values & is_numeric]
    if len(stale_columns):
        batches += find_edge_keys(
            driver, matrix, stale_columns, None, plan.integer_weights, plan.n_bins
        )
        bin_edges, _ = build_bin_edges(plan, matrix.dtype, batches)
        if bin_edges.dtype != binned_columns.dtype:
            del binned_columns  # free it before its replacement is allocated
            binned_columns = driver.empty(matrix.shape[::-1], bin_edges.dtype)
            stale_columns = all_columns
        _bin_columns(driver, matrix, stale_columns, bin_edges, binned_columns)
    _release_scratch_memory(driver, matrix)
    has_unknown_codes = bool((has_unseen_values & ~is_numeric).any())
    return bin_edges, binned_columns, has_unknown_codes
