"""Parse estimator parameters from command-line options such as ``--max-depth 4``."""

import json
from pathlib import Path
from typing import Any

from typer import Context

from gpuboost.estimators.classifier import GPUBoostClassifier
from gpuboost.parameters.names import resolve_param_name

_PYTHON_LITERALS = {"True": True, "False": False, "None": None}
_COMMA_SEPARATED_PARAMS = ("eval_metric", "quantile_alpha", "expectile_alpha")


def _parse_param_value(name: str, text: str) -> Any:
    """Parse ``text`` as a number, JSON, a comma-separated list, a Python literal or a string."""
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except ValueError:
            continue
    # The constraint parameters also accept strings, which the estimator parses.
    if text.startswith(("[", "{")) and not name.endswith("_constraints"):
        raise ValueError(f"{name} is not valid JSON: {text}")
    if "," in text and name in _COMMA_SEPARATED_PARAMS:
        return [_parse_param_value(name, item) for item in text.split(",")]
    return _PYTHON_LITERALS.get(text, text)


def _get_declared_option_names(context: Context) -> set[str]:
    """Return the long options that the current command declares, as Python identifiers."""
    return {
        flag.removeprefix("--").replace("-", "_")
        for option in context.command.params
        for flag in option.opts
        if flag.startswith("--")
    }


def parse_training_arguments(arguments: list[str], context: Context) -> tuple[Path, dict[str, Any]]:
    """Return the input path and the estimator parameters.

    ``arguments`` is what remains of the command line after Typer has consumed the options that
    the command declares. Repeated ``--eval-metric`` options accumulate into one list.
    """
    estimator_param_names = GPUBoostClassifier().get_params().keys() - {"callbacks"}
    # The command's options are included so that a misspelled one also gets a suggestion.
    valid_names = sorted(estimator_param_names | _get_declared_option_names(context))
    paths = []
    params: dict[str, Any] = {}
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if not argument.startswith("-"):
            paths.append(argument)
            continue
        flag, equals_sign, value_text = argument.partition("=")
        name = resolve_param_name(flag.lstrip("-").replace("-", "_"), valid_names)
        if name not in estimator_param_names:
            raise ValueError(f"{flag} must be spelled --{name.replace('_', '-')}")
        if not equals_sign:
            next_argument = next(remaining_arguments, None)
            if next_argument is None or next_argument.startswith("--"):
                raise ValueError(f"{flag} requires a value")
            value_text = next_argument
        value = _parse_param_value(name, value_text)
        if name == "eval_metric":
            metric_names = value if isinstance(value, list) else [value]
            params.setdefault(name, []).extend(metric_names)
        elif name not in params:
            params[name] = value
        elif params[name] != value:
            raise ValueError(f"{name} is specified twice, as {params[name]!r} and {value!r}")
    if len(paths) != 1:
        raise ValueError(f"Expected exactly one training file; got {paths or 'none'}")
    return Path(paths[0]), params
