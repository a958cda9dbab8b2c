"""Turn the result of a search into a model's record, intervals and quantile calibration."""

import json
from dataclasses import replace

import numpy as np

from gpuboost.backends.links import apply_link
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import Backend
from gpuboost.booster import Booster
from gpuboost.data.dataset import Dataset
from gpuboost.data.folds import count_independent_rows, sample_rows
from gpuboost.data.gathering import gather_rows
from gpuboost.engine.config import TrainingConfig
from gpuboost.inference.predictor import Predictor
from gpuboost.model import search_record
from gpuboost.model.model import Model
from gpuboost.objectives.base import Objective
from gpuboost.objectives.regression import QuantileError
from gpuboost.parameters.ensemble import ENSEMBLE_ATTRIBUTE
from gpuboost.serialization import interval_model
from gpuboost.training.binned_dataset import get_encoded_table
from gpuboost.tuning.calibration_set import CalibrationSet, build_calibration_set
from gpuboost.tuning.interval_calibration import adjust_to_final_model, fit_interval_model
from gpuboost.tuning.quantile_calibration import (
    apply_quantile_calibration,
    fit_quantile_calibration,
)
from gpuboost.tuning.result import SearchResult
from gpuboost.utils.device_arrays import to_host

# Only a checkpoint has this. Resuming it applies the user's `quantile_calibration`.
_UNCALIBRATED_ATTRIBUTE = "uncalibrated"
_MIN_INDEPENDENT_FRACTION = 0.8
_MIN_ADJUSTED_ROWS = 3000
_TRAINING_ERROR_ROWS = 2000


def _compute_unseen_fraction(
    config: TrainingConfig, result: SearchResult, dataset: Dataset
) -> float:
    """Return the fraction of the rows that a fold's model lacks, if more rows would improve it.

    Across groups or over time, errors come from a shift that more rows do not remove. On a small
    table, the optimism of selecting the best trial cancels the gain.
    """
    has_user_splits = dataset.split_roles is not None and config.n_folds is None
    n_rows = dataset.communicator.allreduce_sum(dataset.num_row())
    if n_rows < _MIN_ADJUSTED_ROWS or has_user_splits:
        return 0.0
    if count_independent_rows(dataset) < _MIN_INDEPENDENT_FRACTION * n_rows:
        return 0.0
    return 1 - 1 / result.full_to_train_ratio


def _encode_results(config: TrainingConfig, result: SearchResult, dataset: Dataset) -> str:
    count_rows = dataset.communicator.allreduce_sum
    document = {
        "metric": result.metric_name,
        "maximize": bool(result.is_maximized),
        "rows": count_rows(dataset.num_row()),
        "fold_rows": [count_rows(fold.validation_set.num_row()) for fold in result.fold_margins],
        "unseen_fraction": _compute_unseen_fraction(config, result, dataset),
        "best_index": result.best_index,
        "trials": [vars(trial) for trial in result.trials],
    }
    return json.dumps(document, separators=(",", ":"), sort_keys=True)


def _encode_intervals(
    backend: Backend,
    objective: Objective,
    dataset: Dataset,
    calibration_set: CalibrationSet,
    margins: np.ndarray,
) -> str:
    schema = get_encoded_table(dataset, None, backend, is_training=True).schema
    outputs = apply_link(NumpyBackend(), objective.link, np.array(margins, order="C"))
    seed = objective.params.random_state
    return interval_model.dumps(
        [
            fit_interval_model(backend, calibration_set, labels, predictions, schema, seed)
            for labels, predictions in zip(calibration_set.labels, outputs, strict=True)
        ]
    )


def record_search_result(
    config: TrainingConfig, backend: Backend, dataset: Dataset, result: SearchResult
) -> TrainingConfig:
    """Return ``config`` with the attributes and the calibration that the final model will have."""
    if not result.fold_margins:
        return config
    if config.search_callback is not None:
        config.search_callback(result)
    dataset = dataset.sort_by_group(drop_zero_weights=True)
    attributes = {search_record.RESULTS_ATTRIBUTE: _encode_results(config, result, dataset)}
    objective = config.resolve_objective()
    is_regression = config.classes is None and dataset.group_ids is None
    if not is_regression or objective.is_survival:
        return config.copy_with_attributes(**attributes)

    calibration_set = build_calibration_set(result.fold_margins, objective.params.random_state)
    margins = calibration_set.margins
    if isinstance(objective, QuantileError):
        calibration = objective.params.quantile_calibration
        if calibration is None:
            has_base_margin = dataset.base_margin is not None
            calibration = fit_quantile_calibration(
                calibration_set, objective.quantile_alpha, has_base_margin
            )
            config = config.copy_with_user_params(quantile_calibration=calibration)
            selected_names = [*config.attributes["chosen"].split(), "quantile_calibration"]
            attributes["chosen"] = " ".join(sorted(selected_names))
        scales, offsets = np.array(calibration).T
        margins = margins * scales[:, None] + offsets[:, None]
    if len(margins) == len(calibration_set.labels):
        attributes[search_record.INTERVALS_ATTRIBUTE] = _encode_intervals(
            backend, objective, dataset, calibration_set, margins
        )
    return config.copy_with_attributes(**attributes)


