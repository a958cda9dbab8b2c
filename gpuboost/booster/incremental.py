"""The methods of ``Booster`` that configure, train and evaluate it one round at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from gpuboost.booster.base import BoosterBase, check_is_dmatrix
from gpuboost.booster.session import TrainingSession
from gpuboost.data.dataset import Dataset
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.metrics.registry import get_default_metric_name
from gpuboost.objectives.custom import CustomObjective
from gpuboost.objectives.registry import get_objective_class
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.runtime_params import RuntimeParams, list_param_pairs, parse_params
from gpuboost.serialization.xgboost import config as xgboost_config
from gpuboost.training.evaluation import CustomMetric, evaluate_margins
from gpuboost.training.inherited_params import override_params


def _get_metric_names(runtime_params: RuntimeParams) -> list[str]:
    names = [metric for metric in runtime_params.eval_metric if isinstance(metric, str)]
    if len(names) != len(runtime_params.eval_metric):
        raise TypeError("The eval_metric of a Booster takes names, not functions")
    return list(dict.fromkeys(names))


def _check_adds_plain_rounds(runtime_params: RuntimeParams) -> None:
    """Reject the settings that apply to a whole fit, which ``update`` cannot follow."""
    if runtime_params.process_type == "update":
        raise ValueError('Pass process_type="update" to train with xgb_model, not to a Booster')
    if runtime_params.ensemble:
        raise ValueError("Pass ensemble to train or to an estimator, not to a Booster")


class IncrementalTrainingMixin(BoosterBase):
    def _set_model_params(self, user_params: dict[str, Any]) -> None:
        if "objective" in user_params:
            get_objective_class(user_params["objective"])  # validates the name
        if self._boosting_loop is not None:
            self._boosting_loop.set_params(user_params)
        elif self._is_empty():
            self._pending_params |= user_params
        elif self._session is not None and user_params.keys() == {"learning_rate"}:
            self._session.set_learning_rate(user_params["learning_rate"])
        else:
            self._replace_model(override_params(self.model, user_params, "this Booster"))

    def set_param(self, params: Any, value: Any = None) -> None:
        """Set parameters, as the constructor does. Those of training apply to later rounds.

        A callback cannot set the metrics. In ``cv``, on a cluster, with dropout and with an
        ensemble, it can set only ``learning_rate``.

        Parameters
        ----------
        params : str, dict or list of (str, object) tuples
            The name of one parameter, or several parameters with their values.
        value : object, optional
            The value, if ``params`` is a name.

        Raises
        ------
        ValueError
            If a parameter contradicts the existing trees, as another ``objective`` does.

        Examples
        --------
        >>> booster.set_param({"n_jobs": 2})
        >>> booster.n_jobs
        2
        """
        param_pairs = [(params, value)] if isinstance(params, str) else list_param_pairs(params)
        runtime_params = parse_params(param_pairs)
        metric_names = _get_metric_names(runtime_params)
        _check_adds_plain_rounds(runtime_params)
        if runtime_params.user_params:
            self._set_model_params(dict(runtime_params.user_params))
        if runtime_params.num_target is not None and self._is_empty():
            self._pending_num_target = runtime_params.num_target
        set_names = {name for name, new_value in param_pairs if new_value is not None}
        if "eval_metric" in set_names:
            self._check_not_training("eval_metric")
            self._eval_metrics = metric_names
        if "disable_default_eval_metric" in set_names:
            self._check_not_training("disable_default_eval_metric")
            self._is_default_metric_disabled = runtime_params.disable_default_eval_metric
        n_jobs = self.n_jobs if runtime_params.n_jobs is None else runtime_params.n_jobs
        self._set_device_params(runtime_params.device or self.device, n_jobs)

    def _resolve_params(self) -> ModelParams:
        """The current parameters. After ``update``, a GPU is not synchronized."""
        if self._session is not None:
            return self._session.state.params
        if self._is_empty():
            return self._build_model_config(None).resolve_params()
        return self.model.params

    def _resolve_metric_names(self, params: ModelParams) -> list[str]:
        if self._eval_metrics or self._is_default_metric_disabled:
            return self._eval_metrics
        return [get_default_metric_name(params)]

    def save_config(self) -> str:
        """Return the parameters as JSON, in XGBoost's layout.

        Returns
        -------
        str
            The configuration, in which every value is a string. It does not include the trees.

        Examples
        --------
        >>> import json
        >>> learner = json.loads(booster.save_config())["learner"]
        >>> learner["gradient_booster"]["tree_train_param"]["max_depth"]
        '6'
        """
        runtime_params = RuntimeParams(
            device=self.device,
            n_jobs=self.n_jobs,
            disable_default_eval_metric=self._is_default_metric_disabled,
        )
        if self._is_empty():
            model = xgboost_config.create_placeholder_model(self._resolve_params())
        else:
            model = self.model
        if self._boosting_loop is not None:
            learning_rate = self._boosting_loop.states[0].learning_rate
            model = replace(model, params=replace(model.params, learning_rate=learning_rate))
        return xgboost_config.dumps(model, runtime_params, self._resolve_metric_names(model.params))

    def load_config(self, config: str) -> None:
        """Set the parameters in a configuration, as ``set_param`` does.

        Parameters
        ----------
        config : str
            The result of gpuboost's or XGBoost's ``save_config``. XGBoost's internal settings,
            such as its updaters, are skipped.

        Examples
        --------
        >>> other_booster = gpuboost.Booster()
        >>> other_booster.load_config(booster.save_config())
        >>> other_booster.device
        'numpy'
        """
        self.set_param(xgboost_config.loads(config))

    def update(
        self, dtrain: Dataset, iteration: int | None = None, fobj: CustomObjective | None = None
    ) -> None:
        """Add one boosting round. A loop of calls gives the same model as ``train``.

        The booster keeps the binned data and its margins for the next call, until ``reset``.

        Parameters
        ----------
        dtrain : DMatrix
            The training data. Another ``DMatrix``, or a call of one of its setters, restarts
            training from the current trees, as ``xgb_model`` does.
        iteration : int, optional
            Accepted for compatibility with XGBoost. The round's index is ``num_boosted_rounds()``.
        fobj : callable, optional
            A custom objective ``fobj(margins, dtrain) -> (grad, hess)``.

        Examples
        --------
        >>> booster = gpuboost.Booster({"device": "numpy"}, [dtrain])
        >>> for iteration in range(3):
        ...     booster.update(dtrain, iteration)
        >>> booster.predict(dtrain).round(3)
        array([0.256, 0.256, 0.744, 0.744])
        """
        check_is_dmatrix("dtrain", dtrain)
        self._check_not_training("The model")
        session = self._session
        if session is None or not session.can_continue(dtrain, fobj, (self.device, self.n_jobs)):
            eval_sets = [] if session is None else session.list_eval_sets()
            if session is not None:
                self._replace_model(session.get_model())
                session = None  # frees its memory for the next one
            session = TrainingSession(self._build_model_config(fobj), dtrain, eval_sets)
        session.run_round(fobj)
        self._replace_model(None, session)

    def boost(
        self, dtrain: Dataset, iteration: int | None = None, grad: Any = None, hess: Any = None
    ) -> None:
        """Add one boosting round from gradients that you computed.

        Parameters
        ----------
        dtrain : DMatrix
            The training data, as for ``update``.
        iteration : int, optional
            Accepted for compatibility with XGBoost. The round's index is ``num_boosted_rounds()``.
        grad : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The gradient of the loss at the current margins, including any row weights.
        hess : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Its hessian. A negative value is treated as 0.

        Examples
        --------
        >>> booster = gpuboost.Booster({"device": "numpy"}, [dtrain])
        >>> residuals = booster.predict(dtrain, output_margin=True) - dtrain.get_label()
        >>> booster.boost(dtrain, 0, grad=residuals, hess=[1, 1, 1, 1])
        >>> booster.predict(dtrain).round(3)
        array([0.4, 0.4, 0.6, 0.6])
        """
        if grad is None or hess is None:
            raise TypeError(
                "boost requires grad and hess: call boost(dtrain, iteration, grad, hess)"
            )
        if self._resolve_params().has_dropout:
            raise ValueError(
                "Dropout needs the gradients without the dropped trees: pass fobj to update"
            )
        self.update(dtrain, iteration, lambda margins, dataset: (grad, hess))

    def reset(self) -> Self:
        """Free the training state that ``update`` and ``boost`` keep. The model is unchanged.

        Returns
        -------
        Booster
            This booster.

        Examples
        --------
        >>> booster.reset().num_boosted_rounds()
        3
        """
        session = self._session
        if session is not None:
            self._replace_model(session.get_model())
            session.release_memory()
        return self

    def _evaluate_metrics(
        self, data: Dataset, feval: CustomMetric | None, output_margin: bool
    ) -> dict[str, float]:
        session = self._session
        params = self._resolve_params()
        metrics: list[Any] = [*self._resolve_metric_names(params), *filter(None, [feval])]
        scores = None if session is None else session.evaluate_metrics(data, metrics, output_margin)
        if scores is None:
            margins = self._create_predictor().predict_outputs(data, IDENTITY_LINK)
            scores = evaluate_margins(params, metrics, data, margins, output_margin)
        return scores

    def eval_set(
        self,
        evals: Sequence[tuple[Dataset, str]],
        iteration: int = 0,
        feval: CustomMetric | None = None,
        output_margin: bool = True,
    ) -> str:
        """Compute the metrics of ``eval`` on several datasets.

        Between calls of ``update``, a dataset that is evaluated repeatedly is predicted only with
        each new round's trees.

        Parameters
        ----------
        evals : list of (DMatrix, str) tuples
            The datasets, with their names in the result.
        iteration : int, default=0
            The round number in the result. It selects no rounds: all are evaluated.
        feval : callable, optional
            A further metric ``feval(y_pred, dmatrix) -> (name, value)``.
        output_margin : bool, default=True
            Whether ``feval`` receives margins instead of predictions.

        Returns
        -------
        str
            A line of XGBoost's log: ``[iteration]`` and each ``name-metric:score``, tab-separated.

        Examples
        --------
        >>> booster.eval_set([(dtrain, "a"), (dtrain, "b")], 2).split()  # doctest: +ELLIPSIS
        ['[2]', 'a-rmse:0.25...', 'b-rmse:0.25...']
        """
        entries = [f"[{iteration}]"]
        for data, name in evals:
            check_is_dmatrix(f"The dataset {name!r}", data)
            scores = self._evaluate_metrics(data, feval, output_margin)
            entries += [f"{name}-{metric_name}:{score}" for metric_name, score in scores.items()]
        return "\t".join(entries)

    def eval(self, data: Dataset, name: str = "eval", iteration: int = 0) -> str:
        """Compute the metrics on a dataset.

        They are the names in the ``eval_metric`` of training, the constructor or ``set_param``, and
        by default the objective's metric. A pickle keeps ``eval_metric``; a model file does not.

        Parameters
        ----------
        data : DMatrix
            The features and their labels.
        name : str, default="eval"
            The name of the dataset in the result.
        iteration : int, default=0
            The round number in the result. It selects no rounds: all are evaluated.

        Returns
        -------
        str
            A line of XGBoost's log: ``[iteration]`` and each ``name-metric:score``, tab-separated.

        Examples
        --------
        >>> booster.eval(dtrain, "train").split()  # doctest: +ELLIPSIS
        ['[0]', 'train-rmse:0.25...']
        """
        return self.eval_set([(data, name)], iteration)
