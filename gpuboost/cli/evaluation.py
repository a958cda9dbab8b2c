"""Compute the metrics of a model, and of a baseline that ignores the features, on labeled data."""

from collections.abc import Sequence

import numpy as np

from gpuboost.booster import Booster
from gpuboost.cli.labeled_data import LabeledData
from gpuboost.cli.messages import print_table
from gpuboost.data.label_encoding import encode_known_classes
from gpuboost.dmatrix import DMatrix
from gpuboost.engine.api import train
from gpuboost.metrics.registry import get_default_metric_name
from gpuboost.model.model import Model
from gpuboost.objectives.registry import create_objective
from gpuboost.training.evaluation import evaluate_margins
from gpuboost.tuning.result import FoldMargins

# Maps a predictor name ("model" or a baseline), then a metric name, to the metric value.
Scores = dict[str, dict[str, float]]

_MIN_CLASS_FREQUENCY = 1e-16  # keeps the logarithm finite for a class with no rows


def encode_labels(model: Model, data: LabeledData) -> np.ndarray:
    """Return class indices if ``model`` is a classifier, and ``data.y`` unchanged otherwise."""
    class_labels = model.class_labels
    if class_labels is None:
        return data.y
    return encode_known_classes(data.y, class_labels, "The target")


def predict_margins(booster: Booster, data: LabeledData) -> np.ndarray:
    """Return the margins of ``data``, shape (n_rows, n_outputs)."""
    return booster.predict(data.features, output_margin=True, strict_shape=True)


def compute_metrics(
    model: Model, data: LabeledData, margins: np.ndarray, extra_metrics: Sequence[str] = ()
) -> dict[str, float]:
    """Evaluate ``margins``, shape (n_rows, n_outputs), against the labels of ``data``.

    The result holds the objective's default metric first, then the standard metrics of the task,
    then ``extra_metrics``. The classification error is reported as "accuracy", and under its own
    name only if ``extra_metrics`` includes it.
    """
    labels = encode_labels(model, data)
    n_outputs = margins.shape[1]
    is_classifier = model.class_labels is not None
    error_metric = "merror" if n_outputs > 1 else "error"

    task_metrics = []
    if is_classifier:
        task_metrics.append(error_metric)
        if n_outputs == 1 and np.ptp(labels) != 0:  # AUC requires both classes
            task_metrics.append("auc")
    elif data.query_ids is None and n_outputs == 1 and "survival" not in model.params.objective:
        task_metrics = ["rmse", "mae"]

    default_metric = get_default_metric_name(model.params)
    metric_names = list(dict.fromkeys([default_metric, *task_metrics, *extra_metrics]))
    metric_values = evaluate_margins(model.params, metric_names, data.to_dataset(labels), margins)
    if is_classifier:
        metric_values["accuracy"] = 1 - metric_values[error_metric]
        if error_metric not in extra_metrics:
            del metric_values[error_metric]
    return metric_values


def _compute_constant_margins(model: Model, data: LabeledData) -> np.ndarray:
    """Return the objective's intercept fitted to ``data``, shape (n_outputs,)."""
    labels = encode_labels(model, data)
    n_outputs = len(model.base_margins)
    if model.class_labels is not None and n_outputs > 1:
        class_weights = np.bincount(labels, weights=data.weights, minlength=n_outputs)
        return np.log(np.maximum(class_weights / class_weights.sum(), _MIN_CLASS_FREQUENCY))
    objective_params = create_objective(model.params).get_parameter_values()
    loss_params = {"objective": model.params.objective, **objective_params}
    dmatrix = DMatrix(np.zeros((len(data), 1)), labels, weight=data.weights)
    booster = train(loss_params | {"device": "numpy"}, dmatrix, num_boost_round=0)
    return booster.model.base_margins


def compute_scores(booster: Booster, data: LabeledData, extra_metrics: Sequence[str]) -> Scores:
    """Return the metrics of ``booster`` and of a baseline on ``data``."""
    return _score_margins(booster.model, data, predict_margins(booster, data), extra_metrics)


def compute_fold_scores(
    model: Model, data: LabeledData, fold_margins: list[FoldMargins], extra_metrics: Sequence[str]
) -> Scores:
    """Return the metrics of a search on ``data``, averaged over its folds by their row counts.

    A metric that is undefined on a fold, as AUC is for one class, is omitted.
    """
    fold_scores = []
    for fold in fold_margins:
        row_indices = np.asarray(fold.validation_set.row_indices)
        margins = fold.margins.T[np.argsort(row_indices)]
        fold_scores.append(
            _score_margins(model, data.select_rows(row_indices), margins, extra_metrics)
        )
    row_counts = [fold.validation_set.num_row() for fold in fold_margins]
    return {
        predictor: {
            name: np.average(
                [scores[predictor][name] for scores in fold_scores], weights=row_counts
            )
            for name in metric_values
            if all(name in scores[predictor] for scores in fold_scores)
        }
        for predictor, metric_values in fold_scores[0].items()
    }


def _score_margins(
    model: Model, data: LabeledData, margins: np.ndarray, extra_metrics: Sequence[str]
) -> Scores:
    scores = {"model": compute_metrics(model, data, margins, extra_metrics)}
    if data.query_ids is None:
        baseline_name = "constant"
        baseline_margins = np.broadcast_to(_compute_constant_margins(model, data), margins.shape)
    else:
        # Constant margins would rank the rows in file order, which may leak the labels.
        baseline_name = "random order"
        baseline_margins = np.random.default_rng(0).random(margins.shape)
    scores[baseline_name] = compute_metrics(model, data, baseline_margins, extra_metrics)
    return scores


def print_scores(scores: Scores) -> None:
    """Print a table with one row per metric and one column per predictor."""
    rows = [["", *scores]]
    for metric_name in scores["model"]:
        values = [f"{metric_values[metric_name]:.5g}" for metric_values in scores.values()]
        rows.append([metric_name, *values])
    print_table(rows)
