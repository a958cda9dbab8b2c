"""Import of CatBoost's JSON models. docs/shipping.md lists what is preserved."""

import json
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.model.forest import Forest
from gpuboost.model.input_attributes import IMPORTED_FROM_ATTRIBUTE
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.validation import validate_choice
from gpuboost.serialization.catboost.objectives import (
    read_classes,
    read_learning_rate,
    read_objective,
)
from gpuboost.serialization.catboost.tree_reader import FloatFeature, read_trees
from gpuboost.serialization.errors import report_load_errors
from gpuboost.serialization.source_trees import build_forest
from gpuboost.serialization.validation import check_condition, validate_model
from gpuboost.serialization.xgboost.json_dialect import read_json_array

_UNSUPPORTED_FEATURE_KINDS = ("categorical", "text", "embedding")


def _read_features(features_info: dict[str, Any]) -> tuple[Schema, dict[int, FloatFeature]]:
    """Return the schema, and the features by ``float_feature_index``."""
    for kind in _UNSUPPORTED_FEATURE_KINDS:
        names = [
            feature.get("feature_id") or feature["flat_feature_index"]
            for feature in features_info.get(f"{kind}_features", ())
        ]
        check_condition(
            not names,
            f"it has the {kind} features {names}, but gpuboost reads only models whose features "
            "are all numeric",
        )
    descriptions = features_info["float_features"]
    check_condition(
        [feature["flat_feature_index"] for feature in descriptions]
        == list(range(len(descriptions))),
        "float_features does not list every column in order",
    )
    features = {}
    for index, feature in enumerate(descriptions):
        treatment = feature["nan_value_treatment"]
        validate_choice("nan_value_treatment", treatment, "AsIs", "AsFalse", "AsTrue")
        features[feature["feature_index"]] = FloatFeature(
            index, is_missing_left=treatment != "AsTrue"
        )
    names = [feature.get("feature_id") for feature in descriptions]
    is_named = all(names) and names != list(map(str, range(len(names))))
    columns = (ColumnSchema("float32"),) * len(descriptions)
    return Schema(columns, tuple(names) if is_named else None, missing=None), features


def _add_gains(forest: Forest) -> Forest:
    """The file has no gains. Use the weighted variance of the two children's values instead."""
    parents = np.flatnonzero(forest.left >= 0)
    left = forest.left_child_indices[parents]
    right = left + 1
    weights = forest.cover[left] * forest.cover[right] / forest.cover[parents]
    gain = np.zeros(len(forest.left))
    gain[parents] = np.nan_to_num(weights) * (forest.value[left] - forest.value[right]) ** 2
    return replace(forest, gain=gain)


def _read_model(document: dict[str, Any]) -> Model:
    schema, features = _read_features(document["features_info"])
    scale, biases = document["scale_and_bias"]
    base_margins = read_json_array(np.atleast_1d(biases), np.float64, "scale_and_bias")
    n_outputs = len(base_margins)
    source_trees = document["trees" if "trees" in document else "oblivious_trees"]
    trees = [
        output_tree
        for tree in source_trees
        for output_tree in read_trees(tree, features, n_outputs, float(scale))
    ]

    model_info = document.get("model_info", {})
    classes = read_classes(model_info)
    objective_params = read_objective(model_info, n_outputs, classes is not None)
    params = ModelParams.from_mapping(
        {**objective_params, "learning_rate": read_learning_rate(model_info)}
    )
    objective_class = OBJECTIVES[params.objective]
    if not objective_class.is_multiclass and (
        n_outputs > 1 or not objective_class.is_classification
    ):
        classes = None
    if params.objective == "reg:normal":  # CatBoost's second output is the log standard deviation
        base_margins[1] *= 2
        trees[1::2] = [replace(tree, value=2 * tree.value) for tree in trees[1::2]]
        warnings.warn(
            "With RMSEWithUncertainty, CatBoost predicts the variance, but reg:normal predicts its "
            "logarithm. Apply numpy.exp to the second column",
            stacklevel=5,
        )
    threshold = float(model_info.get("binclass_probability_threshold", 0.5))
    if threshold != 0.5:
        warnings.warn(
            f"This CatBoost model has the probability threshold {threshold:g}, but gpuboost's "
            "predict uses 0.5. Compare predict_proba with the threshold instead",
            stacklevel=5,
        )
    attributes = {IMPORTED_FROM_ATTRIBUTE: "CatBoost"}
    return Model(params, schema, classes, base_margins, _add_gains(build_forest(trees)), attributes)


def loads(content: bytes, source: str) -> Model:
    """Parse and validate a JSON model. ``source`` names ``content`` in error messages."""
    with report_load_errors("a CatBoost model", source):
        model = _read_model(json.loads(content))
        validate_model(model)
    return model
