"""The approximate median significance of the rows with the highest scores."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.formulas.math import log1p
from gpuboost.metrics.auc import CurveSampler
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.objectives.base import Objective

_BACKGROUND_REGULARIZATION = 10.0


def _interpolate_point(points: np.ndarray, n_selected: int) -> np.ndarray:
    """Return the weights of the first ``n_selected`` rows, as the mean over the orders of ties."""
    totals = points.sum(axis=1)
    tie_begin = np.searchsorted(totals, totals[n_selected - 1], "left")
    tie_end = np.searchsorted(totals, totals[n_selected - 1], "right")
    previous_point = points[tie_begin - 1] if tie_begin else 0
    fraction = (n_selected - tie_begin) / (tie_end - tie_begin)
    return previous_point + fraction * (points[tie_begin] - previous_point)


def _compute_significance(fraction: float, weight_scale: float, points: np.ndarray) -> float:
    """``points`` is the result of ``CurveSampler.compute_curve_points``."""
    points = points[:-1]  # one per threshold
    n_selected = int(fraction * len(points))
    if 0 < n_selected < len(points):
        points = _interpolate_point(points, n_selected)[None]
    signal = points[:, 0] / weight_scale
    background = points[:, 1] / weight_scale + _BACKGROUND_REGULARIZATION
    log_ratios = (signal + background) * log1p(signal / background) - signal
    return float(np.sqrt(2 * log_ratios.max(initial=0)))


@dataclass(frozen=True, kw_only=True)
class AmsMetric(Metric):
    """``argument`` is the fraction of the rows to select. With 0 or 1, the best one is used."""

    def has_valid_suffix(self) -> bool:
        return 0 <= (self.argument or 0) <= 1 and not self.has_minus_suffix

    def check_labels(self, dataset: Dataset, objective: Objective, n_outputs: int) -> None:
        if n_outputs > 1:
            raise ValueError(f"eval_metric {self.name!r} needs one output, not {n_outputs}")
        super().check_labels(dataset, objective, n_outputs)

    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        sampler = inputs.device_labels.get_derived_state(CurveSampler)
        labels, _ = inputs.device_labels.get_label_bounds()
        points = sampler.compute_curve_points(inputs.margins[0], labels[0], positive_class=1)
        finalize_score = partial(_compute_significance, self.argument or 0, sampler.weight_scale)
        return PendingScore([points], finalize_score)
