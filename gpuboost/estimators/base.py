"""The base class of the estimators: fitting and prediction."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.metadata_routing import UNUSED

from gpuboost.backends.protocol import Backend
from gpuboost.callback import EarlyStopping
from gpuboost.data.adapters.table import Table, is_dask
from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import parse_missing_sentinel
from gpuboost.data.partitioned_table import PartitionedTable
from gpuboost.devices.cost import CostEstimate
from gpuboost.devices.selection import select_backend
from gpuboost.engine.config import TrainingConfig, TrainingResult
from gpuboost.engine.trainer import load_initial_model, train_model
from gpuboost.estimators.adapters import wrap_sklearn_metric, wrap_sklearn_objective
from gpuboost.estimators.cv_splits import (
    compute_split_roles,
    encode_groups,
    parse_fold_count,
    set_split_fields,
)
from gpuboost.estimators.fit_arguments import RowMetadata, collect_dataset_fields
from gpuboost.estimators.search_results import SearchResultAccessors
from gpuboost.explain.explanation import Explanation
from gpuboost.formulas.links import IDENTITY_LINK, Link
from gpuboost.inference.predictor import (
    IterationRange,
    Predictor,
    accept_dask_input,
    drop_mismatched_names,
)
from gpuboost.model import importance
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.runtime_params import parse_params
from gpuboost.training.inherited_columns import CONSTRAINT_NAMES, convert_constraints_to_indices
from gpuboost.tuning.result import SearchResult
from gpuboost.utils.device_arrays import get_array_device_id, to_host

_MIN_DEVICE_LABEL_ROWS = 100_000  # the host validates fewer labels in under a millisecond
_SPLIT_FIELDS = ("split_group_ids", "split_roles")


def _compute_on_host(values: Any) -> Any:
    return values.compute() if is_dask(values) else to_host(values)


class Estimator(SearchResultAccessors):
    """The base class of the three estimators."""

    # An outer group splitter and the estimator's own splits need the same `groups`.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": True}

    # The command line sets it, to score the out-of-fold margins with further metrics.
    _search_callback: Callable[[SearchResult], None] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        if "groups" not in inspect.signature(cls.fit).parameters:
            cls.__metadata_request__fit = {"groups": UNUSED}
        super().__init_subclass__(**options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags

    def _get_callbacks(self) -> Any:
        """The value of ``callbacks`` that training receives. The trainer validates its type."""
        return self.callbacks

    def _create_config(
        self, xgb_model: Any, verbose: bool | int | None, feature_weights: Any = None
    ) -> TrainingConfig:
        importance.check_importance_type(self.importance_type or "gain")
        callbacks = self._get_callbacks()
        for callback in callbacks if isinstance(callbacks, list | tuple) else ():
            if isinstance(callback, EarlyStopping) and not callback.save_best:
                raise ValueError(
                    "An estimator predicts with its best round, so EarlyStopping must not have "
                    "save_best=False. To keep the later rounds, use train"
                )
        if self.cv is not None and self.validation_fraction is not None:
            raise ValueError("cv and validation_fraction both select the holdout set: set only one")
        params = self._get_training_params()
        if feature_weights is not None:
            params["feature_weights"] = feature_weights
        custom_objective = None
        if callable(self.objective):
            custom_objective = wrap_sklearn_objective(params.pop("objective"))
        runtime_params = parse_params(params)
        metrics = tuple(
            wrap_sklearn_metric(metric) if callable(metric) else metric
            for metric in runtime_params.eval_metric
        )
        return TrainingConfig(
            runtime_params=replace(runtime_params, eval_metric=metrics),
            initial_model=load_initial_model(xgb_model),
            custom_objective=custom_objective,
            callbacks=callbacks,
            early_stopping_rounds=self.early_stopping_rounds,
            is_tuning_enabled=self.n_estimators is None,
            search_callback=self._search_callback,
            n_folds=parse_fold_count(self.cv),
            verbose=verbose,
        )

    def _create_dataset(self, X: Any) -> Dataset:
        """A dataset without feature types. Only training reads them: the schema keeps them."""
        return Dataset(X if isinstance(X, PartitionedTable) else Table(X), self.missing)

    def _select_feature_types(self, X: Any, dataset: Dataset) -> Any:
        """Return ``feature_types`` for the columns of ``dataset``, which was created from ``X``."""
        return self.feature_types

    def _set_feature_types(self, X: Any, dataset: Dataset) -> None:
        saved_names = self._loaded_feature_names
        names = dataset.table.feature_names
        if not self._is_loaded_param("feature_types") or saved_names is None or names is None:
            dataset.set_feature_types(self._select_feature_types(X, dataset))
            return
        # `load_model` listed the types of the model's columns. `dataset` may have other columns.
        types_by_name = dict(zip(saved_names, self.feature_types, strict=True))
        dataset.set_categorical_indices(
            {index for index, name in enumerate(names) if types_by_name.get(name) == "c"}
        )

    def _index_loaded_constraints(self, config: TrainingConfig) -> TrainingConfig:
        """Replace the feature names in constraints from ``load_model`` with the model's indices."""
        user_params = config.runtime_params.user_params
        constraints = {
            name: user_params[name] for name in CONSTRAINT_NAMES if self._is_loaded_param(name)
        }
        if not constraints or self._loaded_feature_names is None:
            return config
        return config.copy_with_user_params(
            **convert_constraints_to_indices(constraints, self._loaded_feature_names)
        )

    def _set_labels(
        self, dataset: Dataset, y: Any, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig:
        """Set the labels of ``dataset``. Returns ``config``, completed from the training labels."""
        raise NotImplementedError

    def _select_validation_backend(
        self, config: TrainingConfig, dataset: Dataset, y: Any
    ) -> Backend | None:
        """The GPU backend that will train, if it should also validate and encode ``y``."""
        runtime_params = config.runtime_params
        table = dataset.table
        if not isinstance(table, Table) or runtime_params.device in ("cpu", "numpy"):
            return None
        if dataset.num_row() < _MIN_DEVICE_LABEL_ROWS and get_array_device_id(y) is None:
            return None
        # A lower bound on the fit's cost, so "auto" selects a GPU here only if the fit will too.
        n_rounds = self.n_estimators or ModelParams.n_estimators
        cost = CostEstimate.estimate_training(dataset.num_row(), table.n_columns, n_rounds)
        backend = select_backend(
            runtime_params.device, runtime_params.n_jobs, cost, table.device_id
        )
        return None if backend.is_host else backend

    def _build_labeled_dataset(
        self, config: TrainingConfig, name: str, fields: dict[str, Any]
    ) -> tuple[TrainingConfig, Dataset]:
        """``name`` is "" for the training set. ``fields`` are arguments of ``DMatrix``."""
        is_training = not name
        argument_name = f"eval_set[{name.removeprefix('validation_')}]"
        y = fields.get("label")
        try:
            dataset = self._create_dataset(fields["data"])
            dataset.table.check_not_empty(dataset.num_row())
            if is_training and self.feature_types is not None:
                self._set_feature_types(fields["data"], dataset)
            if is_training and dataset.table.feature_names is None:
                config = self._index_loaded_constraints(config)
            if y is None:
                raise ValueError("fit requires y to be passed, but the target y is None")
            dataset.validation_backend = self._select_validation_backend(config, dataset, y)
            for field_name, values in fields.items():
                if values is not None and field_name not in ("data", "label", *_SPLIT_FIELDS):
                    getattr(dataset, f"set_{field_name}")(values)
            set_split_fields(dataset, *map(fields.get, _SPLIT_FIELDS))
            config = self._set_labels(dataset, y, config, is_training)
            dataset.validate_weights()
            if is_training:
                config = config.adapt_to_training_set(dataset)
        except (ValueError, TypeError) as error:
            if is_training:
                raise
            raise type(error)(f"In {argument_name}: {error}") from None
        dataset.label_name = "y" if is_training else f"y of {argument_name}"
        return config, dataset

    def _compute_split_fields(
        self, X: Any, y: Any, groups: Any, n_rows: int, query_ids: Any
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The values of ``_SPLIT_FIELDS``. Without ``groups``, a splitter receives the queries."""
        groups = _compute_on_host(groups)
        group_ids = None if groups is None else encode_groups(groups, n_rows)
        if self.cv is None or parse_fold_count(self.cv) is not None:
            return group_ids, None
        if not hasattr(X, "shape"):
            X = np.empty((n_rows, 0))  # a splitter needs only the length
        if groups is None:
            groups = _compute_on_host(query_ids)
        return group_ids, compute_split_roles(self.cv, X, _compute_on_host(y), groups, n_rows)

    def _train_on_cluster(
        self, config: TrainingConfig, fields_by_name: dict[str, dict[str, Any]]
    ) -> TrainingResult:
        from gpuboost.data.adapters.dask import DaskDMatrix
        from gpuboost.engine.cluster import train_on_cluster

        fields = fields_by_name[""]
        groups = fields.pop("groups")
        if fields["label"] is not None and (groups is not None or self.cv is not None):
            y = _compute_on_host(fields["label"])
            split_fields = self._compute_split_fields(None, y, groups, len(y), fields.get("qid"))
            fields.update(zip(_SPLIT_FIELDS, split_fields, strict=True))
        matrices = {name: DaskDMatrix(None, **fields) for name, fields in fields_by_name.items()}
        return train_on_cluster(config, matrices, clone(self)._build_labeled_dataset)

    def _fit(
        self,
        config: TrainingConfig,
        X: Any,
        y: Any,
        eval_set: Any,
        row_metadata: list[RowMetadata],
        groups: Any = None,
    ) -> Self:
        fields_by_name = collect_dataset_fields(X, y, eval_set, row_metadata)
        if is_dask(X):
            fields_by_name[""]["groups"] = groups
            result = self._train_on_cluster(config, fields_by_name)
        else:
            datasets = {}
            for name, fields in fields_by_name.items():
                config, datasets[name] = self._build_labeled_dataset(config, name, fields)
            dataset = datasets.pop("")
            split_fields = self._compute_split_fields(
                X, y, groups, dataset.num_row(), dataset.group_ids
            )
            set_split_fields(dataset, *split_fields)
            result = train_model(config, dataset, datasets)
        self._booster = result.booster
        self.evals_result_ = result.history
        self.device_ = result.device_name
        return self

    @fill_docstring
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        verbose: bool | int | None = None,
        xgb_model: Any = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train a new model, or add rounds to ``xgb_model``.

        Parameters
        ----------
        X : {training_data}
            A Dask array or data frame is trained on the current ``distributed.Client``.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            For a classifier, class labels (strings, numbers, booleans or timezone-naive dates), or
            one column of 0 and 1 per label. For a regressor, finite numbers; with
            ``survival:aft``, two columns can hold each time's lower and upper bound.
        sample_weight : {sample_weight}
        groups : {groups}
        base_margin : {base_margin}
        eval_set : {eval_set}
        verbose : {verbose}
        xgb_model : {xgb_model}
        sample_weight_eval_set : {sample_weight_eval_set}
        base_margin_eval_set : {base_margin_eval_set}
        feature_weights : array-like of shape (n_features,) or dict, optional
            Replaces the parameter ``feature_weights`` in this fit.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If a parameter or the data is invalid, or if ``device`` is an unusable GPU.

        Examples
        --------
        >>> model.fit(X, y, eval_set=[(X, y)]).evals_result().keys()
        dict_keys(['validation_0'])
        """
        row_metadata = [
            RowMetadata("weight", sample_weight, "sample_weight_eval_set", sample_weight_eval_set),
            RowMetadata("base_margin", base_margin, "base_margin_eval_set", base_margin_eval_set),
        ]
        config = self._create_config(xgb_model, verbose, feature_weights)
        return self._fit(config, X, y, eval_set, row_metadata, groups)

    def _copy_with_device_params(self, device: str | None, n_jobs: int | None) -> Self:
        """A copy that shares the fitted model."""
        estimator = copy.copy(self)
        estimator._booster = self.get_booster()._copy_with_device_params(device, n_jobs)
        estimator.device = device
        estimator.n_jobs = n_jobs
        return estimator

    def _create_predictor(self) -> Predictor:
        booster = self.get_booster()
        booster._set_device_params(self.device, self.n_jobs)
        return booster._create_predictor()

    def _create_prediction_dataset(self, X: Any, base_margin: Any) -> Dataset:
        dataset = self._create_dataset(X)
        if base_margin is not None:
            dataset.set_base_margin(base_margin)
        return dataset

    def _predict_outputs(
        self,
        X: Any,
        link: Link | None,
        base_margin: Any,
        iteration_range: IterationRange,
        validate_features: bool,
    ) -> np.ndarray:
        """Shape (n_rows,) for one output, else (n_rows, n_outputs)."""
        predictor = self._create_predictor()
        missing = parse_missing_sentinel(self.missing)
        has_other_missing = missing is not None and missing != self._booster.model.schema.missing
        if base_margin is not None or has_other_missing or isinstance(X, Dataset):
            X = self._create_prediction_dataset(X, base_margin)
        if not validate_features:
            X = drop_mismatched_names(X, self._booster.model, self._create_dataset)
        outputs = predictor.predict_outputs(X, link, iteration_range, self._create_dataset)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    @accept_dask_input
    @fill_docstring
    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: IterationRange = None,
    ) -> np.ndarray:
        """Predict the target of each row or, for a ranker, its ranking score.

        Parameters
        ----------
        X : {X}
        output_margin : {output_margin}
        validate_features : {validate_features}
        base_margin : {base_margin}
        iteration_range : {iteration_range}

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            float64 predictions, with a column per target or quantile if there are several. An input
            on a GPU gives a CuPy array, and a Dask input gives a lazy Dask array.

        Examples
        --------
        >>> model.predict(X).shape
        (20,)
        """
        link = IDENTITY_LINK if output_margin else None
        return self._predict_outputs(X, link, base_margin, iteration_range, validate_features)

    @accept_dask_input
    @fill_docstring
    def apply(self, X: Any, iteration_range: IterationRange = None) -> np.ndarray:
        """Return the index of the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : {X}
        iteration_range : {iteration_range}

        Returns
        -------
        ndarray of int32, of shape (n_rows, n_trees)
            Node indices within each tree, as in ``Booster.get_dump``.

        Examples
        --------
        >>> model.apply(X).shape
        (20, 5)
        """
        return self._create_predictor().predict_leaves(self._create_dataset(X), iteration_range)

    @accept_dask_input
    @fill_docstring
    def explain(
        self,
        X: Any,
        *,
        background: Any = None,
        model_output: str = "raw",
        base_margin: Any = None,
        iteration_range: IterationRange = None,
    ) -> Explanation:
        """Compute exact SHAP values: each feature's contribution to the margin or probability.

        Parameters
        ----------
        X : {X}
        background : {background}
        model_output : {model_output}
        base_margin : {base_margin}
        iteration_range : {iteration_range}

        Returns
        -------
        explanation : {explanation}

        Examples
        --------
        >>> explanation = model.explain(X)
        >>> explanation.values.shape, explanation.reasons()[0][0].feature
        ((20, 2), 'size')
        """
        predictor = self._create_predictor()
        dataset = self._create_prediction_dataset(X, base_margin)
        return predictor.explain(
            dataset, iteration_range, background, model_output, self._create_dataset
        )

    def _compute_score(self, metric: Callable, X: Any, y: Any, sample_weight: Any) -> float:
        predictions = _compute_on_host(self.predict(X))
        return metric(
            _compute_on_host(y), predictions, sample_weight=_compute_on_host(sample_weight)
        )
