"""Score out-of-fold margins by one metric."""

import math
from collections.abc import Mapping

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.data.dataset import Dataset
from gpuboost.formulas.math import log
from gpuboost.objectives.custom import UserDatasetView
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.training.evaluation import CustomMetric, EvalSet, MetricEvaluator
from gpuboost.training.state import BoostingConfig

# Whether the user maximizes a metric, by its name. The key None stands for the last metric.
MetricDirections = Mapping[str | None, bool]


class FoldScorer:
    """Its methods take an (n_outputs, n_rows) array per fold, and are collective operations.

    A *loss* is the mean score, negated if the metric is maximized, or infinity if it is undefined.
    """

    def __init__(
        self,
        backend: Backend,
        config: BoostingConfig,
        metric: str | CustomMetric,
        validation_sets: list[Dataset],
        initial_margins: list[np.ndarray],
        directions: MetricDirections,
    ) -> None:
        self.backend = backend
        self.initial_margins = initial_margins
        self._evaluator = MetricEvaluator(config.params, [metric], bool(config.custom_objective))
        self._eval_sets = list(map(self._create_eval_set, validation_sets, initial_margins))
        self.row_counts = [
            dataset.communicator.allreduce_sum(dataset.num_row()) for dataset in validation_sets
        ]
        eval_set = self._eval_sets[0]
        self.metric_name, _ = self._evaluator.compute_metrics(eval_set, eval_set.margins).popitem()
        is_maximized = directions.get(self.metric_name, directions.get(None))
        if is_maximized is None:
            is_maximized = self._evaluator.is_maximized(self.metric_name, eval_set)
        self.is_maximized = is_maximized

    def _create_eval_set(self, dataset: Dataset, margins: np.ndarray) -> EvalSet:
        backend = self.backend
        self._evaluator.check_labels(dataset, len(margins))
        label_info = self._evaluator.objective.build_label_info(dataset.upload_label_info(backend))
        user_view = UserDatasetView(backend, dataset, dataset)
        device_labels = DeviceLabels(backend, label_info)
        return EvalSet("", user_view, device_labels, backend.upload_array(margins), None)

    def compute_fold_scores(self, margins: list[Array]) -> list[float]:
        """``margins`` are on the host or in the backend's memory."""
        scores = []
        for eval_set, array in zip(self._eval_sets, margins, strict=True):
            if isinstance(array, np.ndarray):
                array = self.backend.upload_array(array)
            scores.append(self._evaluator.compute_metrics(eval_set, array)[self.metric_name])
        return scores

    def average_scores(self, scores: list[float]) -> float:
        """Weight the folds by their row counts. A fold whose score is NaN does not count."""
        counts, values = np.array([self.row_counts, scores])[:, ~np.isnan(scores)]
        return float(np.cumsum(counts * values)[-1] / counts.sum()) if len(counts) else math.nan

    def convert_to_loss(self, score: float) -> float:
        if not math.isfinite(score):
            return math.inf
        return -score if self.is_maximized else score

    def compute_loss(self, margins: list[Array]) -> float:
        return self.convert_to_loss(self.average_scores(self.compute_fold_scores(margins)))

    def compute_label_loss(self) -> float:
        """Return the loss if the labels were the predictions, under a logarithmic link."""
        margins = []
        for eval_set in self._eval_sets:
            label_info = eval_set.device_labels.label_info
            upper_bounds = label_info.upper_bounds
            fallback = 0 if upper_bounds is None else np.nan_to_num(upper_bounds, posinf=1)
            predictions = np.where(label_info.labels > 0, label_info.labels, fallback)
            predictions = np.maximum(predictions, 1e-30, dtype=np.float64)
            margins.append(np.ascontiguousarray(log(predictions)))
        return self.compute_loss(margins)
