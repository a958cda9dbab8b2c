"""The parameter sets that the search tries, and the folds that it tries them on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.dataset import Dataset
from gpuboost.data.folds import sample_rows, split_into_folds
from gpuboost.data.partitioned_table import map_matrix_partitions
from gpuboost.data.reductions import compute_weighted_mean
from gpuboost.data.schema import Schema
from gpuboost.data.sparse import to_dense
from gpuboost.data.split import has_class_labels
from gpuboost.objectives.base import Objective
from gpuboost.parameters.ensemble import Member
from gpuboost.training.binned_dataset import get_encoded_table
from gpuboost.training.ensemble.derived_features import has_target_statistic
from gpuboost.training.ensemble.support import has_smooth_row_loss


class _Candidate(NamedTuple):
    max_depth: int
    colsample_bynode: float
    reg_lambda: float  # in units of the mean row weight
    min_child_weight: float  # likewise
    subsample: float = 0.8
    # The following apply only if the data and the user's parameters allow them.
    partition_splits: bool = False
    target_statistics: bool = False
    additive_base: bool = False
    random_thresholds: bool = False


# Each is best on one kind of data. The most frequent winners come first, so that the others are
# pruned sooner.
_CANDIDATES = (
    _Candidate(6, 0.6, 0.3, 0.05),  # little noise
    _Candidate(4, 0.4, 30.0, 2.0),  # noisy labels
    _Candidate(4, 0.25, 0.2, 0.05),  # many correlated features
    _Candidate(2, 0.6, 2.0, 0.5),  # nearly additive
)
# These replace `_CANDIDATES` if there can be an additive base.
_ADDITIVE_CANDIDATES = (
    _Candidate(6, 0.5, 10.0, 1.0, additive_base=True, target_statistics=True),
    _Candidate(6, 0.6, 0.3, 0.05, target_statistics=True),
    _Candidate(4, 0.4, 30.0, 2.0, partition_splits=True),
    _Candidate(
        6, 0.25, 20.0, 0.05, 0.6, additive_base=True, target_statistics=True, random_thresholds=True
    ),
)
# These are added if the data allows their random thresholds or partition splits.
_RANDOMIZED_CANDIDATE = _Candidate(
    6, 0.4, 3.0, 0.5, additive_base=True, target_statistics=True, random_thresholds=True
)
_PARTITION_CANDIDATE = _Candidate(6, 0.6, 60.0, 0.05, additive_base=True, partition_splits=True)
# On a tiny dataset, the folds cannot tell more candidates apart.
_TINY_CANDIDATES = (
    _Candidate(3, 0.5, 5.0, 1.0, additive_base=True),
    _Candidate(4, 0.6, 0.3, 0.05),
)
_MAX_TINY_ROWS = 100
# For many rows, and deep interactions.
_DEEP_CANDIDATE = _Candidate(9, 0.6, 5.0, 0.5, target_statistics=True)
_PARTITION_SPLIT_PARAMS = {"max_cat_to_onehot": 5}

# The user's limits on trees, which the trees of a base would not obey.
_TREE_LIMIT_NAMES = frozenset(
    (
        "max_depth",
        "max_leaves",
        "max_delta_step",
        "min_child_weight",
        "gamma",
        "reg_alpha",
        "reg_lambda",
    )
)
_CATEGORY_SPLIT_NAMES = frozenset(("max_cat_to_onehot", "max_cat_threshold"))
_COLUMN_SAMPLING_NAMES = frozenset(("colsample_bytree", "colsample_bylevel"))
# A base and derived features need a dense copy of the bins on the host.
_MAX_DENSE_COLUMNS = 512
_MAX_DENSE_VALUES = 1 << 28
_MAX_ONE_HOT_LEVELS = 64  # up to here, a member without a base is better without statistics
_MAX_STATISTIC_OUTPUTS = 8  # each adds a feature per categorical column
# In rows times columns times outputs. Fewer gain nothing, and more take too long.
_RANDOM_THRESHOLD_SIZE_RANGE = (1000, 1 << 17)

_MIN_SEARCH_ROWS = 60_000
_MIN_SEARCH_FRACTION = 0.1
_MIN_ROWS_FOR_DEEP_TREES = 2000  # on fewer, deep trees win only by chance
_MIN_DEEP_ROUNDS = 30
_COMPARED_ROW_COUNT = 128
_FOLD_COUNT_BY_SIZE = ((1000, 5), (3000, 4), (20_000, 3))  # (maximum rows times outputs, folds)


class CandidateGenerator:
    """Adapts the candidates to a dataset, and to the ``fixed_params`` that the user set."""

    def __init__(
        self,
        dataset: Dataset,
        schema: Schema,
        objective: Objective,
        n_outputs: int,
        fixed_params: Mapping[str, Any],
        is_ensemble_allowed: bool,
    ) -> None:
        """A collective operation."""
        communicator = dataset.communicator
        weights = dataset.validate_host_weights()
        self._n_rows = communicator.allreduce_sum(dataset.num_row())
        self._n_columns = len(schema.columns)
        self._mean_weight = 1.0
        if weights is not None:
            self._mean_weight = float(compute_weighted_mean(weights, None, communicator))
        self._fixed_names = set(fixed_params)
        if self._fixed_names & _COLUMN_SAMPLING_NAMES:
            self._fixed_names.add("colsample_bynode")

        n_values = self._n_rows * self._n_columns
        is_small = self._n_columns <= _MAX_DENSE_COLUMNS and n_values <= _MAX_DENSE_VALUES
        can_derive = is_ensemble_allowed and is_small and has_smooth_row_loss(objective)
        categorical_columns = schema.unordered_columns.values()
        self._allows_base = can_derive and self._fixed_names.isdisjoint(_TREE_LIMIT_NAMES)
        self._allows_statistics = (
            can_derive
            and n_outputs <= _MAX_STATISTIC_OUTPUTS
            and n_values * n_outputs <= _MAX_DENSE_VALUES
            and self._fixed_names.isdisjoint(_CATEGORY_SPLIT_NAMES)
            and any(map(has_target_statistic, categorical_columns))
        )
        self._has_many_levels = any(
            len(column.levels) > _MAX_ONE_HOT_LEVELS for column in categorical_columns
        )
        min_size, max_size = _RANDOM_THRESHOLD_SIZE_RANGE
        self._allows_random_thresholds = (
            min_size <= n_values * n_outputs <= max_size
            and "colsample_bynode" not in self._fixed_names
        )
        self._allows_partitions = "max_cat_to_onehot" not in self._fixed_names and any(
            len(column.levels) >= _PARTITION_SPLIT_PARAMS["max_cat_to_onehot"]
            for column in categorical_columns
        )

    def _build_member(self, candidate: _Candidate) -> Member:
        params = {
            "max_depth": candidate.max_depth,
            "colsample_bynode": min(max(candidate.colsample_bynode, 2 / self._n_columns), 1.0),
            "reg_lambda": candidate.reg_lambda * self._mean_weight,
            "min_child_weight": candidate.min_child_weight * self._mean_weight,
            "subsample": candidate.subsample,
        }
        if candidate.partition_splits and self._allows_partitions:
            params |= _PARTITION_SPLIT_PARAMS
        needs_statistics = candidate.additive_base or self._has_many_levels
        return Member(
            {name: value for name, value in params.items() if name not in self._fixed_names},
            additive_base=candidate.additive_base,
            target_statistics=candidate.target_statistics
            and needs_statistics
            and self._allows_statistics,
            random_thresholds=candidate.random_thresholds and self._allows_random_thresholds,
        )

    def list_initial_members(self) -> list[Member]:
        """Return the distinct candidates that are always tried."""
        candidates: tuple[_Candidate, ...] = _CANDIDATES
        if self._allows_base and self._n_rows <= _MAX_TINY_ROWS:
            candidates = _TINY_CANDIDATES
        elif self._allows_base:
            candidates = _ADDITIVE_CANDIDATES
            if self._allows_random_thresholds:
                candidates += (_RANDOMIZED_CANDIDATE,)
            if self._allows_partitions:
                candidates += (_PARTITION_CANDIDATE,)
        members: list[Member] = []
        for candidate in candidates:
            member = self._build_member(candidate)
            if member not in members:
                members.append(member)
        return members

    def derive_deep_member(self, ranked_members: list[Member]) -> Member | None:
        """Return a deep member if the best one of depth 6 needed many rounds."""
        best = next((item for item in ranked_members if item.params.get("max_depth") == 6), None)
        if best is None or best.n_estimators < _MIN_DEEP_ROUNDS:
            return None
        if self._n_rows < _MIN_ROWS_FOR_DEEP_TREES:
            return None
        return self._build_member(_DEEP_CANDIDATE)

    def derive_category_member(self, ranked_members: list[Member]) -> Member | None:
        """Return the best member with other categorical splits, unless those have been tried."""
        best = ranked_members[0]
        if self._allows_base:
            return None
        if self._allows_statistics:
            return replace(best, target_statistics=True)
        if self._allows_partitions:
            return replace(best, params={**best.params, **_PARTITION_SPLIT_PARAMS})
        return None


@dataclass(frozen=True)
class ValidationFolds:
    splits: list[tuple[Dataset, Dataset]]  # (training set, validation set)
    validation_sets: list[Dataset]  # those of `splits`, without the objective's row weights
    full_to_train_ratio: float  # the dataset's row count over that of a fold's training set


def _serialize_first_rows(dataset: Dataset, schema: Schema) -> bytes:
    """The labels and features of the first rows, identical on all workers."""
    dataset = dataset.sort_by_group(drop_zero_weights=False)
    global_indices = dataset.compute_global_indices(np.arange(dataset.num_row()))
    local_rows = np.flatnonzero(global_indices < _COMPARED_ROW_COUNT)
    head = dataset.take_rows(local_rows)
    values = np.zeros((_COMPARED_ROW_COUNT, len(schema.columns) + 1))
    values[global_indices[local_rows], 1:] = map_matrix_partitions(
        lambda matrix, _: to_dense(matrix), head.build_matrix(schema, "cpu"), np.zeros((1, 1))
    )
    if head.label is not None:
        values[global_indices[local_rows], 0] = np.atleast_2d(head.label.T)[0]
    return dataset.communicator.allreduce_sum(values.view(np.int64)).tobytes()


def find_last_validation_set(
    backend: Backend, dataset: Dataset, eval_sets: list[Dataset]
) -> Dataset | None:
    """The last eval set that is not a copy of ``dataset``, which could not show overfitting."""
    dataset.validate_host_weights()
    # The final fit needs this encoding anyway, and it reports invalid columns before the search.
    sorted_dataset = dataset.sort_by_group(drop_zero_weights=True)
    schema = get_encoded_table(sorted_dataset, None, backend, is_training=True).schema
    for eval_set in reversed(eval_sets):
        if dataset.communicator.allreduce_sum(eval_set.num_row() - dataset.num_row()) != 0:
            return eval_set
        if _serialize_first_rows(eval_set, schema) != _serialize_first_rows(dataset, schema):
            return eval_set
    return None


def _apply_objective_weights(validation_set: Dataset, objective: Objective) -> Dataset:
    """Weight the rows as the loss does, so that the score favors the same model."""
    factors = objective.get_validation_weight_factors(validation_set)
    if factors is None:
        return validation_set
    weighted_set = validation_set.take_rows(np.arange(validation_set.num_row()))
    weights = validation_set.get_host_row_weights()
    weighted_set.set_weight(factors if weights is None else factors * weights)
    return weighted_set


def make_folds(
    dataset: Dataset, validation_set: Dataset | None, objective: Objective, n_outputs: int
) -> ValidationFolds:
    """``dataset`` is sorted by group. A user's ``validation_set`` replaces the default folds."""

    def count_rows(local_set: Dataset) -> int:
        return dataset.communicator.allreduce_sum(local_set.num_row())

    seed = objective.params.random_state
    stratify = objective.is_classification and has_class_labels(dataset)
    n_rows = count_rows(dataset)
    fraction = max(_MIN_SEARCH_ROWS / n_rows, _MIN_SEARCH_FRACTION)
    if validation_set is None or dataset.split_roles is not None:
        fold_counts = [count for limit, count in _FOLD_COUNT_BY_SIZE if n_rows * n_outputs <= limit]
        folds = split_into_folds(dataset, max(fold_counts, default=1), seed, stratify, fraction)
        splits = [
            (dataset.take_rows(fold.training_rows), dataset.take_rows(fold.validation_rows))
            for fold in folds
        ]
    elif fraction < 1:
        splits = [
            (dataset.take_rows(sample_rows(dataset, fraction, seed + 1, stratify)), validation_set)
        ]
    else:
        splits = [(dataset, validation_set)]
    n_training_rows = max((count_rows(training_set) for training_set, _ in splits), default=n_rows)
    validation_sets = [
        scored_set.sort_by_group(drop_zero_weights=False) for _, scored_set in splits
    ]
    splits = [
        (training_set, _apply_objective_weights(scored_set, objective))
        for training_set, scored_set in splits
    ]
    return ValidationFolds(splits, validation_sets, n_rows / n_training_rows)
