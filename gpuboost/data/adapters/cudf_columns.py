"""Read a cuDF Series without copying its rows to the host."""

from typing import Any

import numpy as np

from gpuboost.data.adapters.columns import (
    CategoricalValues,
    ColumnValues,
    get_float_dtype,
    read_levels,
)
from gpuboost.data.raw_matrix import RAW_DTYPES


def read_cudf_series(series: Any, is_text: bool) -> ColumnValues | None:
    """Return numbers or category codes as CuPy arrays, or None if the host must read the dtype."""
    if isinstance(series.dtype, np.dtype) and series.dtype in RAW_DTYPES:
        if not series.null_count:
            return series.to_cupy(copy=False)
        return series.astype(get_float_dtype(series.dtype)).to_cupy(na_value=np.nan)
    if str(series.dtype) == "category":
        codes = series.cat.codes.astype("int32").fillna(-1).to_cupy(copy=False)
        levels = read_levels(series.cat.categories.to_pandas())
        return CategoricalValues(codes, levels, bool(series.cat.ordered))
    if is_text:
        codes, unique_values = series.factorize()
        return CategoricalValues(codes, read_levels(unique_values.to_pandas()))
    return None
