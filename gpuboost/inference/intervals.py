"""Compute the conformal prediction intervals of a regression model."""

from dataclasses import replace

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.formulas.links import SIGMOID_LINK
from gpuboost.inference.predictor import Predictor
from gpuboost.model import search_record
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.validation import validate_real_number
from gpuboost.serialization import interval_model
from gpuboost.utils.cupy_import import import_cupy
from gpuboost.utils.device_arrays import activate_array_device, get_array_device_id, to_host


def _load_interval_models(model: Model) -> tuple[interval_model.IntervalModel, ...]:
    text = search_record.get_record_attribute(model, search_record.INTERVALS_ATTRIBUTE)
    if text is None:
        raise ValueError(
            "The model has no prediction intervals. They need a regression fit without "
            "n_estimators, with one prediction per target, and are discarded by slicing and by "
            "continued training"
        )
    return interval_model.loads(text)


def _predict_tree_factor(
    predictor: Predictor, model: Model, tree_model: Model, dataset: Dataset
) -> np.ndarray:
    if tree_model.schema.columns != model.schema.columns:
        raise ValueError("The model's prediction intervals are corrupt: they have other columns")
    if tree_model.schema != model.schema:  # the feature names and `missing` can change after a fit
        tree_model = replace(tree_model, schema=model.schema)
    features = Dataset(dataset.table, dataset.missing)  # without the base margins
    features.row_indices = dataset.row_indices
    return to_host(predictor.copy_with_model(tree_model).predict_outputs(features))[:, 0]


def predict_intervals(
    predictor: Predictor, model: Model, dataset: Dataset, coverage: float
) -> np.ndarray:
    """Return bounds of shape (n_rows, n_targets, 2), on the device of the predictions."""
    coverage = validate_real_number("coverage", coverage, "(0, 1)")
    target_models = _load_interval_models(model)
    outputs = predictor.predict_outputs(dataset)
    bounds = np.empty((*outputs.shape, 2))
    for target_index, (target_model, predictions) in enumerate(
        zip(target_models, to_host(outputs).T, strict=True)
    ):
        score = target_model.get_score(coverage)
        error_scale = target_model.error_scale
        tree_outputs = None
        if error_scale.tree_model is not None:
            tree_outputs = _predict_tree_factor(predictor, model, error_scale.tree_model, dataset)
        half_widths = score * error_scale.compute_scales(predictions, tree_outputs)
        lower_bounds = predictions - half_widths
        if target_model.is_non_negative:
            lower_bounds = np.maximum(lower_bounds, np.minimum(predictions, 0))
        bounds[:, target_index, 0] = lower_bounds
        bounds[:, target_index, 1] = predictions + half_widths
    if OBJECTIVES[model.params.objective].link is SIGMOID_LINK:
        np.clip(bounds, 0, 1, out=bounds)
    if get_array_device_id(outputs) is None:
        return bounds
    with activate_array_device(outputs):
        return import_cupy().array(bounds)
