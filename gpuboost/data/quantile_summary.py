"""The weighted summary of a column's distinct values: building, merging and quantile selection.

Weights are integers, so a summary does not depend on the order of the rows or of the merges.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuboost.utils.device_arrays import to_host


class QuantileSummary(NamedTuple):
    """The distinct values of a column, and the total weight of the rows with each value."""

    values: np.ndarray  # ascending, without NaN
    weights: np.ndarray  # integers


def summarize_values(
    values: np.ndarray, weights: np.ndarray | None, has_sorted_runs: bool = False
) -> QuantileSummary:
    """Summarize host ``values`` with integer ``weights``, which are all 1 if None.

    ``has_sorted_runs`` selects a sort that is faster for a concatenation of sorted arrays.
    """
    if weights is None:
        sort_order = None
        values = np.sort(values)
    else:
        sort_order = np.argsort(values, kind="stable" if has_sorted_runs else None)
        values = values[sort_order]
    values = values[: np.searchsorted(values, values.dtype.type(np.nan))]  # NaN sorts last
    is_run_boundary = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_run_boundary[1:-1])
    run_boundaries = is_run_boundary.nonzero()[0]
    run_offsets = run_boundaries[:-1]
    if weights is None or sort_order is None or not len(values):
        run_weights = run_boundaries[1:] - run_offsets
    else:
        run_weights = np.add.reduceat(weights[sort_order[: len(values)]], run_offsets)
    return QuantileSummary(values[run_offsets], run_weights)


def count_values(column: Any) -> QuantileSummary:
    """Summarize a host or GPU column without weights.

    A GPU counts the distinct bit patterns, and only those are copied to the host.
    """
    if isinstance(column, np.ndarray):
        return summarize_values(column, None)
    bit_patterns, counts = np.unique(column.view(f"i{column.itemsize}"), return_counts=True)
    return summarize_values(to_host(bit_patterns).view(column.dtype), to_host(counts))


def compress_summary(summary: QuantileSummary) -> QuantileSummary:
    """Cast the weights, which are usually 1, to the smallest dtype, for storage or transfer."""
    dtype = np.min_scalar_type(summary.weights.max(initial=0))
    return QuantileSummary(summary.values, summary.weights.astype(dtype))


def merge_summaries(summaries: Sequence[QuantileSummary]) -> QuantileSummary:
    """Merge the summaries of disjoint sets of rows into one compressed summary."""
    values = np.concatenate([summary.values for summary in summaries])
    weights = np.concatenate([summary.weights for summary in summaries], dtype=np.int64)
    if weights.sum() <= 2 * len(values):  # `sort` is much faster than `argsort`
        return compress_summary(summarize_values(np.repeat(values, weights), None))
    return compress_summary(summarize_values(values, weights, has_sorted_runs=True))


def find_quantile_indices(weights: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the index of the first distinct value of each bin, for at most ``n_bins`` bins.

    ``weights`` are those of a summary, and each is capped at the weight of one bin. Otherwise a
    column that is mostly zero would lose most of its bins to that one value.
    """
    total_weight = weights.sum()
    capped_weights = weights
    if weights.max() > total_weight / n_bins:
        # Candidate k is the weight per bin if each of the k largest weights has its own bin.
        largest_weights = np.sort(weights)[::-1][: n_bins - 1]
        remaining_weights = total_weight - np.append(0, np.cumsum(largest_weights))
        candidate_caps = remaining_weights / np.arange(n_bins, 0, -1)
        n_capped = np.append(largest_weights <= candidate_caps[:-1], True).argmax()
        capped_weights = np.minimum(weights, candidate_caps[n_capped])
    cumulative_weights = np.cumsum(capped_weights)
    target_weights = np.arange(n_bins) * (cumulative_weights[-1] / n_bins)
    indices = np.searchsorted(cumulative_weights, target_weights)
    # Round each target to the nearer end of the weight interval of the value that contains it.
    midpoints = cumulative_weights[indices] - capped_weights[indices] / 2
    indices[midpoints < target_weights] += 1
    is_first_occurrence = np.append(True, indices[1:] > indices[:-1])
    return indices[(indices < len(weights)) & is_first_occurrence]
