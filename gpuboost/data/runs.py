"""Find runs of consecutive near-duplicate rows, such as the records of one customer.

In a table of runs, a row is either close to the previous one or as far from it as from an unrelated
row. A time series or a sorted table has no such gap: its rows drift. All distances are integers.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpuboost.formulas.random import hash_counter

_RANK_COUNT = 256
_MAX_COLUMN_DISTANCE = _RANK_COUNT // 2  # also that of two categories, or of NaN and a number
_CATEGORY_CODE_COUNT = 127  # multiples of `_RANK_COUNT` that fit in int16
_MAX_PAIR_COUNT = 8192
_MIN_ROW_COUNT = 60
# Rows count as unrelated at this fraction of the table apart. A sort key has hardly changed there.
_UNRELATED_LAG_DIVISOR = 24
# The link thresholds to try, and the smallest median distance between runs, both as fractions of
# the mean distance of unrelated rows.
_LINK_THRESHOLDS = (0.6, 0.45, 0.3, 0.15)
_MIN_BOUNDARY_DISTANCE = 0.88
_LINK_MARGIN = 0.15  # a divided run leaks, whereas two joined runs do no harm
_MIN_LINKED_FRACTION = 0.05
_MIN_CHANGED_COLUMNS = 3  # a change of one one-hot encoded category affects two columns


def _compute_column_distances(codes: np.ndarray, other_codes: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(codes.astype(np.int32) - other_codes), _MAX_COLUMN_DISTANCE)


@dataclass(frozen=True)
class RunDetector:
    """A distance between rows, and the threshold below which two of them are in one run."""

    quantiles: list[np.ndarray | None]  # of each column; None for unordered categories
    is_compared: np.ndarray  # bool (n_columns,)
    max_distance: int = 0

    def encode_rows(self, values: np.ndarray) -> np.ndarray:
        """Return int16 codes: a number's rank among the quantiles, or one code per category."""
        codes = np.empty(values.shape, np.int16)
        for column_index, quantiles in enumerate(self.quantiles):
            column = values[:, column_index]
            if quantiles is None:
                ranks = np.nan_to_num(column) % _CATEGORY_CODE_COUNT * _RANK_COUNT
            else:
                rank_sums = quantiles.searchsorted(column) + quantiles.searchsorted(column, "right")
                ranks = rank_sums * (_RANK_COUNT // 2) // max(len(quantiles), 1)
            codes[:, column_index] = np.where(np.isnan(column), -_RANK_COUNT, ranks)
        return codes[:, self.is_compared]

    def find_links(self, codes: np.ndarray, previous_codes: np.ndarray) -> np.ndarray:
        """Return whether each row continues the run of the corresponding previous row."""
        return _compute_column_distances(codes, previous_codes).sum(axis=1) <= self.max_distance


def _compute_quantiles(column: np.ndarray) -> np.ndarray:
    sorted_values = np.sort(column[~np.isnan(column)])
    return sorted_values[:: len(sorted_values) // _RANK_COUNT + 1]


def _select_persistent_columns(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that change much less between adjacent rows.

    ``near`` and ``far`` are the column distances of adjacent and of unrelated pairs. The mask is
    empty unless these columns carry a third of the distance between rows.
    """
    near_sums = near.sum(axis=0, dtype=np.int64)
    far_sums = far.sum(axis=0, dtype=np.int64)
    reductions = (far_sums - near_sums) / np.maximum(far_sums, 1)
    threshold = _MIN_LINKED_FRACTION + 2 / np.sqrt(len(near))  # beyond the sampling noise
    is_persistent = reductions > threshold
    return is_persistent & (3 * far_sums[is_persistent].sum() >= far_sums.sum())


def fit_run_detector(
    values: np.ndarray, row_indices: np.ndarray, is_categorical: np.ndarray
) -> RunDetector | None:
    """Return a detector for the runs of a table, or None if it has none.

    ``values`` is a sample of the table that includes adjacent rows, at ascending ``row_indices``.
    """
    pair_rows = np.flatnonzero(np.diff(row_indices) == 1)
    if len(pair_rows) < _MIN_ROW_COUNT:
        return None
    if len(pair_rows) > _MAX_PAIR_COUNT:  # a fixed stride could be a multiple of the run length
        order = np.argsort(hash_counter(pair_rows.astype(np.uint64)))
        pair_rows = np.sort(pair_rows[order[:_MAX_PAIR_COUNT]])
    lag = max(row_indices[-1] // _UNRELATED_LAG_DIVISOR, _MIN_ROW_COUNT // 4)
    far_rows = row_indices.searchsorted(row_indices[pair_rows] + lag) % len(values)
    quantiles = [
        None if has_categories else _compute_quantiles(column)
        for column, has_categories in zip(values[pair_rows].T, is_categorical, strict=True)
    ]
    detector = RunDetector(quantiles, np.ones(len(quantiles), bool))
    codes = detector.encode_rows(values[pair_rows])
    near = _compute_column_distances(codes, detector.encode_rows(values[pair_rows + 1]))
    far = _compute_column_distances(codes, detector.encode_rows(values[far_rows]))
    min_changed_columns = min(_MIN_CHANGED_COLUMNS, np.count_nonzero(far.any(axis=0)))
    is_compared = _select_persistent_columns(near, far)
    if not is_compared.any():
        return None

    near = near[:, is_compared]
    near_distances = near.sum(axis=1)
    far_distances = far[:, is_compared].sum(axis=1)
    mean_far_distance = far_distances.sum(dtype=np.int64) / len(far_distances)
    for threshold in _LINK_THRESHOLDS:
        max_distance = int(threshold * mean_far_distance)
        is_boundary = near_distances > max_distance
        is_far_boundary = far_distances > max_distance
        excess_links = int(is_far_boundary.sum()) - int(is_boundary.sum())
        if not is_boundary.any() or excess_links < _MIN_LINKED_FRACTION * len(near):
            continue
        if np.median(np.count_nonzero(near[is_boundary], axis=1)) < min_changed_columns:
            continue
        boundary_distance = np.median(near_distances[is_boundary])
        if boundary_distance >= _MIN_BOUNDARY_DISTANCE * np.median(far_distances[is_far_boundary]):
            max_distance = int((threshold + _LINK_MARGIN) * mean_far_distance)
            return replace(detector, is_compared=is_compared, max_distance=max_distance)
    return None
