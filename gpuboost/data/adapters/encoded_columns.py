"""A table of mixed column types that is stored as one float matrix, with no frame library."""

import numpy as np

from gpuboost.data.adapters.columns import CategoricalValues, ColumnValues, to_float_array
from gpuboost.data.adapters.table import Table
from gpuboost.data.schema import ColumnSchema
from gpuboost.data.temporal import TemporalValues


class EncodedColumnsTable(Table):
    """``matrix`` holds the numbers, the seconds or the level indices that ``columns`` describe.

    ``dtypes`` has the result of ``get_column_dtype`` for each column of the original table.
    """

    def __init__(
        self, matrix: np.ndarray, columns: list[ColumnSchema], dtypes: list[np.dtype | None]
    ) -> None:
        super().__init__(matrix)
        if matrix.dtype.kind != "f" or self.n_columns != len(columns):
            raise ValueError(f"the matrix must have {len(columns)} columns of floats")
        for values, column in zip(matrix.T, columns, strict=True):
            is_invalid_code = (values < 0) | (values >= len(column.levels))
            if not column.is_numeric and is_invalid_code.any():
                raise ValueError(f"a category code is not in [0, {len(column.levels)})")
        self._columns = columns
        self._dtypes = dtypes

    @property
    def is_numeric_array(self) -> bool:
        return False

    def read_column(self, index: int, is_implicit_missing: bool = False) -> ColumnValues:
        column = self._columns[index]
        values = self.data[:, index]
        if column.is_temporal:
            return TemporalValues(values.astype(np.float64), column.kind)
        if column.is_float:
            return to_float_array(values.astype(column.kind, copy=False))
        codes = np.nan_to_num(values, nan=-1).astype(np.intp)
        return CategoricalValues(codes, list(column.levels), column.kind == "ordinal")

    def get_numeric_column_schema(self, index: int) -> ColumnSchema:
        return self._columns[index]

    def get_column_dtype(self, index: int) -> np.dtype | None:
        return self._dtypes[index]

    def is_boolean_column(self, index: int) -> bool:
        return self._dtypes[index] == np.bool_
