"""Select the weights of an ensemble's members on their out-of-fold margins."""

import math

import numpy as np

from gpuboost.tuning.scoring import FoldScorer
from gpuboost.tuning.trials import Trial

_SELECTION_STEPS = 6
# Repeating a trial must gain this fraction of the loss, over the square root of the number of
# validation rows. A tie thus goes to the more diverse ensemble, which has less variance.
_REPETITION_PENALTY = 0.3
_SCALE_STEP = 0.03
_MAX_SCALE_STEPS = 7


def combine_margins(
    scorer: FoldScorer, trials: list[Trial], weights: np.ndarray
) -> list[np.ndarray]:
    """Return each fold's initial margins plus the weighted sum of what the trials add to them."""
    combined_margins = []
    for fold_index, initial_margins in enumerate(scorer.initial_margins):
        margins = initial_margins.copy()
        for trial, weight in zip(trials, weights.tolist(), strict=True):
            if weight:
                margins += weight * (trial.margins[fold_index] - initial_margins)
        combined_margins.append(margins)
    return combined_margins


def select_weights_greedily(
    scorer: FoldScorer, trials: list[Trial], loss_unit: float
) -> list[np.ndarray]:
    """Return the weights after each step of forward selection with replacement.

    This is the ensemble selection of Caruana et al. (2004). ``loss_unit`` is the reducible part of
    the best trial's loss.
    """
    unit_vectors = np.eye(len(trials))
    counts = unit_vectors[np.argmin([trial.loss for trial in trials])]
    penalty = _REPETITION_PENALTY * loss_unit / math.sqrt(sum(scorer.row_counts))
    weights_by_step = [counts]
    for n_selected in range(2, _SELECTION_STEPS + 1):
        losses = [
            scorer.compute_loss(combine_margins(scorer, trials, (counts + vector) / n_selected))
            for vector in unit_vectors
        ]
        counts = counts + unit_vectors[np.argmin(losses + penalty * counts / n_selected)]
        weights_by_step.append(counts / n_selected)
    return weights_by_step


def select_scale(scorer: FoldScorer, trials: list[Trial], weights: np.ndarray) -> float:
    """Return the factor of ``weights``, near 1, that calibrates the margins."""
    best_scale = 1.0
    best_loss = scorer.compute_loss(combine_margins(scorer, trials, weights))
    for direction in (1, -1):
        for step_count in range(1, _MAX_SCALE_STEPS + 1):
            scale = 1 + direction * step_count * _SCALE_STEP
            loss = scorer.compute_loss(combine_margins(scorer, trials, scale * weights))
            if loss >= best_loss:
                break
            best_scale, best_loss = scale, loss
        if best_scale != 1:
            break
    return best_scale
