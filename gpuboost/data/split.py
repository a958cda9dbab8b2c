"""Holdout and cross-validation splits, shuffled by a seeded hash.

The unit that is assigned to a fold is a split group (``data.split_groups``) if the dataset has
those, or else a query group, or else a row.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from gpuboost.collective.communicator import LOCAL_COMMUNICATOR, Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.gathering import gather_rows
from gpuboost.data.label_validation import encode_query_ids
from gpuboost.formulas.random import derive_seed, hash_counter

_DatasetT = TypeVar("_DatasetT", bound=Dataset)
_SPLIT_STREAM = 0x5917  # makes these random numbers independent of those of tree construction
_KEYS_PER_CHUNK = 1 << 16  # bounds the temporary arrays of the hash

# The values of `Dataset.split_roles`. It is 0 for a row that is in neither set of a split.
TRAINING_ROLE = 1
VALIDATION_ROLE = 2


def has_class_labels(dataset: Dataset) -> bool:
    """Return whether the labels are small non-negative integers, which allow stratification."""
    if dataset.label_values is None:
        return False
    device_vector = dataset.label_values.device_vector
    labels = dataset.label if device_vector is None else device_vector.summary_values
    is_invalid = (labels != np.rint(labels)) | (labels < 0) | (labels > 2**24)
    return not dataset.communicator.allreduce_any(is_invalid.any())


def _can_stratify(dataset: Dataset) -> bool:
    return dataset.group_ids is None and dataset.label is not None and dataset.label.ndim == 1


def _assign_unit_folds(
    global_indices: np.ndarray,
    strata: np.ndarray,
    seed: int,
    compute_boundaries: Callable[[np.ndarray], np.ndarray],
    communicator: Communicator,
) -> np.ndarray:
    """Return each unit's fold index. ``global_indices`` is overwritten."""
    keys = global_indices.view(np.uint64)
    n_strata = communicator.allreduce_max(int(strata.max(initial=0))) + 1
    unit_counts = communicator.allreduce_sum(np.bincount(strata, minlength=n_strata))

    # A sort key has the stratum in its high bits, and the hash of the global index in the others.
    stratum_bits = np.uint64(n_strata.bit_length())
    for offset in range(0, len(keys), _KEYS_PER_CHUNK):
        key_chunk = keys[offset : offset + _KEYS_PER_CHUNK]
        strata_chunk = strata[offset : offset + _KEYS_PER_CHUNK]
        key_chunk[:] = hash_counter(derive_seed(seed, _SPLIT_STREAM) + key_chunk) >> stratum_bits
        key_chunk |= strata_chunk.astype(np.uint64) << (np.uint64(64) - stratum_bits)

    stratum_offsets = np.cumsum(unit_counts) - unit_counts
    boundaries = compute_boundaries(unit_counts[:, None]).astype(np.int64)
    key_ranks = stratum_offsets[:, None] + boundaries + 1  # order statistics count from 1
    boundary_keys = communicator.compute_order_statistics(keys, None, key_ranks.ravel())
    unit_folds = sum(
        (keys >= key_by_stratum[strata]).view(np.int8)
        for key_by_stratum in boundary_keys.reshape(key_ranks.shape).T
    )
    return np.asarray(unit_folds)


def _compute_group_strata(group_ids: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the rarest class of each group, so that every fold gets a share of that class."""
    classes_by_count = np.argsort(np.bincount(classes), kind="stable")
    class_ranks = np.argsort(classes_by_count)
    group_ranks = np.full(group_ids.max() + 1, len(class_ranks) - 1)
    np.minimum.at(group_ranks, group_ids, class_ranks[classes])
    strata = classes_by_count[group_ranks]
    # A stratum of one group is never validated on, which would leave few groups that are.
    is_alone = np.bincount(strata)[strata] == 1
    return np.zeros_like(strata) if 2 * is_alone.sum() > len(strata) else strata


def assign_folds(
    dataset: Dataset,
    seed: int,
    stratify: bool,
    compute_boundaries: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Shuffle the units of each stratum, and return each row's fold index.

    A collective operation, on a ``dataset`` that is sorted by group. ``compute_boundaries`` maps
    the unit counts, of shape (n_strata, 1), to offsets into each shuffled stratum, of shape
    (n_strata, n_boundaries). A unit's fold index is the number of boundaries at or before it.
    """
    local_rows = np.arange(dataset.num_row())
    is_stratified = stratify and _can_stratify(dataset)
    if dataset.split_group_ids is not None:  # a group may span ranks, so each assigns all groups
        group_ids = gather_rows(dataset, dataset.split_group_ids)
        group_ids = encode_query_ids(group_ids, len(group_ids))
        strata = np.zeros(group_ids.max() + 1, np.int8)
        if is_stratified:
            classes = gather_rows(dataset, dataset.label.astype(np.int32))
            strata = _compute_group_strata(group_ids, classes)
        group_folds = _assign_unit_folds(
            np.arange(len(strata)), strata, seed, compute_boundaries, LOCAL_COMMUNICATOR
        )
        return group_folds[group_ids[dataset.compute_global_indices(local_rows)]]
    if dataset.group_ids is not None:
        local_rows = np.flatnonzero(np.diff(dataset.group_ids, prepend=-1))
    global_indices = dataset.compute_global_indices(local_rows)
    strata = dataset.label.astype(np.int32) if is_stratified else np.zeros(len(local_rows), np.int8)
    unit_folds = _assign_unit_folds(
        global_indices, strata, seed, compute_boundaries, dataset.communicator
    )
    return unit_folds if dataset.group_ids is None else unit_folds[dataset.group_ids]


def compute_holdout_counts(unit_counts: np.ndarray, fraction: float) -> np.ndarray:
    """Return the number of validation units per stratum. Each keeps a unit for training."""
    holdout_counts = np.maximum(np.rint(unit_counts * fraction), 1)
    return np.clip(holdout_counts, 0, np.maximum(unit_counts - 1, 0))


def split_train_validation(
    dataset: _DatasetT, fraction: float, seed: int, stratify: bool
) -> tuple[_DatasetT, _DatasetT]:
    """Return a training set and a validation set, which has about ``fraction`` of the units.

    If ``dataset`` has the splits of a ``cv``, the result is the last of them.
    """
    dataset = dataset.sort_by_group(drop_zero_weights=True)
    if dataset.split_roles is None:
        compute_boundaries = partial(compute_holdout_counts, fraction=fraction)
        is_validation = assign_folds(dataset, seed, stratify, compute_boundaries) == 0
        is_training = ~is_validation
    else:
        is_validation = dataset.split_roles[:, -1] == VALIDATION_ROLE
        is_training = dataset.split_roles[:, -1] == TRAINING_ROLE
    for row_mask in (is_training, is_validation):
        if not dataset.communicator.allreduce_any(row_mask.any()):
            raise ValueError(
                "Early stopping needs an eval_set: there are too few rows for a validation split"
            )
    training_set = dataset.take_rows(np.flatnonzero(is_training))
    training_set.split_roles = None
    return training_set, dataset.take_rows(np.flatnonzero(is_validation))
