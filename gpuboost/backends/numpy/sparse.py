"""Read a binned CSR matrix, in which a feature's implicit entries all have its ``implicit_bin``."""

import numpy as np

from gpuboost.backends.protocol import SparseColumns
from gpuboost.utils.arrays import concatenate_ranges


def _gather_entries(
    columns: SparseColumns, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each stored entry's position in ``row_indices``, and its index in a histogram."""
    entry_counts = np.diff(columns.row_offsets)[row_indices]
    entry_indices = concatenate_ranges(columns.row_offsets[row_indices], entry_counts)
    row_positions = np.repeat(np.arange(len(row_indices)), entry_counts)
    return row_positions, columns.bin_indices[entry_indices]


def get_sparse_bins(
    columns: SparseColumns, feature_indices: np.ndarray, row_indices: np.ndarray
) -> np.ndarray:
    """Return what ``columns[feature_indices, row_indices]`` would be for dense columns."""
    row_positions, histogram_bins = _gather_entries(columns, row_indices)
    features = columns.features[feature_indices]
    entry_bins = histogram_bins - features["bin_offset"][row_positions]
    is_requested_feature = (entry_bins >= 0) & (entry_bins < features["n_bins"][row_positions])
    bins = features["implicit_bin"].copy()
    bins[row_positions[is_requested_feature]] = entry_bins[is_requested_feature]
    return bins


def compute_sparse_histograms(
    columns: SparseColumns,
    row_indices: np.ndarray,
    row_tasks: np.ndarray,
    row_values: np.ndarray,
    n_tasks: int,
    n_histogram_bins: int,
) -> np.ndarray:
    """Sum ``row_values`` by task and bin, into float64 (n_tasks, n_histogram_bins).

    ``row_tasks`` and ``row_values`` have an entry for each of ``row_indices``.
    """
    row_positions, histogram_bins = _gather_entries(columns, row_indices)
    flat_indices = row_tasks[row_positions] * n_histogram_bins + histogram_bins
    flat_sums = np.bincount(flat_indices, row_values[row_positions], n_tasks * n_histogram_bins)
    # Without any entries, `bincount` returns integers.
    sums = flat_sums.astype(np.float64).reshape(n_tasks, n_histogram_bins)

    # A feature's implicit entries sum to the node's total minus that of its stored entries.
    bin_offsets = columns.features["bin_offset"]
    task_totals = np.bincount(row_tasks, row_values, n_tasks)
    implicit_sums = task_totals[:, None] - np.add.reduceat(sums, bin_offsets, axis=1)
    sums[:, bin_offsets + columns.features["implicit_bin"]] += implicit_sums
    return sums
