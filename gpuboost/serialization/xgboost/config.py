"""The parameters of a booster in the JSON layout of XGBoost's ``save_config``."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.declaration import get_declared_fields
from gpuboost.parameters.model_params import MODEL_PARAMETERS, ModelParams
from gpuboost.parameters.names import PARAM_ALIASES
from gpuboost.parameters.runtime_params import RuntimeParams
from gpuboost.serialization.xgboost.objectives import (
    compute_base_scores,
    read_xgboost_objective,
    write_xgboost_objective,
)

_XGBOOST_VERSION = [3, 5, 1]  # whose layout this is
# The block of each field of `ModelParams` that is not in "tree_train_param".
_BLOCK_PARAM_NAMES = {
    "generic_param": ("random_state",),
    "learner_train_param": ("objective", "base_score", "multi_strategy", "booster"),
    "gbtree_model_param": ("num_parallel_tree",),
    "gbtree_train_param": ("tree_method", "process_type", "updater"),
    "dart_train_param": ("rate_drop", "skip_drop", "one_drop", "sample_type", "normalize_type"),
}
_UNSET_VALUES = {"monotone_constraints": "()", "base_score": "[]"}  # otherwise ""


def _format_value(name: str, value: Any) -> str:
    if value is None:
        return _UNSET_VALUES.get(name, "")
    if name == "monotone_constraints" and isinstance(value, list | tuple):
        return str(tuple(value)).replace(" ", "")
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value)


def _build_blocks(params: ModelParams) -> dict[str, dict[str, str]]:
    """The fields of ``params`` by block, under their names and their aliases."""
    blocks: dict[str, dict[str, str]] = {name: {} for name in _BLOCK_PARAM_NAMES}
    block_names = {name: block for block, names in _BLOCK_PARAM_NAMES.items() for name in names}
    for name in get_declared_fields(ModelParams):
        if name in ("n_estimators", "num_class"):
            continue
        block = blocks.setdefault(block_names.get(name, "tree_train_param"), {})
        aliases = [alias for alias, target in PARAM_ALIASES.items() if target == name]
        block |= dict.fromkeys([name, *aliases], _format_value(name, getattr(params, name)))
    return blocks


def create_placeholder_model(params: ModelParams) -> Model:
    """A model without features or trees, for the configuration of an empty booster."""
    base_margins = np.zeros(params.num_class or 1)
    return Model(params, Schema((), None, None), None, base_margins, Forest.concatenate([]))


def dumps(model: Model, runtime_params: RuntimeParams, metric_names: Sequence[str]) -> str:
    """Return the configuration as JSON, in which every parameter value is a string."""
    blocks = _build_blocks(model.params)
    n_outputs = len(model.base_margins)
    is_multiclass = OBJECTIVES[model.params.objective].is_multiclass
    output_counts = {
        "num_class": str(n_outputs if is_multiclass else 0),
        "num_target": str(1 if is_multiclass else n_outputs),
    }
    n_jobs = str(runtime_params.n_jobs or 0)
    objective = write_xgboost_objective(model)
    metrics = [
        objective | {"name": name} if name.startswith("aft-") else {"name": name}
        for name in metric_names
    ]
    learner = {
        "generic_param": {
            "device": runtime_params.device or "auto",
            "n_jobs": n_jobs,
            "nthread": n_jobs,
            **blocks["generic_param"],
        },
        "gradient_booster": {
            "dart_train_param": blocks["dart_train_param"],
            "gbtree_model_param": {
                **blocks["gbtree_model_param"],
                "num_trees": str(len(model.forest.tree_sizes)),
            },
            "gbtree_train_param": {"tree_method": "hist", **blocks["gbtree_train_param"]},
            "name": "gbtree",
            "tree_train_param": blocks["tree_train_param"],
        },
        "learner_model_param": {
            "base_score": "[" + ",".join(map(str, compute_base_scores(model))) + "]",
            "num_feature": str(len(model.schema.columns)),
            **output_counts,
        },
        "learner_train_param": {
            "booster": "gbtree",
            "disable_default_eval_metric": str(int(runtime_params.disable_default_eval_metric)),
            **blocks["learner_train_param"],
            **output_counts,
        },
        "metrics": metrics,
        "objective": objective,
        # Not in XGBoost, whose `objective` is read as float32 and lacks some parameters.
        "objective_param": {
            name: _format_value(name, value)
            for name, value in model.params.objective_params.items()
            if value != MODEL_PARAMETERS[name].default
        },
    }
    return json.dumps({"learner": learner, "version": _XGBOOST_VERSION}, sort_keys=True)


def _read_params(learner: Mapping[str, Any]) -> dict[str, Any]:
    booster = learner["gradient_booster"]
    booster = booster | booster.get("gbtree", {})  # XGBoost's `dart` nests its trees' blocks
    values = {
        **learner["generic_param"],
        **learner["learner_train_param"],
        **booster.get("dart_train_param", {}),
        **booster["gbtree_model_param"],
        **booster["tree_train_param"],
    }
    for alias, name in PARAM_ALIASES.items():
        if name in MODEL_PARAMETERS and values.get(alias) != values.get(name):
            raise ValueError(f"{alias} and {name} are aliases, but have different values in config")
    params = {
        name: value
        for name, value in values.items()
        if name in MODEL_PARAMETERS and value not in ("", "[]")
    }
    if values.get("interaction_constraints") == "":
        params["interaction_constraints"] = []
    return params | {
        **read_xgboost_objective(learner["objective"]),
        **learner.get("objective_param", {}),
        "device": values["device"],
        "n_jobs": int(values["nthread"]) or None,
        "eval_metric": [metric["name"] for metric in learner["metrics"]],
        "disable_default_eval_metric": values["disable_default_eval_metric"],
    }


def loads(config: str) -> dict[str, Any]:
    """Return the parameters that gpuboost has, from its own or XGBoost's configuration."""
    try:
        return _read_params(json.loads(config)["learner"])
    except json.JSONDecodeError as error:
        raise ValueError(f"config is not valid JSON: {error}") from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"config is not the result of save_config: {error!r}") from None
