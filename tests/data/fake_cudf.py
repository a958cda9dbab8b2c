"""A pandas-backed mock of the cuDF API that gpuboost and Narwhals use.

Rows are copied to the host only by ``Series.to_pandas``, which adds to ``counts["host rows"]``.
"""

import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd

__version__ = "26.10.0"
counts = Counter()


class Index:
    """A mock of ``cudf.Index``."""

    def __init__(self, index):
        self._index = index

    def to_pandas(self):
        return self._index


class Series:
    """A mock of ``cudf.Series``. As in cuDF, a nullable integer column has a NumPy dtype."""

    ndim = 1

    def __init__(self, values):
        self._series = pd.Series(values)
        self.name = self._series.name
        self.shape = self._series.shape
        self.dtype = getattr(self._series.dtype, "numpy_dtype", self._series.dtype)
        self.null_count = int(self._series.isna().sum())

    def __len__(self):
        return len(self._series)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")

    @property
    def cat(self):
        codes = self._series.cat.codes
        return SimpleNamespace(
            codes=Series(codes.where(self._series.notna()).astype("UInt16")),
            categories=Index(self._series.cat.categories),
            ordered=self._series.cat.ordered,
        )

    def astype(self, dtype):
        return Series(self._series.astype("Int32" if dtype == "int32" else dtype))

    def fillna(self, value):
        return Series(self._series.fillna(value))

    def factorize(self):
        codes, unique_values = self._series.factorize()
        return sys.modules["cupy"].array(codes), Index(unique_values)

    def to_cupy(self, copy=False, na_value=None):
        if self.null_count and na_value is None:
            raise ValueError("Column must have no nulls.")
        values = self._series.fillna(na_value) if self.null_count else self._series
        return sys.modules["cupy"].array(np.asarray(values, self.dtype))

    def to_pandas(self):
        counts["host rows"] += len(self)
        return self._series


class DataFrame:
    """A mock of ``cudf.DataFrame``."""

    def __init__(self, frame):
        self._frame = frame
        self.columns = frame.columns
        self.shape = frame.shape

    def __len__(self):
        return len(self._frame)

    def __getitem__(self, name):
        return Series(self._frame[name])

    def copy(self):
        return DataFrame(self._frame.copy())
