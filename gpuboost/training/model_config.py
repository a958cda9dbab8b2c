"""The arguments that determine a model, which a fit and ``Booster.update`` resolve alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.model.model import Model
from gpuboost.objectives.base import Objective
from gpuboost.objectives.custom import CustomObjective
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.runtime_params import RuntimeParams
from gpuboost.training.inherited_columns import align_user_params
from gpuboost.training.inherited_params import inherit_params, override_missing
from gpuboost.training.state import BoostingConfig
from gpuboost.training.tree_updates import create_update_config
from gpuboost.training.unused_params import (
    check_feature_weights_are_used,
    check_objective_params_are_used,
)

# Model attributes that continued training must have too, and how an error describes them.
_REQUIRED_ATTRIBUTES = {"custom_objective": "custom objective", "class_weight": "class_weight"}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The user's parameters, and the model that they continue."""

    runtime_params: RuntimeParams
    initial_model: Model | None = None  # from `xgb_model`
    custom_objective: CustomObjective | None = None
    classes: np.ndarray | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)  # saved with the model

    def copy_with_user_params(self, **values: Any) -> Self:
        return replace(self, runtime_params=self.runtime_params.copy_with_user_params(**values))

    def copy_with_attributes(self, **values: str) -> Self:
        return replace(self, attributes={**self.attributes, **values})

    def resolve_params(self) -> ModelParams:
        """The user's parameters. The others are those of ``initial_model``, or the defaults."""
        user_params = dict(self.runtime_params.user_params)
        if self.initial_model is None:
            if user_params.get("num_class", 1) > 1:
                user_params.setdefault("objective", "multi:softmax")
            return ModelParams.from_validated(user_params)
        if self.runtime_params.process_type == "update":
            user_params.setdefault("n_estimators", self.initial_model.n_rounds)
        return inherit_params(self.initial_model, user_params, "xgb_model")

    def check_objective_params(self) -> None:
        """Raise ``ValueError`` if the user set a parameter of an objective that is not used."""
        objective = self.resolve_objective()
        check_objective_params_are_used(
            self.runtime_params.user_params,
            objective,
            [*self.runtime_params.eval_metric, objective.get_default_metric_name()],
            self.custom_objective is not None,
        )

    def count_custom_outputs(self) -> int | None:
        """The number of outputs that a custom objective may fit to one label column, if any."""
        if self.custom_objective is None or self.classes is not None:
            return None
        if self.runtime_params.ensemble or not self.resolve_objective().has_output_per_label_column:
            return None
        if self.initial_model is not None:
            return len(self.initial_model.base_margins)
        return self.runtime_params.num_target

    def check_target_count(self, dataset: Dataset) -> None:
        num_target = self.runtime_params.num_target
        if num_target is None or dataset.label_values is None or not dataset.num_row():
            return
        label_shape = dataset.label_values.get_values().shape
        n_columns = label_shape[1] if len(label_shape) == 2 else 1
        if num_target != n_columns and (n_columns, num_target) != (1, self.count_custom_outputs()):
            raise ValueError(f"num_target is {num_target}, but the labels have {n_columns} columns")

    def adapt_to_training_set(self, dataset: Dataset) -> Self:
        """Reconcile the columns and ``missing`` of ``dataset`` with ``initial_model``.

        The objective is final at this point, so this also rejects the parameters of other ones.
        """
        self.check_objective_params()
        self.check_target_count(dataset)
        model = self.initial_model
        if model is None:
            return self
        aligned_params = align_user_params(model, self.runtime_params.user_params, dataset)
        if dataset.missing is not None:
            model = override_missing(model, dataset.missing)
        return replace(self.copy_with_user_params(**aligned_params), initial_model=model)

    def resolve_objective(self) -> Objective:
        return create_objective(self.resolve_params())

    def mark_custom_objective(self) -> Self:
        """Record a custom objective, and check that ``initial_model`` was trained the same way."""
        config = (
            self.copy_with_attributes(custom_objective="yes") if self.custom_objective else self
        )
        initial_attributes = self.initial_model.attributes if self.initial_model else {}
        for name, description in _REQUIRED_ATTRIBUTES.items():
            if name in initial_attributes and name not in config.attributes:
                raise ValueError(
                    f"xgb_model was trained with a {description}, which this fit lacks"
                )
        return config

    def build_boosting_config(self) -> BoostingConfig:
        runtime_params = self.runtime_params
        objective = self.resolve_objective()
        names = [metric for metric in runtime_params.eval_metric if isinstance(metric, str)]
        if not names and not runtime_params.disable_default_eval_metric:
            names = [objective.get_default_metric_name()]
        # As in XGBoost, a repeated name counts once, and functions come last.
        metrics: list[Any] = [*dict.fromkeys(names), *filter(callable, runtime_params.eval_metric)]
        check_feature_weights_are_used(objective.params)
        return BoostingConfig(
            params=objective.params,
            metrics=metrics,
            custom_objective=self.custom_objective,
            n_custom_outputs=self.count_custom_outputs(),
            classes=self.classes,
            initial_model=self.initial_model,
            attributes=dict(self.attributes),
            update=create_update_config(runtime_params, self.initial_model, objective.params),
        )
