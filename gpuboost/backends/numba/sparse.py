"""Read the bins of a dense or sparse matrix, and build the histograms of a sparse one."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import uint64

from gpuboost.backends.numba.runtime.intrinsics import prefetch_l1
from gpuboost.backends.numba.runtime.jit import jit_formula, split_range
from gpuboost.backends.numba.runtime.thread_pool import jit_parallel
from gpuboost.backends.protocol import SparseColumns
from gpuboost.formulas import quantize

_INLINE_OPTIONS = {"forceinline": True, "no_cpython_wrapper": True}

unpack_gradient_pair = jit_formula(quantize.unpack_gradient_pair)


def to_jit_columns(columns: Any) -> Any:
    """Convert ``BinnedMatrix.columns`` to the array or tuple that ``get_bin_index`` takes."""
    if isinstance(columns, SparseColumns):
        return columns.row_offsets, columns.bin_indices, columns.features
    return columns


def get_bin_index(columns: Any, feature_index: int, row_index: int) -> int:
    """Return a row's bin within a feature. ``columns`` comes from ``to_jit_columns``."""
    raise TypeError("get_bin_index can only be called from compiled code")


@overload(get_bin_index, jit_options=_INLINE_OPTIONS)
def _implement_get_bin_index(columns: Any, feature_index: Any, row_index: Any) -> Any:
    def get_dense_bin(columns: Any, feature_index: Any, row_index: Any) -> Any:
        return columns[uint64(feature_index), uint64(row_index)]

    def get_sparse_bin(columns: Any, feature_index: Any, row_index: Any) -> Any:
        row_offsets, bin_indices, features = columns
        feature = features[feature_index]
        entry = row_offsets[row_index]
        end = row_offsets[row_index + 1]
        # A branchless binary search for the row's first entry at or after the feature's bins.
        n_remaining = end - entry
        while n_remaining > 0:
            half = (n_remaining + 1) >> 1
            entry = entry + half * (bin_indices[uint64(entry + half - 1)] < feature.bin_offset)
            n_remaining = n_remaining - half
        bin_index = (
            bin_indices[uint64(entry)] - feature.bin_offset if entry < end else feature.n_bins
        )
        return uint64(bin_index if bin_index < feature.n_bins else feature.implicit_bin)

    return get_dense_bin if isinstance(columns, types.Array) else get_sparse_bin


def prefetch_bin_index(columns: Any, feature_index: int, row_index: int) -> None:
    """Prefetch the memory that ``get_bin_index`` reads first."""
    raise TypeError("prefetch_bin_index can only be called from compiled code")


@overload(prefetch_bin_index, strict=False, jit_options=_INLINE_OPTIONS)
def _implement_prefetch_bin_index(columns: Any, feature_index: Any, row_index: Any) -> Any:
    def prefetch_dense_bin(columns: Any, feature_index: Any, row_index: Any) -> None:
        prefetch_l1(columns, feature_index * columns.shape[1] + row_index)

    def prefetch_sparse_row(columns: Any, feature_index: Any, row_index: Any) -> None:
        bin_indices = columns[1]
        row_offsets = columns[0]
        prefetch_l1(bin_indices, row_offsets[row_index])

    return prefetch_dense_bin if isinstance(columns, types.Array) else prefetch_sparse_row


@jit_parallel
def build_sparse_histograms(
    thread_index: int,
    n_threads: int,
    task_totals: np.ndarray,
    is_packed: bool,
    tasks: np.ndarray,
    task_costs: np.ndarray,
    nodes: np.ndarray,
    columns: tuple,
    all_gradient_pairs: np.ndarray,
    all_row_indices: np.ndarray,
    spans: np.ndarray,
    histograms: np.ndarray,
) -> None:
    """Sum the stored entries of one thread's range of features, for every task.

    A feature's ``implicit_bin`` then receives the node's total minus the sum of its stored entries.
    """
    row_offsets, bin_indices, features = columns
    n_histogram_bins = histograms.shape[1] // 2
    bin_begin, bin_end = split_range(n_histogram_bins, thread_index, n_threads)
    feature_begin = 0
    feature_end = 0
    for feature in features:
        feature_begin += feature.bin_offset < bin_begin
        feature_end += feature.bin_offset < bin_end
    if feature_begin == feature_end:
        return
    last_feature = features[feature_end - 1]
    first_bin = features[feature_begin].bin_offset
    n_thread_bins = uint64(last_feature.bin_offset + last_feature.n_bins - first_bin)
    n_tasks = task_totals[0]
    for task_index in range(n_tasks):
        node = nodes[tasks[task_index].node]
        row_indices = all_row_indices[node.tree, node.depth % 2]
        gradient_pairs = all_gradient_pairs[node.tree]
        n_halves = 2 - is_packed if task_costs[task_index] else 0
        for half in range(n_halves):
            sums = histograms[node.slot, half * n_histogram_bins + first_bin :]
            total = 0
            for bin_index in range(n_thread_bins):
                sums[bin_index] = 0
            for span in spans[tasks[task_index].node]:
                for row_index in row_indices[span[0] : span[1]]:
                    if is_packed:
                        addend = gradient_pairs[row_index]
                    else:
                        addend = unpack_gradient_pair(gradient_pairs[row_index])[half]
                    total += addend
                    entry_begin = uint64(row_offsets[row_index])
                    entry_end = uint64(row_offsets[row_index + 1])
                    for entry in range(entry_begin, entry_end):
                        # An entry in another thread's range adds 0 to the first bin.
                        bin_index = uint64(bin_indices[entry] - first_bin)
                        target_bin = bin_index if bin_index < n_thread_bins else uint64(0)
                        sums[target_bin] += addend if bin_index < n_thread_bins else 0
            for feature in features[feature_begin:feature_end]:
                feature_sums = sums[feature.bin_offset - first_bin :]
                implicit_sum = total
                for bin_index in range(uint64(feature.n_bins)):
                    implicit_sum -= feature_sums[bin_index]
                feature_sums[feature.implicit_bin] += implicit_sum