def prepare_quantile_calibration(config: TrainingConfig, dataset: Dataset) -> TrainingConfig:
    """Mark a new model as uncalibrated. Raise if ``quantile_calibration`` cannot apply to it."""
    objective = config.resolve_objective()
    calibration = objective.params.quantile_calibration
    if calibration is None:
        return config
    alphas = objective.quantile_alpha if isinstance(objective, QuantileError) else None
    if len(calibration) != len(alphas or ()):
        raise ValueError(
            "quantile_calibration needs the objective reg:quantileerror, and one (scale, offset) "
            "for each quantile_alpha"
        )
    is_scaled = any(scale != 1 for scale, _ in calibration)
    if is_scaled and dataset.base_margin is not None and config.is_new_model:
        raise ValueError("With base_margin, every scale in quantile_calibration must be 1")
    if not config.is_new_model:
        return config
    return config.copy_with_attributes(**{_UNCALIBRATED_ATTRIBUTE: "1"})


def _adjust_intervals(predictor: Predictor, model: Model, dataset: Dataset) -> str:
    """Return the intervals of ``model``, adjusted by its errors on a sample of ``dataset``."""
    text = model.attributes[search_record.INTERVALS_ATTRIBUTE]
    results = json.loads(model.attributes[search_record.RESULTS_ATTRIBUTE])
    if not results["unseen_fraction"]:
        return text
    dataset = dataset.sort_by_group(drop_zero_weights=True)
    fraction = _TRAINING_ERROR_ROWS / results["rows"]
    if fraction < 1:
        rows = sample_rows(dataset, fraction, model.params.random_state, stratify=False)
        dataset = dataset.take_rows(rows)
    outputs = to_host(predictor.predict_outputs(dataset))
    errors = gather_rows(dataset, np.abs(dataset.label.reshape(outputs.shape) - outputs))
    weights = dataset.get_host_row_weights()
    weights = gather_rows(dataset, np.ones(len(outputs)) if weights is None else weights)
    return interval_model.dumps(
        [
            adjust_to_final_model(target_model, target_errors, weights, results["unseen_fraction"])
            for target_model, target_errors in zip(
                interval_model.loads(text), errors.T, strict=True
            )
        ]
    )


def _is_search_checkpoint(model: Model) -> bool:
    """Return whether ``model`` has a search record without the checksum of a finished fit."""
    attributes = model.attributes
    has_results = search_record.RESULTS_ATTRIBUTE in attributes
    return has_results and search_record.CHECKSUM_ATTRIBUTE not in attributes


def _completes_final_fit(model: Model, dataset: Dataset) -> bool:
    """Return whether ``model``, resumed from a checkpoint, is the fit that its search planned."""
    if ENSEMBLE_ATTRIBUTE in model.attributes:  # a checkpoint lacks the members' margins
        return False
    results = json.loads(model.attributes[search_record.RESULTS_ATTRIBUTE])
    planned_rounds = results["trials"][results["best_index"]]["params"]["n_estimators"]
    is_complete = "best_iteration" in model.attributes or model.n_rounds == planned_rounds
    n_rows = dataset.sort_by_group(drop_zero_weights=True).num_row()
    return dataset.communicator.allreduce_sum(n_rows) == results["rows"] and is_complete


def finalize_booster(config: TrainingConfig, booster: Booster, dataset: Dataset) -> Booster:
    """Calibrate a new model and complete its record, or remove the record of a continued one."""
    model = booster.model
    calibration = model.params.quantile_calibration
    if search_record.RESULTS_ATTRIBUTE not in model.attributes and calibration is None:
        return booster
    is_resumed = not config.is_new_model and _is_search_checkpoint(model)
    attributes = dict(model.attributes)
    is_uncalibrated = attributes.pop(_UNCALIBRATED_ATTRIBUTE, None) is not None
    if calibration is not None and (config.is_new_model or is_resumed or is_uncalibrated):
        model = apply_quantile_calibration(model, calibration)

    planned_rounds = model.params.n_estimators
    is_stopped_by_callback = model.n_rounds < planned_rounds and "best_iteration" not in attributes
    is_planned_fit = config.is_new_model or (is_resumed and _completes_final_fit(model, dataset))
    if is_stopped_by_callback or not is_planned_fit:
        attributes = search_record.remove_search_record(attributes)
    if search_record.INTERVALS_ATTRIBUTE in attributes:
        predictor = booster._create_predictor().copy_with_model(model)
        attributes[search_record.INTERVALS_ATTRIBUTE] = _adjust_intervals(predictor, model, dataset)
    if search_record.RESULTS_ATTRIBUTE in attributes:
        attributes[search_record.CHECKSUM_ATTRIBUTE] = search_record.compute_model_checksum(model)
    return booster._copy_with_model(replace(model, attributes=attributes))
