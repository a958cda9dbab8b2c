"""Lazy predictions and explanations, with one Dask task per partition."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array
import numpy as np
from dask.base import DaskMethodsMixin

from gpuboost.collective.dask_internals import get_collection_meta
from gpuboost.data.adapters.dask import (
    DaskDMatrix,
    get_delayed_partitions,
    merge_column_chunks,
    rechunk_rows,
)
from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.explain.explanation import Explanation
from gpuboost.utils.device_arrays import to_host

# An unbound prediction method of a booster or an estimator: `(model, X, **options)`.
PredictMethod = Callable[..., Any]


def _predict_partition(
    method: PredictMethod,
    model: Any,
    X: Any,
    base_margin: Any,
    options: dict[str, Any],
    dmatrix_options: dict[str, Any] | None,
) -> Any:
    """``dmatrix_options`` is None unless ``X`` is a partition of a ``DaskDMatrix``."""
    if dmatrix_options is not None:
        X = Dataset(Table(X, dmatrix_options["feature_names"]), dmatrix_options["missing"])
        if base_margin is not None:
            X.set_base_margin(base_margin)
    elif base_margin is not None:
        options = options | {"base_margin": base_margin}
    return to_host(method(model, X, **options))


def _make_empty_partition(X: Any) -> Any:
    if isinstance(X, dask.array.Array):
        return np.empty((0, X.shape[1]), X.dtype)
    return get_collection_meta(X)


def _copy_for_client(model: Any) -> Any:
    """``model``, or a copy on the CPU if it requests a GPU, which only the workers need."""
    if not str(model.device).startswith(("cuda", "gpu")):
        return model
    return model._copy_with_device_params("numpy", model.n_jobs)


def _concatenate_results(results: list, row_counts: Any, empty_result: np.ndarray) -> Any:
    meta = np.empty((0,) * empty_result.ndim, empty_result.dtype)
    blocks = [
        dask.array.from_delayed(result, (row_count, *empty_result.shape[1:]), meta=meta)
        for result, row_count in zip(results, row_counts, strict=True)
    ]
    return dask.array.concatenate(blocks, allow_unknown_chunksizes=True)


class LazyExplanation(DaskMethodsMixin):
    """SHAP values of a Dask collection, as ``explain`` returns them.

    ``compute()`` returns an ``Explanation`` of all rows.

    Attributes
    ----------
    values : dask.array.Array of shape (n_rows, n_features) or (n_rows, n_features, n_outputs)
        As ``Explanation.values``.
    base_values : dask.array.Array of shape (n_rows,) or (n_rows, n_outputs)
        As ``Explanation.base_values``.
    feature_names : list of str
        The names of the columns.
    partitions : list of dask.delayed.Delayed
        One ``Explanation`` per partition of the input.

    Examples
    --------
    >>> explanation = model.explain(dask_frame)  # doctest: +SKIP
    >>> abs(explanation.values).mean(axis=0).compute()  # doctest: +SKIP
    """

    def __init__(self, partitions: list, row_counts: Any, empty_explanation: Explanation) -> None:
        self.partitions = partitions
        self.feature_names = empty_explanation.feature_names
        self.values = _concatenate_results(
            [partition.values for partition in partitions], row_counts, empty_explanation.values
        )
        self.base_values = _concatenate_results(
            [partition.base_values for partition in partitions],
            row_counts,
            empty_explanation.base_values,
        )
        self._row_counts = row_counts
        self._empty_explanation = empty_explanation
        self._concatenated = dask.delayed(Explanation.concatenate)(partitions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__dask_"):
            return getattr(self._concatenated, name)
        raise AttributeError(f"A lazy explanation has no {name}: call compute, or use partitions")

    def persist(self, **options: Any) -> "LazyExplanation":
        """Start computing the partitions, and keep them on the workers.

        Parameters
        ----------
        **options
            Passed to ``dask.persist``.

        Returns
        -------
        LazyExplanation
            The same explanation, backed by the computed partitions.

        Examples
        --------
        >>> explanation = model.explain(dask_frame).persist()  # doctest: +SKIP
        """
        partitions = list(dask.persist(*self.partitions, **options))
        return LazyExplanation(partitions, self._row_counts, self._empty_explanation)


def map_over_partitions(method: PredictMethod, model: Any, X: Any, options: dict[str, Any]) -> Any:
    """``method(model, X, **options)``, lazily, for a Dask collection or a ``DaskDMatrix``."""
    base_margin = options.pop("base_margin", None)
    dmatrix_options = None
    if isinstance(X, DaskDMatrix):
        dmatrix_options = {"missing": X.missing, "feature_names": X.feature_names}
        base_margin = X.base_margin
        X = X.data
    X = merge_column_chunks(X)
    # This gives the shape of a result, and raises any error in the columns before a task runs.
    empty_partition = _make_empty_partition(X)
    empty_result = _predict_partition(
        method, _copy_for_client(model), empty_partition, None, options, dmatrix_options
    )

    partitions = get_delayed_partitions(X)
    row_counts = X.chunks[0] if isinstance(X, dask.array.Array) else [np.nan] * len(partitions)
    base_margins = [None] * len(partitions)
    if base_margin is not None:
        if np.isnan(row_counts).any():
            row_counts = dask.compute(*map(dask.delayed(len), partitions))
        base_margins = get_delayed_partitions(rechunk_rows(base_margin, row_counts, "base_margin"))

    if model.n_jobs is None:  # Dask already runs a task on each of a worker's threads
        model = model._copy_with_device_params(model.device, 1)
    delayed_model = dask.delayed(model, traverse=False)  # in the graph once, not in every task
    predict_lazily: Callable = dask.delayed(_predict_partition)
    results = [
        predict_lazily(method, delayed_model, partition, margin, options, dmatrix_options)
        for partition, margin in zip(partitions, base_margins, strict=True)
    ]
    if isinstance(empty_result, Explanation):
        return LazyExplanation(results, row_counts, empty_result)
    return _concatenate_results(results, row_counts, empty_result)
