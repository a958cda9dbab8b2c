"""Find the *split groups* of a dataset: the sets of rows that every split keeps together.

They are the user's ``groups``, or else the runs of near-duplicate rows, joined by duplicate rows.
Every function is a collective operation, and its result does not depend on the partitioning.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.data.duplicates import (
    are_repeats_expected,
    count_distinct,
    group_duplicates,
    hash_rows,
)
from gpuboost.data.encoding import infer_schema_and_transform
from gpuboost.data.gathering import gather_rows
from gpuboost.data.partitioned_table import infer_partitioned_schema, map_matrix_partitions
from gpuboost.data.runs import RunDetector, fit_run_detector
from gpuboost.data.sparse import SparseMatrix
from gpuboost.formulas.random import is_row_sampled
from gpuboost.utils.device_arrays import to_host

_DatasetT = TypeVar("_DatasetT", bound=Dataset)

_MIN_SAMPLE_ROWS = 50_000
# A sample of this factor times sqrt(n_rows) has 20 duplicates if 1% of the rows are copies.
_SAMPLE_SIZE_FACTOR = 64
_MIN_SAMPLED_DUPLICATES = 5
_MAX_COMPARED_COLUMNS = 128
_ROWS_PER_BLOCK = 1 << 15
_MAX_MERGED_FRACTION = 0.05  # of the rows, in a group that duplicates have joined
_MIN_GROUPS_PER_CLASS = 3


class _EncodedRows:
    """The encoded features of a dataset, read on the host one partition at a time."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        table = dataset.table
        if isinstance(table, Table):
            self.schema, matrix = infer_schema_and_transform(
                table, dataset.missing, dataset.row_indices
            )
            self._matrix = to_host(matrix)
        else:
            self.schema = infer_partitioned_schema(table, dataset.missing, dataset.row_indices, 1)
            self._matrix = dataset.build_matrix(self.schema, "cpu")
        self.row_hashes = gather_rows(dataset, self.map_rows(hash_rows))  # of all ranks

    def map_rows(self, function: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Return ``function(matrix)``, which has an entry for each of this rank's rows."""
        return map_matrix_partitions(
            lambda matrix, _: function(matrix), self._matrix, np.zeros((1, 1))
        )

    def count_nonzero_values(self) -> np.ndarray:
        """Return, for each column, the number of rows on all ranks that are neither 0 nor NaN."""
        counts = np.zeros(len(self.schema.columns), np.int64)

        def add_counts(matrix: Any) -> np.ndarray:
            if isinstance(matrix, SparseMatrix):
                column_indices = matrix.csr.indices[np.abs(matrix.csr.data) > 0]
                counts[:] += np.bincount(column_indices, minlength=len(counts))
            else:
                counts[:] += np.count_nonzero(np.abs(matrix) > 0, axis=0)
            return np.empty((len(matrix), 0))

        self.map_rows(add_counts)
        return self.dataset.communicator.allreduce_sum(counts)

    def map_columns(
        self, column_indices: np.ndarray, function: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Like ``map_rows``, but ``function`` receives dense float64 blocks of these columns."""

        def map_blocks(matrix: Any) -> np.ndarray:
            if isinstance(matrix, SparseMatrix):
                blocks = (block for _, block in matrix.iter_dense_blocks(column_indices))
            else:
                offsets = range(0, len(matrix) or 1, _ROWS_PER_BLOCK)
                blocks = (
                    matrix[offset : offset + _ROWS_PER_BLOCK, column_indices] for offset in offsets
                )
            return np.concatenate([function(block.astype(np.float64)) for block in blocks])

        return self.map_rows(map_blocks)


def _sample_row_pairs(global_indices: np.ndarray, n_rows: int) -> np.ndarray:
    """Return the local indices of a sample that consists of pairs of adjacent rows."""
    sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_SIZE_FACTOR * math.isqrt(n_rows))
    if n_rows <= sample_size:
        return np.arange(len(global_indices))
    is_sampled = partial(
        is_row_sampled, seed=np.uint64(0), probability=np.float64(sample_size / (2 * n_rows))
    )
    return np.flatnonzero(is_sampled(global_indices) | is_sampled(global_indices + 1))


def _find_runs(rows: _EncodedRows, column_indices: np.ndarray, detector: RunDetector) -> np.ndarray:
    """Return the index of the run of each row of all ranks."""
    dataset = rows.dataset
    codes = rows.map_columns(column_indices, detector.encode_rows)
    global_indices = dataset.compute_global_indices(np.arange(len(codes)))
    previous_codes = np.roll(codes, 1, axis=0)
    # The first row of a partition follows the last row of a partition of any rank.
    last_rows = np.flatnonzero(np.roll(global_indices, -1) != global_indices + 1)
    local_codes = {int(global_indices[row]): codes[row] for row in last_rows}
    last_codes = dataset.communicator.allreduce(local_codes, lambda left, right: left | right)
    for row in (last_rows + 1) % max(len(codes), 1):
        previous_codes[row] = last_codes.get(int(global_indices[row]) - 1, codes[row])
    is_linked = np.empty(len(codes), bool)
    for offset in range(0, len(codes), _ROWS_PER_BLOCK):
        block = slice(offset, offset + _ROWS_PER_BLOCK)
        is_linked[block] = detector.find_links(codes[block], previous_codes[block])
    return np.cumsum(~gather_rows(dataset, is_linked))


def _merge_groups(group_ids: np.ndarray | None, duplicate_ids: np.ndarray) -> np.ndarray:
    """Join the groups that share a duplicate, unless that would chain much of the table."""
    if group_ids is None:
        return duplicate_ids
    from scipy.sparse.csgraph import connected_components

    n_groups = group_ids.max() + 1
    edges = (np.ones(len(group_ids), bool), (group_ids, group_ids[duplicate_ids]))
    _, component_ids = connected_components(scipy.sparse.coo_array(edges, (n_groups, n_groups)))
    merged_ids = component_ids[group_ids]
    size_limit = max(np.bincount(group_ids).max(), _MAX_MERGED_FRACTION * len(group_ids))
    return merged_ids if np.bincount(merged_ids).max() <= size_limit else group_ids


def _are_groups_classes(group_ids: np.ndarray, label_hashes: np.ndarray) -> bool:
    """Return whether most rows are in a class that has too few groups to be split."""
    _, classes, class_sizes = np.unique(label_hashes, return_inverse=True, return_counts=True)
    n_classes = len(class_sizes)
    group_classes = np.unique(group_ids.astype(np.int64) * n_classes + classes) % n_classes
    has_few_groups = np.bincount(group_classes) < _MIN_GROUPS_PER_CLASS
    return bool(2 * class_sizes[has_few_groups].sum() > len(group_ids))


def _find_split_groups(dataset: Dataset, has_classes: bool) -> np.ndarray | None:
    """Return the group ID of each of this rank's rows, or None to keep the user's groups.

    A large table is encoded in full only if a sample shows duplicates or runs.
    """
    n_rows = dataset.communicator.allreduce_sum(dataset.num_row())
    global_indices = dataset.compute_global_indices(np.arange(dataset.num_row()))
    sample_rows = _sample_row_pairs(global_indices, n_rows)
    is_sampled = dataset.communicator.allreduce_sum(len(sample_rows)) < n_rows
    sample = _EncodedRows(dataset.take_rows(sample_rows) if is_sampled else dataset)

    column_indices = np.arange(dataset.table.n_columns)
    has_all_values = True
    if len(column_indices) > _MAX_COMPARED_COLUMNS:
        value_counts = sample.count_nonzero_values()
        column_indices = np.argsort(-value_counts, kind="stable")[:_MAX_COMPARED_COLUMNS]
        has_all_values = int(np.count_nonzero(value_counts)) <= _MAX_COMPARED_COLUMNS
    values = gather_rows(sample.dataset, sample.map_columns(column_indices, np.asarray))
    n_duplicates = len(values) - count_distinct(sample.row_hashes)
    has_duplicates = n_duplicates >= (_MIN_SAMPLED_DUPLICATES if is_sampled else 1)
    if has_duplicates and has_all_values and are_repeats_expected(values):
        return None
    detector = None
    if dataset.split_group_ids is None:
        sample_indices = gather_rows(sample.dataset, global_indices[sample_rows])
        is_categorical = sample.schema.column_kinds[column_indices] == "category"
        detector = fit_run_detector(values, sample_indices, is_categorical)
    if detector is None and not has_duplicates:
        return None

    rows = _EncodedRows(dataset) if is_sampled else sample
    labels = dataset.label_lower_bound if dataset.label is None else dataset.label
    labels = np.zeros(dataset.num_row()) if labels is None else labels
    label_hashes = gather_rows(dataset, hash_rows(np.atleast_2d(labels.T).T))
    group_ids = None
    if dataset.split_group_ids is not None:
        group_ids = gather_rows(dataset, dataset.split_group_ids)
    elif detector is not None:
        group_ids = _find_runs(rows, column_indices, detector)
        if has_classes and _are_groups_classes(group_ids, label_hashes):
            group_ids = None
    if has_duplicates:
        group_ids = _merge_groups(group_ids, group_duplicates(rows.row_hashes, label_hashes))
    if group_ids is None or count_distinct(group_ids) == n_rows:
        return None
    if has_classes and _are_groups_classes(group_ids, label_hashes):
        return None
    return group_ids[global_indices]


def attach_split_groups(dataset: _DatasetT, has_classes: bool) -> _DatasetT:
    """Return ``dataset``, or a shallow copy whose ``split_group_ids`` keep related rows together.

    The queries of a ranking dataset are its units already, so its rows are not compared.
    """
    if dataset.group_ids is not None:
        return dataset
    weighted_set = dataset.sort_by_group(drop_zero_weights=True)
    group_ids = _find_split_groups(weighted_set, has_classes)
    if group_ids is None:
        return dataset
    grouped_set = copy.copy(dataset)
    grouped_set.split_group_ids = np.zeros(dataset.num_row(), np.int64)
    weighted_rows = slice(None) if weighted_set is dataset else weighted_set.parent_row_indices
    grouped_set.split_group_ids[weighted_rows] = group_ids
    return grouped_set
