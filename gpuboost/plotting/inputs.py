"""Resolve the model, explanation and output arguments of the plot functions."""

from typing import Any

from gpuboost.booster import Booster
from gpuboost.explain.explanation import Explanation, format_feature_value
from gpuboost.plotting.text import truncate_middle


def resolve_booster(model: Any) -> Booster:
    """Return the Booster of a fitted estimator, or ``model`` itself if it is a Booster."""
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    if not isinstance(booster, Booster):
        type_name = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        raise TypeError(f"Expected a fitted gpuboost estimator or Booster, not {type_name}")
    return booster


def resolve_explanation(source: Any, X: Any) -> Explanation:
    """Return ``source`` if it is an Explanation, or ``source.explain(X)`` if it is a model."""
    if isinstance(source, Explanation):
        if X is not None:
            raise TypeError(
                "source is an Explanation, which already contains its rows. "
                "Pass X only with a model."
            )
        explanation = source
    else:
        resolve_booster(source)  # raises unless `source` is a fitted model
        if X is None:
            raise TypeError(
                "X is required when source is a model. Pass the rows to explain as X, or the "
                "result of explain(X) as source."
            )
        explanation = source.explain(X)
    if len(explanation) == 0:
        raise ValueError("The explanation has no rows to plot")
    return explanation


def format_output_name(output: Any, *, is_class: bool) -> str:
    """Return "class <label>" or "output <index>"."""
    prefix = "class" if is_class else "output"
    return f"{prefix} {truncate_middle(format_feature_value(output), 30)}"


def get_scale_name(explanation: Explanation) -> str:
    return "probability" if explanation.model_output == "probability" else "margin"


def select_output(explanation: Explanation, output: Any) -> tuple[Explanation, str]:
    """Return the explanation of one output, and the name of its scale for an axis label.

    ``output`` may be None if the model has a single margin. For a binary classifier, None selects
    the second class.
    """
    if output is None and explanation.values.ndim == 2:
        if not explanation.classes:
            return explanation, get_scale_name(explanation)
        output = explanation.classes[-1]
    output_explanation = explanation.of_output(output)
    output_name = format_output_name(output, is_class=bool(explanation.classes))
    return output_explanation, f"{get_scale_name(explanation)} of {output_name}"
