"""The out-of-fold predictions of a search, merged into one dataset for calibration."""

from dataclasses import dataclass

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.data.folds import sample_rows
from gpuboost.data.gathering import gather_rows
from gpuboost.tuning.result import FoldMargins

_MAX_CALIBRATION_ROWS = 20_000


@dataclass(frozen=True)
class CalibrationSet:
    """The arrays hold the rows of all ranks, so every rank derives the same values from them."""

    dataset: Dataset  # this rank's rows
    labels: np.ndarray  # (n_targets, n_rows)
    margins: np.ndarray  # (n_outputs, n_rows)
    weights: np.ndarray  # (n_rows,)


def _concatenate_weights(datasets: list[Dataset]) -> np.ndarray:
    weights = [dataset.get_host_row_weights() for dataset in datasets]
    return np.concatenate(
        [
            np.ones(dataset.num_row()) if row_weights is None else row_weights
            for dataset, row_weights in zip(datasets, weights, strict=True)
        ]
    )


def build_calibration_set(fold_margins: list[FoldMargins], seed: int) -> CalibrationSet:
    """Merge the folds of a fit that has no queries. A collective operation.

    A row that several folds validate on keeps its first margin. Rows of zero weight are dropped.
    """
    fold_sets = [fold.validation_set for fold in fold_margins]
    dataset = Dataset(fold_sets[0].table, fold_sets[0].missing)
    dataset.row_indices = np.concatenate(
        [
            np.arange(fold_set.num_row()) if fold_set.row_indices is None else fold_set.row_indices
            for fold_set in fold_sets
        ]
    )
    dataset.label = np.concatenate([fold_set.label for fold_set in fold_sets])
    dataset.weight = _concatenate_weights(fold_sets)
    if fold_sets[0].split_group_ids is not None:
        dataset.split_group_ids = np.concatenate(
            [np.asarray(fold_set.split_group_ids) for fold_set in fold_sets]
        )
    margins = np.concatenate([fold.margins.T for fold in fold_margins])

    _, rows = np.unique(dataset.row_indices, return_index=True)
    rows = rows[dataset.weight[rows] > 0]
    n_rows = dataset.communicator.allreduce_sum(len(rows))
    if n_rows > _MAX_CALIBRATION_ROWS:
        fraction = _MAX_CALIBRATION_ROWS / n_rows
        rows = rows[sample_rows(dataset.take_rows(rows), fraction, seed, stratify=False)]
    weights = dataset.weight[rows]
    dataset = dataset.take_rows(rows)
    return CalibrationSet(
        dataset,
        labels=np.atleast_2d(gather_rows(dataset, dataset.label.astype(np.float64)).T),
        margins=gather_rows(dataset, margins[rows]).T,
        weights=gather_rows(dataset, weights),
    )


def sort_with_cumulative_weights(
    values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted ``values``, and the fraction of the weight up to and including each."""
    order = np.argsort(values, kind="stable")
    cumulative_weights = np.cumsum(weights[order])
    return values[order], cumulative_weights / cumulative_weights[-1]


def compute_quantile(values: np.ndarray, weights: np.ndarray, alpha: float) -> float:
    """Return the smallest value that at least the fraction ``alpha`` of the weight is up to."""
    sorted_values, fractions = sort_with_cumulative_weights(values, weights)
    return float(sorted_values[np.searchsorted(fractions, alpha)])


def compute_pinball_loss(residuals: np.ndarray, weights: np.ndarray, alpha: float) -> float:
    """Return the weighted sum of the losses. ``cumsum`` adds in one order on every machine."""
    return float(np.cumsum(weights * residuals * np.where(residuals > 0, alpha, alpha - 1))[-1])
