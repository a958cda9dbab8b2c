"""Tables made of Python mappings: a single row, a list of rows, or a mapping of columns."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuboost.data.adapters.columns import fill_masked_values
from gpuboost.utils.device_arrays import to_host


def is_mapping_table(X: Any) -> bool:
    """Return whether ``X`` is a mapping, or a list or tuple whose first item is a mapping."""
    if isinstance(X, list | tuple) and X:
        return isinstance(X[0], Mapping)
    return isinstance(X, Mapping)


def _is_column(values: Any) -> bool:
    """Return whether ``values`` is array-like, as opposed to a scalar."""
    if hasattr(values, "shape"):
        return len(values.shape) > 0
    return hasattr(values, "__array__") or isinstance(values, list | tuple | range)


def _to_column(values: Any) -> Any:
    """Convert to a NumPy array, or a series to Narwhals, which preserves categories and order."""
    if isinstance(values, list | tuple):
        return np.fromiter(values, object, len(values))
    if type(values).__module__.startswith("pyarrow") and not hasattr(values, "chunks"):
        values = nw.dependencies.get_pyarrow().chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return series
    return np.asarray(fill_masked_values(to_host(values)))


def _copy_column(column: Any) -> Any:
    if isinstance(column, nw.Series):
        return column.to_frame().clone()[:, 0]
    return column.copy()


class MappingTable:
    """A mapping or a list of mappings, with the part of the 2-D array interface that Table uses.

    A key that is not in a row is a missing value in that row. A mapping with at least one scalar
    value is a single row, and ``scalar_key`` is the key of its first scalar.
    """

    dtype = np.dtype(object)

    def __init__(self, X: Any) -> None:
        self.scalar_key = None
        if isinstance(X, Mapping):
            scalar_keys = (name for name, value in X.items() if not _is_column(value))
            self.scalar_key = next(scalar_keys, None)
            if self.scalar_key is None:
                values_by_name = dict(X)
            else:  # fields that the model does not use may have any type, including lists
                values_by_name = {name: [value] for name, value in X.items()}
        elif all(isinstance(row, Mapping) for row in X):
            names = dict.fromkeys(name for row in X for name in row)
            values_by_name = {name: [row.get(name) for row in X] for name in names}
        else:
            raise TypeError("X mixes dict rows with rows of other types")
        self.column_names = list(values_by_name)
        self.columns = [_to_column(values) for values in values_by_name.values()]
        for name, column in zip(self.column_names, self.columns, strict=True):
            if column.shape != self.columns[0].shape[:1]:
                raise ValueError(
                    f"column {name!r} of X has shape {column.shape}, "
                    f"but {self.column_names[0]!r} has {len(self.columns[0])} values"
                )

    @property
    def shape(self) -> tuple[int, int]:
        n_rows = len(self.columns[0]) if self.columns else 0
        return n_rows, len(self.columns)

    def copy(self, order: str) -> "MappingTable":
        """Copy every column. ``order`` matches ``np.ndarray.copy``, and is ignored."""
        copies = map(_copy_column, self.columns)
        return MappingTable(dict(zip(self.column_names, copies, strict=True)))

    def __getitem__(self, key: tuple[slice, Any]) -> Any:
        """Return a column for ``[:, index]`` or a table for ``[:, indices]``, with all rows."""
        column_key = key[1]
        if isinstance(column_key, list):
            return MappingTable(
                {self.column_names[index]: self.columns[index] for index in column_key}
            )
        column = self.columns[column_key]
        if self.scalar_key is not None and _is_column(column[0]):
            raise ValueError(
                f"X has a list for {self.column_names[column_key]!r} but a scalar for "
                f"{self.scalar_key!r}. Pass a list for every column, or one row of scalars."
            )
        return column
