"""Select the points of a beeswarm plot, and compute their vertical offsets and color values."""

import numpy as np

_N_BINS = 120  # across the x axis
_MAX_Y_OFFSET = 0.36  # in data units, where adjacent features are 1 apart


def sample_rows(
    shap_values: np.ndarray, shuffled_rows: np.ndarray, max_rows: int | None
) -> np.ndarray:
    """Return at most ``max_rows`` row indices from the start of ``shuffled_rows``.

    The rows with the minimum and the maximum of ``shap_values`` are always included.
    """
    if max_rows is None or len(shuffled_rows) <= max_rows:
        return shuffled_rows
    extreme_rows = np.unique([shap_values.argmin(), shap_values.argmax()])
    candidate_rows = shuffled_rows[:max_rows]
    other_rows = candidate_rows[~np.isin(candidate_rows, extreme_rows)]
    return np.concatenate([other_rows[: max_rows - len(extreme_rows)], extreme_rows])


def compute_y_offsets(shap_values: np.ndarray, x_range: float) -> np.ndarray:
    """Return each point's vertical offset from the center line of its feature.

    ``x_range`` is the width of the x axis in data units. Points in the same x bin are stacked
    alternately above and below the line.
    """
    bins = np.rint(shap_values / (x_range or 1.0) * _N_BINS)
    order = np.argsort(bins, kind="stable")
    sorted_bins = bins[order]
    rank_in_bin = np.empty(len(bins), np.int64)
    rank_in_bin[order] = np.arange(len(bins)) - np.searchsorted(sorted_bins, sorted_bins)
    stack_levels = (rank_in_bin + 1) // 2 * np.where(rank_in_bin % 2, 1, -1)  # 0, 1, -1, 2, -2, ...
    return _MAX_Y_OFFSET * stack_levels / max(int(stack_levels.max()), 4)


def compute_color_values(feature_values: np.ndarray) -> np.ndarray:
    """Return the ranks of ``feature_values``, scaled to [0, 1].

    Ranks prevent outliers and infinities from compressing the color range of the other values.
    """
    _, unique_indices, counts = np.unique(feature_values, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return np.full(len(feature_values), 0.5)
    ranks = np.cumsum(counts) - counts / 2
    scaled_ranks = (ranks - ranks[0]) / (ranks[-1] - ranks[0])
    return scaled_ranks[unique_indices]
