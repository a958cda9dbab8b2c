"""The folds that a default fit is validated on."""

from typing import NamedTuple

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.data.duplicates import count_distinct
from gpuboost.data.gathering import gather_rows
from gpuboost.data.split import TRAINING_ROLE, VALIDATION_ROLE, assign_folds, compute_holdout_counts

_HOLDOUT_FRACTION = 0.25
_MIN_SAMPLED_UNITS = 50  # per class
_MIN_SAMPLED_SET_ROWS = 2000


class Fold(NamedTuple):
    """Ascending indices into this rank's rows. Some rows may be in neither set."""

    training_rows: np.ndarray
    validation_rows: np.ndarray


def sample_rows(dataset: Dataset, fraction: float, seed: int, stratify: bool) -> np.ndarray:
    """Return the indices of about ``fraction`` of the units. A collective operation."""

    def count_sampled_units(unit_counts: np.ndarray) -> np.ndarray:
        minimum_counts = np.minimum(unit_counts, _MIN_SAMPLED_UNITS)
        return np.maximum(np.ceil(unit_counts * fraction), minimum_counts)

    return np.flatnonzero(assign_folds(dataset, seed, stratify, count_sampled_units) == 0)


def _assign_validation_folds(
    dataset: Dataset, n_folds: int, seed: int, stratify: bool
) -> np.ndarray:
    """Return each row's fold index. It is ``n_folds`` for a row that is never validated on."""

    def compute_fold_boundaries(unit_counts: np.ndarray) -> np.ndarray:
        if n_folds == 1:
            return compute_holdout_counts(unit_counts, _HOLDOUT_FRACTION)
        offsets = np.arange(len(unit_counts))[:, None] % n_folds  # spreads small classes out
        boundaries = (unit_counts * np.arange(1, n_folds + 1) + offsets) // n_folds
        return np.where(unit_counts > 1, boundaries, 0)

    return assign_folds(dataset, seed, stratify, compute_fold_boundaries)


def assign_split_roles(dataset: Dataset, n_folds: int, seed: int, stratify: bool) -> np.ndarray:
    """Return the ``split_roles`` of an integer ``cv``. A collective operation."""
    sorted_set = dataset.sort_by_group(drop_zero_weights=True)
    row_folds = _assign_validation_folds(sorted_set, n_folds, seed, stratify)
    is_validation = row_folds[:, None] == np.arange(n_folds)
    if not dataset.communicator.allreduce_sum(is_validation.sum(axis=0)).all():
        raise ValueError(f"cv is {n_folds}, but X has too few rows or groups for that many folds")
    roles = np.zeros((dataset.num_row(), n_folds), np.int8)
    sorted_rows = slice(None) if sorted_set is dataset else sorted_set.parent_row_indices
    roles[sorted_rows] = np.where(is_validation, VALIDATION_ROLE, TRAINING_ROLE)
    return roles


def _sample_user_fold(dataset: Dataset, roles: np.ndarray, is_sampled: np.ndarray) -> Fold:
    """Return one split of ``cv``. A set that the sample would make too small stays whole."""
    row_sets = []
    for role in (TRAINING_ROLE, VALIDATION_ROLE):
        rows = np.flatnonzero(roles == role)
        sampled_rows = rows[is_sampled[rows]]
        is_large = dataset.communicator.allreduce_sum(len(sampled_rows)) >= _MIN_SAMPLED_SET_ROWS
        row_sets.append(sampled_rows if is_large else rows)
    return Fold(*row_sets)


def split_into_folds(
    dataset: Dataset, n_folds: int, seed: int, stratify: bool, sample_fraction: float = 1.0
) -> list[Fold]:
    """Return at most ``n_folds`` folds over about ``sample_fraction`` of the rows.

    A collective operation, on a ``dataset`` that is sorted by group. One fold is a holdout set of
    a quarter of the sample. A class of one unit is trained on and never scored. The splits of a
    ``cv`` replace ``n_folds``.
    """
    rows = np.arange(dataset.num_row())
    if sample_fraction < 1:
        rows = sample_rows(dataset, sample_fraction, seed + 1, stratify)
    if dataset.split_roles is not None:
        is_sampled = np.bincount(rows, minlength=dataset.num_row()) > 0
        folds = [_sample_user_fold(dataset, roles, is_sampled) for roles in dataset.split_roles.T]
    else:
        sample = dataset.take_rows(rows) if sample_fraction < 1 else dataset
        row_folds = _assign_validation_folds(sample, n_folds, seed, stratify)
        folds = [Fold(rows[row_folds != fold], rows[row_folds == fold]) for fold in range(n_folds)]
    count_rows = dataset.communicator.allreduce_sum
    return [fold for fold in folds if all(count_rows(len(fold_rows)) for fold_rows in fold)]


def count_independent_rows(dataset: Dataset) -> int:
    """Return the number of rows on all ranks, counting the rows of one split group once."""
    if dataset.split_group_ids is None:
        return int(dataset.communicator.allreduce_sum(dataset.num_row()))
    return count_distinct(gather_rows(dataset, dataset.split_group_ids))
