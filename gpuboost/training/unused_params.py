"""Report a parameter that the user set and that the fit does not read."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gpuboost.objectives.base import Objective, ObjectiveParameter
from gpuboost.parameters.model_params import MODEL_PARAMETERS, ModelParams

# The metrics that read a parameter under any objective.
_METRIC_BY_PARAMETER = {
    "expectile_alpha": "expectile",
    "huber_slope": "mphe",
    "ndcg_exp_gain": "ndcg",
    "quantile_alpha": "quantile",
    "tweedie_variance_power": "tweedie-nloglik",
}


def check_objective_params_are_used(
    user_params: Mapping[str, Any],
    objective: Objective,
    metrics: Sequence[Any],
    has_custom_objective: bool,
) -> None:
    """Raise ``ValueError`` if one of ``user_params`` differs from its default and has no effect.

    If the user named the objective, the parameter of another one causes a warning instead: the
    model is the requested one, and a search over objectives shares one set of parameters.
    """
    used_names = set(objective.get_parameter_values())
    if has_custom_objective:
        used_names.discard("scale_pos_weight")  # only the built-in gradients apply it
    metric_names = tuple(metric for metric in metrics if isinstance(metric, str))
    for name, metric_prefix in _METRIC_BY_PARAMETER.items():
        if any(metric_name.startswith(metric_prefix) for metric_name in metric_names):
            used_names.add(name)
    for name, value in user_params.items():
        parameter = MODEL_PARAMETERS[name]
        is_unused = isinstance(parameter, ObjectiveParameter) and name not in used_names
        if is_unused and value != parameter.default:
            description = "a custom objective" if has_custom_objective else objective.name
            message = f"{name} has no effect with {description}: remove it, or change objective"
            if name == "scale_pos_weight" or "objective" not in user_params:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)


def check_feature_weights_are_used(params: ModelParams) -> None:
    """Warn without column sampling. A search over ``colsample_bytree`` may include the value 1."""
    fractions = (params.colsample_bytree, params.colsample_bylevel, params.colsample_bynode)
    if params.feature_weights and min(fractions) == 1:
        warnings.warn(
            "feature_weights has no effect unless colsample_bytree, colsample_bylevel or "
            "colsample_bynode is below 1",
            stacklevel=2,
        )
