"""The column types that a model stores, so that it encodes new data like its training data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from gpuboost.data.adapters.columns import MAX_EXACT_INTEGER, Level
from gpuboost.data.temporal import TEMPORAL_KIND_DESCRIPTIONS
from gpuboost.parameters.model_params import MAX_BINS

MAX_LEVELS = MAX_BINS - 1
MAX_COLUMNS = 2**24
MAX_ROWS = 2**31 - 2**16  # row indices are int32, and a GPU block may index past the last row

ColumnKind = Literal[
    # Numbers, which are rounded to their training precision.
    "float16",
    "float32",
    "float64",
    # Unordered categories.
    "category",
    # Ordered categories, which are split like numbers.
    "ordinal",
    # Only missing values in training. No tree uses the column, so it may have any type later.
    "empty",
    # Seconds: see `data.temporal`.
    "datetime",
    "datetime_utc",
    "duration",
]


@dataclass(frozen=True)
class ColumnSchema:
    """The type of one feature, and its levels if it is categorical."""

    kind: ColumnKind
    levels: tuple[Level, ...] = ()  # a category's code is its index in this tuple
    # Whether the levels are the codes of categories whose names an XGBoost file did not store.
    has_unnamed_levels: bool = False

    @property
    def is_float(self) -> bool:
        return self.kind.startswith("float")

    @property
    def is_temporal(self) -> bool:
        return self.kind in TEMPORAL_KIND_DESCRIPTIONS

    @property
    def is_numeric(self) -> bool:
        """Whether the column is split at a threshold and has no levels."""
        return self.is_float or self.is_temporal

    @cached_property
    def has_large_levels(self) -> bool:
        """Whether a level is in the range in which float64 merges neighboring integers."""
        return any(
            not isinstance(level, str) and abs(level) >= MAX_EXACT_INTEGER for level in self.levels
        )

    @cached_property
    def level_to_code(self) -> dict[Level, int]:
        return {level: code for code, level in enumerate(self.levels)}


@dataclass(frozen=True)
class Schema:
    """The features of a training table, and its representation of missing values."""

    columns: tuple[ColumnSchema, ...]
    feature_names: tuple[str, ...] | None  # None if the model was trained on an array
    missing: float | None  # the missing-value sentinel; NaN is always missing too
    # Whether the implicit entries of a sparse table are missing, as in XGBoost's models, or zero.
    is_implicit_missing: bool = False

    @property
    def display_names(self) -> list[str]:
        """The feature names, or "f0", "f1" and so on if there are none."""
        return list(self.feature_names or (f"f{index}" for index in range(len(self.columns))))

    @cached_property
    def column_kinds(self) -> np.ndarray:
        """The ``ColumnKind`` of each column, as an array of strings."""
        return np.array([column.kind for column in self.columns])

    @cached_property
    def unordered_columns(self) -> dict[int, ColumnSchema]:
        """The unordered categorical columns, by column index."""
        return {
            column_index: column
            for column_index, column in enumerate(self.columns)
            if column.kind == "category"
        }

    @cached_property
    def numeric_code_cache(self) -> dict[tuple, bool]:
        """The cache of ``encoding.has_numeric_codes``, which iterates over every level."""
        return {}

    @cached_property
    def common_precision(self) -> str | None:
        """The float kind of all columns except the unordered and the empty ones, else None."""
        kinds = set(self.column_kinds.tolist()) - {"category", "empty"}
        if not kinds:
            return "float64"
        if len(kinds) > 1:
            return None
        kind = kinds.pop()
        return kind if kind.startswith("float") else None
