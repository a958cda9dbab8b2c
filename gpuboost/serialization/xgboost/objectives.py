"""Conversion of the objective, its parameters and ``base_score`` to and from XGBoost's format."""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.links import apply_link
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.formulas import links
from gpuboost.model.model import Model
from gpuboost.objectives import intercept
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.model_params import MODEL_PARAMETERS
from gpuboost.serialization.validation import check_condition


class _ParameterBlock(NamedTuple):
    """The JSON object in which XGBoost stores the parameters of an objective."""

    key: str
    parameter_names: tuple[str, ...]  # only those that gpuboost also has


_REG_LOSS_BLOCK = _ParameterBlock("reg_loss_param", ("scale_pos_weight",))
_SOFTMAX_BLOCK = _ParameterBlock("softmax_multiclass_param", ("num_class",))
_LAMBDARANK_BLOCK = _ParameterBlock(
    "lambdarank_param",
    (
        "lambdarank_pair_method",
        "lambdarank_num_pair_per_sample",
        "lambdarank_normalization",
        "lambdarank_score_normalization",
        "ndcg_exp_gain",
    ),
)
# Only read. XGBoost loads them only with its own position bias estimates, which Treelite rejects.
_POSITION_BIAS_PARAMETERS = ("lambdarank_unbiased", "lambdarank_bias_norm")
_PARAMETER_BLOCKS = {
    "reg:squarederror": _REG_LOSS_BLOCK,
    "reg:logistic": _REG_LOSS_BLOCK,
    "binary:logistic": _REG_LOSS_BLOCK,
    "binary:logitraw": _REG_LOSS_BLOCK,
    "reg:gamma": _REG_LOSS_BLOCK,
    "multi:softprob": _SOFTMAX_BLOCK,
    "multi:softmax": _SOFTMAX_BLOCK,
    "rank:ndcg": _LAMBDARANK_BLOCK,
    "rank:pairwise": _LAMBDARANK_BLOCK,
    "rank:map": _LAMBDARANK_BLOCK,
    "reg:pseudohubererror": _ParameterBlock("pseudo_huber_param", ("huber_slope",)),
    "reg:quantileerror": _ParameterBlock("quantile_loss_param", ("quantile_alpha",)),
    "reg:expectileerror": _ParameterBlock("expectile_loss_param", ("expectile_alpha",)),
    "reg:tweedie": _ParameterBlock("tweedie_regression_param", ("tweedie_variance_power",)),
    "count:poisson": _ParameterBlock("poisson_regression_param", ()),
    "survival:aft": _ParameterBlock(
        "aft_loss_param", ("aft_loss_distribution", "aft_loss_distribution_scale")
    ),
}
_UNSET_INTEGER = 2**32 - 1  # XGBoost's value for an integer parameter that is not set

# XGBoost clips `base_score` for some objectives, to a range that depends on the link function.
_EPSILON = np.float32(1e-6)
_FLOAT32_MAX = np.finfo(np.float32).max
_BASE_SCORE_RANGES = {
    links.SIGMOID_LINK: (_EPSILON, 1 - _EPSILON),
    links.EXP_LINK: (_EPSILON, _FLOAT32_MAX),
    links.EXPM1_LINK: (_EPSILON - 1, _FLOAT32_MAX),
}
_FIRST_CLIPPING_VERSIONS = {
    "reg:logistic": [3, 2],
    "binary:logistic": [3, 2],
    "count:poisson": [3, 5],
    "reg:tweedie": [3, 5],
    "survival:cox": [3, 5],
}


def parse_float32_list(text: str) -> list[float]:
    """Parse one number or a bracketed list, giving the shortest decimal of each float32."""
    tokens = text.strip("[]() ").split(",")
    return [float(str(np.float32(token))) for token in tokens if token.strip()]


def _parse_parameter(name: str, text: str) -> Any:
    """Convert XGBoost's string to the type of the parameter ``name``. None means unset."""
    default = MODEL_PARAMETERS[name].default
    if isinstance(default, str):
        return text
    if isinstance(default, float):
        return parse_float32_list(text)[0]
    if name in ("quantile_alpha", "expectile_alpha"):
        return parse_float32_list(text)
    if name == "num_class" or int(text) == _UNSET_INTEGER:
        return None
    return int(text)


def read_xgboost_objective(objective: dict[str, Any]) -> dict[str, Any]:
    """Convert the file's ``objective`` object to a mapping for ``ModelParams.from_mapping``."""
    objective_name = objective["name"]
    if objective_name == "reg:linear":
        objective_name = "reg:squarederror"
    check_condition(
        objective_name in OBJECTIVES,
        f"gpuboost does not support XGBoost's objective {objective_name!r}",
    )
    params = {"objective": objective_name}
    if objective_name in _PARAMETER_BLOCKS:
        block = _PARAMETER_BLOCKS[objective_name]
        values = objective.get(block.key, {})
        for name in block.parameter_names:
            if name in values:
                params[name] = _parse_parameter(name, values[name])
        if values.get("lambdarank_unbiased") == "1":
            params |= {
                name: _parse_parameter(name, values[name]) for name in _POSITION_BIAS_PARAMETERS
            }
    return params


def write_xgboost_objective(model: Model) -> dict[str, Any]:
    """Return the file's ``objective`` object, in which every parameter value is a string."""
    params = model.params
    if params.objective not in _PARAMETER_BLOCKS:
        return {"name": params.objective}
    block = _PARAMETER_BLOCKS[params.objective]
    values = {}
    for name in block.parameter_names:
        value = len(model.base_margins) if name == "num_class" else params.objective_params[name]
        if value is not None:
            values[name] = str(int(value) if isinstance(value, bool) else value)
    return {"name": params.objective, block.key: values}


def convert_scores_to_margins(
    objective_name: str, scores: np.ndarray, version: list[int]
) -> np.ndarray:
    """Return the base margins that XGBoost ``version`` computes from float32 base ``scores``."""
    objective = OBJECTIVES[objective_name]
    first_clipping_version = _FIRST_CLIPPING_VERSIONS.get(objective_name)
    if first_clipping_version is not None and version >= first_clipping_version:
        min_score, max_score = _BASE_SCORE_RANGES[objective.link]
        scores = np.clip(scores, min_score, max_score)
    if objective.link is not links.SIGMOID_LINK:
        return objective.convert_base_scores(scores.tolist())
    check_condition((scores > 0) & (scores < 1), "base_score is not a probability")
    # Computed in float32, as in XGBoost: the rounding error is significant for scores near 1.
    inverse_odds = 1 / scores - 1
    return np.array(
        [0.0 - intercept.compute_log_base_margin(odds) for odds in inverse_odds.tolist()]
    )


def compute_base_scores(model: Model) -> np.ndarray:
    """Return the float32 base scores nearest to the base margins that no XGBoost release clips."""
    link = OBJECTIVES[model.params.objective].link
    scores = model.base_margins
    if link in _BASE_SCORE_RANGES:
        scores = apply_link(NumpyBackend(), link, scores[:, None].copy())[:, 0]
        min_score, max_score = _BASE_SCORE_RANGES[link]
        scores = np.clip(scores, min_score, max_score)
    elif link is links.CUMULATIVE_GAP_LINK:
        scores = apply_link(NumpyBackend(), link, scores[:, None].copy())[:, 0]
    return scores.astype(np.float32)


def format_base_scores(scores: np.ndarray) -> str:
    """Return the string ``base_score``. One score has no brackets, so every release reads it."""
    numbers = ",".join(f"{score:.8E}" for score in scores.tolist())
    return numbers if len(scores) == 1 else f"[{numbers}]"
