"""Plot feature importance as a horizontal bar chart."""

import math
from collections.abc import Mapping
from typing import Any

from gpuboost.parameters.validation import validate_integer
from gpuboost.plotting import axes
from gpuboost.plotting.axes import Axes
from gpuboost.plotting.inputs import resolve_booster
from gpuboost.plotting.text import LITERAL_TEXT, format_number

_XLABEL_BY_IMPORTANCE_TYPE = {
    "weight": "Number of splits",
    "gain": "Mean gain of a split",
    "cover": "Mean cover of a split",
    "total_gain": "Total gain",
    "total_cover": "Total cover",
}
_COLOR_KEYWORDS = {"color", "facecolor", "fc"}


def _validate_axis_limits(name: str, limits: Any) -> None:
    is_pair = isinstance(limits, tuple | list) and len(limits) == 2
    if limits is not None and not is_pair:
        raise ValueError(f"{name} must be a pair (low, high), not {limits!r}")


def _validate_scores(scores: Mapping[Any, float]) -> None:
    if not scores:
        raise ValueError("There are no importance scores to plot: no feature is used in a split")
    for name, score in scores.items():
        if not math.isfinite(score):
            raise ValueError(f"The importance of {name!r} is {score}; expected a finite number")


def _annotate_bars(ax: Axes, values: list[float], values_format: str | None) -> list[Any]:
    """Write each value at the end of its bar, and return the annotations."""
    annotations = []
    for y, value in enumerate(values):
        text = format_number(value) if values_format is None else values_format.format(v=value)
        direction = -1 if value < 0 else 1
        annotations.append(axes.annotate_point(ax, text, value, y, direction))
    return annotations


def plot_importance(
    booster: Any,
    ax: Axes | None = None,
    *,
    height: float = 0.6,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "auto",
    ylabel: str | None = "auto",
    fmap: str = "",
    importance_type: str = "weight",
    max_num_features: int | None = 40,
    grid: bool = True,
    show_values: bool = True,
    values_format: str | None = None,
    **kwargs: Any,
) -> Axes:
    """Plot feature importance as horizontal bars, with the largest at the top.

    Parameters
    ----------
    booster : estimator, Booster or dict
        A fitted model, which gives one bar per feature that is used in a split, or a mapping
        from feature name to score.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is sized to fit the plot.
    height : float, default=0.6
        The bar height. Adjacent bars are 1 apart.
    xlim, ylim : tuple of (float, float), optional
        The axis limits. By default, they fit the bars and their values.
    title : str or None, default="Feature importance"
        The title. None omits it.
    xlabel : str or None, default="auto"
        The x-axis label. "auto" describes ``importance_type``, and None omits the label.
    ylabel : str or None, default="auto"
        The y-axis label. "auto" gives the feature count if some features are not plotted, and
        None omits the label.
    fmap : str, default=""
        An XGBoost feature map file, whose names replace those of the model.
    importance_type : {"weight", "gain", "cover", "total_gain", "total_cover"}, default="weight"
        The score to compute, as in ``Booster.get_score``. Ignored if ``booster`` is a dict.
    max_num_features : int or None, default=40
        The maximum number of bars. None plots all features.
    grid : bool, default=True
        Whether to draw vertical grid lines.
    show_values : bool, default=True
        Whether to write each score next to its bar.
    values_format : str, optional
        A format string for the scores with the field ``v``, such as "{v:.2f}".
    **kwargs
        Passed to ``Axes.barh``.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that contains the plot.

    Examples
    --------
    >>> from gpuboost import GPUBoostRegressor, plot_importance
    >>> X = {"size": [1, 2, 3, 4], "floor": [0, 0, 0, 0]}
    >>> model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [0, 0, 1, 1])
    >>> ax = plot_importance(model, importance_type="total_gain")
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['size']
    """
    _validate_axis_limits("xlim", xlim)
    _validate_axis_limits("ylim", ylim)
    if isinstance(booster, Mapping):
        scores = booster
        default_xlabel = "Importance"
    else:
        scores = resolve_booster(booster).get_score(fmap, importance_type)
        default_xlabel = _XLABEL_BY_IMPORTANCE_TYPE[importance_type]
    _validate_scores(scores)
    if max_num_features is not None:
        validate_integer("max_num_features", max_num_features, 1)
    names = sorted(scores, key=lambda name: -scores[name])[:max_num_features]
    names.reverse()  # rows are numbered from the bottom
    values = [scores[name] for name in names]

    ax = axes.prepare_row_axes(ax, [str(name) for name in names], row_inches=0.26)
    if _COLOR_KEYWORDS.isdisjoint(kwargs):
        kwargs = {"color": axes.BLUE, **kwargs}
    ax.barh(range(len(names)), values, height=height, **kwargs)
    annotations = _annotate_bars(ax, values, values_format) if show_values else []

    default_ylabel = f"Top {len(names):,} of {len(scores):,}" if len(names) < len(scores) else None
    ax.set_title(title, **LITERAL_TEXT)
    ax.set_xlabel(default_xlabel if xlabel == "auto" else xlabel, **LITERAL_TEXT)
    ax.set_ylabel(default_ylabel if ylabel == "auto" else ylabel, **LITERAL_TEXT)
    ax.grid(False)
    if grid:
        ax.grid(axis="x", alpha=0.3)
    ax.set_ylim(ylim)
    axes.fit_row_labels(ax, annotations)
    axes.fit_x_limits(ax, annotations, min(0, 1.02 * values[0]), max(0, 1.02 * values[-1]))
    ax.set_xlim(xlim)
    return ax
