"""Fit conformal prediction intervals to the out-of-fold errors of a search.

A score is an absolute error divided by the scale that is predicted for its row. The scale is fitted
to square roots of the errors, which limits the influence of outliers. docs/validation.md describes
the method.
"""

import math
from dataclasses import replace

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.dataset import Dataset
from gpuboost.data.folds import count_independent_rows, split_into_folds
from gpuboost.data.gathering import gather_rows
from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.parameters.model_params import ModelParams
from gpuboost.serialization.interval_model import ErrorScale, IntervalModel
from gpuboost.training.state import BoostingConfig, TrainingState
from gpuboost.tuning.calibration_set import (
    CalibrationSet,
    compute_pinball_loss,
    compute_quantile,
    sort_with_cumulative_weights,
)

_MAX_KNOTS = 12
_MIN_ROWS_PER_KNOT = 60
_MIN_KNOT_VALUE = 0.1  # as a fraction of the mean
_MIN_ROWS_FOR_TREES = 200
_MAX_TREE_TARGET = 4.0
_TREE_PARAMS = ModelParams(max_depth=3, learning_rate=0.2, reg_lambda=20.0, min_child_weight=15.0)
_ROUNDS_PER_STEP = 4
_MAX_STEPS = 15
_EARLY_STOPPING_STEPS = 2
_SELECTION_COVERAGE = 0.9
_MIN_LOSS_REDUCTION = 0.005  # for a scale to replace a simpler one
_STORED_SCORE_COUNT = 500
_VARIANCE_PER_GAP = 0.4


def _compute_mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.cumsum(values * weights)[-1] / np.cumsum(weights)[-1])


