"""The columns of an XGBoost model, and the ``cats`` block that stores their category names."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np

from gpuboost.data.schema import MAX_COLUMNS, MAX_LEVELS, ColumnSchema
from gpuboost.model.forest import Forest
from gpuboost.serialization.validation import check_condition
from gpuboost.serialization.xgboost.json_dialect import read_json_array
from gpuboost.utils.arrays import compute_segment_offsets

# XGBoost's type IDs for integer categories.
_INT64_TYPE_ID = 15
_UNSIGNED_DTYPES_BY_TYPE_ID = {10: np.uint8, 12: np.uint16, 14: np.uint32}

# Limits for categorical columns whose categories the file does not name.
_MIN_CODES_PER_COLUMN = 255
_FULL_RANGE_CODE_BUDGET = 2**22  # divided among the columns that need the full range of codes
_MAX_TOTAL_CODES = 2**24


def _read_levels(encoding: dict[str, Any], version: list[int]) -> tuple:
    """Return the categories in one entry of ``cats["enc"]``, or () if absent or unreliable."""
    if "type" in encoding:
        values = read_json_array(encoding["values"], np.int64, "a list of categories")
        dtype = _UNSIGNED_DTYPES_BY_TYPE_ID.get(encoding["type"], np.int64)
        return tuple(values.astype(dtype).tolist())
    key = "utf8_bytes" if "utf8_bytes" in encoding else "values"
    name_bytes = read_json_array(encoding[key], np.uint8, "a list of categories").tobytes()
    if key == "values" and version < [3, 4] and not name_bytes.isascii():
        # These releases count characters instead of bytes, which corrupts and truncates the names.
        return ()
    offsets = read_json_array(encoding["offsets"], np.int64, "offsets")
    check_condition(
        np.diff([0, *offsets, len(name_bytes)]) >= 0,
        "the offsets of the category names are out of order or out of range",
    )
    return tuple(name_bytes[begin:end].decode() for begin, end in pairwise(offsets.tolist()))


def _build_unnamed_category_columns(
    features: list[int], n_columns: int, forest: Forest
) -> dict[int, ColumnSchema]:
    """Return a column with the levels 0, 1, ... for each of ``features``, by feature index.

    The file does not store the number of codes. gpuboost treats an unknown code as missing, while
    XGBoost treats it as outside the split's category set. The results differ if a split sends
    missing values to the same child as its set, so such a column needs the full range of codes.
    """
    code_counts = np.full(n_columns, _MIN_CODES_PER_COLUMN)
    np.maximum.at(code_counts, forest.feature.repeat(forest.n_categories), forest.categories + 1)
    is_categorical_split = (forest.left >= 0) & np.isnan(forest.threshold)
    missing_left_features = forest.feature[is_categorical_split & forest.missing_left]
    full_range_features = np.intersect1d(missing_left_features, features).astype(int)
    full_range_count = min(MAX_LEVELS, _FULL_RANGE_CODE_BUDGET // max(len(full_range_features), 1))
    code_counts[full_range_features] = np.maximum(
        code_counts[full_range_features], full_range_count
    )
    check_condition(
        code_counts[features].sum() <= _MAX_TOTAL_CODES,
        f"its columns have more than {_MAX_TOTAL_CODES} categories in total",
    )
    columns_by_count = {
        count: ColumnSchema("category", tuple(range(count)), has_unnamed_levels=True)
        for count in set(code_counts[features])
    }
    return {index: columns_by_count[code_counts[index]] for index in features}


def read_xgboost_columns(
    learner: dict[str, Any],
    cats: dict[str, Any],
    version: list[int],
    n_columns: int,
    forest: Forest,
) -> tuple[ColumnSchema, ...]:
    """Return the schema of each column: categorical or float32.

    ``learner`` and ``cats`` are the file's objects of those names, and ``version`` is the XGBoost
    release that wrote it.
    """
    check_condition(
        0 < n_columns <= MAX_COLUMNS,
        f"it declares {n_columns} columns; expected 1 to {MAX_COLUMNS}",
    )
    check_condition(forest.feature < n_columns, "a feature index is out of range")
    feature_names = learner.get("feature_names")
    feature_types = learner.get("feature_types")
    encodings = cats.get("enc")
    for values in (feature_names, feature_types, encodings):
        check_condition(
            not values or (isinstance(values, list) and len(values) == n_columns),
            f"feature_names, feature_types or cats does not match its {n_columns} columns",
        )

    categorical_columns = {}
    for index, encoding in enumerate(encodings or ()):
        levels = _read_levels(encoding, version)
        if levels:
            categorical_columns[index] = ColumnSchema("category", levels)

    categorical_features = {index for index, kind in enumerate(feature_types or ()) if kind == "c"}
    is_categorical_split = (forest.left >= 0) & np.isnan(forest.threshold)
    categorical_features.update(np.unique(forest.feature[is_categorical_split]).tolist())
    unnamed_features = sorted(categorical_features - categorical_columns.keys())
    if unnamed_features:
        categorical_columns |= _build_unnamed_category_columns(unnamed_features, n_columns, forest)
        if feature_names:
            column_names = [feature_names[index] for index in unnamed_features]
            warnings.warn(
                f"This XGBoost file does not name the categories of {column_names}. Pass these "
                "columns as the category codes used in training (pandas' .cat.codes)",
                stacklevel=6,
            )

    columns = [ColumnSchema("float32")] * n_columns
    for index, column in categorical_columns.items():
        columns[index] = column
    return tuple(columns)


def _write_levels(levels: tuple) -> dict[str, Any]:
    """Return the entry of ``cats["enc"]`` for one column."""
    if levels and not isinstance(levels[0], str):
        return {"type": _INT64_TYPE_ID, "values": np.array(levels, np.int64)}
    names = [level.encode() for level in levels]
    if names:
        offsets = compute_segment_offsets(np.array([len(name) for name in names]))
    else:
        offsets = np.zeros(0)
    name_bytes = np.frombuffer(b"".join(names), np.uint8)
    # XGBoost 3.5 reads "utf8_bytes", and earlier releases read "values".
    return {
        "offsets": offsets.astype(np.int32),
        "utf8_bytes": name_bytes,
        "values": name_bytes.view(np.int8),
    }


def write_xgboost_categories(column_levels: list[tuple]) -> dict[str, Any]:
    """Return the ``cats`` block.

    ``column_levels`` has each column's categories, all strings or all integers, in code order.
    """
    sorted_codes = []
    for levels in column_levels:
        sorted_codes += sorted(range(len(levels)), key=levels.__getitem__)
    level_counts = np.array([len(levels) for levels in column_levels])
    return {
        "enc": [_write_levels(levels) for levels in column_levels],
        "feature_segments": compute_segment_offsets(level_counts).astype(np.int32),
        "sorted_idx": np.array(sorted_codes, np.int32),
    }
