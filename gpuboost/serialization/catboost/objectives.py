"""The objective and the classes of a CatBoost model."""

import json
from typing import Any

import numpy as np

from gpuboost.parameters.validation import validate_choice

# For each loss, the objective that has the same link function and the most similar loss. Any other
# loss predicts its margins.
_OBJECTIVES = {
    **dict.fromkeys(["Logloss", "CrossEntropy", "Focal"], "binary:logistic"),
    **dict.fromkeys(["MultiLogloss", "MultiCrossEntropy"], "binary:logistic"),
    "MultiClass": "multi:softprob",
    "MultiClassOneVsAll": "multi:ova",
    **dict.fromkeys(["MAE", "MAPE"], "reg:absoluteerror"),
    **dict.fromkeys(["Huber", "LogCosh"], "reg:pseudohubererror"),
    "Quantile": "reg:quantileerror",
    "Expectile": "reg:expectileerror",
    "Poisson": "count:poisson",
    "Tweedie": "reg:tweedie",
    "RMSEWithUncertainty": "reg:normal",
    **dict.fromkeys(["PairLogit", "PairLogitPairwise"], "rank:pairwise"),
    **dict.fromkeys(["YetiRank", "YetiRankPairwise", "LambdaMart"], "rank:ndcg"),
    **dict.fromkeys(["StochasticRank", "StochasticFilter", "GroupQuantile"], "rank:ndcg"),
    **dict.fromkeys(["QueryRMSE", "QuerySoftMax", "QueryCrossEntropy"], "rank:ndcg"),
}
# For each loss with a parameter: CatBoost's name for it, gpuboost's, and a default.
_OBJECTIVE_PARAMETERS = {
    "Huber": ("delta", "huber_slope", 1.0),
    "Quantile": ("alpha", "quantile_alpha", 0.5),
    "Expectile": ("alpha", "expectile_alpha", 0.5),
    "Tweedie": ("variance_power", "tweedie_variance_power", 1.5),
}
_LABEL_DTYPES = {"Integer": np.int64, "Float": np.float64, "Boolean": np.bool_, "String": object}


def _get_object(model_info: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a member of ``model_info``, which is a JSON string in some files."""
    value = model_info.get(key, {})
    return json.loads(value) if isinstance(value, str) else value


def read_classes(model_info: dict[str, Any]) -> np.ndarray | None:
    """Return the class labels in the order of the outputs, or None if the file has none."""
    class_params = _get_object(model_info, "class_params")
    label_indices = class_params.get("class_to_label")
    if not label_indices:
        return None
    names = class_params.get("class_names")
    if not names:
        return np.array(label_indices, np.int64)
    label_type = validate_choice(
        "class_label_type", class_params["class_label_type"], *_LABEL_DTYPES
    )
    labels: np.ndarray = np.array(names, _LABEL_DTYPES[label_type])
    return labels[np.array(label_indices, np.int64)]


def read_learning_rate(model_info: dict[str, Any]) -> float | None:
    """Return None if the file has no training parameters, as that of a sum of models."""
    boosting_options = _get_object(model_info, "params").get("boosting_options", {})
    learning_rate: float | None = boosting_options.get("learning_rate")
    return learning_rate


def read_objective(model_info: dict[str, Any], n_outputs: int, has_classes: bool) -> dict[str, Any]:
    """Return the objective and its parameter, as a mapping for ``ModelParams.from_mapping``."""
    loss = _get_object(model_info, "params").get("loss_function") or _get_object(
        model_info, "loss_function"
    )
    loss_name = loss.get("type")
    if loss_name not in _OBJECTIVES:
        if has_classes:  # a user's loss, or a sum of models
            return {"objective": "binary:logistic" if n_outputs == 1 else "multi:softprob"}
        return {"objective": "reg:squarederror"}
    params: dict[str, Any] = {"objective": _OBJECTIVES[loss_name]}
    if loss_name in _OBJECTIVE_PARAMETERS:
        source_name, parameter_name, default = _OBJECTIVE_PARAMETERS[loss_name]
        params[parameter_name] = float(loss.get("params", {}).get(source_name, default))
    return params
