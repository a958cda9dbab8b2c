"""Set up and run the boosting loop, for the estimators, ``train`` and ``cv``."""

import copy
import gc
import json
import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from gpuboost.backends.protocol import Backend
from gpuboost.booster import Booster
from gpuboost.callback import EarlyStopping, EvaluationMonitor, LearningRateScheduler
from gpuboost.collective.communicator import CollectiveAborted
from gpuboost.data.dataset import Dataset
from gpuboost.devices.cost import UNKNOWN_COST, CostEstimate
from gpuboost.devices.selection import select_backend
from gpuboost.engine.calibration import (
    finalize_booster,
    prepare_quantile_calibration,
    record_search_result,
)
from gpuboost.engine.config import Checkpoint, TrainingAborted, TrainingConfig, TrainingResult
from gpuboost.engine.progress import ProgressBar, ProgressTracker
from gpuboost.engine.validation_splits import hold_out_validation_set, prepare_splits
from gpuboost.model.model import Model
from gpuboost.objectives.custom import check_hessians_allow_splits
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.ensemble import ENSEMBLE_ATTRIBUTE, Member
from gpuboost.parameters.validation import validate_integer
from gpuboost.training.continuation import extend_model
from gpuboost.training.ensemble.state import EnsembleState
from gpuboost.training.loop import BoostingLoop
from gpuboost.training.memory_estimate import format_out_of_memory_error
from gpuboost.training.state import BoostingConfig, TrainingState
from gpuboost.tuning import search
from gpuboost.tuning.candidates import find_last_validation_set
from gpuboost.tuning.scoring import MetricDirections
from gpuboost.utils.device_errors import DeviceOutOfMemoryError

_CALLBACK_METHODS = ("before_training", "before_iteration", "after_iteration", "after_training")


class _ModelTask(NamedTuple):
    """One model to train: the only one of a fit, or one fold of ``cv``."""

    boosting_config: BoostingConfig
    dataset: Dataset
    eval_sets: dict[str, Dataset]


def load_initial_model(xgb_model: Any) -> Model | None:
    """The model of a booster, a fitted estimator, a path or the bytes of a model file."""
    if xgb_model is None:
        return None
    if isinstance(xgb_model, str | os.PathLike | bytes | bytearray):
        return Booster()._read_model(xgb_model).model
    booster = xgb_model.get_booster() if hasattr(xgb_model, "get_booster") else xgb_model
    if not isinstance(booster, Booster):
        raise TypeError(f"xgb_model must be a gpuboost model or a path, not {type(xgb_model)}")
    return booster.model


def _build_callbacks(config: TrainingConfig) -> list[Any]:
    """Early stopping comes first, so that a checkpoint includes its result for the round."""
    user_callbacks = config.callbacks or []
    if not isinstance(user_callbacks, list | tuple) or not all(
        hasattr(callback, method) for callback in user_callbacks for method in _CALLBACK_METHODS
    ):
        raise TypeError(
            f"callbacks must be a list of TrainingCallback objects, not {user_callbacks!r}"
        )
    user_callbacks = list({id(callback): callback for callback in user_callbacks}.values())
    # These are copied, since estimators that are fitted concurrently may share one.
    callbacks: list[Any] = [
        copy.copy(callback) for callback in user_callbacks if type(callback) is EarlyStopping
    ]
    if config.early_stopping_rounds:
        callbacks.append(EarlyStopping(config.early_stopping_rounds, maximize=config.maximize))
    callbacks += [callback for callback in user_callbacks if type(callback) is not EarlyStopping]
    if config.verbose:
        period = validate_integer("verbose", int(config.verbose), 1)
        callbacks.append(
            EvaluationMonitor(period=period, show_stdv=config.show_stdv, logger=config.logger)
        )
    return callbacks


def _has_callback(config: TrainingConfig, callback_class: type) -> bool:
    return any(isinstance(callback, callback_class) for callback in _build_callbacks(config))


def _get_metric_directions(config: TrainingConfig) -> MetricDirections:
    return {
        callback.metric_name: callback.maximize
        for callback in _build_callbacks(config)
        if isinstance(callback, EarlyStopping) and callback.maximize is not None
    }


