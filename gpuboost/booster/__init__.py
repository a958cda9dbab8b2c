"""A trained model, with the methods of XGBoost's ``Booster``."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import EllipsisType
from typing import Any, NamedTuple, Self

import numpy as np

from gpuboost.booster.incremental import IncrementalTrainingMixin
from gpuboost.booster.inspection import InspectionMixin
from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.explain.explanation import Explanation
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.inference.predictor import (
    ALL_ROUNDS,
    IterationRange,
    Predictor,
    accept_dask_input,
    drop_mismatched_names,
    to_dataset,
)
from gpuboost.inference.warm_up import warm_up_model
from gpuboost.metrics.registry import get_default_metric_name
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.validation import validate_choice
from gpuboost.serialization import files
from gpuboost.serialization.xgboost.conversion import convert_to_xgboost
from gpuboost.training.inherited_params import override_missing, override_params
from gpuboost.training.loop import BoostingLoop
from gpuboost.training.state import TrainingState
from gpuboost.utils.device_arrays import activate_array_device
from gpuboost.utils.errors import convert_missing_file_error

ModelSource = str | os.PathLike[str] | bytes | bytearray
_EARLY_STOPPING_ATTRIBUTES = ("best_iteration", "best_score")


class CVPack(NamedTuple):
    """One fold of ``cv``, with XGBoost's attribute names."""

    dtrain: Dataset
    dtest: Dataset
    bst: "Booster"


