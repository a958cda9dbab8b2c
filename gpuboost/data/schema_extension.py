"""Extend a model's schema with the categories and the columns that new training data adds."""

from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np

from gpuboost.data.adapters.columns import CategoricalValues, Level, to_categorical_values
from gpuboost.data.adapters.table import Table
from gpuboost.data.category_pooling import pool_rare_categories
from gpuboost.data.column_encoding import (
    EMPTY_COLUMN,
    build_categorical_column,
    encode_column,
    find_observed_codes,
)
from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import (
    get_column_indices,
    infer_and_encode_column,
    infer_array_columns,
    read_training_column,
)
from gpuboost.data.partitioned_table import iter_tables, merge_column_schemas
from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.data.temporal import TemporalValues


@dataclass(frozen=True)
class _ColumnAdditions:
    """The values of one column that the schema encodes as missing, although they are not."""

    column: ColumnSchema = EMPTY_COLUMN  # inferred from those values alone
    level_orders: frozenset[tuple[Level, ...]] = frozenset()  # declared by ordered categoricals


_NO_ADDITIONS = _ColumnAdditions()


def _describe_feature(schema: Schema, feature_index: int) -> str:
    key = schema.feature_names[feature_index] if schema.feature_names else feature_index
    return f"column {key!r} of X"


def _find_new_levels(
    table: Table,
    column_index: int,
    column: ColumnSchema,
    schema: Schema,
    row_selector: slice | np.ndarray,
) -> _ColumnAdditions:
    """Return the categories in the selected rows that are not levels of ``column``."""
    description = table.describe_column(column_index)
    values = read_training_column(
        table, column_index, True, schema.missing, row_selector, schema.is_implicit_missing
    )
    is_unknown = np.isnan(encode_column(values, column, schema.missing, description))
    if isinstance(values, TemporalValues):  # all missing, or `encode_column` would have raised
        return _NO_ADDITIONS
    if isinstance(values, np.ndarray):
        values = to_categorical_values(values[is_unknown])
    else:
        values = CategoricalValues(values.codes[is_unknown], values.levels, values.is_ordered)
    new_levels = {values.levels[code] for code in find_observed_codes(values)}
    return _ColumnAdditions(
        build_categorical_column(new_levels) if new_levels else EMPTY_COLUMN,
        frozenset([tuple(dict.fromkeys(values.levels))] if values.is_ordered else []),
    )


def _find_table_additions(
    table: Table, schema: Schema, row_indices: np.ndarray | None
) -> list[_ColumnAdditions]:
    """Return what the selected rows of one table or partition add to each column of ``schema``."""
    table = table.pad_columns(len(schema.columns))
    missing = schema.missing
    is_implicit_missing = schema.is_implicit_missing
    row_selector = slice(None) if row_indices is None else row_indices
    array_columns = None
    if table.is_numeric_array and "empty" in schema.column_kinds:
        array_columns = infer_array_columns(table, missing, row_indices, is_implicit_missing)

    def find_additions(column_index: int, column: ColumnSchema) -> _ColumnAdditions:
        if column.is_numeric:
            return _NO_ADDITIONS
        if column.kind != "empty":
            return _find_new_levels(table, column_index, column, schema, row_selector)
        if array_columns and column_index not in table.categorical_indices:
            return _ColumnAdditions(array_columns[column_index])
        inferred_column, _ = infer_and_encode_column(
            table, column_index, missing, row_selector, is_implicit_missing
        )
        return _ColumnAdditions(inferred_column)

    return list(map(find_additions, get_column_indices(table, schema), schema.columns))


def _select_weighted_rows(dataset: Dataset) -> np.ndarray | None:
    """Return the indices in the table of the rows of nonzero weight, or None for all its rows."""
    row_indices = dataset.row_indices
    weights = dataset.get_host_row_weights()
    if weights is None or weights.all():
        return row_indices
    return np.flatnonzero(weights) if row_indices is None else row_indices[weights > 0]


