"""Synthetic data sets for the GPU benchmark, generated on all threads."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import scipy.sparse

from gpuboost.parameters.n_jobs import resolve_thread_count

QUERY_SIZE = 100
_BLOCK_VALUE_COUNT = 1 << 20
_MAX_TEST_ROW_COUNT = 1_000_000
_SPARSE_COLUMNS_PER_ENTRY = 50
_RELEVANCE_QUANTILES = 0.5, 0.8, 0.95, 0.99


@dataclass(frozen=True)
class DataSpec:
    """The shape and type of a synthetic data set. ``row_count`` excludes the test rows."""

    row_count: int
    column_count: int
    class_count: int = 2  # 0 for regression and ranking
    kind: Literal["dense", "indicators", "missing", "frame", "sparse", "ranking"] = "dense"
    category_counts: tuple[int, ...] = ()  # of the last columns, which are categorical

    @property
    def numeric_column_count(self) -> int:
        return self.column_count - len(self.category_counts)

    @property
    def feature_types(self) -> list[str] | None:
        """None if no column is categorical, or if a frame's dtypes identify those that are."""
        if not self.category_counts or self.kind == "frame":
            return None
        return ["q"] * self.numeric_column_count + ["c"] * len(self.category_counts)


@dataclass(frozen=True)
class GeneratedData:
    """The training and test rows generated from ``spec``."""

    spec: DataSpec
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray

    @property
    def query_sizes(self) -> np.ndarray | None:
        if self.spec.kind != "ranking":
            return None
        return np.full(len(self.y) // QUERY_SIZE, QUERY_SIZE)

    def take_rows(self, row_count: int) -> "GeneratedData":
        """Return the first ``row_count`` training and test rows, rounded up to whole queries."""
        rows = slice(_round_up_to_query_size(row_count))
        return replace(
            self, X=self.X[rows], y=self.y[rows], X_test=self.X_test[rows], y_test=self.y_test[rows]
        )


def _round_up_to_query_size(row_count: int) -> int:
    return math.ceil(row_count / QUERY_SIZE) * QUERY_SIZE


def _fill_block(spec: DataSpec, block: np.ndarray, slopes: np.ndarray, seed: int) -> np.ndarray:
    """Fill ``block`` with features and return its continuous target."""
    rng = np.random.default_rng(seed)
    rng.standard_normal(dtype=np.float32, out=block)
    target = block[:, 0] * block[:, 1] + rng.standard_normal(len(block), np.float32)
    if spec.category_counts:
        categorical_offset = spec.numeric_column_count
        block[:, 2:categorical_offset] = np.exp(block[:, 2:categorical_offset])
        uniform = rng.random((len(block), len(spec.category_counts)), np.float32)
        block[:, categorical_offset:] = np.floor(uniform * uniform * uniform * spec.category_counts)
    elif spec.kind == "indicators":
        block[:, 10:] = block[:, 10:] > 1.5
    target += np.einsum("ij,j", np.sin(block), slopes)
    if spec.kind == "missing":
        block[rng.random(block.shape, np.float32) < 0.2] = np.nan
    return target


def _convert_to_frame(spec: DataSpec, values: np.ndarray) -> Any:
    """Return a frame of text categories and of alternating float32 and float64 columns."""
    import pandas as pd

    columns: dict[str, Any] = {
        f"number_{index}": values[:, index].astype(np.float64 if index % 2 else np.float32)
        for index in range(spec.numeric_column_count)
    }
    for index, category_count in enumerate(spec.category_counts, spec.numeric_column_count):
        categories = [f"level_{code:04}" for code in range(category_count)]
        codes = values[:, index].astype(np.int32)
        columns[f"category_{index}"] = pd.Categorical.from_codes(codes, categories)
    return pd.DataFrame(columns)


def _convert_to_sparse(spec: DataSpec, values: np.ndarray) -> Any:
    """Return a CSR matrix with one entry per element of ``values``.

    Each column of ``values`` maps to a separate range of columns, skewed toward the range's start.
    """
    row_count, entry_count = values.shape
    range_width = spec.column_count // entry_count
    uniform = np.random.default_rng(0).random(values.shape, np.float32)
    indices = (uniform * uniform * range_width).astype(np.int32)
    indices += np.arange(entry_count, dtype=np.int32) * range_width
    offsets = np.arange(row_count + 1) * entry_count
    shape = row_count, spec.column_count
    return scipy.sparse.csr_matrix((values.ravel(), indices.ravel(), offsets), shape)


@cache
def generate_data(spec: DataSpec) -> GeneratedData:
    """Generate ``spec``'s data. The result is cached and independent of the thread count."""
    train_row_count = _round_up_to_query_size(spec.row_count)
    total_row_count = train_row_count + _round_up_to_query_size(
        min(train_row_count // 4, _MAX_TEST_ROW_COUNT)
    )
    dense_column_count = spec.column_count
    if spec.kind == "sparse":
        dense_column_count = max(dense_column_count // _SPARSE_COLUMNS_PER_ENTRY, 2)
    values = np.empty((total_row_count, dense_column_count), np.float32)
    target = np.empty(total_row_count, np.float32)
    slopes = np.random.default_rng(0).normal(size=dense_column_count) / np.sqrt(
        1 + np.arange(dense_column_count)
    )
    rows_per_block = _BLOCK_VALUE_COUNT // dense_column_count
    blocks = [
        slice(start, start + rows_per_block) for start in range(0, total_row_count, rows_per_block)
    ]

    def fill_rows(rows: slice) -> None:
        target[rows] = _fill_block(spec, values[rows], slopes.astype(np.float32), rows.start + 1)

    quantiles = np.linspace(0, 1, spec.class_count + 1)[1:-1]
    if spec.kind == "ranking":
        quantiles = np.array(_RELEVANCE_QUANTILES)
    labels: np.ndarray = target
    with ThreadPoolExecutor(resolve_thread_count(None)) as executor:
        list(executor.map(fill_rows, blocks))
        if len(quantiles):
            class_edges = np.quantile(target[:100_000], quantiles)
            label_blocks = executor.map(
                lambda rows: np.searchsorted(class_edges, target[rows]), blocks
            )
            labels = np.concatenate(list(label_blocks))
    X: Any = values
    if spec.kind == "frame":
        X = _convert_to_frame(spec, values)
    elif spec.kind == "sparse":
        X = _convert_to_sparse(spec, values)
    return GeneratedData(
        spec,
        X[:train_row_count],
        labels[:train_row_count],
        X[train_row_count:],
        labels[train_row_count:],
    )
