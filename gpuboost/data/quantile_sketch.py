"""Compute the bin edges of each column.

A column with no more distinct values than bins gets one bin per value, however rare the value. Any
other column gets weighted quantiles of a row sample, which is selected by a hash of the row index.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gpuboost.collective.communicator import LOCAL_COMMUNICATOR, Communicator
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.partitioned_table import PartitionedMatrix
from gpuboost.data.quantile_summary import (
    QuantileSummary,
    compress_summary,
    count_values,
    find_quantile_indices,
    merge_summaries,
    summarize_values,
)
from gpuboost.data.reductions import quantize_weights
from gpuboost.data.row_values import Vector
from gpuboost.data.schema import Schema
from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.random import hash_counter
from gpuboost.utils.device_arrays import to_host
from gpuboost.utils.threads import run_in_threads, split_range

_MIN_SAMPLE_ROWS = 1 << 16
_MIN_SAMPLE_ROWS_PER_BIN = 64
_COLUMNS_PER_PASS = 16  # one cache line of a float32 row
_MAX_SINGLE_THREAD_ROWS = 10_000
_MAX_TOTAL_BINS = 2**31 - 1


def sample_row_indices(n_rows: int, sample_size: int) -> np.ndarray:
    """Select one row, by a hash, from each of ``sample_size`` equal ranges of ``n_rows`` rows."""
    range_offsets = np.arange(sample_size + 1, dtype=np.uint64) * n_rows // sample_size
    hashes = hash_counter(np.arange(sample_size, dtype=np.uint64))
    return (range_offsets[:-1] + hashes % np.diff(range_offsets)).astype(np.intp)


def _sample_by_weight(
    integer_weights: Any,
    global_row_indices: np.ndarray | None,
    sample_size: int,
    communicator: Communicator,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample about ``sample_size`` rows with probability proportional to their weights.

    Returns the row indices and the weight that each sampled row represents. No row's probability is
    below that of a uniform sample; otherwise a few large weights would leave the sample near empty.
    """
    max_period = communicator.allreduce_sum(int(integer_weights.sum())) // sample_size + 1
    uniform_period = communicator.allreduce_sum(len(integer_weights)) // sample_size
    if not isinstance(integer_weights, np.ndarray):
        return integer_weights.sample_rows(max_period, uniform_period)
    periods = np.minimum(max_period, integer_weights * uniform_period)
    if global_row_indices is None:
        global_row_indices = np.arange(len(integer_weights))
    hashes = (hash_counter(global_row_indices.astype(np.uint64)) >> 1).astype(np.int64)
    row_indices = np.flatnonzero(hashes % periods < integer_weights)
    return row_indices, np.maximum(integer_weights, periods)[row_indices]


def _select_sample(
    n_rows: int,
    global_row_indices: np.ndarray | None,
    integer_weights: np.ndarray | None,
    sample_size: int,
    communicator: Communicator,
) -> tuple[Any, np.ndarray | None]:
    """Return this rank's sampled row indices, or ``slice(None)`` for all, and their weights."""
    n_global_rows = communicator.allreduce_sum(n_rows)
    if n_global_rows <= sample_size:
        return slice(None), integer_weights
    if integer_weights is not None:
        return _sample_by_weight(integer_weights, global_row_indices, sample_size, communicator)
    sampled_indices = sample_row_indices(n_global_rows, sample_size)
    if global_row_indices is None:
        return sampled_indices, None
    local_indices = np.searchsorted(global_row_indices, sampled_indices)
    is_local = local_indices < np.searchsorted(global_row_indices, sampled_indices, side="right")
    return local_indices[is_local], None


def round_edges(edges: np.ndarray, previous_values: np.ndarray) -> np.ndarray:
    """Lower each float64 edge to its float32 rounding, so that the rounded value is in its bin.

    ``previous_values`` has the distinct value below each edge. An edge is not lowered if the
    float32 rounding of that value would then move to the edge's bin.
    """
    with np.errstate(over="ignore"):
        rounded_edges = edges.astype(np.float32)
        rounded_previous_values = previous_values.astype(np.float32)
    should_lower = (rounded_edges < edges) & (rounded_edges > rounded_previous_values)
    return np.where(should_lower, rounded_edges, edges)