@fill_docstring
class Booster(IncrementalTrainingMixin, InspectionMixin):
    """A trained model, with the methods of XGBoost's ``Booster``.

    It is returned by ``train`` and by an estimator's ``get_booster``, loaded from a file, or
    trained one round at a time with ``update``.
    ``booster[begin:end]`` selects rounds as a separate model. A booster can be pickled, and then
    predicts on the CPU if its ``device`` is a GPU that the machine lacks.

    Parameters
    ----------
    params : dict or list of (str, object) tuples, optional
        ``device`` and ``n_jobs`` for prediction, and ``eval_metric`` and
        ``disable_default_eval_metric`` for ``eval``. Other training parameters replace those of the
        model that is loaded, so it saves them and continued training inherits them. One that
        contradicts its trees, such as another ``objective``, raises a ``ValueError``.
    cache : list of DMatrix, optional
        The training set, and then any eval sets. With it, an empty booster predicts
        ``base_score``, from which a loop of ``boost`` calls starts.
    model_file : {model_source}
        A ``Booster`` is copied. Without it, the booster is empty until ``load_model`` or
        ``update`` is called.

    Attributes
    ----------
    device : str or None
        Where predictions run: "auto" or None, "cuda", "cuda:N", "cpu" or "numpy".
    n_jobs : int or None
        The number of CPU threads. None is all cores.
    cvfolds : list of CVPack
        Only in a callback of ``cv``: each fold's ``dtrain``, ``dtest`` and booster ``bst``.

    Examples
    --------
    >>> import gpuboost
    >>> X = {"size": [1, 2, 3, 4], "city": ["a", "b", "a", "b"]}
    >>> dtrain = gpuboost.DMatrix(X, label=[0, 0, 1, 1])
    >>> booster = gpuboost.train({"device": "numpy"}, dtrain, num_boost_round=3)
    >>> booster.predict(X).round(3)
    array([0.256, 0.256, 0.744, 0.744])
    """

    # Methods with a leading underscore are also called by the engine, callbacks and estimators.

    def __init__(
        self,
        params: Any = None,
        cache: Sequence[Dataset] | None = None,
        model_file: "ModelSource | Booster | None" = None,
    ) -> None:
        super().__init__(cache)
        if isinstance(model_file, Booster):
            self.set_param({"device": model_file.device, "n_jobs": model_file.n_jobs})
            self.set_param(model_file._get_optional_params())
            self._model = model_file.copy()._model
            self._is_unpickled = model_file._is_unpickled
        self.set_param(params)
        if not isinstance(model_file, Booster | None):
            self.load_model(model_file)

    @contextmanager
    def _attach_boosting_loop(self, loop: BoostingLoop) -> Iterator[None]:
        """Expose the model that ``loop`` is training. On exit, no reference to its data remains."""
        config = loop.states[0].config
        metric_names = [metric for metric in config.metrics if isinstance(metric, str)]
        self._is_default_metric_disabled = not metric_names
        if metric_names != [get_default_metric_name(config.params)]:
            self._eval_metrics = metric_names
        if loop.datasets is not None and config.initial_model is None:
            self._declared_feature_types = loop.datasets[0].declared_feature_types
        self._boosting_loop = loop
        try:
            with ExitStack() as stack:
                if loop.is_cv:
                    self.cvfolds = [self._attach_fold(state, stack) for state in loop.states]
                yield
            self._model = self.model
        finally:
            self._boosting_loop = None

    def _attach_fold(self, state: TrainingState, stack: ExitStack) -> CVPack:
        booster = Booster({"device": self.device, "n_jobs": self.n_jobs})
        stack.enter_context(booster._attach_boosting_loop(BoostingLoop([state])))
        dtrain, dtest = (eval_set.user_view.original_dataset for eval_set in state.eval_sets)
        return CVPack(dtrain, dtest, booster)

    def _get_optional_params(self) -> dict[str, Any]:
        """The constructor parameters other than ``device`` and ``n_jobs`` that are set."""
        params = dict(self._pending_params)
        if self._pending_num_target is not None:
            params["num_target"] = self._pending_num_target
        if self._eval_metrics:
            params["eval_metric"] = self._eval_metrics
        if self._is_default_metric_disabled:
            params["disable_default_eval_metric"] = True
        return params

    def _copy_with_model(self, model: Model) -> "Booster":
        params = {"device": self.device, "n_jobs": self.n_jobs}
        booster = Booster(params | self._get_optional_params())
        booster._model = model
        booster._declared_feature_types = self._declared_feature_types
        booster._is_unpickled = self._is_unpickled
        return booster

    def _copy_with_device_params(self, device: str | None, n_jobs: int | None) -> "Booster":
        """A copy that shares the model."""
        booster = self._copy_with_model(self.model)
        booster._set_device_params(device, n_jobs)
        return booster

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the model file, so it stays readable for as long as that format does.
        model_bytes = None if self._is_empty() else self.save_raw()
        state = {"model": model_bytes, "device": self.device, "n_jobs": self.n_jobs}
        optional_params = self._get_optional_params()
        return {**state, "params": optional_params} if optional_params else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        params = {"device": state["device"], "n_jobs": state["n_jobs"], **state.get("params", {})}
        Booster.__init__(self, params)
        if state["model"] is not None:
            self._read_model(state["model"])
        self._is_unpickled = True

    def copy(self) -> "Booster":
        """Return a copy whose attributes and parameters can be changed independently.

        Returns
        -------
        Booster
            The copy. It shares the trees, which are never modified.

        Examples
        --------
        >>> booster.copy().save_raw() == booster.save_raw()
        True
        """
        if self._is_empty():
            booster = Booster(self._get_optional_params(), self._cache)
            booster._set_device_params(self.device, self.n_jobs)
            booster.set_attr(**self.attributes())
            return booster
        return self._copy_with_model(replace(self.model, attributes=dict(self.model.attributes)))

    def __getitem__(self, rounds: int | slice | EllipsisType) -> "Booster":
        """Select boosting rounds as a separate model.

        Parameters
        ----------
        rounds : int or slice
            The index of one round, or a slice of the rounds.

        Returns
        -------
        Booster
            A model with the same intercept, and without ``best_iteration`` and ``best_score``.

        Raises
        ------
        IndexError
            If the index or the end of the slice is out of range.

        Examples
        --------
        >>> booster[1:].num_boosted_rounds()
        2
        """
        all_rounds = range(self.num_boosted_rounds())
        if isinstance(rounds, EllipsisType):
            selected_rounds = all_rounds
        elif isinstance(rounds, slice):
            if (rounds.stop or 0) > len(all_rounds):
                raise IndexError(f"The model has {len(all_rounds)} rounds, not {rounds.stop}")
            selected_rounds = all_rounds[rounds]
        else:
            selected_rounds = range(all_rounds[rounds], all_rounds[rounds] + 1)
        if self._boosting_loop is not None and selected_rounds == range(len(selected_rounds)):
            model = self._boosting_loop.states[0].get_earlier_model(len(selected_rounds))
        else:
            model = self.model.select_rounds(selected_rounds)
        attributes = {
            name: value
            for name, value in model.attributes.items()
            if name not in _EARLY_STOPPING_ATTRIBUTES
        }
        booster = self._copy_with_model(replace(model, attributes=attributes))
        if hasattr(self, "cvfolds"):
            booster.cvfolds = [fold._replace(bst=fold.bst[rounds]) for fold in self.cvfolds]
        return booster

    @fill_docstring
    def save_model(self, fname: str | os.PathLike[str], format: str | None = None) -> None:
        """Save the model, or export it for another runtime.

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
        >>> booster.save_model("model.json")
        >>> booster.save_model("xgboost_model.ubj")
        """
        files.write_model_file(self.model, fname, format)

    def save_raw(self, raw_format: str = "gpuboost") -> bytes:
        """Return the content of a model file.

        Parameters
        ----------
        raw_format : {"gpuboost", "json", "ubj"}, default="gpuboost"
            gpuboost's own format, or XGBoost's as JSON or UBJSON. "json" is an export: it has
            float32 values, and lacks the training parameters.

        Returns
        -------
        bytes
            Content that ``load_model`` accepts. It does not depend on the training device.

        Examples
        --------
        >>> gpuboost.Booster(model_file=booster.save_raw()).num_boosted_rounds()
        3
        """
        if validate_choice("raw_format", raw_format, "gpuboost", "json", "ubj") == "gpuboost":
            return files.serialize_model(self.model, "gpuboost")
        return files.serialize_model(self.model, "xgboost", f"model.{raw_format}")

    def to_xgboost(self) -> Any:
        """Return this model as an object of XGBoost, for tools that require its classes.

        It is the loaded export of ``save_model``, and needs XGBoost 3.1 or later.

        Returns
        -------
        xgboost.Booster
            An independent copy, which predicts in float32.

        Raises
        ------
        ValueError
            If XGBoost cannot represent the model. The message names the column.

        Examples
        --------
        >>> explainer = shap.TreeExplainer(booster.to_xgboost())  # doctest: +SKIP
        """
        return convert_to_xgboost(self.model, "Booster", self.n_jobs)

    @fill_docstring
    def load_model(self, fname: ModelSource) -> None:
        """Replace this booster's model with a saved one.

        ``device``, ``n_jobs`` and ``eval_metric`` are unchanged.

        Parameters
        ----------
        fname : {model_source}

        Raises
        ------
        ValueError
            If the file is corrupt, holds an unsupported model, or contradicts the constructor's
            ``params``.

        Examples
        --------
        >>> booster[:2].save_model("model.json")
        >>> booster.load_model("model.json")
        >>> booster.num_boosted_rounds()
        2
        """
        self._read_model(fname)
        warm_up_model(self.model, self.device)

    def _read_model(self, fname: ModelSource) -> Self:
        """Load a model that may never serve a request, so it is not warmed up."""
        self._check_not_training("The model")
        if isinstance(fname, bytes | bytearray):
            model = files.deserialize_model(bytes(fname), "these bytes")
        else:
            with convert_missing_file_error():
                model = files.read_model_file(fname)
        if self._pending_params:
            model = override_params(model, self._pending_params, "the model file")
        self._replace_model(model)
        self._declared_feature_types = None
        return self

    def attributes(self) -> Mapping[str, str]:
        """Return all attributes: named strings that are saved with the model.

        Returns
        -------
        mapping of str to str
            The attributes, including those that training sets, such as "best_iteration". It is
            not a copy: use ``set_attr`` to change it.

        Examples
        --------
        >>> booster.set_attr(author="Ada")
        >>> booster.attributes()
        {'author': 'Ada'}
        """
        return self._get_attributes()

    def attr(self, key: str) -> str | None:
        """Return one attribute.

        Parameters
        ----------
        key : str
            The name of the attribute.

        Returns
        -------
        str or None
            Its value, or None if it is not set.

        Examples
        --------
        >>> booster.set_attr(version=2)
        >>> booster.attr("version"), booster.attr("author")
        ('2', None)
        """
        return self._get_attributes().get(key)

    def set_attr(self, **values: Any) -> None:
        """Set or remove attributes, which are saved with the model.

        Parameters
        ----------
        **values
            The new values by name. Each is converted with ``str``, and None removes the attribute.

        Examples
        --------
        >>> booster.set_attr(author="Ada", version=None)
        >>> booster.attr("author")
        'Ada'
        """
        attributes = self._get_attributes()
        for name, value in values.items():
            if value is None:
                attributes.pop(name, None)
            else:
                attributes[name] = str(value)

    def _get_early_stopping_attribute(self, name: str) -> str:
        value = self.attr(name)
        if value is None:
            raise AttributeError(f"{name} is only defined if early stopping is used")
        return value

    @property
    def best_iteration(self) -> int:
        """The index of the best round, as an int. Early stopping makes it the last round.

        Without early stopping, it raises ``AttributeError``.

        Examples
        --------
        >>> evals = [(gpuboost.DMatrix(X, label=[0.3, 0.3, 0.7, 0.7]), "valid")]
        >>> booster = gpuboost.train({"device": "numpy"}, dtrain, 9, evals, early_stopping_rounds=2)
        >>> booster.best_iteration, booster.num_boosted_rounds()
        (1, 2)
        """
        return int(self._get_early_stopping_attribute("best_iteration"))

    @property
    def best_score(self) -> float:
        """The value of the early stopping metric at ``best_iteration``, as a float.

        Without early stopping, it raises ``AttributeError``.

        Examples
        --------
        >>> evals = [(gpuboost.DMatrix(X, label=[0.3, 0.3, 0.7, 0.7]), "valid")]
        >>> booster = gpuboost.train({"device": "numpy"}, dtrain, 9, evals, early_stopping_rounds=2)
        >>> round(booster.best_score, 3)
        0.02
        """
        return float(self._get_early_stopping_attribute("best_score"))

    @accept_dask_input
    @fill_docstring
    def explain(
        self,
        data: Any,
        *,
        background: Any = None,
        model_output: str = "raw",
        iteration_range: IterationRange = None,
    ) -> Explanation:
        """Compute exact SHAP values: each feature's contribution to the margin or probability.

        Parameters
        ----------
        data : {data}
        background : {background}
        model_output : {model_output}
        iteration_range : {iteration_range}

        Returns
        -------
        explanation : {explanation}

        Raises
        ------
        TypeError
            If ``data`` was built from batches. Use ``predict`` with ``pred_contribs=True``.

        Examples
        --------
        >>> print(booster.explain(X).reasons()[0][0])
        size = 1 (-0.244)
        """
        predictor = self._create_predictor()
        return predictor.explain(to_dataset(data), iteration_range, background, model_output)

    def _predict_leaves(
        self, data: Any, iteration_range: IterationRange, strict_shape: bool
    ) -> np.ndarray:
        leaves = self._create_predictor().predict_leaves(to_dataset(data), iteration_range)
        if not strict_shape:
            return leaves[:, 0] if leaves.shape[1] == 1 else leaves
        model = self.model
        n_rounds = leaves.shape[1] // model.trees_per_round
        n_groups = 1 if model.has_vector_leaves else len(model.base_margins)
        return leaves.reshape(len(leaves), n_rounds, n_groups, model.params.num_parallel_tree)

    @accept_dask_input
    @fill_docstring
    def predict(
        self,
        data: Any,
        output_margin: bool = False,
        *,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        approx_contribs: bool = False,
        pred_interactions: bool = False,
        validate_features: bool = True,
        training: bool = False,
        iteration_range: IterationRange = ALL_ROUNDS,
        strict_shape: bool = False,
    ) -> np.ndarray:
        """Predict values, margins, leaf indices or SHAP values.

        Parameters
        ----------
        data : {data}
        output_margin : {output_margin}
        pred_leaf : bool, default=False
            Whether to return the index of the leaf that each row reaches in each tree, as int32 of
            shape (n_rows, n_trees), or (n_rows,) for one tree. With ``strict_shape``, the shape is
            (n_rows, n_rounds, n_outputs, num_parallel_tree).
        pred_contribs : bool, default=False
            Whether to return exact SHAP values, of shape (n_rows, n_outputs, n_features + 1). They
            follow the columns of ``data``, with 0 for a column that the model does not have. The
            last value is the bias, and the sum over the last axis is the margin.
        approx_contribs : bool, default=False
            With ``pred_contribs``, whether to attribute each change of the expected margin along a
            row's path to the feature of that split (Saabas's method) instead.
        pred_interactions : bool, default=False
            Whether to return SHAP interaction values, of shape
            (n_rows, n_outputs, n_features + 1, n_features + 1), in the same order.
        validate_features : {validate_features}
        training : bool, default=False
            Accepted for compatibility with XGBoost, and ignored.
        iteration_range : {iteration_range}
        strict_shape : {strict_shape}

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            By default, float64 predictions: probabilities for a logistic objective and
            ``multi:softprob``, and class indices for ``multi:softmax``. An input on a GPU gives a
            CuPy array, except for SHAP values. A Dask input gives a lazy Dask array.

        Raises
        ------
        ValueError
            If more than one of ``pred_leaf``, ``pred_contribs`` and ``pred_interactions`` is set,
            or if a column is absent.

        Examples
        --------
        >>> booster.predict(dtrain, iteration_range=(0, 1)).round(3)
        array([0.4, 0.4, 0.6, 0.6])
        >>> booster.predict(dtrain, pred_contribs=True).shape
        (4, 3)
        """
        if not validate_features:
            data = drop_mismatched_names(data, self.model)
        if pred_contribs or pred_interactions:
            if pred_leaf or (pred_contribs and pred_interactions):
                raise ValueError("Give only one of pred_leaf, pred_contribs and pred_interactions")
            if approx_contribs and pred_interactions:
                raise ValueError("approx_contribs does not apply to pred_interactions")
            values = self._create_predictor().predict_contributions(
                to_dataset(data), iteration_range, bool(pred_interactions), bool(approx_contribs)
            )
            return values[:, 0] if values.shape[1] == 1 and not strict_shape else values
        if pred_leaf:
            return self._predict_leaves(data, iteration_range, strict_shape)
        if self._session is not None and output_margin and iteration_range is ALL_ROUNDS:
            margins = self._session.get_margins(data)
            if margins is not None:
                return margins[:, 0] if margins.shape[1] == 1 and not strict_shape else margins
        model = self.model
        objective_class = OBJECTIVES[model.params.objective]
        link = IDENTITY_LINK if output_margin else objective_class.link
        # `_create_predictor`, inlined: on one row, each Python call is a measurable cost.
        predictor = Predictor(model, self.device, self.n_jobs, self._is_unpickled)
        outputs = predictor.predict_outputs(data, link, iteration_range)
        if objective_class.has_class_index_predictions and not output_margin:
            with activate_array_device(outputs):
                outputs = outputs.argmax(axis=1, keepdims=True).astype(np.float64)
        return outputs[:, 0] if outputs.shape[1] == 1 and not strict_shape else outputs

    @accept_dask_input
    @fill_docstring
    def inplace_predict(
        self,
        data: Any,
        *,
        iteration_range: IterationRange = ALL_ROUNDS,
        predict_type: str = "value",
        missing: float | None = None,
        validate_features: bool = True,
        base_margin: Any = None,
        strict_shape: bool = False,
    ) -> np.ndarray:
        """Predict on a table without building a ``DMatrix``.

        Parameters
        ----------
        data : {X}
        iteration_range : {iteration_range}
        predict_type : {"value", "margin"}, default="value"
            Whether to return predictions, or the raw scores before the link function.
        missing : {missing}
            The default is the value that was used in training. With NaN, only NaN is missing.
        validate_features : {validate_features}
        base_margin : {base_margin}
        strict_shape : {strict_shape}

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            The same values as ``predict``.

        Examples
        --------
        >>> booster.inplace_predict({"size": 4, "city": "a"}).round(3)
        array([0.744])
        """
        booster = self
        if missing is not None or base_margin is not None:
            data = Dataset(Table(data), missing)
            if base_margin is not None:
                data.set_base_margin(base_margin)
            is_nan_only = missing is not None and data.missing is None
            if is_nan_only and self.model.schema.missing is not None:
                booster = self._copy_with_model(override_missing(self.model, None))
        if predict_type != "value":
            validate_choice("predict_type", predict_type, "value", "margin")
        output_margin = predict_type == "margin"
        return booster.predict(
            data,
            output_margin,
            validate_features=validate_features,
            iteration_range=iteration_range,
            strict_shape=strict_shape,
        )
