"""Features that a member trains on in place of the table's, and the splits that they stand for.

Each derived feature is a lookup table on the bin index of one source feature, so a split on it is
also a split on the source: at the same threshold, or by a set of categories.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.formulas.random import derive_seed, hash_counter
from gpuboost.model.forest import Forest
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.ensemble.exact_algebra import round_to_integers
from gpuboost.training.ensemble.host_data import HostBins

MIN_STATISTIC_LEVELS = 3
MAX_STATISTIC_LEVELS = 2048  # a split lists up to half of them, which bounds the model's size
_STATISTIC_BINS = 32
_STATISTIC_BLOCKS = 8
_STATISTIC_PRIOR_ROWS = 10
_STATISTIC_BITS = 24  # of a value that is summed over at most 2**29 rows
RANDOM_COPIES = 16  # of each feature
_THRESHOLDS_PER_COPY = 6
_THRESHOLD_STREAM = 0x7E5


@dataclass(frozen=True, eq=False)
class DerivedFeature:
    """The edges are one feature's part of ``BinEdges``."""

    source_index: int
    column: ColumnSchema
    lower_edges: np.ndarray
    previous_values: np.ndarray
    lookup_table: np.ndarray  # the bin for each bin of the source
    training_bins: np.ndarray  # of each training row; not from `lookup_table` for a statistic


def list_source_features(bins: HostBins) -> list[DerivedFeature]:
    """Return each feature of the training set ``bins``, unchanged."""
    offsets = bins.bin_edges.bin_offsets[1:]
    lower_edges = np.split(bins.bin_edges.lower_edges, offsets)
    previous_values = np.split(bins.bin_edges.previous_values, offsets)
    return [
        DerivedFeature(
            index,
            column,
            lower_edges[index],
            previous_values[index],
            np.arange(len(lower_edges[index]), dtype=bins.columns.dtype),
            bins.columns[index],
        )
        for index, column in enumerate(bins.schema.columns)
    ]


def has_target_statistic(column: ColumnSchema) -> bool:
    is_in_range = MIN_STATISTIC_LEVELS <= len(column.levels) <= MAX_STATISTIC_LEVELS
    return column.kind == "category" and is_in_range


def _assign_blocks(bins: HostBins, seed: int) -> np.ndarray:
    """Hash each row's bins to a block index, so that a row and its duplicates share a block."""
    hashes = np.full(bins.columns.shape[1], derive_seed(seed))
    for column in bins.columns:
        hashes = hash_counter(hashes + column)
    return (hashes % np.uint64(_STATISTIC_BLOCKS)).astype(np.intp)