@dataclass(frozen=True)
class SketchPlan:
    """The row sample and the settings from which the edges of every column are computed."""

    schema: Schema
    n_bins: int  # the maximum per numeric column, without the missing bin
    integer_weights: np.ndarray | None  # of all rows; None if the rows are unweighted
    sampled_rows: Any  # row indices, or `slice(None)` if the sample has all rows
    sampled_weights: np.ndarray | None  # the weight that each sampled row represents

    def needs_full_scan(self, sample_summary: QuantileSummary) -> bool:
        """Return whether the column may get one bin per value, including unsampled values."""
        is_sampled = not isinstance(self.sampled_rows, slice)
        return is_sampled and len(sample_summary.values) <= self.n_bins

    def compute_edges(self, column_index: int, summary: QuantileSummary) -> np.ndarray:
        """Return the lower edge of each bin of a numeric column, and the distinct value below it.

        The result is float64, of shape (2, bin_count).
        """
        values, weights = summary
        if len(values) > self.n_bins:
            edge_indices = find_quantile_indices(weights, self.n_bins)
        else:
            edge_indices = np.arange(len(values))
        edges = values[edge_indices].astype(np.float64)
        previous_values = values[edge_indices - 1]
        if values.dtype == np.float64 and not self.schema.columns[column_index].is_temporal:
            edges = round_edges(edges, previous_values)
        return np.array([edges, previous_values]) + 0.0  # converts -0.0 to 0.0


def build_sketch_plan(
    matrix: Any,
    weights: Vector,
    schema: Schema,
    max_bin: int,
    global_row_indices: np.ndarray | None = None,
) -> SketchPlan:
    """Select the row sample. The arguments are those of ``compute_bin_edges``."""
    n_bins = max(max_bin - 1, 2)
    is_partitioned = isinstance(matrix, PartitionedMatrix)
    communicator = matrix.table.communicator if is_partitioned else LOCAL_COMMUNICATOR
    integer_weights = None if weights is None else quantize_weights(weights, communicator)
    sample_size = max(_MIN_SAMPLE_ROWS, _MIN_SAMPLE_ROWS_PER_BIN * n_bins)
    sampled_rows, sampled_weights = _select_sample(
        len(matrix), global_row_indices, integer_weights, sample_size, communicator
    )
    return SketchPlan(schema, n_bins, integer_weights, sampled_rows, sampled_weights)


def _compute_dense_edges(matrix: Any, plan: SketchPlan, n_threads: int) -> dict[int, np.ndarray]:
    n_rows, n_columns = matrix.shape
    edges = {}

    def summarize_all_rows(column_index: int) -> QuantileSummary:
        unweighted_summary = count_values(matrix[:, column_index])
        if plan.integer_weights is None or len(unweighted_summary.values) <= plan.n_bins:
            return unweighted_summary
        return summarize_values(to_host(matrix[:, column_index]), plan.integer_weights)

    def process_columns(thread_index: int, thread_count: int) -> None:
        start, stop = split_range(n_columns, thread_index, thread_count)
        for offset in range(start, stop, _COLUMNS_PER_PASS):
            column_slice = slice(offset, min(offset + _COLUMNS_PER_PASS, stop))
            sample = to_host(matrix[plan.sampled_rows, column_slice])
            for column_index, values in enumerate(sample.T, offset):
                if not plan.schema.columns[column_index].is_numeric:
                    continue
                summary = summarize_values(values, plan.sampled_weights)
                if plan.needs_full_scan(summary):
                    summary = summarize_all_rows(column_index)
                edges[column_index] = plan.compute_edges(column_index, summary)

    # A GPU matrix must be read on the CUDA stream of the calling thread.
    is_parallel = n_rows > _MAX_SINGLE_THREAD_ROWS and isinstance(matrix, np.ndarray)
    run_in_threads(process_columns, min(n_threads, n_columns) if is_parallel else 1)
    return edges


def _build_sparse_summarizer(
    matrix: SparseMatrix, row_selector: Any, weights: np.ndarray | None
) -> Callable[[int], QuantileSummary]:
    """Return a function that summarizes the selected rows of a column, with implicit entries."""
    csr = matrix.csr if isinstance(row_selector, slice) else matrix.csr[row_selector]
    csc = csr.tocsc()
    row_weights = np.ones(csc.shape[0], np.int64) if weights is None else weights
    total_weight = row_weights.sum()
    column_offsets = csc.indptr.tolist()
    entry_weights = row_weights[csc.indices]

    def summarize_column(column_index: int) -> QuantileSummary:
        entry_slice = slice(column_offsets[column_index], column_offsets[column_index + 1])
        values = csc.data[entry_slice]
        value_weights = entry_weights[entry_slice]
        implicit_weight = total_weight - value_weights.sum()
        if implicit_weight:
            values = np.append(values, matrix.fill_value)
            value_weights = np.append(value_weights, implicit_weight)
        return summarize_values(values, value_weights)

    return summarize_column


def _compute_sparse_edges(matrix: SparseMatrix, plan: SketchPlan) -> dict[int, np.ndarray]:
    summarize_sample = _build_sparse_summarizer(matrix, plan.sampled_rows, plan.sampled_weights)

    @cache
    def get_full_summarizer() -> Callable[[int], QuantileSummary]:
        return _build_sparse_summarizer(matrix, slice(None), plan.integer_weights)

    edges = {}
    entry_counts = np.bincount(matrix.csr.indices, minlength=matrix.shape[1])
    for column_index, entry_count in enumerate(entry_counts):
        # With fewer entries than bins, a column always needs the full scan.
        summary = None if entry_count < plan.n_bins else summarize_sample(column_index)
        if summary is None or plan.needs_full_scan(summary):
            summary = get_full_summarizer()(column_index)
        edges[column_index] = plan.compute_edges(column_index, summary)
    return edges


