"""The training state that ``Booster.update`` keeps between its calls."""

import threading
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.dataset import Dataset
from gpuboost.devices.cost import CostEstimate
from gpuboost.devices.selection import select_backend
from gpuboost.model.model import Model
from gpuboost.objectives.custom import CustomObjective
from gpuboost.parameters.model_params import validate_model_param
from gpuboost.training.continuation import extend_model
from gpuboost.training.evaluation import EvalSet, MetricEvaluator
from gpuboost.training.model_config import ModelConfig
from gpuboost.training.state import TrainingState


class _DatasetSnapshot:
    """Detects a change of a dataset's table or metadata. Its setters replace these objects."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._attributes = dict(vars(dataset))

    def matches(self, dataset: Any) -> bool:
        return dataset is self.dataset and all(
            self._attributes.get(name) is value for name, value in vars(dataset).items()
        )


class ReplaceableObjective:
    """Calls the custom objective of the current round."""

    def __init__(self) -> None:
        self.function: CustomObjective | None = None

    def __call__(self, margins: Any, dataset: Any) -> tuple[Any, Any]:
        assert self.function is not None
        return self.function(margins, dataset)


def _select_session_backend(config: ModelConfig, dataset: Dataset) -> Backend:
    """The number of rounds is unknown, so the cost is that of the default ``n_estimators``."""
    objective = config.resolve_objective()
    n_trees = objective.params.n_estimators * objective.estimate_output_count(dataset)
    cost = CostEstimate.estimate_training(dataset.num_row(), dataset.table.n_columns, n_trees)
    runtime_params = config.runtime_params
    return select_backend(
        runtime_params.device, runtime_params.n_jobs, cost, dataset.table.device_id
    )


def _adapt_config(config: ModelConfig, dataset: Dataset) -> ModelConfig:
    """Resolve ``config`` against the training set, as ``train`` does."""
    max_bin = getattr(dataset, "max_bin", None)
    if max_bin is not None and "max_bin" not in config.runtime_params.user_params:
        config = config.copy_with_user_params(max_bin=validate_model_param("max_bin", max_bin))
    feature_weights = getattr(dataset, "feature_weights", None)
    if feature_weights is not None:
        config = config.copy_with_user_params(feature_weights=feature_weights.tolist())
    config = config.adapt_to_training_set(dataset).mark_custom_objective()
    if config.initial_model and "held_out" in config.initial_model.attributes:
        config = config.copy_with_attributes(held_out="no longer")
    initial_model = extend_model(config.initial_model, config.resolve_params(), dataset)
    return replace(config, initial_model=initial_model)


class TrainingSession:
    """A model in training on ``dataset``, whose caller runs one round at a time.

    It updates the margins of ``dataset`` and ``eval_sets`` in each round, so that the cost of
    evaluating them does not grow with the model.
    """

    def __init__(self, config: ModelConfig, dataset: Dataset, eval_sets: list[Dataset]) -> None:
        self._objective = ReplaceableObjective() if config.custom_objective else None
        config = _adapt_config(replace(config, custom_objective=self._objective), dataset)
        self._device_params = config.runtime_params.device, config.runtime_params.n_jobs
        self._backend = _select_session_backend(config, dataset)
        datasets = [dataset, *(eval_set for eval_set in eval_sets if eval_set is not dataset)]
        with self._backend.activate_context():
            self.state = TrainingState(
                self._backend,
                replace(config.build_boosting_config(), metrics=[]),
                dataset,
                {str(index): eval_set for index, eval_set in enumerate(datasets)},
            )
        for name in ("best_iteration", "best_score"):
            self.state.attributes.pop(name, None)
        self._snapshots = list(map(_DatasetSnapshot, datasets))
        self._checked_metrics: set[tuple[int, tuple[str, ...]]] = set()
        # The number of evaluations of each dataset whose margins `state` does not have.
        self._miss_counts = weakref.WeakKeyDictionary[Dataset, int]()
        self._has_failed = False
        self._model: Model | None = None
        self._model_lock = threading.Lock()  # threads may predict concurrently

    def list_eval_sets(self) -> list[Dataset]:
        """The datasets that are evaluated repeatedly, for a session that replaces this one."""
        evaluated_ids = {dataset_id for dataset_id, _ in self._checked_metrics}
        candidates = [snapshot.dataset for snapshot in self._snapshots[1:]]
        candidates = [dataset for dataset in candidates if id(dataset) in evaluated_ids]
        candidates += [dataset for dataset, count in self._miss_counts.items() if count > 1]
        return list(dict.fromkeys(candidates))

    def can_continue(
        self,
        dataset: Dataset,
        custom_objective: CustomObjective | None,
        device_params: tuple[str | None, int | None],
    ) -> bool:
        return (
            not self._has_failed
            and self._snapshots[0].matches(dataset)
            and (custom_objective is None) == (self._objective is None)
            and device_params == self._device_params
            and max(self._miss_counts.values(), default=0) <= 1
        )

    def run_round(self, custom_objective: CustomObjective | None) -> None:
        """Add a round. If that raises an exception, the model keeps the earlier ones."""
        if self._objective is not None:
            self._objective.function = custom_objective
        n_rounds = self.state.n_rounds
        try:
            with self._backend.activate_context():
                self.state.run_round()
        except BaseException:
            self.state.n_rounds = n_rounds
            self._has_failed = True
            raise
        self._model = None

    def set_learning_rate(self, learning_rate: float) -> None:
        self.state.learning_rate = learning_rate
        self._model = None

    def get_model(self) -> Model:
        with self._model_lock:
            if self._model is None:
                with self._backend.activate_context():
                    model = self.state.get_model()
                params = replace(model.params, learning_rate=self.state.learning_rate)
                self._model = replace(model, params=params)
            return self._model

    def _find_eval_set(self, dataset: Any) -> EvalSet | None:
        for snapshot, eval_set in zip(self._snapshots, self.state.eval_sets, strict=True):
            if snapshot.matches(dataset) and not self._has_failed:
                return eval_set
        return None

    def get_margins(self, data: Any) -> np.ndarray | None:
        """The (n_rows, n_outputs) margins of host data, or None if they must be predicted."""
        eval_set = self._find_eval_set(data)
        if eval_set is None or eval_set.user_view.is_reordered or data.table.device_id is not None:
            return None
        with self._backend.activate_context():
            return np.array(self._backend.download_array(eval_set.margins).T)

    def evaluate_metrics(
        self, dataset: Dataset, metrics: list[Any], is_margin_input: bool
    ) -> dict[str, float] | None:
        """The scores on ``dataset``, or None if its margins must be predicted."""
        eval_set = self._find_eval_set(dataset)
        if eval_set is None:
            if not self.state.params.has_dropout:  # a restart would change its rounding
                self._miss_counts[dataset] = self._miss_counts.get(dataset, 0) + 1
            return None
        evaluator = MetricEvaluator(self.state.params, metrics, is_margin_input)
        key = id(dataset), tuple(metric for metric in metrics if isinstance(metric, str))
        with self._backend.activate_context():
            if key not in self._checked_metrics:
                evaluator.check_labels(dataset, len(eval_set.margins))
                self._checked_metrics.add(key)
            return evaluator.compute_metrics(eval_set, eval_set.margins)

    def release_memory(self) -> None:
        """Free the training state. The session cannot be used afterwards."""
        del self.state
        for snapshot in self._snapshots:
            snapshot.dataset.release_caches()
        with self._backend.activate_context():
            self._backend.release_memory()


def create_untrained_model(config: ModelConfig, dataset: Dataset) -> Model:
    """The model without trees from which a custom objective starts on ``dataset``."""
    config = replace(config, custom_objective=ReplaceableObjective())
    return TrainingSession(config, dataset, []).get_model()
