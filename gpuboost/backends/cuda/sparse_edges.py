"""Choose the bin edges of a sparse matrix on the device, for all columns at once."""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.binning import build_bin_edges
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.edges import (
    EdgeKeys,
    KeySummaries,
    copy_and_sort_keys,
    upload_integer_weights,
)
from gpuboost.backends.cuda.program_builder import WARP_SIZE, get_program
from gpuboost.backends.sparse import BackendCsrMatrix
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.quantile_sketch import SketchPlan
from gpuboost.formulas.keys import encode_key64
from gpuboost.utils.arrays import compute_segment_offsets


class _SelectedEntries(NamedTuple):
    """The outputs of the ``select_entries`` kernel, under its parameter names, in any order."""

    keys: DeviceArray  # uint64
    entry_segments: DeviceArray  # int32: the position of the entry's column in `column_indices`
    entry_weights: DeviceArray  # int64


def _select_entries(
    driver: CudaDriver,
    matrix: BackendCsrMatrix,
    column_indices: np.ndarray,
    row_indices: np.ndarray | None,
    integer_weights: Any,
) -> tuple[_SelectedEntries, np.ndarray]:
    """Return the non-missing entries of some rows and columns, and their count in each column.

    A column's implicit entries are represented by one entry that has their total weight.
    """
    n_rows = matrix.shape[0] if row_indices is None else len(row_indices)
    column_to_segment = np.full(matrix.shape[1], -1, np.int32)
    column_to_segment[column_indices] = np.arange(len(column_indices))
    column_sums = driver.zeros((2, len(column_indices)), np.int64)  # one download for both
    placeholder = driver.empty((0,), np.int64)
    device_rows = placeholder
    if row_indices is not None:
        device_rows = driver.upload_array(row_indices.astype(np.int64))
    row_weights = placeholder
    if integer_weights is not None:
        row_weights = upload_integer_weights(driver, integer_weights)
    input_arguments = {
        "row_offsets": matrix.row_offsets,
        "columns": matrix.column_indices,
        "values": matrix.values,
        "rows": device_rows,
        "has_rows": int(row_indices is not None),
        "row_weights": row_weights,
        "has_weights": int(integer_weights is not None),
        "n_rows": n_rows,
        "segments": driver.upload_array(column_to_segment),
        "counts": column_sums[0],
        "stored_weights": column_sums[1],
    }

    def launch_selection(writes_entries: bool, first_entry: int, capacity: int) -> _SelectedEntries:
        entries = _SelectedEntries(
            keys=driver.empty((capacity,), np.uint64),
            entry_segments=driver.empty((capacity,), np.int32),
            entry_weights=driver.empty((capacity,), np.int64),
        )
        arguments = input_arguments | entries._asdict()
        arguments["writes_entries"] = writes_entries
        arguments["n_appended"] = driver.upload_array(np.array([first_entry], np.int64))
        program = get_program("sparse_edges")
        driver.launch_kernel(program, "select_entries", n_rows * WARP_SIZE, arguments)
        return entries

    launch_selection(writes_entries=False, first_entry=0, capacity=0)
    entry_counts, stored_weights = driver.download_array(column_sums)
    total_weight = n_rows if integer_weights is None else integer_weights.sum()
    implicit_weights = total_weight - stored_weights
    fill_key = encode_key64(np.float64(matrix.fill_value), np.False_)
    implicit_segments = np.flatnonzero((implicit_weights > 0) & (fill_key != 0))
    n_implicit = len(implicit_segments)
    entry_counts[implicit_segments] += 1

    # The implicit entries come first, and the kernel appends the stored ones.
    entries = launch_selection(
        writes_entries=True, first_entry=n_implicit, capacity=int(entry_counts.sum())
    )
    for target, host_values in (
        (entries.keys, np.full(n_implicit, fill_key)),
        (entries.entry_segments, implicit_segments),
        (entries.entry_weights, implicit_weights[implicit_segments]),
    ):
        driver.copy(driver.upload_array(host_values.astype(target.dtype)), target[:n_implicit])
    return entries, entry_counts


def _find_edge_keys(
    driver: CudaDriver,
    matrix: BackendCsrMatrix,
    column_indices: np.ndarray,
    row_indices: np.ndarray | None,
    integer_weights: Any,
    n_bins: int,
) -> EdgeKeys:
    """The sparse counterpart of ``edges.find_edge_keys``.

    A 64-bit key has no bits left for the column. So each is replaced by its segment and its rank
    among all keys for sorting, and is restored before the edges are selected.
    """
    entries, entry_counts = _select_entries(
        driver, matrix, column_indices, row_indices, integer_weights
    )
    program = get_program("sparse_edges")
    keys = entries.keys
    sorted_value_keys = copy_and_sort_keys(driver, keys)
    arguments = {
        "keys": keys,
        "count": len(keys),
        "sorted_keys": sorted_value_keys,
        "entry_segments": entries.entry_segments,
    }
    driver.launch_kernel(program, "rank_keys", len(keys), arguments)

    key_offsets = compute_segment_offsets(entry_counts)
    summaries = KeySummaries(driver, copy_and_sort_keys(driver, keys), key_offsets)
    summaries.accumulate_entry_weights(keys, entries.entry_weights)

    distinct_keys = summaries.distinct_keys
    arguments = {
        "keys": distinct_keys,
        "count": len(distinct_keys),
        "sorted_keys": sorted_value_keys,
    }
    driver.launch_kernel(program, "restore_keys", len(distinct_keys), arguments)
    return summaries.select_edges(column_indices, n_bins)


def find_sparse_edges(driver: CudaDriver, matrix: BackendCsrMatrix, plan: SketchPlan) -> BinEdges:
    """Return the edges of all columns of ``entries``.

    A column with at most ``plan.n_bins`` distinct values in the sample is summarized from all rows.
    """
    numeric_columns = np.flatnonzero([column.is_numeric for column in plan.schema.columns])
    sampled_rows = None if isinstance(plan.sampled_rows, slice) else plan.sampled_rows
    sample_batch = _find_edge_keys(
        driver, matrix, numeric_columns, sampled_rows, plan.sampled_weights, plan.n_bins
    )
    batches = [sample_batch]
    low_cardinality_columns = numeric_columns[sample_batch.distinct_counts <= plan.n_bins]
    if sampled_rows is not None and len(low_cardinality_columns):
        full_batch = _find_edge_keys(
            driver, matrix, low_cardinality_columns, None, plan.integer_weights, plan.n_bins
        )
        batches.append(full_batch)
    bin_edges, _ = build_bin_edges(plan, np.dtype(np.float64), batches)
    return bin_edges
