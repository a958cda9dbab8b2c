"""Access to an estimator's model: its booster, fitted attributes and model files."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError

from gpuboost.backends.links import apply_link
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.booster import Booster, ModelSource
from gpuboost.data.encoding import parse_missing_sentinel
from gpuboost.estimators.loaded_params import select_loaded_params
from gpuboost.estimators.params import EstimatorParams
from gpuboost.formulas.links import IDENTITY_LINK, SOFTMAX_LINK, SORT_LINK, STEP_LINK
from gpuboost.inference.warm_up import warm_up_model
from gpuboost.model import importance
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.ensemble import get_saved_ensemble
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.runtime_params import get_training_parameters, parse_params
from gpuboost.parameters.validation import validate_seed
from gpuboost.serialization.xgboost.conversion import convert_to_xgboost
from gpuboost.training.inherited_params import override_missing
from gpuboost.training.loop import EvalHistory


class ModelAccessors(EstimatorParams):
    """The methods and properties of an estimator that neither train nor predict."""

    _default_objective = "reg:squarederror"

    _booster: Booster  # set by `fit` and `load_model`
    # For each parameter that `load_model` has set: its value before that, and the loaded one.
    _loaded_params: Mapping[str, tuple[Any, Any]] = {}
    _loaded_feature_names: list[str] | None = None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_booster")

    def __sklearn_clone__(self) -> Self:
        """An unfitted copy, in which loaded parameters still refer to the loaded columns."""
        estimator = super().__sklearn_clone__()
        if self._loaded_params:
            estimator._loaded_params = self._loaded_params
            estimator._loaded_feature_names = self._loaded_feature_names
        return estimator

    def _is_loaded_param(self, name: str) -> bool:
        """Whether the current value of a parameter is from ``load_model``, not from the user."""
        if name not in self._loaded_params:
            return False
        value = getattr(self, name)
        _, loaded_value = self._loaded_params[name]
        return type(value) is type(loaded_value) and value == loaded_value

    def _apply_params(self, values: dict[str, Any]) -> None:
        if "missing" in values and self.__sklearn_is_fitted__():
            missing = parse_missing_sentinel(values["missing"])
            if missing != parse_missing_sentinel(self.missing):
                booster = self._booster.copy()  # the user may hold the current one
                self._booster = booster._copy_with_model(override_missing(booster.model, missing))
        if self._loaded_params:
            self._loaded_params = {
                name: entry for name, entry in self._loaded_params.items() if name not in values
            }

    def _get_training_params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in get_training_parameters()}

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters in the form that ``train`` and ``cv`` accept.

        Returns
        -------
        dict
            ``objective`` and the training parameters that are set, without ``n_estimators``. It
            does not include the values that the hyperparameter search selected.

        Examples
        --------
        >>> sorted(model.get_xgb_params())
        ['device', 'objective']
        """
        params = self._get_training_params() | {"n_estimators": None}
        if self.objective in (None, self._default_objective):
            params["objective"] = self._default_objective
            if self.__sklearn_is_fitted__():  # a classifier selects it by the number of classes
                params["objective"] = self.get_booster().model.params.objective
        if isinstance(params["random_state"], np.random.RandomState | np.random.Generator):
            params["random_state"] = validate_seed("random_state", params["random_state"])
        return {name: value for name, value in params.items() if value is not None}

    def get_num_boosting_rounds(self) -> int:
        """Return the number of rounds, as ``num_boost_round`` for ``train`` and ``cv``.

        Returns
        -------
        int
            ``n_estimators`` if it is set. Otherwise, the rounds of the fitted model, or 100 before
            ``fit``.

        Examples
        --------
        >>> model.get_num_boosting_rounds()
        5
        """
        if self.n_estimators is not None:
            return self.n_estimators
        if self.__sklearn_is_fitted__():
            return self.get_booster().num_boosted_rounds()
        return ModelParams.n_estimators

    def get_booster(self) -> Booster:
        """Return the underlying model.

        Returns
        -------
        Booster
            The booster that this estimator predicts with, not a copy.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If neither ``fit`` nor ``load_model`` has been called.

        Examples
        --------
        >>> model.get_booster().num_boosted_rounds()
        5
        """
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} needs fit or load_model first")
        return self._booster

    def evals_result(self) -> EvalHistory:
        """Return the evaluation history of the last ``fit``.

        Returns
        -------
        dict
            ``result["validation_0"][metric_name]`` is a list with a score for each round that ran,
            including those after the best round. It is empty after ``load_model``, and after a fit
            with neither an eval set nor early stopping.

        Examples
        --------
        >>> model = gpuboost.GPUBoostRegressor(n_estimators=3, device="numpy")
        >>> len(model.fit(X, y, eval_set=[(X, y)]).evals_result()["validation_0"]["rmse"])
        3
        """
        self.get_booster()
        return getattr(self, "evals_result_", {})

    @property
    def best_iteration(self) -> int:
        """The index of the best round, as an int. Early stopping makes it the last round.

        Without early stopping, it raises ``AttributeError``.

        Examples
        --------
        >>> model = gpuboost.GPUBoostRegressor(n_estimators=9, device="numpy")
        >>> model = model.set_params(early_stopping_rounds=2).fit(X, y, eval_set=[(X, y)])
        >>> model.best_iteration
        8
        """
        return self.get_booster().best_iteration

    @property
    def best_score(self) -> float:
        """The value of the early stopping metric at ``best_iteration``, as a float.

        Without early stopping, it raises ``AttributeError``.

        Examples
        --------
        >>> model = gpuboost.GPUBoostRegressor(n_estimators=9, device="numpy")
        >>> model = model.set_params(early_stopping_rounds=2).fit(X, y, eval_set=[(X, y)])
        >>> model.best_score == min(model.evals_result()["validation_0"]["rmse"])
        True
        """
        return self.get_booster().best_score

    @property
    def best_params_(self) -> dict[str, Any]:
        """The parameters that the hyperparameter search selected, as a dict.

        A fit with them gives the same trees without a search. They are saved with the model. If
        no search ran, as when ``n_estimators`` is set, it raises ``AttributeError``.

        Examples
        --------
        >>> tuned_model = gpuboost.GPUBoostRegressor().fit(X, y)  # doctest: +SKIP
        >>> model = gpuboost.GPUBoostRegressor(**tuned_model.best_params_)  # doctest: +SKIP
        """
        model = self.get_booster().model
        if "chosen" not in model.attributes:
            raise AttributeError("best_params_ is only defined after a fit without n_estimators")
        params = model.saved_params.to_dict() | get_saved_ensemble(model.attributes)
        return {name: params[name] for name in model.attributes["chosen"].split() if name in params}

    @property
    def intercept_(self) -> np.ndarray:
        """The prediction before any tree, as an ndarray of shape (n_outputs,).

        It has the scale of ``base_score``. For softmax and hinge objectives, it holds margins.

        Examples
        --------
        >>> model.intercept_.shape
        (1,)
        """
        model = self.get_booster().model
        link = OBJECTIVES[model.params.objective].link
        if link in (SOFTMAX_LINK, SORT_LINK, STEP_LINK):
            link = IDENTITY_LINK
        return apply_link(NumpyBackend(), link, model.base_margins[:, None].copy())[:, 0]

    @property
    def n_features_in_(self) -> int:
        """The number of features in training, as an int.

        Examples
        --------
        >>> model.n_features_in_
        2
        """
        return self.get_booster().num_features()

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names in training, as an object ndarray of shape (n_features,).

        If the training data had no column names, it raises ``AttributeError``.

        Examples
        --------
        >>> model.feature_names_in_
        array(['size', 'city'], dtype=object)
        """
        names = self.get_booster().feature_names
        if names is None:
            raise AttributeError("feature_names_in_ needs a model trained on a data frame")
        return np.array(names, dtype=object)

    @property
    def feature_importances_(self) -> np.ndarray:
        """The importance of each feature, as an ndarray of shape (n_features,).

        It measures ``importance_type``, by default the mean gain of the feature's splits. The
        values sum to 1, or are all 0 if the model has no splits.

        Examples
        --------
        >>> model.feature_importances_
        array([1., 0.])
        """
        model = self.get_booster().model
        scores = importance.compute_feature_importances(model, self.importance_type or "gain")
        return scores / (scores.sum() or 1.0)

    @fill_docstring
    def save_model(self, fname: str | os.PathLike[str], format: str | None = None) -> None:
        """Save the model, or export it for another runtime.

        gpuboost's format includes the columns, the classes, ``missing`` and the parameters that
        determine the model. It does not include ``device``, ``n_jobs`` or the evaluation history.

        Parameters
        ----------
        fname : {output_path}
        format : {format}

        Raises
        ------
        ValueError
            If ``format`` cannot represent the model. The message names the column.

        Examples
        --------
        >>> model.save_model("model.json")
        """
        self.get_booster().save_model(fname, format)

    def to_xgboost(self) -> Any:
        """Return this model as an estimator of XGBoost, for tools that require its classes.

        It is the loaded export of ``save_model``, and needs XGBoost 3.1 or later. It has none of
        the training parameters but the objective.

        Returns
        -------
        xgboost.XGBClassifier, xgboost.XGBRegressor or xgboost.XGBRanker
            An independent, fitted copy. A classifier predicts indices into ``classes_``.

        Raises
        ------
        ValueError
            If XGBoost cannot represent the model. The message names the column.

        Examples
        --------
        >>> explainer = shap.TreeExplainer(model.to_xgboost())  # doctest: +SKIP
        """
        booster = self.get_booster()
        class_name = "XGBClassifier" if is_classifier(self) else "XGBRegressor"
        if OBJECTIVES[booster.model.params.objective].is_ranking:
            class_name = "XGBRanker"
        return convert_to_xgboost(booster.model, class_name, booster.n_jobs)

    def _get_saved_extra_params(self, model: Model) -> dict[str, Any]:
        """This class's own parameters that ``model`` holds. Raises if it is for another class."""
        if model.classes is not None:
            raise TypeError(f"This model needs a GPUBoostClassifier, not a {type(self).__name__}")
        return {}

    def _select_loaded_params(self, model: Model, user_params: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor parameters that ``load_model`` takes from ``model``."""
        return self._get_saved_extra_params(model) | select_loaded_params(model, user_params)

    @fill_docstring
    def load_model(self, fname: ModelSource) -> Self:
        """Load a saved model, and the parameters that its file holds.

        The other parameters keep the values that were set. An XGBoost file holds neither
        ``missing`` nor the tree parameters. Constraints are loaded by column name if there are
        names, and ``feature_types`` is restored if it is unset and a category is a number.

        Parameters
        ----------
        fname : {model_source}

        Returns
        -------
        self
            This estimator, fitted. It has no ``device_`` and no evaluation history.

        Raises
        ------
        ValueError
            If the file is corrupt, holds an unsupported model, or has another ``missing`` value.
        TypeError
            If the model needs another estimator class, such as a classifier.

        Examples
        --------
        >>> model.save_model("model.json")
        >>> type(model)().load_model("model.json").n_estimators
        5
        """
        metrics = parse_params({"eval_metric": self.eval_metric}).eval_metric
        booster_params = {
            "device": self.device,
            "n_jobs": self.n_jobs,
            "eval_metric": [metric for metric in metrics if isinstance(metric, str)],
            "disable_default_eval_metric": self.disable_default_eval_metric,
        }
        booster = Booster(booster_params)._read_model(fname)
        model = booster.model
        # The values from an earlier `load_model` must not pass as the user's.
        restored_params = {
            name: previous_value
            for name, (previous_value, _) in self._loaded_params.items()
            if self._is_loaded_param(name)
        }
        user_params = vars(self) | restored_params
        loaded_params = self._select_loaded_params(model, user_params)
        missing = parse_missing_sentinel((user_params | loaded_params)["missing"])

        for name, value in (restored_params | loaded_params).items():
            setattr(self, name, value)
        self._loaded_params = {
            name: (user_params.get(name), value) for name, value in loaded_params.items()
        }
        self._loaded_feature_names = booster.feature_names
        self._booster = booster._copy_with_model(override_missing(model, missing))
        for name in ("device_", "evals_result_"):
            self.__dict__.pop(name, None)
        warm_up_model(self._booster.model, self.device)
        return self
