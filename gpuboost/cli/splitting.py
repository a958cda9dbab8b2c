"""Derive the validation splits of a training file from ``--group``, ``--id`` and ``--time``."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.cli.messages import format_count, print_diagnostic
from gpuboost.data.folds import Fold

_MIN_ID_GROUP_COUNT = 10  # an ID column with fewer values does not identify entities
_TIME_FOLD_COUNT = 3
_MAX_ROWS_FOR_TIME_FOLDS = 20_000
_TIME_FOLDS_FRACTION = 0.4  # of the rows, in all validation sets together
_TIME_HOLDOUT_FRACTION = 0.2


def encode_group_column(column: pa.ChunkedArray) -> np.ndarray:
    """Return an integer for each distinct value. A missing value is in a group of its own."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = column.cast(column.type.storage_type)
    is_missing = column.is_null(nan_is_null=True).to_numpy()
    if pa.types.is_nested(column.type):  # Arrow cannot hash these
        column = pa.chunked_array([list(map(repr, column.to_pylist()))])
    codes = pc.index_in(column, pc.unique(column)).to_numpy()
    return np.where(is_missing, len(column) + np.arange(len(column)), codes)


def select_repeating_id(table: pa.Table, id_columns: list[str]) -> str | None:
    """Return the ID column that has the most repeated values, or None if none can be grouped by."""
    best_name = None
    best_count = 0
    for name in id_columns:
        _, group_sizes = np.unique(encode_group_column(table[name]), return_counts=True)
        n_repeated = np.count_nonzero(group_sizes > 1)
        if n_repeated and len(group_sizes) < _MIN_ID_GROUP_COUNT:
            print_diagnostic(
                f"--id {name} has only {format_count(len(group_sizes), 'value')}, so its rows are "
                "not kept together in validation. To keep them together, pass --group"
            )
        elif n_repeated > best_count:
            best_name, best_count = name, int(n_repeated)
    return best_name


def rank_times(column: pa.ChunkedArray, name: str, group_ids: np.ndarray | None) -> np.ndarray:
    """Return each row's position in time. The rows of a group all get that of its latest row."""
    if pa.types.is_dictionary(column.type) and column.type.ordered:
        column = pa.chunked_array([column.combine_chunks().indices])
    type_checks = (pa.types.is_temporal, pa.types.is_integer, pa.types.is_floating)
    if not any(is_type(column.type) for is_type in (*type_checks, pa.types.is_decimal)):
        raise ValueError(
            f"--time {name} must contain numbers or dates. For another date format, pass "
            "--date-format"
        )
    ranks = pc.rank(column, tiebreaker="dense").to_numpy().astype(np.int64)
    if group_ids is None:
        return ranks
    _, group_indices = np.unique(group_ids, return_inverse=True)
    group_ranks = np.zeros(len(ranks), np.int64)
    np.maximum.at(group_ranks, group_indices, ranks)
    return group_ranks[group_indices]


def split_by_time(times: np.ndarray, fraction: float, n_folds: int = 1) -> list[Fold]:
    """Divide the latest ``fraction`` of the rows into folds that train on all earlier rows.

    Rows with equal times stay together, so there may be fewer than ``n_folds`` folds.
    """
    distinct_times, counts = np.unique(times, return_counts=True)
    if len(distinct_times) < 2:
        raise ValueError("--time needs at least 2 distinct times, and with groups, 2 latest times")
    earlier_counts = np.cumsum(counts)[:-1]  # of each distinct time but the first
    training_counts = len(times) * (1 - fraction * np.arange(1, n_folds + 1) / n_folds)
    nearest_indices = np.abs(earlier_counts - training_counts[:, None]).argmin(axis=1)
    start_times = distinct_times[np.unique(nearest_indices) + 1]
    end_times = [*start_times[1:], distinct_times[-1] + 1]
    return [
        Fold(np.flatnonzero(times < start), np.flatnonzero((start <= times) & (times < end)))
        for start, end in zip(start_times, end_times, strict=True)
    ]


def make_time_folds(times: np.ndarray, n_folds: int | None) -> list[Fold]:
    """Return the folds of a hyperparameter search. ``n_folds`` is the user's ``--cv``."""
    if n_folds is None and len(times) > _MAX_ROWS_FOR_TIME_FOLDS:
        return split_by_time(times, _TIME_HOLDOUT_FRACTION)
    return split_by_time(times, _TIME_FOLDS_FRACTION, n_folds or _TIME_FOLD_COUNT)
