"""A uniform, column-wise interface to arrays, sparse matrices, data frames and mappings."""

from collections import Counter
from collections.abc import Sequence
from copy import copy as shallow_copy
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from gpuboost.collective.communicator import LOCAL_COMMUNICATOR
from gpuboost.data.adapters import columns
from gpuboost.data.adapters.columns import ColumnValues
from gpuboost.data.adapters.cudf_columns import read_cudf_series
from gpuboost.data.adapters.mappings import MappingTable, is_mapping_table
from gpuboost.data.schema import MAX_COLUMNS, MAX_ROWS, ColumnSchema
from gpuboost.data.sparse import to_canonical_csr
from gpuboost.data.strides import copy_array
from gpuboost.utils.cupy_import import get_cupy_view
from gpuboost.utils.device_arrays import (
    activate_array_device,
    get_array_device_id,
    is_cudf,
    to_host,
)


class Table:
    """A validated 2-D input that is read one column at a time.

    ``feature_names`` and ``feature_types`` are as in XGBoost: the type "c" marks a numeric column
    as categorical. With ``copy``, later changes to ``X`` do not affect the table.

    Attributes
    ----------
    data
        A Narwhals frame (if ``is_frame``), a CSR matrix, a ``MappingTable``, or a NumPy or CuPy
        array.
    source
        ``X``, or its copy. Tables with the same ``source`` object have the same rows.
    device_id
        The GPU that holds the data, or None for host memory.
    categorical_indices
        The indices of the columns whose feature type is "c".
    has_implicit_columns
        Whether a sparse table has any number of further columns without stored entries, like a
        LIBSVM file, which does not declare its width.
    promoted_dtypes
        If the table is a partition, the dtype that a column has in the concatenation of all
        partitions, by column index. It has only the columns whose own dtype is different.
    """

    communicator = LOCAL_COMMUNICATOR
    has_implicit_columns = False

    def __init__(
        self, X: Any, feature_names: Any = None, feature_types: Any = None, copy: bool = False
    ) -> None:
        source = X
        is_unnamed_series = False
        if type(X) is not np.ndarray and nw.dependencies.is_into_series(X):
            series = nw.from_native(X, series_only=True)
            is_unnamed_series = series.name in (None, "")
            X = (series.alias("values") if is_unnamed_series else series).to_frame().to_native()
        self.is_frame = type(X) is not np.ndarray and (
            nw.dependencies.is_into_dataframe(X) or isinstance(X, nw.DataFrame)
        )
        if hasattr(X, "ndim") and not self.is_frame and not is_dask(X):
            _check_size_limits(X.shape)  # before any conversion copies the data

        self.data: Any
        column_names = None
        if self.is_frame:
            column_names = X.column_names if hasattr(type(X), "column_names") else X.columns
            _validate_unique_names(column_names)
            self.data = nw.from_native(X, eager_only=True)
            if copy:
                self.data = self.data.clone()
            self._reset_series_cache()
        elif scipy.sparse.issparse(X):
            self.data = to_canonical_csr(X, copy)
        else:
            if is_mapping_table(X):
                self.data = MappingTable(X)
                column_names = self.data.column_names
            else:
                self.data = _to_2d_array(X)
            if copy:
                with activate_array_device(self.data):
                    self.data = copy_array(self.data)

        self.device_id = get_array_device_id(self.data.to_native() if self.is_frame else self.data)
        self.source = self.data if copy else source
        self.n_rows, self.n_columns = self.data.shape
        _check_size_limits(self.data.shape)

        if feature_names is None and not is_unnamed_series:
            feature_names = column_names
        _check_one_entry_per_column("feature_types", feature_types, self.n_columns)
        self.feature_names = _validate_feature_names(feature_names, self.n_columns)
        self.categorical_indices: set[int] = set()
        if feature_types is not None:
            self.categorical_indices = {
                index for index, feature_type in enumerate(feature_types) if feature_type == "c"
            }
        self.promoted_dtypes: dict[int, np.dtype] = {}

    def _reset_series_cache(self) -> None:
        self._frame_column_labels = self.data.columns
        self._series_by_index: dict[int, nw.Series] = {}

    @property
    def is_numeric_array(self) -> bool:
        """Whether ``data`` is a dense or sparse array with a boolean, integer or float dtype.

        An array with ``promoted_dtypes`` does not count, because it must be read by column.
        """
        return not self.is_frame and self.data.dtype.kind in "biuf" and not self.promoted_dtypes

    @property
    def column_keys(self) -> Sequence[str | int]:
        """The feature names, or the column indices if there are none."""
        return self.feature_names or range(self.n_columns)

    def to_device(self, device_name: str) -> "Table":
        """Return this table, or a host copy if it is on a GPU other than ``device_name``."""
        if self.device_id is None or device_name == f"cuda:{self.device_id}":
            return self
        host_table = shallow_copy(self)
        host_table.data = to_host(self.data)  # a frame's columns are copied when they are read
        host_table.device_id = None
        return host_table

    def copy_without_rows(self) -> "Table":
        """Return a table of zero rows with the same feature names and categorical indices."""
        empty_table = Table(np.empty((0, self.n_columns)), self.feature_names)
        empty_table.categorical_indices = self.categorical_indices
        return empty_table

    def copy_with_feature_names(self, feature_names: Any) -> "Table":
        """Return a table of the same data whose columns have these names, or none for None."""
        table = shallow_copy(self)
        table.feature_names = _validate_feature_names(feature_names, self.n_columns)
        table.has_implicit_columns = self.has_implicit_columns and feature_names is None
        return table

    def pad_columns(self, n_columns: int) -> "Table":
        """Return this table with at least ``n_columns`` columns, if it ``has_implicit_columns``."""
        if not self.has_implicit_columns or n_columns <= self.n_columns:
            return self
        csr_arrays = (self.data.data, self.data.indices, self.data.indptr)
        table = Table(scipy.sparse.csr_array(csr_arrays, (self.n_rows, n_columns)))
        table.categorical_indices = self.categorical_indices
        return table

    def pop_column(self, name: str) -> np.ndarray:
        """Remove the column ``name``, and return its values. The user's object is not modified."""
        names = list(self.feature_names or ())
        removed_index = names.index(name)
        values = np.asarray(self._get_column(removed_index))
        remaining_indices = [index for index in range(self.n_columns) if index != removed_index]
        self.data = self.data[:, remaining_indices]
        if self.is_frame:
            self._reset_series_cache()
        self.feature_names = tuple(names[index] for index in remaining_indices)
        self.n_columns -= 1
        self.categorical_indices = {
            new_index
            for new_index, old_index in enumerate(remaining_indices)
            if old_index in self.categorical_indices
        }
        return values

    def check_not_empty(self, n_rows: int) -> None:
        """Raise ``ValueError``, with scikit-learn's message, if there are no rows or columns."""
        if n_rows == 0 or self.n_columns == 0:
            empty_axis = "sample(s)" if n_rows == 0 else "feature(s)"
            raise ValueError(
                f"X has 0 {empty_axis} (shape={(n_rows, self.n_columns)}) "
                "while a minimum of 1 is required."
            )

    def describe_column(self, index: int) -> str:
        """Return the text that identifies a column in error messages."""
        identifier = self.feature_names[index] if self.feature_names else index
        return f"column {identifier!r} of X"

    @cached_property
    def _csc_matrix(self) -> Any:
        return self.data.tocsc()

    def _get_column(self, index: int, is_implicit_missing: bool = False) -> Any:
        """Return a column as a Narwhals series or a dense 1-D array, on its original device."""
        if self.is_frame:
            if index not in self._series_by_index:
                label = self._frame_column_labels[index]
                self._series_by_index[index] = self.data.get_column(label)
            return self._series_by_index[index]
        if not scipy.sparse.issparse(self.data):
            return self.data[:, index]
        sparse_column = self.pad_columns(index + 1)._csc_matrix[:, [index]]
        stored_values = columns.to_float_array(sparse_column.data)
        implicit_value = np.nan if is_implicit_missing else 0
        values = np.full(self.n_rows, implicit_value, stored_values.dtype)
        values[sparse_column.indices] = stored_values
        return values

    def _get_host_column(self, index: int, is_implicit_missing: bool = False) -> Any:
        """Return the result of ``_get_column`` in host memory."""
        values = to_host(self._get_column(index, is_implicit_missing))
        if isinstance(values, nw.Series) and is_cudf(values.to_native()):
            return nw.from_native(to_host(values.to_native()), series_only=True)
        return values

    def read_column(self, index: int, is_implicit_missing: bool = False) -> ColumnValues:
        """Read a column into host memory, with numbers as float32 or float64.

        The implicit entries of a sparse matrix are NaN if ``is_implicit_missing``, else 0.
        """
        column = self._get_host_column(index, is_implicit_missing)
        description = self.describe_column(index)
        if isinstance(column, nw.Series):
            values = columns.read_series(column, description)
        else:
            values = columns.read_array_column(column, description)
        if index in self.promoted_dtypes and isinstance(values, np.ndarray):
            return values.astype(columns.get_float_dtype(self.promoted_dtypes[index]), copy=False)
        return values

    def restore_large_integers(self, index: int, values: ColumnValues) -> ColumnValues:
        """Return all rows of a column as exact categories if ``values`` has rounded its integers.

        ``values`` is from ``read_column``. It is returned unchanged in every other case.
        """
        if not isinstance(values, np.ndarray) or not columns.is_beyond_exact_range(values).any():
            return values
        if scipy.sparse.issparse(self.data):
            return columns.restore_large_integers(
                values, self._csc_matrix[:, [index]].toarray()[:, 0]
            )
        column = self._get_host_column(index)
        if isinstance(column, nw.Series):
            column = np.fromiter(column.to_list(), object, self.n_rows)
        return columns.restore_large_integers(values, column)

    def read_raw_column(self, index: int) -> ColumnValues:
        """Read a frame's column like ``read_column``, but allow any dtype in ``RAW_DTYPES``.

        If the frame is on a GPU, numbers and category codes remain in device memory.
        """
        series = self._get_column(index)
        values: ColumnValues | None = None
        if not is_cudf(series.to_native()):
            values = columns.read_integer_series(series)
        elif self.device_id is not None:
            values = read_cudf_series(series.to_native(), is_text=series.dtype == nw.String)
        return self.read_column(index) if values is None else values

    def is_boolean_column(self, index: int) -> bool:
        """Return whether a column is boolean. For objects, the first non-missing value decides."""
        if self.is_numeric_array:
            return self.data.dtype.kind == "b"
        column = self._get_column(index)
        if isinstance(column, nw.Series):
            return column.dtype == nw.Boolean
        if column.dtype.kind not in "bO":
            return False
        valid_values = (value for value in column if not columns.is_missing(value))
        return isinstance(next(valid_values, None), bool | np.bool_)

    def get_numeric_column_schema(self, index: int) -> ColumnSchema:
        """Return the schema of a numeric column, which records its floating-point precision."""
        is_sparse = scipy.sparse.issparse(self.data)
        dtype = self.data.dtype if is_sparse else self._get_column(index).dtype
        return ColumnSchema(columns.get_float_precision(self.promoted_dtypes.get(index, dtype)))

    def get_column_dtype(self, index: int) -> np.dtype | None:
        """Return the NumPy dtype of a column that can hold numbers, and None for any other."""
        if self.is_numeric_array:
            return self.data.dtype
        return columns.get_numpy_dtype(self._get_column(index))

    def get_numeric_dtypes(self) -> set[tuple[str | int, np.dtype]]:
        """Return the key and the NumPy dtype of each column that can hold numbers."""
        if self.is_numeric_array:
            return {(key, self.data.dtype) for key in self.column_keys}
        return {
            (key, dtype)
            for index, key in enumerate(self.column_keys)
            if (dtype := self.get_column_dtype(index)) is not None
        }


