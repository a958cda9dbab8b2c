"""Data sets for the CPU benchmarks: generated from a seed, or loaded from Parquet files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

# A ratio of test losses below this value is noise, so it is excluded from geometric means.
MIN_COMPARABLE_LOSS = 0.01

_MAX_CLASS_COUNT = 30  # a target with more distinct values is a regression target
_SPARSE_ENTRIES_PER_ROW = 20


@dataclass(frozen=True)
class TrainTestSplit:
    """Training and test rows of one data set. Class labels are 0 to ``n_classes - 1``."""

    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    n_classes: int  # 0 for regression

    @property
    def is_classification(self) -> bool:
        return self.n_classes > 0

    def predict_test_rows(self, model: Any) -> np.ndarray:
        """Return class probabilities for classification, and predicted values for regression."""
        if self.is_classification:
            return model.predict_proba(self.X_test)
        return model.predict(self.X_test)

    def compute_test_loss(self, model: Any) -> float:
        """Return the log loss for classification, and the RMSE for regression."""
        predictions = self.predict_test_rows(model).astype(np.float64)
        if not self.is_classification:
            return root_mean_squared_error(self.y_test, predictions)
        probabilities = predictions / predictions.sum(axis=1, keepdims=True)
        return log_loss(self.y_test, probabilities, labels=range(self.n_classes))

    def transform_features(self, transform: Callable[[Any], Any]) -> "TrainTestSplit":
        """Return a copy with ``transform`` applied to ``X`` and to ``X_test``."""
        return replace(self, X=transform(self.X), X_test=transform(self.X_test))


def generate_dense_split(
    n_rows: int, n_columns: int, n_classes: int = 2, seed: int = 0
) -> TrainTestSplit:
    """Generate ``n_rows`` training rows of standard normal float32 features, and test rows.

    The target has a linear term in every feature, an interaction of the first two, a sine of the
    last, and Gaussian noise. Classes are quantile ranges of that target, so they are balanced.
    """
    rng = np.random.default_rng(seed)
    n_test_rows = min(max(n_rows // 4, 10_000), 200_000)
    n_total_rows = n_rows + n_test_rows
    X = rng.standard_normal((n_total_rows, n_columns), np.float32)
    slopes = rng.standard_normal(n_columns, np.float32) / np.sqrt(1 + np.arange(n_columns))
    y = X @ slopes.astype(np.float32) + X[:, 0] * X[:, 1 % n_columns] + np.sin(3 * X[:, -1])
    y += rng.standard_normal(n_total_rows, np.float32)
    if n_classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    return TrainTestSplit(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], n_classes)


def generate_sparse_split(n_rows: int, n_columns: int) -> TrainTestSplit:
    """Generate a binary classification task on a CSR matrix with ``n_rows`` training rows."""
    rng = np.random.default_rng(0)
    shape = (n_rows * 5 // 4, n_columns)
    density = _SPARSE_ENTRIES_PER_ROW / n_columns
    X = scipy.sparse.random_array(shape, density=density, dtype=np.float32, rng=rng).tocsr()
    y = X @ rng.standard_t(2, n_columns) > 0
    return TrainTestSplit(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], n_classes=2)


def list_dataset_paths(data_directory: Path) -> list[Path]:
    """Return the Parquet files in ``data_directory``, except those with a ``qid`` column."""
    import pyarrow.parquet

    paths = sorted(data_directory.glob("*.parquet"))
    if not paths:
        raise SystemExit(f"The --data directory {data_directory} contains no Parquet files.")
    return [path for path in paths if "qid" not in pyarrow.parquet.read_schema(path).names]


def load_splits(path: Path, n_splits: int) -> Iterator[TrainTestSplit]:
    """Yield random splits of a Parquet file whose labels are in the column ``target``.

    Each split trains on 75% of the rows, stratified for classification. Text columns become
    categorical, as XGBoost requires.
    """
    import pandas as pd

    X = pd.read_parquet(path)
    y = X.pop("target").to_numpy()
    X = X.astype({name: "category" for name in X if not pd.api.types.is_numeric_dtype(X[name])})
    classes, class_indices = np.unique(y, return_inverse=True)
    n_classes = 0
    if len(classes) <= _MAX_CLASS_COUNT:
        n_classes = len(classes)
        y = class_indices
    for seed in range(n_splits):
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, random_state=seed, stratify=y if n_classes else None
        )
        yield TrainTestSplit(X_train, y_train, X_test, y_test, n_classes)


def load_first_split(path: Path) -> TrainTestSplit:
    return next(load_splits(path, n_splits=1))
