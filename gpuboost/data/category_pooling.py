"""Reduce a column with more than ``MAX_LEVELS`` categories to its most frequent ones.

The rare categories are removed from the schema. Like any category that a schema lacks, they then
share the bin of the missing values, in training, in prediction and in every export.
"""

from dataclasses import replace

import numpy as np

from gpuboost.data.adapters.columns import CategoricalValues, to_categorical_values
from gpuboost.data.adapters.table import Table
from gpuboost.data.column_encoding import EMPTY_COLUMN
from gpuboost.data.encoding import get_column_indices, read_training_column
from gpuboost.data.partitioned_table import PartitionedTable, iter_tables
from gpuboost.data.schema import MAX_LEVELS, ColumnSchema, Schema

_MIN_ROW_COUNT = 2  # a category of one row is an identifier, and a split on it cannot generalize


def _count_level_rows(
    table: Table, schema: Schema, feature_index: int, row_indices: np.ndarray | None
) -> np.ndarray:
    """Return the number of selected rows that have each level of one feature."""
    column = schema.columns[feature_index]
    values = read_training_column(
        table,
        get_column_indices(table, schema)[feature_index],
        is_categorical=True,
        missing=schema.missing,
        row_selector=slice(None) if row_indices is None else row_indices,
        is_implicit_missing=schema.is_implicit_missing,
    )
    if isinstance(values, np.ndarray):
        values = to_categorical_values(values)
    if not isinstance(values, CategoricalValues):  # a partition without values may have any type
        return np.zeros(len(column.levels), np.int64)
    # The last entry is for the missing code, -1.
    level_indices = np.array(
        [*(column.level_to_code.get(level, -1) for level in values.levels), -1]
    )
    return np.bincount(level_indices[values.codes] + 1, minlength=len(column.levels) + 1)[1:]


def _select_frequent_levels(
    column: ColumnSchema, row_counts: np.ndarray, initial_column: ColumnSchema
) -> ColumnSchema:
    """Keep the levels of ``initial_column``, and the most frequent others. Ties keep the first."""
    is_kept = np.array([level in initial_column.level_to_code for level in column.levels])
    candidates = np.flatnonzero(~is_kept & (row_counts >= _MIN_ROW_COUNT))
    ranking = np.argsort(-row_counts[candidates], kind="stable")
    added_indices = candidates[ranking[: MAX_LEVELS - len(initial_column.levels)]]
    if not len(added_indices):
        return initial_column
    is_kept[added_indices] = True
    levels = tuple(column.levels[index] for index in np.flatnonzero(is_kept).tolist())
    # An ordered column becomes unordered, because its pooled categories have no common position.
    return replace(column, kind="category", levels=levels)


def pool_rare_categories(
    schema: Schema,
    table: Table | PartitionedTable,
    row_indices: np.ndarray | None,
    initial_schema: Schema | None = None,
) -> Schema:
    """Return ``schema`` itself, or a copy with at most ``MAX_LEVELS`` levels in each column.

    A collective operation. The categories are counted over ``row_indices``, or over all rows if
    that is None. The levels of ``initial_schema``, from continued training, are never removed.
    """
    row_counts = {
        index: np.zeros(len(column.levels), np.int64)
        for index, column in enumerate(schema.columns)
        if len(column.levels) > MAX_LEVELS
    }
    if not row_counts:
        return schema
    for partition, local_indices in iter_tables(table, row_indices):
        for index, counts in row_counts.items():
            counts += _count_level_rows(partition, schema, index, local_indices)
    columns = list(schema.columns)
    for index, counts in row_counts.items():
        initial_column = EMPTY_COLUMN if initial_schema is None else initial_schema.columns[index]
        global_counts = table.communicator.allreduce_sum(counts)
        columns[index] = _select_frequent_levels(columns[index], global_counts, initial_column)
    return replace(schema, columns=tuple(columns))
