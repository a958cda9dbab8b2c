"""Correct each output of a quantile model by a scale and an offset, fitted out of fold.

Boosting fits a quantile to the training rows, whose errors are smaller than those of new rows, so
the extreme quantiles of an uncorrected model are too close to the median.
"""

from dataclasses import replace

import numpy as np

from gpuboost.model.model import Model
from gpuboost.tuning.calibration_set import CalibrationSet, compute_pinball_loss, compute_quantile

_SCALES = [percent / 100 for percent in range(70, 131, 2)]
# A scale must reduce the loss by this many times the mean loss of a row in the quantile's tail.
_MIN_SCALE_GAIN = 1.0


def _fit_output(
    labels: np.ndarray, margins: np.ndarray, weights: np.ndarray, alpha: float, scales: list[float]
) -> list[float]:
    def fit_offset(scale: float) -> tuple[float, float, float]:
        residuals = labels - scale * margins
        offset = compute_quantile(residuals, weights, alpha)
        return compute_pinball_loss(residuals - offset, weights, alpha), scale, offset

    unscaled_loss, _, unscaled_offset = fit_offset(1.0)
    loss, scale, offset = min(map(fit_offset, scales))
    n_tail_rows = len(labels) * min(alpha, 1 - alpha)
    if (unscaled_loss - loss) * n_tail_rows > _MIN_SCALE_GAIN * unscaled_loss:
        return [scale, offset]
    return [1.0, unscaled_offset]


def fit_quantile_calibration(
    calibration_set: CalibrationSet, alphas: list[float], has_base_margin: bool
) -> list[list[float]]:
    """Return the parameter ``quantile_calibration``, which minimizes the pinball loss.

    A base margin is not part of the model and cannot be scaled, so its fit has only offsets.
    """
    scales = [1.0] if has_base_margin else _SCALES
    return [
        _fit_output(calibration_set.labels[0], margins, calibration_set.weights, alpha, scales)
        for margins, alpha in zip(calibration_set.margins, alphas, strict=True)
    ]


def apply_quantile_calibration(model: Model, calibration: list[list[float]]) -> Model:
    """Return ``model`` with each margin multiplied by its scale, plus its offset.

    The intercept is unchanged, because a base margin replaces it. The first tree has the offset.
    """
    forest = model.forest
    scales, offsets = np.array(calibration).T
    offsets = offsets + (scales - 1) * model.base_margins
    if forest.has_vector_leaves:
        values = forest.value * scales
        values[forest.node_tree_indices == 0] += offsets
        return replace(model, forest=replace(forest, value=values))
    tree_offsets = np.zeros(len(forest.tree_sizes))
    outputs, first_trees = np.unique(forest.tree_outputs, return_index=True)
    tree_offsets[first_trees] = offsets[outputs]
    node_trees = forest.node_tree_indices
    values = forest.value * scales[forest.tree_outputs][node_trees] + tree_offsets[node_trees]
    return replace(model, forest=replace(forest, value=values))
