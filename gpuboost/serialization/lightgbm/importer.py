"""Import of LightGBM's text models. docs/shipping.md lists what is preserved."""

from typing import Any

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.model.input_attributes import IMPORTED_FROM_ATTRIBUTE
from gpuboost.model.model import Model
from gpuboost.parameters.model_params import ModelParams
from gpuboost.serialization.errors import report_load_errors
from gpuboost.serialization.lightgbm.columns import read_columns, read_feature_names
from gpuboost.serialization.lightgbm.text_format import ModelText, parse_model_text
from gpuboost.serialization.lightgbm.tree_reader import has_zero_as_missing, read_tree
from gpuboost.serialization.source_trees import build_forest
from gpuboost.serialization.validation import check_condition, validate_model

# For each objective, the one that has the same link function and the most similar loss.
_OBJECTIVES = {
    "regression": "reg:squarederror",
    "regression_l1": "reg:absoluteerror",
    "mape": "reg:absoluteerror",
    "huber": "reg:pseudohubererror",
    "fair": "reg:pseudohubererror",
    "quantile": "reg:quantileerror",
    "poisson": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
    "binary": "binary:logistic",
    "cross_entropy": "reg:logistic",
    "cross_entropy_lambda": "reg:softplus",
    "multiclass": "multi:softprob",
    "multiclassova": "multi:ova",
    "lambdarank": "rank:ndcg",
    "rank_xendcg": "rank:ndcg",
    "custom": "reg:squarederror",
}
# For each objective with a parameter: LightGBM's name for it, gpuboost's, and LightGBM's default.
_OBJECTIVE_PARAMETERS = {
    "huber": ("alpha", "huber_slope", 0.9),
    "fair": ("fair_c", "huber_slope", 1.0),
    "quantile": ("alpha", "quantile_alpha", 0.9),
    "tweedie": ("tweedie_variance_power", "tweedie_variance_power", 1.5),
}
_VERSIONS = ("v2", "v3", "v4")


def _read_objective(text: ModelText) -> tuple[dict[str, Any], float]:
    """Return the objective with its parameter, and the factor of the margins in its link."""
    name, *tokens = text.header.get("objective", "custom").split()
    check_condition(name in _OBJECTIVES, f"gpuboost does not support the objective {name!r}")
    options = {key: value for key, _, value in (token.partition(":") for token in tokens)}
    unknown_options = sorted(options.keys() - {"num_class", "sigmoid", "sqrt"})
    check_condition(not unknown_options, f"its objective has the unknown options {unknown_options}")
    params: dict[str, Any] = {"objective": _OBJECTIVES[name]}
    if "sqrt" in options:
        params["objective"] = "reg:sqrt"
    elif name in _OBJECTIVE_PARAMETERS:
        source_name, parameter_name, default = _OBJECTIVE_PARAMETERS[name]
        params[parameter_name] = float(text.params.get(source_name, default))
    return params, float(options.get("sigmoid", 1))


def _read_model(text: ModelText) -> Model:
    version = text.header["version"]
    check_condition(version in _VERSIONS, f"it has the version {version!r}; expected v2 to v4")
    params, value_scale = _read_objective(text)
    columns, level_codes = read_columns(text)
    missing = 0.0 if any(map(has_zero_as_missing, text.trees)) else None
    schema = Schema(columns, read_feature_names(text), missing)

    n_outputs = int(text.header["num_tree_per_iteration"])
    n_trees = len(text.trees)
    check_condition(
        0 < n_outputs <= max(n_trees, 1) and n_trees % n_outputs == 0,
        f"its {n_trees} trees are not complete rounds of num_tree_per_iteration={n_outputs}",
    )
    tree_indices = np.arange(n_trees)
    params["learning_rate"] = float(text.params.get("learning_rate", ModelParams.learning_rate))
    if "average_output" in text.header and n_trees:  # a random forest is one round
        params["num_parallel_tree"] = n_trees // n_outputs
        params["learning_rate"] = 1.0
        value_scale /= n_trees // n_outputs
        tree_indices = np.argsort(tree_indices % n_outputs, kind="stable")
    trees = [
        read_tree(text.trees[index], index % n_outputs, value_scale, schema, level_codes)
        for index in tree_indices.tolist()
    ]
    attributes = {IMPORTED_FROM_ATTRIBUTE: "LightGBM"}
    base_margins = np.zeros(n_outputs)  # the first trees include the intercepts
    model_params = ModelParams.from_mapping(params)
    return Model(model_params, schema, None, base_margins, build_forest(trees), attributes)


def loads(content: bytes, source: str) -> Model:
    """Parse and validate a text model. ``source`` names ``content`` in error messages."""
    with report_load_errors("a LightGBM model", source):
        model = _read_model(parse_model_text(content))
        validate_model(model)
    return model
