"""The parameters that are not saved with a model, and the parser of a user's ``params``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpuboost.parameters.declaration import Parameter, declare_field, get_declared_fields
from gpuboost.parameters.ensemble import validate_ensemble
from gpuboost.parameters.model_params import MAX_BINS, MODEL_PARAMETERS
from gpuboost.parameters.names import (
    OBSOLETE_PARAMS,
    PARAM_ALIASES,
    check_value_is_supported,
    resolve_param_name,
)
from gpuboost.parameters.updaters import is_exact_method, validate_updaters
from gpuboost.parameters.validation import (
    make_choice_validator,
    make_integer_validator,
    make_interval_validator,
    parse_numeric_string,
    validate_boolean,
)

ParamsLike = Mapping[str, Any] | Iterable[tuple[str, Any]] | None


def _validate_metrics(name: str, value: Any) -> tuple[str | Callable, ...]:
    if isinstance(value, set):
        metrics = sorted(value, key=str)
    elif isinstance(value, list | tuple):
        metrics = list(value)
    else:
        metrics = [value]
    if not all(isinstance(metric, str) or callable(metric) for metric in metrics):
        raise TypeError(f"{name} must be names or functions, not {value!r}")
    return tuple(metrics)


@dataclass(frozen=True)
class RuntimeParams:
    """The result of ``parse_params``."""

    # The model parameters that the user set, validated and under their canonical names.
    user_params: Mapping[str, Any] = field(default_factory=dict)

    ensemble: list[dict[str, Any]] | None = declare_field(
        None,
        "list of dict, optional",
        "Train a weighted sum of boosted members, as ``best_params_`` lists them after a default "
        "fit. It needs ``n_estimators``, which counts the rounds of all members.",
        validate_ensemble,
    )
    eval_metric: tuple[str | Callable, ...] = declare_field(
        (),
        "str, callable or list of these, default depends on the objective",
        "Metrics to compute on each eval set, by XGBoost's names. An estimator also takes "
        "functions ``(y_true, y_pred) -> float``.",
        _validate_metrics,
    )
    disable_default_eval_metric: bool = declare_field(
        False,
        "bool, default=False",
        "Omit the objective's default metric when ``eval_metric`` has only functions.",
        validate_boolean,
    )
    validation_fraction: float = declare_field(
        0.1,
        "float, default=0.1",
        "Fraction of the rows held out for early stopping when there is no eval set.",
        make_interval_validator("(0, 1)"),
    )
    tree_method: str = declare_field(
        "hist",
        '{"hist", "auto", "approx", "exact"}, default="hist"',
        'All run the histogram method. "exact" makes 65536 the default of ``max_bin``, which gives '
        "each distinct value a bin up to that limit.",
        make_choice_validator("hist", "auto", "approx", "exact"),
    )
    updater: tuple[str, ...] = declare_field(
        (),
        "str, optional",
        "XGBoost's updaters, separated by commas. One that grows trees, such as "
        '"grow_colmaker", selects its ``tree_method``. "refresh" and "prune" are for '
        '``process_type="update"``.',
        validate_updaters,
    )
    process_type: str = declare_field(
        "default",
        '{"default", "update"}, default="default"',
        '"update" adds no trees, and applies ``updater`` to those of ``xgb_model``.',
        make_choice_validator("default", "update"),
    )
    refresh_leaf: bool = declare_field(
        True,
        "bool, default=True",
        'Whether ``updater="refresh"`` replaces the leaf values, as well as the covers and gains.',
        validate_boolean,
    )
    num_target: int | None = declare_field(
        None,
        "int, default inferred from the labels",
        "The number of label columns, which the training data must have. With a custom objective "
        "and one label column, it is the number of outputs.",
        make_integer_validator(1),
    )
    device: str | None = declare_field(
        None,
        '{"auto", "cuda", "cuda:N", "cpu", "numpy"}, default="auto"',
        "Where to train and predict. It never changes the model.",
    )
    n_jobs: int | None = declare_field(
        None,
        "int, default all cores",
        "CPU threads; -2 is all cores but one. It never changes the model.",
    )
    verbosity: int = declare_field(
        1,
        "{0, 1, 2, 3}, default=1",
        "0 hides the progress bar.",
        make_choice_validator(0, 1, 2, 3),
    )

    def copy_with_user_params(self, **values: Any) -> "RuntimeParams":
        """A copy in which these validated model parameters are set."""
        return replace(self, user_params={**self.user_params, **values})


_NO_EFFECT = "Accepted so that XGBoost programs run. It has no effect."

RUNTIME_PARAMETERS = get_declared_fields(RuntimeParams)
# Each accepted value describes what gpuboost always does.
COMPATIBILITY_PARAMETERS = {
    "booster": Parameter(
        None,
        '{"gbtree", "dart"}, optional',
        "Both are the tree booster, as in XGBoost 3.5. ``rate_drop`` or ``one_drop`` enables "
        "dropout.",
        make_choice_validator("gbtree", "dart"),
    ),
    "enable_categorical": Parameter(None, "bool, optional", _NO_EFFECT, validate_boolean),
    "seed_per_iteration": Parameter(None, "bool, optional", _NO_EFFECT, validate_boolean),
    "debug_synchronize": Parameter(None, "bool, optional", _NO_EFFECT, validate_boolean),
    "max_cached_hist_node": Parameter(None, "int, optional", _NO_EFFECT),
    "validate_parameters": Parameter(None, "bool, optional", _NO_EFFECT, validate_boolean),
}


def get_training_parameters() -> dict[str, Parameter]:
    """Every parameter that ``train`` accepts."""
    return MODEL_PARAMETERS | RUNTIME_PARAMETERS | COMPATIBILITY_PARAMETERS


def list_param_pairs(params: ParamsLike) -> list[tuple[str, Any]]:
    return list(params.items() if isinstance(params, Mapping) else params or ())


def _is_ignored(user_name: str, value: Any) -> bool:
    if user_name in OBSOLETE_PARAMS or (value is None and user_name not in PARAM_ALIASES):
        return True
    return user_name == "num_class" and str(value) == "0"  # XGBoost's value for "not set"


def parse_params(params: ParamsLike) -> RuntimeParams:
    """Validate ``params``. None leaves one unset, and a list of pairs may repeat ``eval_metric``.

    ``objectives.registry`` checks the name of the objective.
    """
    parameters = get_training_parameters()
    user_params: dict[str, Any] = {}
    runtime_values: dict[str, Any] = {"eval_metric": ()}
    first_settings: dict[str, tuple[str, Any]] = {}
    for user_name, value in list_param_pairs(params):
        if _is_ignored(user_name, value):
            continue
        name = resolve_param_name(user_name, parameters)
        if value is None:
            continue
        first_user_name, first_value = first_settings.setdefault(name, (user_name, value))
        if first_user_name != user_name and first_value != value:
            raise ValueError(
                f"{first_user_name} and {user_name} are aliases of one parameter: pass only one"
            )
        check_value_is_supported(name, value)
        value = parse_numeric_string(value)
        value = parameters[name].validate_value(user_name, value)
        if name in MODEL_PARAMETERS:
            user_params[name] = value
        elif name == "eval_metric":
            runtime_values[name] += value
        elif name in RUNTIME_PARAMETERS:
            runtime_values[name] = value
    runtime_params = RuntimeParams(user_params, **runtime_values)
    if is_exact_method(runtime_params.tree_method, runtime_params.updater):
        user_params.setdefault("max_bin", MAX_BINS)
    return runtime_params
