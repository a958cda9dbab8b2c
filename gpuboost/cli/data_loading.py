"""Load a labeled file for training or evaluation, according to its column roles."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.booster import Booster
from gpuboost.cli.io.base_source import DataSource, split_name_list
from gpuboost.cli.io.reader import ColumnType, TypedReader
from gpuboost.cli.io.sources import open_source
from gpuboost.cli.io.value_parsers import TrainingFormats
from gpuboost.cli.labeled_data import LabeledData
from gpuboost.cli.messages import format_count, format_list, print_diagnostic
from gpuboost.cli.model_metadata import (
    get_feature_types,
    get_training_formats,
    open_source_for_model,
)
from gpuboost.cli.options import ColumnRoles, FileOptions, Task
from gpuboost.cli.splitting import encode_group_column, rank_times, select_repeating_id
from gpuboost.data.schema import MAX_LEVELS

# A text column is treated as an identifier if, within its first `_IDENTIFIER_SAMPLE_ROW_COUNT`
# rows, it has at least `_MIN_IDENTIFIER_VALUE_COUNT` values and all of them are distinct.
_IDENTIFIER_SAMPLE_ROW_COUNT = 4 * MAX_LEVELS
_MIN_IDENTIFIER_VALUE_COUNT = 100

# Maps the NumPy dtype kind of a model's class labels to a `ColumnType.kind`; the default is
# "number".
_TARGET_KIND_BY_DTYPE_KIND = {"O": "text", "U": "text", "M": "datetime"}


def _get_label_info_types(
    column_roles: ColumnRoles, target_type: ColumnType
) -> dict[str, ColumnType]:
    """Return the types of the target, weight and query columns, omitting those that are unset."""
    column_types: dict[str, ColumnType] = {}
    for name, column_type in (
        (column_roles.target, target_type),
        (column_roles.weight, ColumnType("number")),
        (column_roles.query, ColumnType("text")),
    ):
        if not name:
            continue
        if name in column_types:
            raise ValueError("--target, --weight and --query must be different columns")
        column_types[name] = column_type
    return column_types


def _read_labeled_data(
    reader: TypedReader, feature_names: list[str], column_roles: ColumnRoles
) -> tuple[LabeledData, pa.Table]:
    """Read all rows. A missing target, weight, query ID, group or time raises ``ValueError``.

    With ``column_roles.drop_unlabeled``, rows with a missing target are excluded instead, unless
    no row would remain. The second result has the columns other than features, and the times.
    """
    path = reader.source.path
    table = reader.read_table()
    label_table = table.drop_columns([name for name in feature_names if name != column_roles.time])
    row_mask = None
    for name in (
        column_roles.target,
        column_roles.weight,
        column_roles.query,
        column_roles.group,
        column_roles.time,
    ):
        if not name:
            continue
        is_missing = label_table[name].is_null(nan_is_null=True)
        n_missing = pc.sum(is_missing).as_py()
        if not n_missing:
            continue
        message = f"{path}: column {name!r} is missing in {format_count(n_missing, 'row')}"
        is_target = name == column_roles.target
        if not is_target or not column_roles.drop_unlabeled or n_missing == len(label_table):
            first_row_number = pc.index(is_missing, True).as_py() + 1
            hint = ": --drop-unlabelled excludes these rows" if is_target else ""
            raise ValueError(f"{message}, first in row {first_row_number}{hint}")
        print_diagnostic(f"{message}; these rows are excluded from training and evaluation")
        row_mask = pc.invert(is_missing).to_numpy()
        label_table = label_table.filter(row_mask)

    def get_column(name: str | None) -> np.ndarray | None:
        return label_table[name].to_numpy() if name else None

    data = LabeledData(
        X=table.select(feature_names),
        y=np.asarray(get_column(column_roles.target)),
        weights=get_column(column_roles.weight),
        query_ids=get_column(column_roles.query),
        row_mask=row_mask,
    )
    return data, label_table


def _add_split_columns(
    data: LabeledData, label_table: pa.Table, column_roles: ColumnRoles
) -> tuple[LabeledData, ColumnRoles]:
    """Add the groups and times. Without another option for the splits, an ID may be the group."""
    if not (column_roles.group or column_roles.time or column_roles.query):
        group_column = select_repeating_id(label_table, column_roles.ids or [])
        column_roles = replace(column_roles, group=group_column)
    if column_roles.group:
        data = replace(data, group_ids=encode_group_column(label_table[column_roles.group]))
    if column_roles.time:
        unit_ids = data.query_ids if data.group_ids is None else data.group_ids
        times = rank_times(label_table[column_roles.time], column_roles.time, unit_ids)
        data = replace(data, times=times)
    return data, column_roles


def _parse_declared_types(source: DataSource, column_roles: ColumnRoles) -> dict[str, ColumnType]:
    """Return the column types that ``--categorical``, ``--numeric`` and ``--ordered`` declare."""
    declarations = []
    for name in source.resolve_column_names(column_roles.categorical):
        declarations.append((name, ColumnType("text")))
    for name in source.resolve_column_names(column_roles.numeric):
        declarations.append((name, ColumnType("number")))
    for option_value in column_roles.ordered or ():
        name, _, level_list = option_value.partition("=")
        levels = tuple(split_name_list(level_list))
        if len(levels) < 2 or len(set(levels)) < len(levels):
            raise ValueError(
                "--ordered must have the form COLUMN=LOW,...,HIGH with no repeated level; "
                f"got {option_value!r}"
            )
        source.check_columns_exist([name])
        declarations.append((name, ColumnType("ordered", levels)))

    declared_types: dict[str, ColumnType] = {}
    for name, column_type in declarations:
        if name in declared_types and declared_types[name] != column_type:
            raise ValueError(f"Column {name!r} is declared with two different types")
        declared_types[name] = column_type
    return declared_types


def _is_identifier_column(column: pa.ChunkedArray) -> bool:
    sample = column[:_IDENTIFIER_SAMPLE_ROW_COUNT]
    n_values = len(sample) - sample.null_count
    if sample.type != pa.string() or n_values < _MIN_IDENTIFIER_VALUE_COUNT:
        return False
    return pc.count_distinct(sample).as_py() == n_values


def _warn_excluded_columns(names: list[str], reason: str) -> None:
    if names:
        print_diagnostic(
            f"excluded {format_list(names)}: {reason}. "
            "Pass --numeric or --categorical to keep a column."
        )


def load_training_data(
    path: Path, file_options: FileOptions, column_roles: ColumnRoles
) -> tuple[LabeledData, ColumnRoles, TrainingFormats]:
    """Read a training file, inferring the type of each column that has no declared type.

    Unnamed columns and identifier columns are excluded with a warning, unless their type is
    declared. Returns the data, ``column_roles`` with ``ids`` expanded to one name per column and
    with the ``group`` that is used, and the text formats of the file.
    """
    with open_source(path, file_options, [column_roles.target]) as source:
        source.check_columns_exist([column_roles.target])
        declared_types = _parse_declared_types(source, column_roles)
        id_columns = source.resolve_column_names(column_roles.ids)

        has_numeric_target = column_roles.task in (Task.REGRESSION, Task.RANKING)
        default_target_type = ColumnType("number" if has_numeric_target else "any")
        target_type = declared_types.get(column_roles.target, default_target_type)
        label_info_types = _get_label_info_types(column_roles, target_type)

        dropped_columns = source.resolve_column_names(column_roles.drop)
        group_columns = [column_roles.group] if column_roles.group else []
        time_columns = [column_roles.time] if column_roles.time else []
        source.check_columns_exist([*group_columns, *time_columns])
        excluded_columns = {*label_info_types, *id_columns, *dropped_columns, *group_columns}
        unnamed_columns = [
            name
            for name in source.unnamed_columns
            if name not in excluded_columns and name not in declared_types
        ]
        excluded_columns.update(unnamed_columns)
        feature_types = {
            name: declared_types.get(name, ColumnType("any"))
            for name in source.column_names
            if name not in excluded_columns
        }
        id_type = ColumnType("text" if source.delimiter else "any")  # Parquet keeps its types
        split_types = dict.fromkeys([*id_columns, *group_columns], id_type)
        split_types |= {name: declared_types.get(name, ColumnType("any")) for name in time_columns}
        reader = TypedReader(source, feature_types | split_types | label_info_types)
        data, label_table = _read_labeled_data(reader, list(feature_types), column_roles)

    identifier_columns = [
        name
        for name in feature_types
        if name not in declared_types and _is_identifier_column(data.X[name])
    ]
    _warn_excluded_columns(unnamed_columns, "the column has no name")
    _warn_excluded_columns(identifier_columns, "all of the column's text values are distinct")
    if len(identifier_columns) == len(feature_types):
        raise ValueError(f"{path} has no feature columns; if that is unexpected, see --delimiter")
    data = replace(data, X=data.X.drop_columns(identifier_columns))
    data, column_roles = _add_split_columns(
        data, label_table, replace(column_roles, ids=id_columns)
    )
    return data, column_roles, reader.get_formats()


def load_evaluation_data(
    booster: Booster, path: Path, file_options: FileOptions, column_roles: ColumnRoles
) -> LabeledData:
    """Read a labeled file with the column types of ``booster``.

    If ``column_roles.weight`` is unset, the weight column of training is used if the file has it.
    """
    class_labels = booster.model.class_labels
    if class_labels is None:
        target_kind = "number"
    else:
        target_kind = _TARGET_KIND_BY_DTYPE_KIND.get(class_labels.dtype.kind, "number")
    with open_source_for_model(booster, path, file_options) as source:
        if not column_roles.weight and booster.attr("weight") in source.column_names:
            column_roles = replace(column_roles, weight=booster.attr("weight"))
        label_info_types = _get_label_info_types(column_roles, ColumnType(target_kind))
        feature_types = get_feature_types(booster.model, source, list(label_info_types))
        reader = TypedReader(
            source, feature_types | label_info_types, get_training_formats(booster)
        )
        data, _ = _read_labeled_data(reader, list(feature_types), column_roles)
        reader.warn_unseen_categories()
    return data
