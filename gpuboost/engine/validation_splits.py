"""Prepare the splits of a fit: split groups, folds and the holdout set of early stopping."""

import copy

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.data.folds import assign_split_roles
from gpuboost.data.split import has_class_labels, split_train_validation
from gpuboost.data.split_groups import attach_split_groups
from gpuboost.engine.config import TrainingConfig
from gpuboost.formulas.random import hash_counter


def _should_stratify(config: TrainingConfig, dataset: Dataset) -> bool:
    return config.resolve_objective().is_classification and has_class_labels(dataset)


def _check_group_count(dataset: Dataset) -> None:
    group_ids = dataset.split_group_ids
    if group_ids is not None and not dataset.communicator.allreduce_any(group_ids.any()):
        raise ValueError("groups has one distinct value, but a validation split needs at least 2")


def prepare_splits(config: TrainingConfig, dataset: Dataset) -> Dataset:
    """Return ``dataset`` with its split groups and, for an integer ``cv``, with its folds."""
    dataset.table.check_not_empty(dataset.num_row())
    dataset.validate_weights()
    _check_group_count(dataset)
    stratify = _should_stratify(config, dataset)
    dataset = attach_split_groups(dataset, stratify)
    if config.n_folds is not None:
        dataset = copy.copy(dataset)
        seed = config.resolve_params().random_state
        dataset.split_roles = assign_split_roles(dataset, config.n_folds, seed, stratify)
    return dataset


def _hash_rows_of_subset(dataset: Dataset, subset: Dataset) -> int:
    """Return a 32-bit hash of the global indices of ``subset``, a result of ``take_rows``."""
    global_indices = dataset.compute_global_indices(np.arange(dataset.num_row()))
    hashes = hash_counter(global_indices[subset.parent_row_indices].astype(np.uint64))
    return dataset.communicator.allreduce_sum(int(hashes.sum())) % 2**32


def hold_out_validation_set(
    config: TrainingConfig, dataset: Dataset
) -> tuple[TrainingConfig, Dataset, Dataset]:
    """Split ``dataset`` for early stopping. The model records the split, for continued training."""
    fraction = config.runtime_params.validation_fraction
    seed = config.resolve_params().random_state
    n_rows = dataset.communicator.allreduce_sum(dataset.num_row())
    stratify = _should_stratify(config, dataset)
    dataset = dataset.sort_by_group(drop_zero_weights=True)
    training_set, validation_set = split_train_validation(dataset, fraction, seed, stratify)
    description = f"{fraction} of {n_rows}, seed {seed}"
    if dataset.split_roles is not None:
        description = f"the last split of cv on {n_rows}"
    if dataset.split_roles is not None or dataset.split_group_ids is not None:
        description += f", row hash {_hash_rows_of_subset(dataset, validation_set)}"
    if config.initial_model and config.initial_model.attributes.get("held_out") != description:
        raise ValueError(
            "Early stopping needs an eval_set here: xgb_model may have been trained on "
            "the rows that would be held out"
        )
    return config.copy_with_attributes(held_out=description), training_set, validation_set
