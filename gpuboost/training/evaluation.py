"""Compute built-in and custom metrics on eval sets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import Array
from gpuboost.data.dataset import Dataset
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.metrics.direction import infer_metric_direction, make_probe_predictions
from gpuboost.metrics.registry import resolve_metric
from gpuboost.objectives.custom import UserDatasetView
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.utils.device_arrays import to_host

# `function(predictions, dataset) -> (name, value)` or a list of those, as XGBoost's `train` takes.
CustomMetric = Callable[[Any, Any], Any]
NamedScores = list[tuple[str, float]]


@dataclass
class EvalSet:
    """A dataset that is scored during training, with its current margins."""

    name: str
    user_view: UserDatasetView
    device_labels: DeviceLabels
    margins: Array
    binned_columns: Array  # None if `margins` is the training set's array


def _parse_custom_result(result: Any) -> NamedScores:
    try:
        pairs = result if isinstance(result, list) else [result]
        return [(str(name), float(value)) for name, value in pairs]
    except (TypeError, ValueError):
        raise TypeError(f"A custom metric must return (name, number), not {result!r}") from None


def _index_by_name(named_values: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in named_values:
        if name in values:
            raise ValueError(f"Metric names must be distinct, but two are called {name!r}")
        values[name] = value
    return values


class MetricEvaluator:
    """The metrics of one fit."""

    def __init__(
        self, params: ModelParams, metrics: Sequence[str | CustomMetric], is_margin_input: bool
    ) -> None:
        """With ``is_margin_input``, as for a custom objective, custom metrics receive margins."""
        self.objective = create_objective(params)
        self.metrics = [
            resolve_metric(metric, params) if isinstance(metric, str) else metric
            for metric in metrics
        ]
        self.is_margin_input = is_margin_input

    @property
    def has_only_built_in_metrics(self) -> bool:
        return all(isinstance(metric, Metric) for metric in self.metrics)

    @property
    def has_built_in_metric(self) -> bool:
        return any(isinstance(metric, Metric) for metric in self.metrics)

    def count_label_columns(self, dataset: Dataset) -> int:
        return len(self.objective.build_label_info(dataset).get_label_vectors())

    def check_labels(self, dataset: Dataset, n_outputs: int) -> None:
        """Check an eval set's labels against the objective and each metric."""
        accepts_one_column = (
            self.is_margin_input
            and self.objective.has_output_per_label_column
            and not self.has_built_in_metric
        )
        if accepts_one_column and self.count_label_columns(dataset) == 1:
            n_outputs = 1  # a custom objective may fit several outputs to it
        self.objective.check_labels(dataset, n_outputs)
        for metric in self.metrics:
            if isinstance(metric, Metric):
                metric.check_labels(dataset, self.objective, n_outputs)

    def _call_custom_metric(
        self, metric: CustomMetric, predictions: Any, dataset: Dataset
    ) -> NamedScores:
        if self.objective.has_class_index_predictions and not self.is_margin_input:
            predictions = predictions.argmax(axis=1)
        return _parse_custom_result(metric(predictions, dataset))

    def _compute_custom_metric(
        self, metric: CustomMetric, eval_set: EvalSet, values: Array
    ) -> NamedScores:
        """Score the rows of all ranks on the first rank, so that every rank has the same result."""
        arguments = eval_set.user_view.gather_user_arguments(values)
        communicator = eval_set.device_labels.label_info.communicator
        scores = self._call_custom_metric(metric, *arguments) if communicator.rank == 0 else []
        return communicator.allgather(scores)[0]

    def launch_metrics(self, eval_set: EvalSet) -> dict[str, PendingScore]:
        """Compute each metric's sums without synchronizing. All metrics must be built in."""
        inputs = MetricInputs(eval_set.device_labels, eval_set.margins, self.objective)
        metrics = cast(list[Metric], self.metrics)
        return _index_by_name(
            [(metric.name, metric.launch_evaluation(inputs)) for metric in metrics]
        )

    def compute_metrics(self, eval_set: EvalSet, margins: Array) -> dict[str, float]:
        inputs = MetricInputs(eval_set.device_labels, margins, self.objective)
        scores: NamedScores = []
        for metric in self.metrics:
            if isinstance(metric, Metric):
                pending_score = metric.launch_evaluation(inputs)
                sums = eval_set.device_labels.backend.download_arrays(pending_score.sums)
                scores.append((metric.name, pending_score.finalize_score(*sums)))
            else:
                values = inputs.get_predictions(IDENTITY_LINK if self.is_margin_input else None)
                scores += self._compute_custom_metric(metric, eval_set, values)
        return _index_by_name(scores)

    def _score_probes(self, name: str, eval_set: EvalSet) -> list[float]:
        """The custom metric ``name`` on each of ``make_probe_predictions``."""
        device_labels = eval_set.device_labels
        labels = device_labels.label_info.labels
        n_outputs = len(eval_set.margins)
        if self.objective.has_output_per_label_column and len(labels) != n_outputs:
            return []  # only the custom objective defines the ideal value of each output
        probes = make_probe_predictions(self.objective, labels, n_outputs, self.is_margin_input)
        user_view = eval_set.user_view
        probe_scores = []
        for probe in probes:
            values = device_labels.backend.upload_array(probe)
            for metric in self.metrics:
                if not isinstance(metric, Metric):
                    predictions = user_view.to_user_predictions(values)
                    scores = self._call_custom_metric(metric, predictions, user_view.user_dataset)
                    probe_scores += [score for score_name, score in scores if score_name == name]
        return probe_scores

    def is_maximized(self, name: str, eval_set: EvalSet) -> bool:
        """Whether higher is better. For a custom metric, the worker with the most rows decides."""
        for metric in self.metrics:
            if isinstance(metric, Metric) and metric.name == name:
                return metric.maximize
        communicator = eval_set.device_labels.label_info.communicator
        _, probe_rank = communicator.allreduce_max(
            (eval_set.device_labels.n_rows, communicator.rank)
        )
        probe_scores = self._score_probes(name, eval_set) if communicator.rank == probe_rank else []
        probe_scores = communicator.allgather(probe_scores)[probe_rank]
        return infer_metric_direction(name, probe_scores)


def evaluate_margins(
    params: ModelParams,
    metrics: Sequence[str | CustomMetric],
    dataset: Dataset,
    margins: Any,
    is_margin_input: bool = False,
) -> dict[str, float]:
    """The metrics of a trained model, from its (n_rows, n_outputs) ``margins`` on ``dataset``."""
    evaluator = MetricEvaluator(params, metrics, is_margin_input)
    evaluator.check_labels(dataset, margins.shape[1])
    backend = NumpyBackend()
    sorted_dataset = dataset.sort_by_group(drop_zero_weights=False)
    margins = to_host(margins)
    if sorted_dataset is not dataset:
        margins = margins[sorted_dataset.parent_row_indices]
    margins = np.array(margins.T, order="C")
    label_info = evaluator.objective.build_label_info(sorted_dataset.upload_label_info(backend))
    with backend.activate_context():
        user_view = UserDatasetView(backend, dataset, sorted_dataset)
        eval_set = EvalSet("", user_view, DeviceLabels(backend, label_info), margins, None)
        return evaluator.compute_metrics(eval_set, margins)