def _should_tune(config: TrainingConfig) -> bool:
    """A learning rate schedule, or a custom objective without a metric, disables the search."""
    if not config.is_tuning_enabled or config.initial_model is not None:
        return False
    if config.custom_objective is not None and not config.runtime_params.eval_metric:
        return False
    return not _has_callback(config, LearningRateScheduler)


def _tune_params(
    config: TrainingConfig, backend: Backend, task: _ModelTask, progress: ProgressTracker
) -> TrainingConfig:
    """``config`` with the selected parameters. Given an eval set, the final fit stops early."""
    if config.runtime_params.ensemble:
        raise ValueError("ensemble needs n_estimators. To run a new search, set both to None")
    user_params = config.runtime_params.user_params
    fixed_params = dict(user_params)
    has_early_stopping = _has_callback(config, EarlyStopping)
    if has_early_stopping or task.boosting_config.params.has_dropout:
        # With a lower rate, a fit would stop before it converges. With dropout, more rounds do not
        # make up for one.
        fixed_params.setdefault("learning_rate", search.TRIAL_LEARNING_RATE)
    eval_sets = list(task.eval_sets.values())
    validation_set = find_last_validation_set(backend, task.dataset, eval_sets)
    search_result = search.search_hyperparameters(
        backend,
        task.boosting_config,
        fixed_params,
        task.dataset,
        validation_set,
        _get_metric_directions(config),
        progress.report_search_progress,
    )
    params = fixed_params | search_result.params
    if validation_set is not None and (has_early_stopping or validation_set is eval_sets[-1]):
        if not has_early_stopping:
            n_rounds = max(params["n_estimators"] // 5, 10)
            config = replace(config, early_stopping_rounds=n_rounds)
        params["n_estimators"] = search.compute_round_limit(
            params["n_estimators"], config.early_stopping_rounds
        )
    selected_names = " ".join(sorted(params.keys() - user_params.keys()))
    runtime_params = replace(config.runtime_params, ensemble=params.pop("ensemble", None))
    config = replace(config, runtime_params=runtime_params)
    config = config.copy_with_user_params(**params).copy_with_attributes(chosen=selected_names)
    return record_search_result(config, backend, task.dataset, search_result)


def _select_training_backend(config: TrainingConfig, tasks: list[_ModelTask]) -> Backend:
    params = tasks[0].boosting_config.params
    dataset = tasks[0].dataset
    cost = UNKNOWN_COST  # workers must agree, although their row counts differ
    if dataset.communicator.world_size == 1:
        n_outputs = create_objective(params).estimate_output_count(dataset)
        n_trees = params.n_estimators * params.num_parallel_tree * n_outputs * len(tasks)
        if _should_tune(config):
            n_trees *= search.SEARCH_COST_FACTOR
        cost = CostEstimate.estimate_training(dataset.num_row(), dataset.table.n_columns, n_trees)
    runtime_params = config.runtime_params
    return select_backend(
        runtime_params.device, runtime_params.n_jobs, cost, dataset.table.device_id
    )


def _create_state(config: TrainingConfig, backend: Backend, task: _ModelTask) -> TrainingState:
    ensemble = config.runtime_params.ensemble
    if not ensemble:
        return TrainingState(backend, *task)
    state = EnsembleState(backend, *task, list(map(Member.from_dict, ensemble)))
    state.attributes[ENSEMBLE_ATTRIBUTE] = json.dumps(ensemble, sort_keys=True)
    return state


def _create_checkpoint(config: TrainingConfig, loop: BoostingLoop) -> Checkpoint:
    n_rounds = loop.completed_rounds
    model = loop.states[0].get_earlier_model(n_rounds)
    model = replace(model, attributes=loop.completed_attributes)
    history = {
        data_name: {name: values[: n_rounds - loop.first_round] for name, values in scores.items()}
        for data_name, scores in loop.history.items()
    }
    booster = Booster()._copy_with_model(model)
    return Checkpoint(booster, history, loop.end_round - n_rounds, config.early_stopping_rounds)


def _run_boosting(
    config: TrainingConfig,
    backend: Backend,
    tasks: list[_ModelTask],
    is_cv: bool,
    progress: ProgressTracker,
) -> TrainingResult:
    if _should_tune(config):
        config = _tune_params(config, backend, tasks[0], progress)
        tasks = [tasks[0]._replace(boosting_config=config.build_boosting_config())]
    callbacks = _build_callbacks(config)
    datasets = tasks[0].dataset, tasks[0].eval_sets
    loop = BoostingLoop([_create_state(config, backend, task) for task in tasks], is_cv, datasets)
    booster = Booster(
        {"device": config.runtime_params.device, "n_jobs": config.runtime_params.n_jobs}
    )
    has_several_workspaces = is_cv or bool(config.runtime_params.ensemble)
    launch_context = backend.share_launches() if has_several_workspaces else nullcontext()
    with booster._attach_boosting_loop(loop), launch_context:
        if not _has_callback(config, EarlyStopping):
            booster.set_attr(best_iteration=None, best_score=None)
        try:
            final_booster = loop.run_rounds(booster, callbacks, progress.report_boosting_progress)
        except CollectiveAborted as error:
            # A model lacks its members' margins, or the trees that are not yet updated.
            if config.runtime_params.ensemble or tasks[0].boosting_config.update:
                raise  # the fit must start again
            raise TrainingAborted(str(error), _create_checkpoint(config, loop)) from error
    if not isinstance(final_booster, Booster):
        raise TypeError("A callback's before_training and after_training must return the model")
    if config.custom_objective:
        dataset = tasks[0].dataset
        check_hessians_allow_splits(
            booster.model, dataset.communicator.allreduce_sum(dataset.num_row())
        )
    final_booster = finalize_booster(config, final_booster, tasks[0].dataset)
    return TrainingResult(final_booster, loop.history, backend.name)


def _run_tasks(config: TrainingConfig, tasks: list[_ModelTask], is_cv: bool) -> TrainingResult:
    """Train on the selected backend, and release its memory afterwards."""
    backend = _select_training_backend(config, tasks)
    progress_bar = ProgressBar()
    progress_callback = config.progress_callback
    if progress_callback is None and config.should_show_progress_bar():
        progress_callback = progress_bar.update_progress
    out_of_memory_message = ""
    try:
        with backend.activate_context():
            result = _run_boosting(
                config, backend, tasks, is_cv, ProgressTracker(progress_callback)
            )
    except DeviceOutOfMemoryError as error:
        out_of_memory_message = format_out_of_memory_error(error, list(tasks))
    finally:
        progress_bar.close()
        for task in tasks:
            for dataset in (task.dataset, *task.eval_sets.values()):
                dataset.release_caches()
    if out_of_memory_message:
        gc.collect()  # the exception's frames hold the device arrays, and are in a reference cycle
    with backend.activate_context():
        backend.release_memory()
    if out_of_memory_message:
        raise MemoryError(out_of_memory_message)
    return result


def train_model(
    config: TrainingConfig, dataset: Dataset, eval_sets: dict[str, Dataset]
) -> TrainingResult:
    """Train one model. Early stopping without ``eval_sets`` holds out part of ``dataset``."""
    config.resolve_objective()  # validates the parameters before the data
    config = config.mark_custom_objective()
    config = prepare_quantile_calibration(config, dataset)
    needs_holdout = _has_callback(config, EarlyStopping) and not eval_sets
    if needs_holdout or _should_tune(config):
        dataset = prepare_splits(config, dataset)
    elif config.n_folds is not None or dataset.split_roles is not None:
        message = "cv has no effect: this fit runs no search, and holds out no rows"
        warnings.warn(message, stacklevel=4)
    if needs_holdout:
        config, dataset, validation_set = hold_out_validation_set(config, dataset)
        eval_sets = {"validation_0": validation_set}
    elif config.initial_model and "held_out" in config.initial_model.attributes:
        config = config.copy_with_attributes(held_out="no longer")
    initial_model = extend_model(config.initial_model, config.resolve_params(), dataset)
    config = replace(config, initial_model=initial_model)
    task = _ModelTask(config.build_boosting_config(), dataset, eval_sets)
    return _run_tasks(config, [task], is_cv=False)


def cross_validate(folds: Sequence[tuple[TrainingConfig, Dataset, Dataset]]) -> TrainingResult:
    """Train a model per (config, training set, test set). The result has the first one's booster.

    The last fold's configuration sets the device and the callbacks.
    """
    tasks = [
        _ModelTask(
            config.mark_custom_objective().build_boosting_config(),
            training_set,
            {"train": training_set, "test": test_set},
        )
        for config, training_set, test_set in folds
    ]
    return _run_tasks(folds[-1][0], tasks, is_cv=True)
