"""The features, labels, weights and query IDs of a labeled file."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpuboost.cli.io.reader import LARGE_TABLE_VALUE_COUNT
from gpuboost.cli.messages import print_diagnostic
from gpuboost.cli.splitting import split_by_time
from gpuboost.collective.communicator import LOCAL_COMMUNICATOR
from gpuboost.data.adapters.batches import compute_batch_row_count
from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_encoding import infer_classes
from gpuboost.data.partitioned_table import PartitionedTable
from gpuboost.data.split import split_train_validation
from gpuboost.data.split_groups import attach_split_groups
from gpuboost.estimators.cv_splits import set_split_fields


@dataclass(frozen=True)
class LabeledData:
    """A selection of the rows of a labeled file.

    Attributes
    ----------
    X : pyarrow.Table
        The feature columns of all rows of the file. It may be memory-mapped, so a subset shares
        it and applies ``row_mask`` on access.
    y : ndarray of shape (n_rows,)
        The labels of the selected rows.
    weights, query_ids : ndarray of shape (n_rows,) or None
        The weights and query IDs of the selected rows.
    row_mask : bool ndarray of shape (len(X),) or None
        True for the ``n_rows`` selected rows of ``X``. None selects all rows.
    group_ids : ndarray of shape (n_rows,) or None
        Integers that identify the groups that validation keeps together.
    times : ndarray of shape (n_rows,) or None
        Integers that order the rows in time.
    """

    X: pa.Table
    y: np.ndarray
    weights: np.ndarray | None
    query_ids: np.ndarray | None
    row_mask: np.ndarray | None = None
    group_ids: np.ndarray | None = None
    times: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, row_indices: Any) -> "LabeledData":
        """Return the rows at ``row_indices``, which index ``y``, in file order."""
        subset_mask = np.zeros(len(self), bool)
        subset_mask[row_indices] = True
        if self.row_mask is None:
            row_mask = subset_mask
        else:
            row_mask = np.zeros(len(self.X), bool)
            row_mask[self.row_mask] = subset_mask
        weights, query_ids, group_ids, times = (
            None if values is None else values[subset_mask]
            for values in (self.weights, self.query_ids, self.group_ids, self.times)
        )
        return LabeledData(
            self.X, self.y[subset_mask], weights, query_ids, row_mask, group_ids, times
        )

    def load_features(self, offset: int = 0, length: int | None = None) -> pa.Table:
        """Return the selected rows within ``X.slice(offset, length)``; by default, within ``X``."""
        table = self.X.slice(offset, length)
        if self.row_mask is None:
            return table
        return table.filter(self.row_mask[offset : offset + len(table)])

    @cached_property
    def features(self) -> pa.Table | PartitionedTable:
        """The features of the selected rows, as lazily loaded batches if ``X`` is large."""
        if len(self.X) * self.X.num_columns < LARGE_TABLE_VALUE_COUNT:
            return self.load_features()
        batch_row_count = compute_batch_row_count(self.X.num_columns)

        def iter_batches() -> Iterator[Table]:
            for offset in range(0, len(self.X), batch_row_count):
                yield Table(self.load_features(offset, batch_row_count))

        return PartitionedTable(iter_batches, Table(self.X), len(self))

    def to_dataset(self, labels: np.ndarray, features: Any = None) -> Dataset:
        """Return a ``Dataset`` with ``labels`` and this selection's weights and query IDs.

        By default it has no feature columns, which is sufficient for metrics.
        """
        if features is None:
            features = np.empty((len(self), 0))
        dataset = Dataset(
            features if isinstance(features, PartitionedTable) else Table(features), None
        )
        dataset.set_label(labels)
        if self.query_ids is not None:
            dataset.set_qid(self.query_ids)
        if self.weights is not None:
            dataset.set_weight(self.weights)
        return dataset

    def split_holdout(
        self, holdout_fraction: float, seed: int, stratify: bool
    ) -> tuple["LabeledData", "LabeledData | None"]:
        """Return the training rows and the held-out rows.

        Returns ``(self, None)`` if ``holdout_fraction`` is 0 or there are too few rows to split.
        """
        if not holdout_fraction:
            return self, None
        if self.times is not None:
            ((training_rows, holdout_rows),) = split_by_time(self.times, holdout_fraction)
            return self.select_rows(training_rows), self.select_rows(holdout_rows)
        labels = self.y
        if stratify:
            _, labels = infer_classes(self.y, LOCAL_COMMUNICATOR)
        dataset = self.to_dataset(labels, self.features)
        set_split_fields(dataset, self.group_ids, roles=None)
        dataset = attach_split_groups(dataset, has_classes=stratify)
        try:
            train_dataset, holdout_dataset = split_train_validation(
                dataset, holdout_fraction, seed, stratify
            )
        except ValueError:
            print_diagnostic("there are too few rows, queries or groups for a holdout set")
            return self, None
        train_data = self.select_rows(train_dataset.row_indices)
        holdout_data = self.select_rows(holdout_dataset.row_indices)
        return train_data, holdout_data