def _check_size_limits(shape: tuple[int, ...]) -> None:
    for size, limit, unit in zip(shape, (MAX_ROWS, MAX_COLUMNS), ("rows", "columns"), strict=False):
        if size > limit:
            raise ValueError(f"X has {size} {unit}; the limit is {limit}")


def _check_one_entry_per_column(parameter_name: str, entries: Any, n_columns: int) -> None:
    if entries is not None and (isinstance(entries, str) or len(entries) != n_columns):
        raise ValueError(f"{parameter_name} must list all {n_columns} columns of X")


def _validate_unique_names(column_labels: Any) -> tuple[str, ...]:
    """Return ``column_labels`` as strings, or raise ``ValueError`` if two of those are equal."""
    names = tuple(map(str, column_labels))
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise ValueError(f"X has more than one column named {duplicates[0]!r}")
    return names


def _validate_feature_names(feature_names: Any, n_columns: int) -> tuple[str, ...] | None:
    _check_one_entry_per_column("feature_names", feature_names, n_columns)
    return None if feature_names is None else _validate_unique_names(feature_names)


def is_dask(X: Any) -> bool:
    """Return whether ``X`` is a Dask collection or a ``DaskDMatrix``, without importing Dask."""
    return hasattr(type(X), "__dask_graph__") or type(X).__name__ == "DaskDMatrix"


