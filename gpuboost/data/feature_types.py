"""XGBoost's feature types: validate the declared ones, and infer them from a table's dtypes."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuboost.data.adapters.columns import CategoricalValues
from gpuboost.data.adapters.table import Table
from gpuboost.data.categories import Categories
from gpuboost.data.encoding import get_column_indices
from gpuboost.parameters.validation import validate_choice

_FEATURE_TYPES = ("c", "q", "float", "int", "i")  # all but "c" are numeric; "i" is an indicator


def validate_feature_types(feature_types: Any, n_columns: int) -> list[str] | None:
    """Return ``feature_types`` as a list with one of XGBoost's types per column, or None."""
    if feature_types is None:
        return None
    if isinstance(feature_types, str) or len(feature_types) != n_columns:
        raise ValueError(f"feature_types must list all {n_columns} columns of X")
    return [validate_choice("feature_types", name, *_FEATURE_TYPES) for name in feature_types]


def check_numeric_feature_types(frame_table: Table, feature_types: list[str]) -> None:
    """Reject a numeric type for a column of text or of unordered categories."""
    frame = frame_table.data
    for index, (label, dtype) in enumerate(frame.schema.items()):
        if feature_types[index] == "c" or dtype not in (nw.String, nw.Categorical):
            continue
        if frame.get_column(label).null_count() < len(frame):  # an empty column has no type
            raise ValueError(
                f"feature_types has {feature_types[index]!r} for "
                f'{frame_table.describe_column(index)}, which is categorical: use "c"'
            )


def find_categorical_indices(table: Table, categories: Categories) -> set[int]:
    """Return the indices in ``table`` of the columns that are categorical in ``categories``."""
    schema = categories._schema
    column_indices = get_column_indices(table, schema)
    return {
        index for index, column in zip(column_indices, schema.columns, strict=True) if column.levels
    }


def _infer_feature_type(table: Table, index: int) -> str:
    if index in table.categorical_indices:
        return "c"
    dtype = table.get_column_dtype(index)
    if dtype is None or dtype == np.float64:  # which may stand for objects
        return "c" if isinstance(table.read_column(index), CategoricalValues) else "float"
    return {"b": "i", "f": "float"}.get(dtype.kind, "int")


def infer_feature_types(table: Table) -> list[str] | None:
    """Return the type of each column, or None for an array of numbers without categories."""
    if table.is_numeric_array and not table.categorical_indices:
        return None
    return [_infer_feature_type(table, index) for index in range(table.n_columns)]