def _find_dataset_additions(
    dataset: Dataset, schema: Schema, row_indices: np.ndarray | None
) -> list[_ColumnAdditions]:
    """Return what the selected rows of the table add to each column. A collective operation."""

    def merge_additions(
        left_columns: list[_ColumnAdditions], right_columns: list[_ColumnAdditions]
    ) -> list[_ColumnAdditions]:
        return [
            _ColumnAdditions(
                merge_column_schemas(left.column, right.column, _describe_feature(schema, index)),
                left.level_orders | right.level_orders,
            )
            for index, (left, right) in enumerate(zip(left_columns, right_columns, strict=True))
        ]

    additions = [_NO_ADDITIONS] * len(schema.columns)
    for partition, local_indices in iter_tables(dataset.table, row_indices):
        partition_additions = _find_table_additions(partition, schema, local_indices)
        additions = merge_additions(additions, partition_additions)
    return dataset.communicator.allreduce(additions, merge_additions)


def _merge_level_orders(
    levels: tuple[Level, ...], level_orders: list[tuple[Level, ...]]
) -> tuple[Level, ...] | None:
    """Return the order of ``levels`` that ``level_orders`` imply, or None unless it is unique."""
    # 1 and True are equal, but stored differently.
    canonical_levels = {level: level for level in levels}
    sorter: TopologicalSorter[Level] = TopologicalSorter(dict.fromkeys(levels, ()))
    for level_order in level_orders:
        for lower, higher in pairwise(filter(canonical_levels.__contains__, level_order)):
            sorter.add(higher, lower)
    try:
        sorter.prepare()
    except CycleError:
        return None
    ordered_levels = []
    while sorter.is_active():
        lowest_level, *tied_levels = sorter.get_ready()
        if tied_levels:
            return None
        ordered_levels.append(canonical_levels[lowest_level])
        sorter.done(lowest_level)
    return tuple(ordered_levels)


def _get_array_column(schema: Schema) -> ColumnSchema | None:
    """Return the schema that all numeric columns share, if the model was trained on an array."""
    if schema.feature_names is not None or schema.common_precision is None:
        return None
    return next((column for column in schema.columns if column.is_float), None)


def _extend_column(
    column: ColumnSchema, additions: _ColumnAdditions, array_column: ColumnSchema | None
) -> ColumnSchema:
    """A new numeric column becomes ``array_column``, if any, so that arrays keep one precision."""
    if additions.column.kind == "empty":
        return column
    if column.kind == "empty":
        return array_column if array_column and additions.column.is_float else additions.column
    levels = column.levels + additions.column.levels
    if column.kind == "ordinal":
        ordered_levels = _merge_level_orders(levels, [column.levels, *additions.level_orders])
        if ordered_levels is not None:
            return replace(column, levels=ordered_levels)
    return replace(column, kind="category", levels=levels)


def _check_feature_types(table: Table, schema: Schema) -> None:
    """Reject the feature type "c" for a column that ``schema`` has as numbers."""
    if not table.categorical_indices:
        return
    for feature_index, column_index in enumerate(get_column_indices(table, schema)):
        if schema.columns[feature_index].is_float and column_index in table.categorical_indices:
            raise ValueError(
                f"feature_types marks {_describe_feature(schema, feature_index)} as categorical, "
                "but it is numeric in xgb_model"
            )


def extend_schema(schema: Schema, dataset: Dataset) -> Schema:
    """Return a schema that encodes no training value of ``dataset`` as missing unless it is.

    A collective operation. An empty column gets the type of its new values. New unordered levels
    are appended. New ordered levels are inserted in their declared order; if that does not
    determine their positions, they are appended and the column becomes unordered. Beyond
    ``MAX_LEVELS`` levels, the rare new ones remain missing values.
    """
    _check_feature_types(dataset.table.copy_without_rows(), schema)
    if all(column.is_numeric for column in schema.columns):
        return schema
    missing = schema.missing if dataset.missing is None else dataset.missing
    input_schema = replace(schema, missing=missing)
    row_indices = _select_weighted_rows(dataset)
    additions = _find_dataset_additions(dataset, input_schema, row_indices)
    array_column = _get_array_column(schema)
    columns = tuple(
        _extend_column(column, additions[index], array_column)
        for index, column in enumerate(schema.columns)
    )
    extended_schema = replace(input_schema, columns=columns)
    columns = pool_rare_categories(extended_schema, dataset.table, row_indices, schema).columns
    return schema if columns == schema.columns else replace(schema, columns=columns)
