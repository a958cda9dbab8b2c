"""Store and retrieve the model metadata that determines how an input file is read."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.booster import Booster
from gpuboost.cli.io.base_source import DataSource
from gpuboost.cli.io.reader import ColumnType
from gpuboost.cli.io.sources import open_source
from gpuboost.cli.io.value_parsers import (
    LENIENT_PATTERNS,
    TrainingFormats,
    get_candidate_parsers,
    match_full_pattern,
    nullify_missing_sentinels,
)
from gpuboost.cli.options import ColumnRoles, FileOptions
from gpuboost.data.encoding import index_column_names
from gpuboost.data.schema import ColumnSchema
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES


def load_booster(path: Path, device: str = "auto", n_jobs: int | None = None) -> Booster:
    return Booster({"device": device, "n_jobs": n_jobs})._read_model(path)


def store_training_options(
    booster: Booster, column_roles: ColumnRoles, file_options: FileOptions, formats: TrainingFormats
) -> None:
    """Store the options that later commands reuse as attributes. ``ids`` and ``na`` are JSON."""
    booster.set_attr(
        target=column_roles.target,
        weight=column_roles.weight,
        query=column_roles.query,
        ids=json.dumps(column_roles.ids) if column_roles.ids else None,
        na=json.dumps(file_options.na) if file_options.na else None,
        **asdict(formats),
    )


def get_training_formats(booster: Booster) -> TrainingFormats:
    """Return the text formats that ``store_training_options`` stored."""
    return TrainingFormats(*(booster.attr(field.name) for field in fields(TrainingFormats)))


def get_list_attribute(booster: Booster, name: str) -> list[str]:
    """Return the JSON list stored in attribute ``name``.

    Returns an empty list if the attribute is unset or is not a JSON list, since a user may have
    set an unrelated attribute with the same name.
    """
    try:
        values = json.loads(booster.attr(name) or "[]")
    except ValueError:
        return []
    if not isinstance(values, list):
        return []
    return [str(value) for value in values]


def resolve_column_roles(
    booster: Booster,
    *,
    target: str | None = None,
    weight: str | None = None,
    query: str | None = None,
    drop_unlabeled: bool,
) -> ColumnRoles:
    """Return the roles for evaluation. ``target`` and ``query`` default to those of training."""
    target = target or booster.attr("target")
    if not target:
        raise ValueError("The model does not store the name of its target column: pass --target")
    query = query or booster.attr("query")
    if OBJECTIVES[booster.model.params.objective].is_ranking and not query:
        raise ValueError(
            "The ranking model does not store the name of its query column: pass --query"
        )
    return ColumnRoles(target, weight=weight, query=query, drop_unlabeled=drop_unlabeled)


def _get_column_type(column: ColumnSchema) -> ColumnType:
    if column.is_temporal:
        return ColumnType(column.kind)
    if column.kind == "empty":
        return ColumnType("text")
    if column.levels and all(isinstance(level, str) for level in column.levels):
        return ColumnType("category", tuple(map(str, column.levels)))
    return ColumnType("number")


def _is_data_row(
    header_names: Sequence[str], columns: Sequence[ColumnSchema], file_options: FileOptions
) -> bool:
    """Return whether ``header_names`` are values of ``columns`` rather than their names.

    They are values if each one in a non-text column is a number, a boolean, a date, a duration or
    missing. If there are only text columns, one known category is sufficient.
    """
    strings = pa.array(header_names, pa.string())
    is_missing = pc.or_(
        nullify_missing_sentinels(strings).is_null(),
        pc.is_in(strings, pa.array(file_options.na or (), pa.string())),
    )
    is_value = pc.or_(is_missing, match_full_pattern(strings, "|".join(LENIENT_PATTERNS.values())))
    for parser in get_candidate_parsers(None, file_options.date_format):
        is_value = pc.or_(is_value, parser.parse(strings).is_valid())
    if len(header_names) == len(columns):
        is_text_column = [_get_column_type(column).kind == "category" for column in columns]
        if not all(is_text_column):
            is_value = pc.or_(is_value, pa.array(is_text_column))
        elif any(name in column.levels for name, column in zip(header_names, columns, strict=True)):
            return True
    return is_value.false_count == 0


def get_feature_types(
    model: Model, source: DataSource, non_feature_columns: Sequence[str]
) -> dict[str, ColumnType]:
    """Map the name of each feature column in ``source`` to the type that ``model`` requires.

    If the model has no feature names, its features match by position the named columns of
    ``source`` that are not in ``non_feature_columns``.
    """
    columns = model.schema.columns
    feature_names = model.schema.feature_names
    if feature_names is None:
        excluded_columns = {*non_feature_columns, *source.unnamed_columns}
        feature_names = tuple(name for name in source.column_names if name not in excluded_columns)
        has_header_row = source.delimiter is not None and source.file_options.has_header_row
        if has_header_row and _is_data_row(feature_names, columns, source.file_options):
            raise ValueError(
                f"{source.path} appears to have no header: pass --no-header, "
                "and also --skip 1 if the first line is not data"
            )
        if len(feature_names) != len(columns):
            raise ValueError(
                f"The model has {len(columns)} unnamed columns, which are matched by position, "
                f"but {source.path} has {len(feature_names)}"
            )
    else:
        indices = index_column_names(source.column_names, feature_names)
        feature_names = tuple(
            source.column_names[indices[name]] if name in indices else name
            for name in feature_names
        )
    return {
        name: _get_column_type(column) for name, column in zip(feature_names, columns, strict=True)
    }


@contextmanager
def open_source_for_model(
    booster: Booster, path: Path, file_options: FileOptions
) -> Iterator[DataSource]:
    """Open ``path``, adding the ``--na`` values of training to those of ``file_options``."""
    na_values = [*get_list_attribute(booster, "na"), *(file_options.na or ())]
    file_options = replace(file_options, na=na_values)
    with open_source(path, file_options, booster.feature_names or ()) as source:
        yield source
