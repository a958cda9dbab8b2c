"""Plot an evaluation metric against the boosting round."""

from typing import Any

import numpy as np

from gpuboost.parameters.validation import validate_choice
from gpuboost.plotting import axes
from gpuboost.plotting.axes import Axes
from gpuboost.plotting.eval_history import (
    EvalHistory,
    MetricCurve,
    is_metric_maximized,
    read_eval_history,
)
from gpuboost.plotting.text import LITERAL_TEXT, format_number, wrap_text

_LABEL_WIDTH = 30  # characters per line


def _find_best_round(history: EvalHistory, curve: MetricCurve, maximize: bool | None) -> int | None:
    """Return the round to mark, or None if the direction is unknown or all values are NaN."""
    if maximize is None:
        if history.best_iteration is not None:
            return history.best_iteration
        maximize = is_metric_maximized(curve.metric)
    if maximize is None or np.isnan(curve.values).all():
        return None
    best_index = np.nanargmax(curve.values if maximize else -curve.values)
    return history.first_round + int(best_index)


def _draw_curve(ax: Axes, curve: MetricCurve, first_round: int) -> Any:
    """Draw ``curve`` and its standard deviation band, if any, and return the line."""
    rounds = first_round + np.arange(len(curve.values))
    (line,) = ax.plot(rounds, curve.values, marker="o" if len(rounds) == 1 else "")
    if curve.standard_deviations is not None:
        lower = curve.values - curve.standard_deviations
        upper = curve.values + curve.standard_deviations
        ax.fill_between(rounds, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def _mark_best_round(
    ax: Axes, curve: MetricCurve, first_round: int, best_round: int
) -> tuple[Any, str]:
    """Draw a vertical line at ``best_round``, and return its legend entry."""
    label = f"best round {best_round}"
    if best_round >= first_round:  # otherwise the round belongs to the initial model
        score = curve.values[best_round - first_round]
        ax.plot(best_round, score, "o", color=axes.RED)
        label += f": {format_number(score)}"
    line = ax.axvline(best_round, color=axes.GRAY, linestyle="--", zorder=1)
    return line, label


def plot_learning_curve(
    source: Any, ax: Axes | None = None, *, metric: str | None = None, maximize: bool | None = None
) -> Axes:
    """Plot one metric on each evaluation set against the boosting round, and mark the best round.

    Parameters
    ----------
    source : estimator, dict or pandas.DataFrame
        An estimator that was fitted with an evaluation set, the ``evals_result`` dict of
        ``train``, or the result of ``cv``, which is drawn with bands of one standard deviation.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is created.
    metric : str, optional
        The metric to plot. The default is the one that early stopping used, or else the last.
    maximize : bool, optional
        Whether higher values are better. By default, the marked round is the one that early
        stopping selected, or else the best in the direction of the metric. The direction of a
        custom metric is unknown, so its best round is found only if ``maximize`` is set.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that contains the plot.

    Examples
    --------
    >>> from gpuboost import plot_learning_curve
    >>> ax = plot_learning_curve({"validation": {"rmse": [0.9, 0.5, 0.6]}})
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['validation', 'best round 1: 0.5']
    """
    history = read_eval_history(source)
    default_curve = history.early_stopping_curve or history.curves[-1]
    if metric is None:
        metric = default_curve.metric
    else:
        available_metrics = dict.fromkeys(curve.metric for curve in history.curves)
        metric = validate_choice("metric", metric, *available_metrics)
    curves = [curve for curve in history.curves if curve.metric == metric]
    marked_curve = next(
        (curve for curve in curves if curve.eval_set_name == default_curve.eval_set_name),
        curves[-1],
    )

    ax = axes.get_or_create_axes(ax, width_inches=6.4, height_inches=4)
    legend_entries = []
    for curve in curves:
        line = _draw_curve(ax, curve, history.first_round)
        legend_entries.append((line, wrap_text(curve.eval_set_name, _LABEL_WIDTH)))
    best_round = _find_best_round(history, marked_curve, maximize)
    if best_round is not None:
        legend_entries.append(_mark_best_round(ax, marked_curve, history.first_round, best_round))

    axes.add_legend(ax, legend_entries, loc="best")
    ax.set_xlabel("Round")
    ax.set_ylabel(wrap_text(marked_curve.metric, _LABEL_WIDTH), **LITERAL_TEXT)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
    ax.grid(alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    axes.finalize_layout(ax)
    return ax
