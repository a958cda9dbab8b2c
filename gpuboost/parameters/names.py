"""XGBoost's parameter names: aliases, and what to use in place of the unsupported ones."""

from collections.abc import Iterable
from typing import Any

from gpuboost.parameters.peer_names import format_parameter_advice
from gpuboost.parameters.validation import format_name_suggestion

PARAM_ALIASES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "seed": "random_state",
    "nthread": "n_jobs",
}
OBSOLETE_PARAMS = ("use_label_encoder", "silent")  # XGBoost ignores these too

_UNSUPPORTED_NAME_HINTS = {
    **dict.fromkeys(["gpu_id", "predictor"], 'use device="cuda" instead'),
}
_UNSUPPORTED_VALUE_HINTS = {
    ("booster", "gblinear"): "use scikit-learn's ElasticNet or LogisticRegression instead",
    ("tree_method", "gpu_hist"): 'use "hist" with device="cuda" instead',
    ("objective", "reg:linear"): 'use "reg:squarederror" instead',
}


def resolve_param_name(
    name: str, known_names: Iterable[str], error_type: type[Exception] = ValueError
) -> str:
    """The canonical form of ``name``. Raises ``error_type`` if it is not in ``known_names``."""
    known_names = list(known_names)
    if name in _UNSUPPORTED_NAME_HINTS:
        raise error_type(f"{name} is not supported: {_UNSUPPORTED_NAME_HINTS[name]}")
    canonical_name = PARAM_ALIASES.get(name, name)
    if canonical_name not in known_names:
        advice = format_parameter_advice(name) or format_name_suggestion(name, known_names)
        raise error_type(f"Unknown parameter {name!r}.{advice}")
    return canonical_name


def check_value_is_supported(name: str, value: Any) -> None:
    """Raise ``ValueError`` for a value that XGBoost accepts and gpuboost does not."""
    if isinstance(value, str) and (name, value) in _UNSUPPORTED_VALUE_HINTS:
        hint = _UNSUPPORTED_VALUE_HINTS[name, value]
        raise ValueError(f"{name}={value!r} is not supported: {hint}")
