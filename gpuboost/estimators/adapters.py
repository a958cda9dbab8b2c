"""Adapt functions of ``(y_true, y_pred)`` to the boosting loop's ``(y_pred, dataset)``."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.utils.device_arrays import to_host


def _accepts_sample_weight(function: Callable) -> bool:
    return any(
        parameter.name == "sample_weight" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )


def wrap_sklearn_objective(function: Callable) -> Callable:
    """Adapt ``function(y_true, margins) -> (grad, hess)``.

    Row weights are passed as ``sample_weight`` if ``function`` accepts it. Otherwise they multiply
    the gradients and hessians.
    """

    def compute_gradients(margins: Any, dataset: Dataset) -> Any:
        if dataset.group_ids is not None:
            raise TypeError("A custom ranking objective needs the queries: pass it to train as obj")
        weights = dataset.weight
        if weights is None:
            return function(dataset.label.copy(), margins)
        if _accepts_sample_weight(function):
            return function(dataset.label.copy(), margins, sample_weight=weights.copy())
        derivatives = function(dataset.label.copy(), margins)
        return tuple(values.reshape(len(weights), -1) * weights[:, None] for values in derivatives)

    return compute_gradients


def _average_over_queries(function: Callable, predictions: Any, dataset: Dataset) -> float:
    """Return the weighted mean of ``function(y_true, y_pred)`` over the query groups."""
    group_ids = np.asarray(dataset.group_ids)
    group_boundaries = np.cumsum(np.bincount(group_ids))[:-1]
    rows_by_group = np.split(np.argsort(group_ids, kind="stable"), group_boundaries)
    scores = [float(function(dataset.label[rows], predictions[rows])) for rows in rows_by_group]
    weights = to_host(dataset.weight)
    if weights is not None and len(weights) != len(rows_by_group):
        weights = weights[[rows[0] for rows in rows_by_group]]  # equal within each group
    return float(np.average(scores, weights=weights))


def wrap_sklearn_metric(function: Callable) -> Callable:
    """Adapt ``function(y_true, y_pred) -> float``. The metric is named after the function."""
    named_function = getattr(function, "func", function)  # unwraps `functools.partial`
    name = getattr(named_function, "__name__", type(function).__name__)

    def compute_metric(predictions: Any, dataset: Dataset) -> tuple[str, Any]:
        if dataset.group_ids is not None:
            return name, _average_over_queries(function, predictions, dataset)
        weights = dataset.weight
        if weights is not None and _accepts_sample_weight(function):
            return name, function(dataset.label.copy(), predictions, sample_weight=weights.copy())
        if weights is not None and not dataset.has_only_class_weights:
            raise TypeError(f"eval_metric {name} must take sample_weight, since rows are weighted")
        return name, function(dataset.label.copy(), predictions)

    return compute_metric