def _select_statistic_edges(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return midpoints between the categories' ``statistics``, near weighted quantiles."""
    values, value_indices = np.unique(statistics[weights > 0], return_inverse=True)
    midpoints = (values[:-1] + values[1:]) / 2
    if len(values) <= _STATISTIC_BINS:
        return midpoints
    cumulative_weights = np.cumsum(np.bincount(value_indices, weights[weights > 0]))
    targets = cumulative_weights[-1] * np.arange(1, _STATISTIC_BINS) / _STATISTIC_BINS
    indices = np.minimum(np.searchsorted(cumulative_weights, targets), len(midpoints) - 1)
    return np.unique(midpoints[indices])


def encode_target_statistics(bins: HostBins, grad: np.ndarray, seed: int) -> list[DerivedFeature]:
    """Return, per categorical column and output, the categories' smoothed means of ``-grad``.

    ``grad`` is (n_rows, n_outputs). A training row's statistic excludes the rows of its own block,
    so that it does not reveal the row's label. A collective operation.
    """
    communicator = bins.dataset.communicator
    weights = bins.dataset.validate_host_weights()
    row_values = np.column_stack([np.ones(len(grad)) if weights is None else weights, -grad])
    row_values, _ = round_to_integers(row_values, _STATISTIC_BITS, communicator)
    row_values[:, 0] = np.maximum(row_values[:, 0], 1)
    total_weight = communicator.allreduce_sum(row_values[:, 0].sum())
    prior_weight = _STATISTIC_PRIOR_ROWS * total_weight / communicator.allreduce_sum(len(grad))
    blocks = _assign_blocks(bins, seed)

    features = []
    for source in list_source_features(bins):
        if not has_target_statistic(source.column):
            continue
        n_bins = len(source.lookup_table)
        indices = blocks * n_bins + source.training_bins
        block_sums = communicator.allreduce_sum(
            np.array(
                [
                    np.bincount(indices, values, _STATISTIC_BLOCKS * n_bins)
                    for values in row_values.T
                ]
            )
        ).reshape(-1, _STATISTIC_BLOCKS, n_bins)
        sums = block_sums.sum(axis=1)
        other_sums = sums[:, None] - block_sums
        for output in range(1, len(sums)):
            statistics = sums[output] / (sums[0] + prior_weight)
            block_statistics = other_sums[output] / (other_sums[0] + prior_weight)
            edges = _select_statistic_edges(statistics, sums[0])
            block_bins = 1 + np.searchsorted(edges, block_statistics.ravel()).astype(np.uint8)
            # A bin's lower edge is its index.
            lower_edges = np.array([np.nan, -np.inf, *range(2, len(edges) + 2)])
            features.append(
                DerivedFeature(
                    source.source_index,
                    ColumnSchema("float32"),
                    lower_edges,
                    lower_edges - 1,
                    1 + np.searchsorted(edges, statistics).astype(np.uint8),
                    block_bins[indices],
                )
            )
    return features


def sample_thresholds(features: list[DerivedFeature], seed: int) -> list[DerivedFeature]:
    """Return ``RANDOM_COPIES`` of each feature, each with a random subset of its thresholds.

    A tree that samples these copies splits at random thresholds, like an extremely randomized tree.
    """
    copies = []
    for feature_index, feature in enumerate(features):
        n_bins = len(feature.lower_edges)
        n_thresholds = n_bins - 2
        if feature.column.kind == "category" or n_thresholds <= _THRESHOLDS_PER_COPY:
            copies += [feature] * RANDOM_COPIES
            continue
        # Each copy has one threshold from each of `_THRESHOLDS_PER_COPY` equal ranges.
        counters = np.arange(RANDOM_COPIES * _THRESHOLDS_PER_COPY, dtype=np.uint64)
        random_bits = hash_counter(derive_seed(seed, _THRESHOLD_STREAM, feature_index) + counters)
        offsets = (random_bits % np.uint64(n_thresholds)).astype(np.intp).reshape(RANDOM_COPIES, -1)
        positions = np.arange(_THRESHOLDS_PER_COPY) * n_thresholds + offsets
        is_first_bin = np.tile(np.arange(n_bins) < 2, (RANDOM_COPIES, 1))
        np.put_along_axis(is_first_bin, 2 + positions // _THRESHOLDS_PER_COPY, True, axis=1)
        merged_bins = is_first_bin.cumsum(axis=1, dtype=np.uint8) - np.uint8(1)
        lookup_tables = merged_bins.take(feature.lookup_table, axis=1)
        training_bins = merged_bins.take(feature.training_bins, axis=1)
        copies += [
            DerivedFeature(
                feature.source_index,
                feature.column,
                feature.lower_edges[is_first],
                feature.previous_values[is_first],
                lookup_tables[index],
                training_bins[index],
            )
            for index, is_first in enumerate(is_first_bin)
        ]
    return copies


class DerivedTable:
    """All the features of a member, with the conversions from and to the ``source_schema``."""

    def __init__(self, features: list[DerivedFeature], source_schema: Schema) -> None:
        self.features = features
        self.source_schema = source_schema
        self.source_indices = np.array([feature.source_index for feature in features], np.int32)
        columns = tuple(feature.column for feature in features)
        self.schema = replace(source_schema, columns=columns, feature_names=None)

    @cached_property
    def bin_edges(self) -> BinEdges:
        return BinEdges(
            np.concatenate([feature.lower_edges for feature in self.features]),
            np.array([len(feature.lower_edges) for feature in self.features]),
            np.concatenate([feature.previous_values for feature in self.features]),
        )

    def build_training_columns(self) -> np.ndarray:
        return np.array([feature.training_bins for feature in self.features], self.bin_edges.dtype)

    def transform_columns(self, columns: np.ndarray) -> np.ndarray:
        """Convert the binned ``columns`` of rows that are not trained on."""
        return np.array(
            [feature.lookup_table.take(columns[feature.source_index]) for feature in self.features],
            self.bin_edges.dtype,
        )

    def convert_constraints(self, params: ModelParams) -> ModelParams:
        """Apply each normalized constraint of ``params`` to the features of the same source."""
        directions, groups = params.monotone_constraints, params.interaction_constraints
        if directions:
            directions = np.take(directions, self.source_indices).tolist()
        if groups:
            groups = [
                np.flatnonzero(np.isin(self.source_indices, group)).tolist() for group in groups
            ]
        return replace(params, monotone_constraints=directions, interaction_constraints=groups)

    def convert_forest(self, forest: Forest) -> Forest:
        """Return an equivalent forest that splits on the source features."""
        is_split = forest.left >= 0
        source_features = np.where(is_split, self.source_indices[forest.feature], -1)
        is_categorical = is_split & (self.source_schema.column_kinds == "category")[source_features]
        is_statistic = is_categorical & ~np.isnan(forest.threshold)
        category_sets = np.split(forest.categories, forest.category_offsets[1:-1])
        missing_left = forest.missing_left.copy()
        node_order = np.arange(len(is_split))
        for node_index in np.flatnonzero(is_statistic).tolist():
            feature = self.features[forest.feature[node_index]]
            is_left = feature.lower_edges[feature.lookup_table] < forest.threshold[node_index]
            if 2 * np.count_nonzero(is_left) > len(is_left):  # list the smaller side
                is_left = ~is_left
                left_child = forest.left_child_indices[node_index]
                node_order[left_child : left_child + 2] = left_child + 1, left_child
            missing_left[node_index] = is_left[0]
            category_sets[node_index] = np.flatnonzero(is_left[1:])
        converted_forest = replace(
            forest,
            feature=source_features.astype(np.int32),
            threshold=np.where(is_categorical, np.nan, forest.threshold),
            missing_left=missing_left,
            n_categories=np.array(list(map(len, category_sets)), np.int32),
            categories=np.concatenate(category_sets).astype(np.int32),
        )
        return converted_forest.copy_nodes(node_order)
