"""Plot the SHAP values of one row as a waterfall from the base value to the margin."""

from typing import Any

import numpy as np

from gpuboost.explain.explanation import Explanation, format_feature_value
from gpuboost.parameters.validation import validate_integer
from gpuboost.plotting import axes
from gpuboost.plotting.axes import Axes
from gpuboost.plotting.inputs import get_scale_name, resolve_explanation, select_output
from gpuboost.plotting.text import LITERAL_TEXT, format_count, format_number, truncate_middle


def _compute_bars(
    explanation: Explanation, max_num_features: int | None
) -> tuple[list[str], np.ndarray]:
    """Return the label and the effect of each bar of a one-row explanation, from the bottom.

    Features are in increasing order of absolute effect. Those beyond ``max_num_features`` are
    summed into the first bar.
    """
    shap_values = explanation.values[0]
    ranked_features = np.argsort(-np.abs(shap_values), kind="stable")
    top_features = ranked_features[:max_num_features]
    remaining_features = ranked_features[len(top_features) :]

    labels = []
    for feature_index in top_features:
        name = explanation.feature_names[feature_index]
        value_text = format_feature_value(explanation.get_feature_value(0, feature_index))
        labels.append(f"{truncate_middle(name, 60)} = {truncate_middle(value_text, 40)}")
    effects = shap_values[top_features].tolist()
    if len(remaining_features):
        labels.append(format_count(len(remaining_features), "other feature", "other features"))
        effects.append(shap_values[remaining_features].sum())
    return labels[::-1], np.array(effects[::-1])


def _draw_bars(ax: Axes, effects: np.ndarray, running_totals: np.ndarray) -> list[Any]:
    """Draw the base value at y = 0, then one bar per effect, then the margin.

    Bar ``i`` spans ``running_totals[i]`` to ``running_totals[i + 1]``. Returns the annotations.
    """
    margin_y = len(running_totals)
    bar_ys = np.arange(1, margin_y)
    colors = np.where(effects > 0, axes.RED, axes.BLUE)
    ax.barh(bar_ys, effects, left=running_totals[:-1], height=0.6, color=colors)
    connector_ys = np.arange(margin_y)
    ax.vlines(
        running_totals, connector_ys, connector_ys + 1, color=axes.GRAY, linewidth=0.8, zorder=0.9
    )
    endpoint_xs = running_totals[[0, -1]]
    endpoint_ys = [0, margin_y]
    ax.plot(endpoint_xs, endpoint_ys, "|", color=axes.GRAY, markersize=12, markeredgewidth=2.5)

    annotations = []
    right_edges = np.maximum(running_totals[:-1], running_totals[1:])
    for effect, x, y in zip(effects, right_edges, bar_ys.tolist(), strict=True):
        text = format_number(effect, with_sign=True)
        annotations.append(axes.annotate_point(ax, text, x, y, direction=1))
    row_labels = ax.get_yticklabels()
    for x, y in zip(endpoint_xs, endpoint_ys, strict=True):
        annotation = axes.annotate_point(ax, format_number(x), x, y, direction=1)
        annotation.set_fontweight("bold")
        row_labels[y].set_fontweight("bold")
        annotations.append(annotation)
    return annotations


def plot_waterfall(
    source: Any,
    X: Any = None,
    *,
    row: int = 0,
    output: Any = None,
    max_num_features: int | None = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot the SHAP values of one row as steps from the base value (bottom) to its margin (top).

    Parameters
    ----------
    source : Explanation, estimator or Booster
        The result of ``explain``, or a fitted model with which to explain ``X``.
    X : table of shape (n_rows, n_features), optional
        The rows to explain. Required if ``source`` is a model, and not allowed otherwise. All
        rows are explained, so it is fastest to pass only the row to plot.
    row : int, default=0
        The positional index of the row. Negative indices count from the end.
    output : class label or int, optional
        The class, or the index of the output. The default is the second class of a binary
        classifier, and the predicted class of a multiclass classifier. Required for any other
        model with several outputs.
    max_num_features : int or None, default=10
        The maximum number of features with a separate bar. The remaining features are summed
        into one bar. None plots all features.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is sized to fit the plot.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that contains the plot.

    Examples
    --------
    >>> from gpuboost import GPUBoostRegressor, plot_waterfall
    >>> X = {"size": [1, 2, 3, 4], "floor": [0, 0, 0, 0]}
    >>> model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [0, 0, 1, 1])
    >>> ax = plot_waterfall(model, X, row=3)
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['base value', 'floor = 0', 'size = 4', 'margin']
    """
    axes.require_matplotlib()
    if max_num_features is not None:
        validate_integer("max_num_features", max_num_features, 1)
    explanation = resolve_explanation(source, X)
    row_index = validate_integer("row", row, -len(explanation), len(explanation) - 1)
    explanation = explanation[row_index]
    if output is None and explanation.classes and explanation.values.ndim == 3:
        margins = explanation.values.sum(axis=1) + explanation.base_values
        output = explanation.classes[np.argmax(margins)]
    explanation, scale_name = select_output(explanation, output)
    labels, effects = _compute_bars(explanation, max_num_features)
    running_totals = explanation.base_values[0] + np.append(0, np.cumsum(effects))

    row_labels = ["base value", *labels, get_scale_name(explanation)]
    ax = axes.prepare_row_axes(ax, row_labels, row_inches=0.32)
    annotations = _draw_bars(ax, effects, running_totals)
    # `str.capitalize` would lowercase the class label.
    ax.set_xlabel(scale_name[0].upper() + scale_name[1:], **LITERAL_TEXT)
    ax.grid(axis="y", alpha=0.3, linestyle=":")
    axes.fit_row_labels(ax, annotations)
    padding = 0.04 * (np.ptp(running_totals) or abs(running_totals[0]) or 1)
    x_min = running_totals.min() - padding
    x_max = running_totals.max() + padding
    axes.fit_x_limits(ax, annotations, x_min, x_max)
    return ax
