"""The estimators under XGBoost's names, with XGBoost's defaults and no hyperparameter search."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from gpuboost.booster import Booster
from gpuboost.callback import EarlyStopping
from gpuboost.data.dataset import Dataset
from gpuboost.engine.config import TrainingConfig
from gpuboost.estimators.base import Estimator
from gpuboost.estimators.classifier import GPUBoostClassifier
from gpuboost.estimators.params import generate_constructor
from gpuboost.estimators.ranker import GPUBoostRanker
from gpuboost.estimators.regressor import GPUBoostRegressor
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.declaration import Parameter
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.validation import validate_integer

_FOREST_DEFAULTS = {
    "learning_rate": 1.0,
    "subsample": 0.8,
    "colsample_bynode": 0.8,
    "reg_lambda": 1e-5,
}


class XGBModel(Estimator):
    """The base class of the estimators that have XGBoost's names.

    On its own, it is a regressor without a ``score`` method.

    {xgboost_overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuboost as xgb
    >>> isinstance(xgb.XGBClassifier(), xgb.XGBModel)
    True
    """

    _n_estimators_description = "Boosting rounds. A round adds a tree per output."

    @classmethod
    def _get_declared_parameters(cls) -> dict[str, Parameter]:
        parameters = super()._get_declared_parameters()
        parameters["n_estimators"] = replace(
            parameters["n_estimators"],
            type_description="int, default=100",
            description=cls._n_estimators_description,
        )
        for name, default in cls._default_overrides.items():
            type_name = parameters[name].type_description.partition(", default")[0]
            type_description = f"{type_name}, default={default!r}"
            parameters[name] = replace(parameters[name], type_description=type_description)
        return parameters

    @classmethod
    def _get_constructor_defaults(cls) -> dict[str, Any]:
        return super()._get_constructor_defaults() | {"enable_categorical": True}

    @property
    def _Booster(self) -> Booster:
        """XGBoost's attribute, which programs assign to wrap a booster in an estimator."""
        return self.get_booster()

    @_Booster.setter
    def _Booster(self, booster: Booster) -> None:
        self._booster = booster

    def _get_callbacks(self) -> Any:
        """Enable ``save_best``: XGBoost's estimators predict with the best round without it too."""
        if not isinstance(self.callbacks, list | tuple):
            return self.callbacks
        callbacks = list(self.callbacks)
        for index, callback in enumerate(callbacks):
            if type(callback) is EarlyStopping and not callback.save_best:
                warnings.warn(
                    "save_best=False has no effect: an estimator predicts with its best round, "
                    "and its booster is truncated to it. To keep the later rounds, use train",
                    stacklevel=2,
                )
                callbacks[index] = copy.copy(callback)
                callbacks[index].save_best = True
        return callbacks

    def _create_config(
        self, xgb_model: Any, verbose: bool | int | None, feature_weights: Any = None
    ) -> TrainingConfig:
        return replace(
            super()._create_config(xgb_model, verbose, feature_weights), is_tuning_enabled=False
        )

    def _set_labels(
        self, dataset: Dataset, y: Any, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig:
        dataset.set_label(y)
        return config

    def get_num_boosting_rounds(self) -> int:
        return ModelParams.n_estimators if self.n_estimators is None else self.n_estimators


class XGBRegressor(GPUBoostRegressor, XGBModel):
    """``GPUBoostRegressor`` with the name and the defaults of XGBoost's regressor.

    {xgboost_overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuboost as xgb
    >>> model = xgb.XGBRegressor(device="numpy").fit([[1], [2]] * 5, [0, 10] * 5)
    >>> model.get_booster().num_boosted_rounds(), model.predict([[2]]).round(1)
    (100, array([10.]))
    """

    _default_overrides: ClassVar[Mapping[str, Any]] = {"objective": "reg:squarederror"}


class XGBClassifier(GPUBoostClassifier, XGBModel):
    """``GPUBoostClassifier`` with the name and the defaults of XGBoost's classifier.

    With more than two classes, the objective ``binary:logistic`` selects ``multi:softprob``.

    {xgboost_overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuboost as xgb
    >>> model = xgb.XGBClassifier(n_estimators=5, device="numpy")
    >>> model.fit([[1], [2]] * 5, ["no", "yes"] * 5).predict([[2]]).tolist()
    ['yes']
    """

    _default_overrides: ClassVar[Mapping[str, Any]] = {"objective": "binary:logistic"}

    def _create_config(
        self, xgb_model: Any, verbose: bool | int | None, feature_weights: Any = None
    ) -> TrainingConfig:
        config = super()._create_config(xgb_model, verbose, feature_weights)
        if config.initial_model is not None and self.objective == self._default_objective:
            objective_name = config.initial_model.params.objective
            if OBJECTIVES[objective_name].is_multiclass:
                return config.copy_with_user_params(objective=objective_name)
        return config


class XGBRanker(GPUBoostRanker, XGBModel):
    """``GPUBoostRanker`` with the name and the defaults of XGBoost's ranker.

    {xgboost_overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuboost as xgb
    >>> model = xgb.XGBRanker(n_estimators=5, device="numpy")
    >>> model = model.fit([[1], [2]] * 10, [0, 1] * 10, group=[2] * 10)
    >>> model.predict([[1], [2]]).argmax().item()
    1
    """

    _default_overrides: ClassVar[Mapping[str, Any]] = {"objective": "rank:ndcg"}


class _RandomForestModel(XGBModel):
    """Trains one round of ``n_estimators`` parallel trees."""

    _n_estimators_description = "Trees in the forest, per output."

    def _get_training_params(self) -> dict[str, Any]:
        params = super()._get_training_params()
        tree_count = validate_integer("n_estimators", super().get_num_boosting_rounds(), 1)
        if params["num_parallel_tree"] not in (None, tree_count):
            raise ValueError(
                f"num_parallel_tree is {params['num_parallel_tree']}, but {type(self).__name__} "
                f"takes its number of trees from n_estimators, which is {tree_count}"
            )
        return params | {"n_estimators": 1, "num_parallel_tree": tree_count}

    def _create_config(
        self, xgb_model: Any, verbose: bool | int | None, feature_weights: Any = None
    ) -> TrainingConfig:
        if self.early_stopping_rounds or self.callbacks:
            raise NotImplementedError(
                f"{type(self).__name__} trains one round, so it supports neither "
                "early_stopping_rounds nor callbacks"
            )
        return super()._create_config(xgb_model, verbose, feature_weights)

    def _select_loaded_params(self, model: Model, user_params: Mapping[str, Any]) -> dict[str, Any]:
        params = super()._select_loaded_params(model, user_params)
        return params | {"n_estimators": model.params.num_parallel_tree, "num_parallel_tree": None}

    def get_num_boosting_rounds(self) -> int:
        return 1


class XGBRFRegressor(XGBRegressor, _RandomForestModel):
    """A random forest for regression: one boosting round of ``n_estimators`` averaged trees.

    ``early_stopping_rounds`` and ``callbacks`` are not supported.

    {xgboost_overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuboost as xgb
    >>> model = xgb.XGBRFRegressor(n_estimators=5, device="numpy").fit([[1], [2]] * 9, [0, 10] * 9)
    >>> len(model.get_booster().get_dump()), model.predict([[2]]).round(1)
    (5, array([10.]))
    """

    _default_overrides: ClassVar[Mapping[str, Any]] = {
        **XGBRegressor._default_overrides,
        **_FOREST_DEFAULTS,
    }


class XGBRFClassifier(XGBClassifier, _RandomForestModel):
    """A random forest for classification: one boosting round of ``n_estimators`` averaged trees.

    ``early_stopping_rounds`` and ``callbacks`` are not supported.

    {xgboost_overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuboost as xgb
    >>> model = xgb.XGBRFClassifier(n_estimators=5, device="numpy")
    >>> model.fit([[1], [2]] * 9, ["no", "yes"] * 9).predict([[2]]).tolist()
    ['yes']
    """

    _default_overrides: ClassVar[Mapping[str, Any]] = {
        **XGBClassifier._default_overrides,
        **_FOREST_DEFAULTS,
    }


generate_constructor(XGBModel)
generate_constructor(XGBRegressor)
generate_constructor(XGBClassifier)
generate_constructor(XGBRanker)
generate_constructor(XGBRFRegressor)
generate_constructor(XGBRFClassifier)