def _is_promotion_lossy(array: np.ndarray) -> bool:
    """Return whether NumPy may have changed numbers to strings or dates, or rounded integers."""
    if array.dtype == np.float64:
        return bool(columns.is_beyond_exact_range(array).any())
    return array.dtype.kind in "UMm"


def _to_2d_array(X: Any) -> np.ndarray:
    """Convert an array-like to a 2-D NumPy array, or to a CuPy view if it is on a GPU."""
    if is_dask(X):
        raise TypeError("X is a Dask collection: use gpuboost.distributed, or X.compute()")
    if hasattr(X, "collect"):
        raise TypeError("X is a lazy frame: pass X.collect()")
    X = columns.fill_masked_values(X)
    try:
        array = np.asarray(X) if get_array_device_id(X) is None else get_cupy_view(X)
    except ValueError as error:
        raise ValueError(f"X must have the same number of values in each row: {error}") from None
    if isinstance(X, list | tuple) and _is_promotion_lossy(array):
        rows = [list(row) for row in X] if array.ndim == 2 else X
        array = np.asarray(rows, dtype=object)
    if array.ndim != 2:
        raise ValueError(
            f"X must be a 2-D array or a data frame, not a {type(X).__name__} of shape "
            f"{array.shape}. Reshape your data to (rows, columns)."
        )
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: X has dtype {array.dtype}")
    if array.dtype.kind == "S":
        raise ValueError(f"X holds bytes (dtype {array.dtype}): decode them with X.astype(str)")
    return array