def _merge_summary_lists(
    left: list[QuantileSummary], right: list[QuantileSummary]
) -> list[QuantileSummary]:
    return [merge_summaries(pair) for pair in zip(left, right, strict=True)]


def _summarize_partitions(
    matrix: PartitionedMatrix,
    column_indices: list[int],
    row_selector: Any,
    weights: np.ndarray | None,
) -> dict[int, QuantileSummary]:
    """Summarize the selected rows of all ranks, in one pass. A collective operation."""
    row_weights = np.zeros(len(matrix), bool if weights is None else np.int64)  # 0 if not selected
    row_weights[row_selector] = True if weights is None else weights
    empty_summary = QuantileSummary(np.empty(0, np.float32), np.empty(0, np.uint8))
    summaries_by_column = [[empty_summary] for _ in column_indices]
    if column_indices:
        for partition_rows, partition in matrix:
            partition_weights = row_weights[partition_rows]
            if not partition_weights.all():
                selected_indices = np.flatnonzero(partition_weights)
                partition = partition[selected_indices]
                partition_weights = partition_weights[selected_indices]
            value_weights = None if weights is None else partition_weights
            for column_index, summaries in zip(column_indices, summaries_by_column, strict=True):
                summary = summarize_values(partition[:, column_index], value_weights)
                summaries.append(compress_summary(summary))
    local_summaries = [merge_summaries(summaries) for summaries in summaries_by_column]
    global_summaries = matrix.table.communicator.allreduce(local_summaries, _merge_summary_lists)
    return {
        column_index: QuantileSummary(summary.values, summary.weights.astype(np.int64))
        for column_index, summary in zip(column_indices, global_summaries, strict=True)
    }


def _compute_partitioned_edges(
    matrix: PartitionedMatrix, plan: SketchPlan
) -> dict[int, np.ndarray]:
    numeric_indices = [
        index for index, column in enumerate(plan.schema.columns) if column.is_numeric
    ]
    summaries = _summarize_partitions(
        matrix, numeric_indices, plan.sampled_rows, plan.sampled_weights
    )
    rescan_indices = [index for index in numeric_indices if plan.needs_full_scan(summaries[index])]
    summaries |= _summarize_partitions(matrix, rescan_indices, slice(None), plan.integer_weights)
    return {index: plan.compute_edges(index, summary) for index, summary in summaries.items()}


def check_bin_count(bin_counts: np.ndarray) -> None:
    """Raise a ``ValueError`` if the bins of all features cannot be indexed with int32."""
    n_total_bins = bin_counts.sum()
    if n_total_bins > _MAX_TOTAL_BINS:
        raise ValueError(
            f"X needs {n_total_bins} bins; the limit is {_MAX_TOTAL_BINS}: lower max_bin"
        )


def compute_bin_edges(
    matrix: Any,
    weights: np.ndarray | None,
    schema: Schema,
    max_bin: int,
    n_threads: int,
    global_row_indices: np.ndarray | None = None,
) -> BinEdges:
    """Compute the bin edges of a dense, sparse or partitioned matrix, on the host.

    ``max_bin`` includes the missing bin. A categorical column has one bin per level regardless of
    ``max_bin``. With several ranks, ``global_row_indices`` has the ascending index of each local
    row among the rows of all ranks.
    """
    plan = build_sketch_plan(matrix, weights, schema, max_bin, global_row_indices)
    if isinstance(matrix, PartitionedMatrix):
        numeric_edges = _compute_partitioned_edges(matrix, plan)
    elif isinstance(matrix, SparseMatrix):
        numeric_edges = _compute_sparse_edges(matrix, plan)
    else:
        numeric_edges = _compute_dense_edges(matrix, plan, n_threads)

    # Bin 0 is for missing values, and bin 1 extends to -inf.
    first_bins = np.array([[np.nan, -np.inf], [np.nan, np.nan]])
    column_bins = []
    for column_index, column in enumerate(schema.columns):
        if column.is_numeric:
            edges = numeric_edges[column_index]
        else:
            codes = np.arange(len(column.levels), dtype=np.float64)
            edges = np.array([codes, codes - 1])
        column_bins.append(np.concatenate([first_bins, edges[:, 1:]], axis=1))
    bin_counts = np.array([bins.shape[1] for bins in column_bins])
    check_bin_count(bin_counts)
    lower_edges, previous_values = np.concatenate(column_bins, axis=1)
    return BinEdges(lower_edges, bin_counts, previous_values)
