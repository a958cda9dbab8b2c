"""Read the evaluation history of an estimator, an ``evals_result`` dict or a ``cv`` result."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.booster import Booster
from gpuboost.metrics.registry import resolve_metric
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.model_params import ModelParams

_CV_MEAN_COLUMN = re.compile(r"(train|test)-(.*)-mean", re.DOTALL)
_NO_HISTORY_REMEDY = (
    "Pass eval_set or early_stopping_rounds to the estimator, or pass evals and evals_result={} "
    "to train and plot that dict."
)


@dataclass(frozen=True)
class MetricCurve:
    """The values of one metric on one evaluation set, one per boosting round."""

    eval_set_name: str
    metric: str
    values: np.ndarray
    standard_deviations: np.ndarray | None = None  # across the folds of `cv`


@dataclass(frozen=True)
class EvalHistory:
    """The metric curves of one training run."""

    curves: list[MetricCurve]
    first_round: int = 0  # the round of each curve's first value; nonzero in continued training
    best_iteration: int | None = None  # the round at which early stopping truncated the model
    early_stopping_curve: MetricCurve | None = None  # the curve that early stopping monitored


def _parse_curves(results: Any) -> list[MetricCurve]:
    """Return the non-empty curves of an ``evals_result`` dict or a ``cv`` dict or DataFrame."""
    if not isinstance(results, Mapping) and not hasattr(results, "columns"):
        raise TypeError(
            "Expected a fitted estimator, an evals_result dict or the result of cv as source, "
            f"not {type(results).__name__}"
        )
    curves = []
    for key, entry in results.items():
        if isinstance(entry, Mapping):
            for metric, scores in entry.items():
                # A callback of `cv` receives (mean, standard deviation) pairs instead of scalars.
                values, *optional_deviations = np.atleast_2d(np.array(scores, float).T)
                curves.append(MetricCurve(str(key), str(metric), values, *optional_deviations))
        elif column_match := _CV_MEAN_COLUMN.fullmatch(str(key)):
            eval_set_name, metric = column_match.groups()
            std_column = results.get(f"{eval_set_name}-{metric}-std")
            deviations = None if std_column is None else np.array(std_column, float)
            curves.append(MetricCurve(eval_set_name, metric, np.array(entry, float), deviations))
    curves = [curve for curve in curves if len(curve.values)]
    if not curves:
        raise ValueError(f"source has no evaluation history. {_NO_HISTORY_REMEDY}")
    return curves


def read_eval_history(source: Any) -> EvalHistory:
    """Read the history of a fitted estimator, an ``evals_result`` dict or a ``cv`` result."""
    if isinstance(source, Booster):
        raise ValueError(
            f"source is a Booster, which stores no evaluation history. {_NO_HISTORY_REMEDY}"
        )
    if not hasattr(source, "get_booster"):
        return EvalHistory(_parse_curves(source))

    curves = _parse_curves(source.evals_result())
    booster = source.get_booster()
    if booster.attr("best_iteration") is None:
        first_round = booster.num_boosted_rounds() - len(curves[-1].values)
        return EvalHistory(curves, first_round)

    # The position of `best_score` in a curve determines the round at which the curves start.
    best_iteration = booster.best_iteration
    for curve in reversed(curves):
        best_indices = np.flatnonzero(curve.values[: best_iteration + 1] == booster.best_score)
        if len(best_indices):
            first_round = best_iteration - int(best_indices[0])
            return EvalHistory(curves, first_round, best_iteration, early_stopping_curve=curve)
    # In continued training, no new round improved on the initial model.
    return EvalHistory(curves, first_round=best_iteration + 1, best_iteration=best_iteration)


def is_metric_maximized(metric: str) -> bool | None:
    """Return whether higher values of ``metric`` are better, or None for a custom metric.

    A history does not record its objective, so every objective is tried.
    """
    for objective in OBJECTIVES:
        with suppress(ValueError):
            return resolve_metric(metric, ModelParams(objective=objective)).maximize
    return None
