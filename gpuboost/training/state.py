"""One model in training: its data in the backend's memory, and the trees so far."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gpuboost.backends.protocol import Backend, BinnedMatrix
from gpuboost.backends.workspace import Workspace
from gpuboost.data.dataset import Dataset, LabelInfo
from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.objectives.base import GradientComputer
from gpuboost.objectives.custom import CustomGradients, CustomObjective, UserDatasetView
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.binned_dataset import EncodedTable, get_encoded_table
from gpuboost.training.dropout import TreeDropout
from gpuboost.training.evaluation import CustomMetric, EvalSet, MetricEvaluator
from gpuboost.training.input_attributes import CollisionRecorder, record_sparse_input
from gpuboost.training.margins import MarginEditor, predict_host_margins
from gpuboost.training.metric_log import MetricLog
from gpuboost.training.rounds import RoundRunner, compute_round_gradients
from gpuboost.training.tree_updates import UpdateConfig, UpdateRunner
from gpuboost.tree.constraints import normalize_constraints
from gpuboost.tree.grower import TreeGrower
from gpuboost.tree.tree_buffer import TreeStore
from gpuboost.tree.vector.components import normalize_projection_ratio
from gpuboost.tree.vector.grower import create_tree_grower
from gpuboost.tree.workspace_config import (
    build_tree_params,
    build_workspace_config,
    compute_min_weight,
)

Scores = dict[str, dict[str, float]]  # by eval set and metric


@dataclass(frozen=True)
class BoostingConfig:
    """The resolved description of one model to train, apart from the data."""

    params: ModelParams
    metrics: list[str | CustomMetric] = field(default_factory=list)
    custom_objective: CustomObjective | None = None
    classes: np.ndarray | None = None
    initial_model: Model | None = None  # for continued training
    attributes: dict[str, str] = field(default_factory=dict)  # saved with the model
    update: UpdateConfig | None = None  # if set, rounds change the trees of `initial_model`
    n_custom_outputs: int | None = None  # if set, the number of outputs for one label column


class TrainingState:
    """Create and use it inside ``backend.activate_context()``."""

    last_base_round = -1  # the index of the last round of an additive base, if there is one

    def __init__(
        self,
        backend: Backend,
        config: BoostingConfig,
        training_set: Dataset,
        eval_sets: dict[str, Dataset],
    ) -> None:
        self.backend = backend
        self.config = config
        self.communicator = training_set.communicator
        has_custom_objective = config.custom_objective is not None
        self.evaluator = MetricEvaluator(config.params, config.metrics, has_custom_objective)
        self.objective = self.evaluator.objective
        self.objective.check_world_size(self.communicator.world_size)

        uploaded_set = training_set.upload_label_info(backend)
        uploaded_eval_sets = {
            name: dataset.upload_label_info(backend) for name, dataset in eval_sets.items()
        }
        n_outputs = self._validate_labels(uploaded_set, list(uploaded_eval_sets.values()))
        dataset = uploaded_set.sort_by_group(drop_zero_weights=True)
        reordered_set = training_set if dataset is uploaded_set else dataset
        user_view = UserDatasetView(backend, training_set, reordered_set)
        dataset = dataset.upload_label_info(backend)
        label_info = self.objective.build_label_info(dataset)

        schema = config.initial_model.schema if config.initial_model else None
        max_bin = config.params.max_bin
        encoded = get_encoded_table(dataset, schema, backend, is_training=True, max_bin=max_bin)
        self.params = self._normalize_params(encoded.schema, n_outputs)
        self._model = self._create_model(encoded.schema, label_info, n_outputs)
        record_sparse_input(self._model, dataset)
        self.attributes = self._model.attributes  # shared by every result of `get_model`
        self.learning_rate = self.params.learning_rate
        initial_model = self._model
        if config.update:  # each round adds the updated trees of one initial round
            self._model = initial_model.select_rounds(range(0))
        self.n_rounds = self._model.n_rounds
        self._first_round = self.n_rounds
        # The last result of `get_model`, and the `_model` that it was derived from.
        self._returned_model = self._returned_source = self._model
        self._n_unevaluated_rounds = 0

        self.gradients = self._create_gradient_computer(user_view, label_info)
        min_weight = compute_min_weight(label_info.get_weight_vector(), self.communicator)
        self.bin_edges, binned_matrix = encoded.get_training_bins(backend, max_bin)
        uploaded_set.release_uploaded_label_info()
        dataset.release_uploaded_label_info()
        n_rows = self.communicator.allreduce_sum(dataset.num_row())
        self._collision_recorder = CollisionRecorder(initial_model, self.bin_edges, n_rows)
        self.workspace = self._create_workspace(dataset, encoded, binned_matrix, n_rows, min_weight)
        self._tree_store = TreeStore(self.workspace, self.bin_edges, self._model.schema)
        grower = create_tree_grower(
            self.workspace, self.params, self.communicator, self._tree_store
        )

        self._margin_editors = [MarginEditor(backend, encoded, self.workspace.margins)]
        self.eval_sets = [
            self._create_eval_set(name, eval_sets[name], uploaded_eval_sets[name], dataset)
            for name in eval_sets
        ]
        self._metric_log = None
        has_metrics = bool(eval_sets and config.metrics) and not config.update
        if grower.is_replay_enabled and has_metrics and self.evaluator.has_only_built_in_metrics:
            self._metric_log = MetricLog(self.workspace, self.evaluator, self.eval_sets)
        # Whether rounds may run before the scores of earlier ones are read.
        self.has_deferred_metrics = self._metric_log is not None and not has_custom_objective
        self._runner = self._create_runner(grower, initial_model)
        self._dropout = None
        if self.params.has_dropout and not config.update:
            self._dropout = TreeDropout(self.params, config.initial_model, self._margin_editors)

    def _create_runner(
        self, grower: TreeGrower, initial_model: Model
    ) -> RoundRunner | UpdateRunner:
        if self.config.update:
            return UpdateRunner(
                self.config.update,
                initial_model,
                self.gradients,
                self._tree_store,
                self.communicator,
                self._margin_editors,
            )
        return RoundRunner(
            self.params, grower, self.gradients, self.eval_sets, self._metric_log, self.communicator
        )

    def _validate_labels(self, training_set: Dataset, eval_sets: list[Dataset]) -> int:
        """Returns the number of outputs."""
        for dataset in (training_set, *eval_sets):
            dataset.table.check_not_empty(dataset.num_row())
        if self.config.initial_model:
            n_outputs = len(self.config.initial_model.base_margins)
        else:
            n_outputs = self.objective.count_outputs(self.objective.build_label_info(training_set))
        n_label_outputs = n_outputs
        if self.config.n_custom_outputs and self.evaluator.count_label_columns(training_set) == 1:
            n_outputs, n_label_outputs = self.config.n_custom_outputs, 1
        self.objective.check_labels(training_set, n_label_outputs)
        if eval_sets and n_label_outputs != n_outputs and self.evaluator.has_built_in_metric:
            raise ValueError(
                f"A built-in metric cannot score {n_outputs} outputs against one label column: "
                "set disable_default_eval_metric=True, and use only custom metrics"
            )
        for dataset in eval_sets:
            self.evaluator.check_labels(dataset, n_outputs)
        return n_outputs

    def _normalize_params(self, schema: Schema, n_outputs: int) -> ModelParams:
        """The parameters as the model saves them, with the objective's defaults made explicit."""
        params = normalize_constraints(self.config.params, schema)
        params = normalize_projection_ratio(params, n_outputs)
        objective_params = {**params.objective_params, **self.objective.get_parameter_values()}
        return replace(params, num_class=None, objective_params=objective_params)

    def _create_model(self, schema: Schema, label_info: LabelInfo, n_outputs: int) -> Model:
        config = self.config
        model = config.initial_model
        if model:
            attributes = model.attributes | config.attributes
            model = replace(model, params=self.params, attributes=attributes)
            if not (config.update and config.update.loses_intercept(model)):
                return model
        has_custom_gradients = config.custom_objective is not None
        base_margins = self.objective.compute_base_margins(
            label_info, n_outputs, has_custom_gradients
        )
        if model:
            return replace(model, base_margins=base_margins)
        forest = Forest.concatenate([])
        attributes = dict(config.attributes)
        return Model(self.params, schema, config.classes, base_margins, forest, attributes)

    def _create_gradient_computer(
        self, user_view: UserDatasetView, label_info: LabelInfo
    ) -> GradientComputer:
        base_margins = self._model.base_margins
        if self.config.custom_objective:
            return CustomGradients(self.config.custom_objective, user_view, len(base_margins))
        device_labels = DeviceLabels(self.backend, label_info)
        return self.objective.create_gradient_computer(device_labels, base_margins)

    def _create_workspace(
        self,
        dataset: Dataset,
        encoded: EncodedTable,
        binned_matrix: BinnedMatrix,
        n_rows: int,
        min_weight: float,
    ) -> Workspace:
        features = self.bin_edges.build_features(encoded.schema, self.params.max_cat_to_onehot)
        features["direction"] = self.params.monotone_constraints or 0
        initial_margins = self._predict_margins(self._model, dataset, encoded)
        workspace_config = build_workspace_config(
            self.backend,
            self.communicator,
            self.params,
            binned_matrix,
            features,
            tree_params=build_tree_params(
                self.params, n_rows, self.gradients.hess_factor, min_weight
            ),
            grad_factors=np.array(self.gradients.grad_factors),
            global_row_indices=encoded.global_row_indices,
            has_elementwise_loss=self.gradients.is_elementwise,
        )
        return Workspace(self.backend, binned_matrix, initial_margins, workspace_config)

    def _predict_margins(
        self, model: Model, dataset: Dataset, encoded: EncodedTable | None = None
    ) -> np.ndarray:
        """The margins of ``model`` on the host, as ``Backend.broadcast_margins`` takes them."""
        backend = self.backend
        base_margins = dataset.get_initial_margins(model.base_margins)
        if not model.n_rounds:
            return base_margins
        matrix = encoded.matrix if encoded else dataset.build_matrix(model.schema, backend.name)
        return predict_host_margins(backend, model, matrix, base_margins)

    def _create_eval_set(
        self, name: str, original_set: Dataset, uploaded_set: Dataset, training_set: Dataset
    ) -> EvalSet:
        backend = self.backend
        dataset = uploaded_set.sort_by_group(drop_zero_weights=False)
        if dataset.has_same_rows(training_set):
            margins = self.workspace.margins
            binned_columns = None
        else:
            encoded = get_encoded_table(dataset, self._model.schema, backend, is_training=False)
            margins = self._predict_margins(self._model, dataset, encoded)
            margins = backend.broadcast_margins(margins, dataset.num_row())
            binned_columns = encoded.get_binned_columns(backend, self.bin_edges)
            self._margin_editors.append(MarginEditor(backend, encoded, margins))
        device_labels = DeviceLabels(backend, self.objective.build_label_info(dataset))
        reordered_set = original_set if dataset is uploaded_set else dataset
        user_view = UserDatasetView(backend, original_set, reordered_set)
        return EvalSet(name, user_view, device_labels, margins, binned_columns)

    def run_round(self, is_evaluated: bool = False) -> None:
        """Add a round. If it ``is_evaluated``, a later ``pop_scores`` returns its metrics."""
        learning_rate = self.learning_rate
        if self._dropout:
            compute_gradients = partial(
                compute_round_gradients, self.workspace, self.gradients, self.params, self.n_rounds
            )
            model = self._collect_trees()
            learning_rate = self._dropout.drop_trees(model, learning_rate, compute_gradients)
        self._runner.run_round(self.n_rounds, learning_rate, is_evaluated)
        self.n_rounds += 1
        if is_evaluated and self.has_deferred_metrics:
            self._n_unevaluated_rounds += 1
        self._check_divergence(fetch_trees=self.config.custom_objective is not None)

    def pop_scores(self) -> Scores:
        """The metrics of the oldest round whose metrics have not been read."""
        if self._metric_log is None:
            return self.evaluate_metrics()
        if self.has_deferred_metrics:
            self._n_unevaluated_rounds -= 1
        scores = self._metric_log.pop_scores()
        self._check_scores(scores)
        return scores

    def discard_unevaluated_rounds(self) -> None:
        """Drop the rounds that ran past an early stop. No more can be added afterwards."""
        self.n_rounds -= self._n_unevaluated_rounds
        self._n_unevaluated_rounds = 0

    def _check_divergence(self, fetch_trees: bool) -> None:
        """Check the trees that are on the host, which with ``fetch_trees`` is all of them."""
        if fetch_trees:
            self._tree_store.fetch_trees()
        tree_index = self._tree_store.first_diverged_tree
        if tree_index is None:
            return
        round_index = self._first_round + tree_index // self._model.trees_per_round
        if round_index >= self.n_rounds - self._n_unevaluated_rounds:  # it may yet be discarded
            return
        if self.config.custom_objective:
            raise ValueError(
                "The custom objective returned NaN, infinity or a value beyond float32 "
                f"in round {round_index}"
            )
        raise ValueError(
            f"Training diverged in round {round_index}: lower learning_rate, raise reg_lambda or "
            "set max_delta_step"
        )

    def _check_scores(self, scores: Scores) -> None:
        """A score that is not finite may be the first sign of divergence."""
        for metric_scores in scores.values():
            if not all(map(math.isfinite, metric_scores.values())):
                self._check_divergence(fetch_trees=True)

    def evaluate_metrics(self, n_rounds: int | None = None) -> Scores:
        """Each eval set's metrics: now, or as they were after ``n_rounds``."""
        scores = {}
        for eval_set in self.eval_sets:
            margins = eval_set.margins
            if n_rounds is not None and n_rounds != self.n_rounds:
                dataset = eval_set.user_view.reordered_dataset
                model = self.get_earlier_model(n_rounds)
                host_margins = self._predict_margins(model, dataset)
                margins = self.backend.broadcast_margins(host_margins, dataset.num_row())
            scores[eval_set.name] = self.evaluator.compute_metrics(eval_set, margins)
            self._check_scores(scores)
        return scores

    def _collect_trees(self) -> Model:
        """The model with all rounds so far, without the scaling of dropout."""
        self._check_divergence(fetch_trees=True)
        if self._tree_store.forests:
            forest = Forest.concatenate([self._model.forest, *self._tree_store.forests])
            self._model = replace(self._model, forest=forest)
            self._tree_store.forests = []
        if self._model.n_rounds > self.n_rounds:
            self._model = self._model.select_rounds(range(self.n_rounds))
        return self._model

    def get_model(self) -> Model:
        """The model with all rounds so far. On a GPU, this synchronizes."""
        model = self._collect_trees()
        if model is not self._returned_source:
            self._collision_recorder.update_attribute(model)
            self._returned_source = model
            self._returned_model = self._dropout.scale_model(model) if self._dropout else model
        return self._returned_model

    def get_earlier_model(self, n_rounds: int) -> Model:
        """The model as it was after ``n_rounds``, before later rounds scaled any dropped trees."""
        self.get_model()  # updates `_model`
        model = self._model.select_rounds(range(n_rounds))
        return self._dropout.scale_model(model) if self._dropout else model
