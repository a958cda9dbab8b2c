"""``train`` and ``cv``, with XGBoost's signatures."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.booster import Booster
from gpuboost.callback import EarlyStopping
from gpuboost.data.adapters.table import is_dask
from gpuboost.dmatrix import DMatrix
from gpuboost.engine.config import TrainingConfig, TrainingResult
from gpuboost.engine.cv_folds import compute_fold_indices
from gpuboost.engine.trainer import cross_validate, load_initial_model, train_model
from gpuboost.objectives.custom import CustomObjective
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.model_params import validate_model_param
from gpuboost.parameters.runtime_params import (
    ParamsLike,
    RuntimeParams,
    list_param_pairs,
    parse_params,
)
from gpuboost.parameters.validation import validate_integer
from gpuboost.training.evaluation import CustomMetric


def _is_dmatrix(data: Any) -> bool:
    if not is_dask(data):
        return isinstance(data, DMatrix)
    from gpuboost.data.adapters.dask import DaskDMatrix

    return isinstance(data, DaskDMatrix)


def _train_on_cluster(config: TrainingConfig, matrices: dict[str, Any]) -> TrainingResult:
    from gpuboost.engine.cluster import train_on_cluster

    if not all(map(is_dask, matrices.values())):
        raise TypeError("dtrain and evals must all be DaskDMatrix, or none of them")
    options_by_name = {
        name: {"missing": matrix.missing, "feature_types": matrix.feature_types}
        for name, matrix in matrices.items()
    }

    def build_dmatrix(
        worker_config: TrainingConfig, name: str, fields: dict[str, Any]
    ) -> tuple[TrainingConfig, DMatrix]:
        dmatrix = DMatrix(**fields, **options_by_name[name])
        return worker_config if name else worker_config.adapt_to_training_set(dmatrix), dmatrix

    return train_on_cluster(config, matrices, build_dmatrix)


def _parse_training_params(
    params: ParamsLike, dtrain: Any, num_boost_round: int, custom_metric: CustomMetric | None
) -> RuntimeParams:
    if not _is_dmatrix(dtrain):
        raise TypeError(f"dtrain must be a gpuboost.DMatrix, not {type(dtrain).__name__}")
    if getattr(dtrain, "has_ref", False):
        raise ValueError(
            "dtrain has a ref, but training computes its own bin edges: pass ref only to eval sets"
        )
    runtime_params = parse_params(params)
    if any(map(callable, runtime_params.eval_metric)):
        raise TypeError("eval_metric takes names here: pass a function as custom_metric")
    user_params = dict(runtime_params.user_params)
    if user_params.get("n_estimators", num_boost_round) != num_boost_round:
        raise ValueError("n_estimators is for the estimators: pass num_boost_round instead")
    user_params["n_estimators"] = validate_integer("num_boost_round", num_boost_round, 0)
    if dtrain.max_bin is not None:
        user_params.setdefault("max_bin", validate_model_param("max_bin", dtrain.max_bin))
    if dtrain.feature_weights is not None:
        user_params["feature_weights"] = dtrain.feature_weights.tolist()
    metrics = runtime_params.eval_metric
    if custom_metric is not None:
        metrics = (*metrics, custom_metric)
    return replace(runtime_params, user_params=user_params, eval_metric=metrics)


def _apply_maximize(callbacks: Sequence[Any] | None, maximize: bool | None) -> Any:
    """Return ``callbacks``, with ``maximize`` in each ``EarlyStopping`` that leaves it unset."""
    if maximize is None or not isinstance(callbacks, list | tuple):
        return callbacks
    completed_callbacks = list(callbacks)
    for index, callback in enumerate(callbacks):
        if isinstance(callback, EarlyStopping) and callback.maximize is None:
            if type(callback) is not EarlyStopping:  # a copy would hide the state of a subclass
                raise ValueError(f"Pass maximize to the constructor of {type(callback).__name__}")
            completed_callbacks[index] = copy.copy(callback)
            completed_callbacks[index].maximize = maximize
    return completed_callbacks


def _index_eval_sets(evals: Any) -> dict[str, Any]:
    eval_sets = {}
    for pair in evals or ():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and _is_dmatrix(pair[0])):
            raise TypeError("evals must be a list of (DMatrix, name) pairs")
        dmatrix, name = pair
        if name == "" and is_dask(dmatrix):
            raise ValueError("Each of evals needs a name")
        if name in eval_sets:
            raise ValueError(f"evals has more than one DMatrix called {name!r}")
        eval_sets[name] = dmatrix
    return eval_sets


@fill_docstring
def train(
    params: ParamsLike,
    dtrain: Any,
    num_boost_round: int = 10,
    evals: Sequence[tuple[DMatrix, str]] | None = None,
    *,
    obj: CustomObjective | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: dict | None = None,
    verbose_eval: bool | int | None = None,
    xgb_model: Any = None,
    callbacks: Sequence[Any] | None = None,
    custom_metric: CustomMetric | None = None,
) -> Booster:
    """Train a model. Unlike an estimator, this never runs a hyperparameter search.

    Parameters
    ----------
    params : {params}
    dtrain : DMatrix or DaskDMatrix
        The training data, with labels. A ``DaskDMatrix`` is trained on its cluster.
    num_boost_round : int, default=10
        The number of rounds, in addition to those of ``xgb_model``.
    evals : list of (DMatrix, str) tuples, optional
        Datasets with unique names, on which the metrics are computed after each round.
    obj : {obj}
    maximize : {maximize}
    early_stopping_rounds : int, optional
        Stop after this many rounds without improvement in the last metric on the last of
        ``evals``, and truncate the model to its best round. Without ``evals``, a random
        ``validation_fraction`` of ``dtrain`` is held out.
    evals_result : dict, optional
        It is cleared, and then receives the history: ``evals_result[data_name][metric_name]``
        is a list with a score for each round.
    verbose_eval : {verbose}
    xgb_model : {xgb_model}
    callbacks : {callbacks}
    custom_metric : {custom_metric}

    Returns
    -------
    Booster
        The trained model. Without custom functions, it is identical on every device.

    Raises
    ------
    ValueError
        If a parameter is unknown or unsupported, or if a value or the data is invalid.
    TypeError
        If ``dtrain`` or an entry of ``evals`` is not a ``DMatrix``.

    Examples
    --------
    >>> import gpuboost
    >>> dtrain = gpuboost.DMatrix([[1], [2], [3], [4]] * 5, label=[0, 0, 1, 1] * 5)
    >>> params = {"objective": "binary:logistic", "eval_metric": "error", "device": "numpy"}
    >>> history = {}
    >>> booster = gpuboost.train(params, dtrain, 3, [(dtrain, "train")], evals_result=history)
    >>> history
    {'train': {'error': [0.0, 0.0, 0.0]}}
    """
    config = TrainingConfig(
        runtime_params=_parse_training_params(params, dtrain, num_boost_round, custom_metric),
        initial_model=load_initial_model(xgb_model),
        custom_objective=obj,
        callbacks=_apply_maximize(callbacks, maximize),
        early_stopping_rounds=early_stopping_rounds,
        maximize=maximize,
        verbose=verbose_eval,
    )
    eval_sets = _index_eval_sets(evals)
    if any(map(is_dask, [dtrain, *eval_sets.values()])):
        result = _train_on_cluster(config, {"": dtrain} | eval_sets)
    else:
        result = train_model(config.adapt_to_training_set(dtrain), dtrain, eval_sets)
    if evals_result is not None:
        evals_result.clear()
        evals_result.update(result.history)
    return result.booster


def _parse_folds(folds: Any, dtrain: DMatrix) -> list[tuple[np.ndarray, np.ndarray]]:
    if hasattr(folds, "split"):
        group_argument = {} if dtrain.group_ids is None else {"groups": dtrain.group_ids}
        folds = folds.split(np.empty((dtrain.num_row(), 0)), dtrain.label, **group_argument)
    try:
        splits = [
            (np.asarray(train_rows), np.asarray(test_rows)) for train_rows, test_rows in folds
        ]
    except (TypeError, ValueError):
        splits = []
    if not splits:
        raise TypeError("folds must be a scikit-learn splitter or a list of (train, test) rows")
    return splits


def _merge_param_pairs(param_pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a new dict, in which a repeated ``eval_metric`` is one list."""
    params = dict(param_pairs)
    metric_pairs = [pair for pair in param_pairs if pair[0] == "eval_metric"]
    if len(metric_pairs) > 1:
        params["eval_metric"] = list(parse_params(metric_pairs).eval_metric)
    return params