def _fit_knots(
    predictions: np.ndarray, root_errors: np.ndarray, weights: np.ndarray, n_knots: int
) -> ErrorScale:
    """Return a knot at the median of each quantile bin of ``predictions``, with its mean error."""
    mean_root_error = _compute_mean(root_errors, weights) or 1.0
    sorted_predictions = np.sort(predictions)
    bin_edges = sorted_predictions[np.arange(1, n_knots) * len(predictions) // n_knots]
    row_bins = np.searchsorted(bin_edges, predictions, "right")
    knots = []
    knot_values = []
    for bin_index in np.unique(row_bins):
        rows = np.flatnonzero(row_bins == bin_index)
        knots.append(compute_quantile(predictions[rows], weights[rows], 0.5))
        knot_values.append(_compute_mean(root_errors[rows], weights[rows]))
    return ErrorScale(np.array(knots), np.maximum(knot_values, _MIN_KNOT_VALUE * mean_root_error))


def _boost_fold(
    backend: Backend, empty_model: Model, training_set: Dataset, validation_set: Dataset
) -> tuple[Forest, np.ndarray]:
    """Return the trees up to the best round, and their outputs on ``validation_set``."""
    config = BoostingConfig(empty_model.params, ["rmse"], initial_model=empty_model)
    state = TrainingState(backend, config, training_set, {"": validation_set})
    best_loss = np.inf
    best_step = 0
    for step in range(_MAX_STEPS + 1):
        for _ in range(_ROUNDS_PER_STEP if step else 0):
            state.run_round()
        loss = state.evaluate_metrics()[""]["rmse"]
        if loss < best_loss:
            best_loss, best_step = loss, step
            outputs = np.array(backend.download_array(state.eval_sets[0].margins)[0])
        elif step - best_step >= _EARLY_STOPPING_STEPS:
            break
    return state.get_model().select_rounds(range(best_step * _ROUNDS_PER_STEP)).forest, outputs


def _fit_trees(
    backend: Backend,
    calibration_set: CalibrationSet,
    targets: np.ndarray,
    schema: Schema,
    seed: int,
) -> tuple[Model, np.ndarray]:
    """Fit a model to each half of the rows. Return their mean, and the out-of-fold outputs."""
    local_rows = np.arange(calibration_set.dataset.num_row())
    dataset = calibration_set.dataset.take_rows(local_rows)
    global_indices = dataset.compute_global_indices(local_rows)
    weights = calibration_set.weights
    dataset.label = np.minimum(targets, _MAX_TREE_TARGET)[global_indices]
    # The weights sum to the number of independent rows, which `_TREE_PARAMS` assumes.
    dataset.weight = (
        weights[global_indices] / np.cumsum(weights)[-1] * count_independent_rows(dataset)
    )
    empty_model = Model(_TREE_PARAMS, schema, None, np.ones(1), Forest.concatenate([]))
    forests = []
    outputs = np.ones(len(local_rows))
    for fold in split_into_folds(dataset, 2, seed, stratify=False):
        forest, outputs[fold.validation_rows] = _boost_fold(
            backend, empty_model, *map(dataset.take_rows, fold)
        )
        forests.append(replace(forest, value=forest.value / 2))
    return replace(empty_model, forest=Forest.concatenate(forests)), gather_rows(dataset, outputs)


def _compute_interval_loss(errors: np.ndarray, scales: np.ndarray, weights: np.ndarray) -> float:
    """Return the pinball loss of the half widths, which is proportional to the interval score."""
    half_widths = scales * compute_quantile(errors / scales, weights, _SELECTION_COVERAGE)
    return compute_pinball_loss(errors - half_widths, weights, _SELECTION_COVERAGE)


def _tabulate_scores(
    scores: np.ndarray, weights: np.ndarray, n_effective_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced order statistics, with denser ones in the tail, and their coverages."""
    sorted_scores, fractions = sort_with_cumulative_weights(scores, weights)
    ranks_from_end = np.arange(len(scores))[::-1]
    stride = len(scores) // _STORED_SCORE_COUNT + 1
    is_stored = (ranks_from_end % stride == 0) | (ranks_from_end < stride)
    # Of n exchangeable scores, the k-th smallest bounds a new one with probability k / (n + 1).
    coverages = fractions * n_effective_rows / (n_effective_rows + 1)
    return coverages[is_stored], sorted_scores[is_stored]


def fit_interval_model(
    backend: Backend,
    calibration_set: CalibrationSet,
    labels: np.ndarray,
    predictions: np.ndarray,
    schema: Schema,
    seed: int,
) -> IntervalModel:
    """Return the intervals of one target of ``calibration_set``. A collective operation.

    Of a constant scale, one that follows the prediction and one that also follows the features,
    it selects the simplest that no other clearly outperforms.
    """
    weights = calibration_set.weights
    errors = np.abs(labels - predictions)
    root_errors = np.sqrt(errors)
    n_rows = count_independent_rows(calibration_set.dataset)
    n_knots = min(n_rows // _MIN_ROWS_PER_KNOT, _MAX_KNOTS)
    candidates: list[tuple[ErrorScale, np.ndarray | None]] = [
        (_fit_knots(predictions, root_errors, weights, count), None) for count in (1, n_knots)
    ]

    def select_candidate() -> tuple[ErrorScale, np.ndarray]:
        best_loss = np.inf
        for candidate, tree_outputs in candidates:
            scales = candidate.compute_scales(predictions, tree_outputs)
            loss = _compute_interval_loss(errors, scales, weights)
            if loss < (1 - _MIN_LOSS_REDUCTION) * best_loss:
                best_loss, best = loss, (candidate, scales)
        return best

    error_scale, scales = select_candidate()
    if n_rows >= _MIN_ROWS_FOR_TREES:
        targets = root_errors / error_scale.interpolate_knots(predictions)
        tree_model, tree_outputs = _fit_trees(backend, calibration_set, targets, schema, seed)
        candidates.append((replace(error_scale, tree_model=tree_model), tree_outputs))
        error_scale, scales = select_candidate()
    # The errors of a group are neither equal nor independent, so this is between the two counts.
    n_effective_rows = math.isqrt(n_rows * len(errors))
    coverages, scores = _tabulate_scores(errors / scales, weights, n_effective_rows)
    is_non_negative = bool(labels.min() >= 0)
    mean_root_error = _compute_mean(root_errors, weights)
    return IntervalModel(error_scale, coverages, scores, is_non_negative, mean_root_error)


def adjust_to_final_model(
    model: IntervalModel, training_errors: np.ndarray, weights: np.ndarray, unseen_fraction: float
) -> IntervalModel:
    """Narrow the intervals for a final model that has more rows than the folds' models.

    Those lack ``unseen_fraction`` of its rows. Up to half of the gap between the squared
    errors on validation and on training rows is variance, which falls in proportion to the rows.
    """
    root_ratio = _compute_mean(np.sqrt(training_errors), weights) / (model.mean_root_error or 1)
    error_ratio = min(root_ratio * root_ratio, 1.0)
    variance_fraction = _VARIANCE_PER_GAP * (1 - error_ratio * error_ratio)
    return replace(model, scores=model.scores * math.sqrt(1 - unseen_fraction * variance_fraction))
