"""Combine the parameters of an existing model with those that the user sets for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.constraints import normalize_constraints

# The existing trees depend on these, as on `base_score` and `num_class`, so they cannot change.
FIXED_PARAM_NAMES = (
    "objective",
    "num_parallel_tree",
    "multi_strategy",
    "quantile_alpha",
    "quantile_calibration",
    "expectile_alpha",
)
_FLOAT32_TOLERANCE = 1e-5  # XGBoost's files hold `base_score` as float32


def _has_base_score(model: Model, base_score: float | list[float]) -> bool:
    """Whether ``base_score`` gives the intercept of ``model``, which may not store it."""
    if base_score == model.params.base_score:
        return True
    scores = base_score if isinstance(base_score, list) else [base_score] * len(model.base_margins)
    margins = OBJECTIVES[model.params.objective].convert_base_scores(scores)
    return len(margins) == len(model.base_margins) and np.allclose(
        margins, model.base_margins, rtol=_FLOAT32_TOLERANCE, atol=_FLOAT32_TOLERANCE
    )


def _check_num_class(model: Model, num_class: int, model_name: str) -> None:
    n_classes = 1 if model.class_labels is None else len(model.class_labels)
    is_multiclass = OBJECTIVES[model.params.objective].is_multiclass
    if num_class != n_classes and (is_multiclass or num_class != 1):
        raise ValueError(f"num_class is {num_class}, but {model_name} has {n_classes}")


def inherit_params(model: Model, user_params: Mapping[str, Any], model_name: str) -> ModelParams:
    """Return ``user_params``, with the values of ``model`` for the unset parameters.

    Raises ``ValueError`` if one contradicts the trees. The message calls the model ``model_name``.
    """
    inherited = model.params.to_dict() | {"n_estimators": ModelParams.n_estimators}
    for name in FIXED_PARAM_NAMES:
        if name in user_params and user_params[name] != inherited.get(name):
            raise ValueError(
                f"{name} is {user_params[name]!r}, but {model_name} has {inherited.get(name)!r}"
            )
    if "base_score" in user_params and not _has_base_score(model, user_params["base_score"]):
        raise ValueError(
            f"base_score is {user_params['base_score']!r}, but {model_name} has another intercept"
        )
    if "num_class" in user_params:
        _check_num_class(model, user_params["num_class"], model_name)
    return ModelParams.from_validated(
        {**inherited, **user_params, "base_score": inherited["base_score"]}
    )


def override_params(model: Model, user_params: Mapping[str, Any], model_name: str) -> Model:
    """Return ``model`` with ``user_params`` among the parameters that it saves and passes on."""
    params = replace(inherit_params(model, user_params, model_name), num_class=None)
    return replace(model, params=normalize_constraints(params, model.schema))


def override_missing(model: Model, missing: float | None) -> Model:
    """Return ``model`` with the missing-value sentinel ``missing``."""
    if missing == model.schema.missing:
        return model
    return replace(model, schema=replace(model.schema, missing=missing))