def _format_cv_result(result: TrainingResult, as_pandas: bool) -> Any:
    n_rounds = result.booster.num_boosted_rounds()
    columns = {
        f"{data_name}-{metric_name}-{statistic}": [value[index] for value in values[:n_rounds]]
        for data_name, scores in result.history.items()
        for metric_name, values in scores.items()
        for index, statistic in enumerate(("mean", "std"))
    }
    try:
        import pandas as pd
    except ImportError:
        return columns
    return pd.DataFrame(columns) if as_pandas else columns


@fill_docstring
def cv(
    params: ParamsLike,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    nfold: int = 3,
    *,
    stratified: bool = False,
    folds: Any = None,
    metrics: str | Sequence[str] = (),
    obj: CustomObjective | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Callable[..., tuple] | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[Any] | None = None,
    shuffle: bool = True,
    custom_metric: CustomMetric | None = None,
) -> Any:
    """Cross-validate: train one model per fold, and report the metrics of each round.

    Parameters
    ----------
    params : {params}
    dtrain : DMatrix
        The data, with labels. A ``DaskDMatrix`` is not supported.
    num_boost_round : int, default=10
        The number of rounds.
    nfold : int, default=3
        The number of folds, at least 2. A query group is never divided between folds.
    stratified : bool, default=False
        Whether to preserve the class proportions in each fold. It requires one column of labels,
        and no query groups.
    folds : scikit-learn splitter or list of (array-like, array-like) tuples, optional
        A splitter, or the training and test row indices of each fold. It overrides ``nfold``,
        ``stratified``, ``seed`` and ``shuffle``. A splitter receives query IDs as ``groups``.
    metrics : str or sequence of str, optional
        Metric names, which replace ``eval_metric`` in ``params``.
    obj : {obj}
    maximize : {maximize}
    early_stopping_rounds : int, optional
        Stop after this many rounds without improvement in the mean of the last metric over the
        test folds. The result then ends at the best round.
    fpreproc : callable, optional
        ``fpreproc(dtrain, dtest, params) -> (dtrain, dtest, params)``, called for each fold.
    as_pandas : bool, default=True
        Whether to return a data frame if pandas is installed.
    verbose_eval : {verbose}
    show_stdv : bool, default=True
        Whether the printed metrics include the standard deviation. The result always does.
    seed : int, default=0
        The seed of the assignment of rows to folds, which is XGBoost's. It does not seed training.
    callbacks : {callbacks}
    shuffle : bool, default=True
        Whether to shuffle the rows before they are assigned to folds.
    custom_metric : {custom_metric}

    Returns
    -------
    pandas.DataFrame or dict of str to list of float
        One row per round. The columns, named ``<train|test>-<metric>-<mean|std>``, are the mean
        and the standard deviation over the folds.

    Examples
    --------
    >>> import gpuboost
    >>> dtrain = gpuboost.DMatrix([[1], [2], [3], [4]] * 5, label=[0, 0, 1, 1] * 5)
    >>> result = gpuboost.cv({"device": "numpy"}, dtrain, num_boost_round=4, nfold=2)
    >>> list(result)
    ['train-rmse-mean', 'train-rmse-std', 'test-rmse-mean', 'test-rmse-std']
    >>> len(result["test-rmse-mean"])
    4
    """
    param_pairs = list_param_pairs(params)
    if metrics:
        param_pairs = [(name, value) for name, value in param_pairs if name != "eval_metric"]
        param_pairs.append(("eval_metric", metrics))
    config = TrainingConfig(
        runtime_params=_parse_training_params(param_pairs, dtrain, num_boost_round, custom_metric),
        custom_objective=obj,
        callbacks=_apply_maximize(callbacks, maximize),
        early_stopping_rounds=early_stopping_rounds,
        maximize=maximize,
        verbose=verbose_eval,
        show_stdv=show_stdv,
    )
    if is_dask(dtrain):
        raise TypeError("cv does not take a DaskDMatrix: train with an eval set instead")
    dtrain.table.check_not_empty(dtrain.num_row())
    if folds is None:
        shuffle_seed = validate_model_param("random_state", seed, "seed") if shuffle else None
        n_folds = validate_integer("nfold", nfold, 2)
        splits = compute_fold_indices(dtrain, n_folds, shuffle_seed, stratified)
    else:
        splits = _parse_folds(folds, dtrain)

    fold_tasks = []
    for train_rows, test_rows in splits:
        fold_config = config
        training_set = dtrain.slice(train_rows)
        test_set = dtrain.slice(test_rows)
        if fpreproc is not None:
            training_set, test_set, fold_params = fpreproc(
                training_set, test_set, _merge_param_pairs(param_pairs)
            )
            runtime_params = _parse_training_params(
                fold_params, training_set, num_boost_round, custom_metric
            )
            fold_config = replace(config, runtime_params=runtime_params)
        fold_config.check_objective_params()
        fold_config.check_target_count(training_set)
        fold_tasks.append((fold_config, training_set, test_set))
    return _format_cv_result(cross_validate(fold_tasks), as_pandas)
