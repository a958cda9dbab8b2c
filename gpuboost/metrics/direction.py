"""Infer whether a user's metric is maximized, by probing it with synthetic predictions."""

from collections.abc import Callable

import numpy as np

from gpuboost.formulas import links
from gpuboost.objectives.base import Objective

_RELATIVE_TOLERANCE = 1e-6  # smaller changes in a metric are rounding error

_INVERSE_LINKS: dict[links.Link, Callable[[np.ndarray], np.ndarray]] = {
    links.SIGMOID_LINK: lambda probabilities: np.log(probabilities / (1 - probabilities)),
    links.STEP_LINK: lambda labels: 2 * labels - 1,
    links.EXPM1_LINK: np.log1p,
    links.SOFTMAX_LINK: np.log,
    links.EXP_LINK: np.log,
}


def make_probe_predictions(
    objective: Objective, labels: np.ndarray, n_outputs: int, is_margin: bool
) -> list[np.ndarray]:
    """Return ideal predictions, the same in reverse label order, and partially incorrect ones.

    The list is empty if the objective has no ideal predictions.
    """
    ideal = objective.make_ideal_predictions(labels, n_outputs)
    if ideal is None:
        return []
    order = np.argsort(labels, axis=1)
    inverted = np.empty(ideal.shape)
    np.put_along_axis(inverted, order, np.take_along_axis(ideal, order[:, ::-1], 1), 1)
    half_inverted = np.where(np.argsort(order, axis=1) % 2, ideal, inverted)
    probes = [ideal, inverted, half_inverted]
    if not objective.is_multiclass and objective.link is not links.STEP_LINK:
        biased_low = 0.25 * ideal + 0.75 * ideal.min(axis=1, keepdims=True)
        biased_high = 0.25 * ideal + 0.75 * ideal.max(axis=1, keepdims=True)
        probes += [biased_low, biased_high]
    if is_margin and objective.link in _INVERSE_LINKS:
        probes = [_INVERSE_LINKS[objective.link](probe) for probe in probes]
    return [np.array(probe, np.float64, order="C") for probe in probes]


def infer_metric_direction(name: str, probe_scores: list[float]) -> bool:
    """Whether to maximize. The ideal predictions must beat the inverted ones and lose to none."""
    if len(probe_scores) >= 3 and not np.isnan(probe_scores).any():
        differences = probe_scores[0] - np.array(probe_scores[1:])
        finite_scores = np.nan_to_num(probe_scores, posinf=0, neginf=0)
        tolerance = _RELATIVE_TOLERANCE * np.abs(finite_scores).max()
        is_consistent = (np.sign(differences[0]) * differences >= -tolerance).all()
        if abs(differences[0]) > tolerance and is_consistent:
            return bool(differences[0] > 0)
    raise ValueError(
        f"Early stopping cannot infer whether higher {name!r} is better. Set maximize in "
        "train or cv, or pass callbacks=[EarlyStopping(rounds, maximize=...)]"
    )
