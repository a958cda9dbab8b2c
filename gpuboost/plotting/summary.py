"""Plot the SHAP values of many rows as a beeswarm."""

from typing import Any

import numpy as np

from gpuboost.explain.explanation import Explanation, format_feature_value
from gpuboost.parameters.validation import validate_integer
from gpuboost.plotting import axes, beeswarm
from gpuboost.plotting.axes import Axes
from gpuboost.plotting.inputs import resolve_explanation, select_output
from gpuboost.plotting.text import LITERAL_TEXT, truncate_middle

_CATEGORY_COLOR = "#3f8f5b"
_COLORMAP_STOPS = ["#1f77e0", "#9a5fc0", "#f0284a"]  # from low to high feature values
# Scatter styles for the kinds of values that have no position on the color scale.
_FIXED_COLOR_STYLES: dict[str, dict[str, Any]] = {
    "category": {"color": _CATEGORY_COLOR, "linewidths": 0},
    "missing": {"color": "#555a63", "marker": "x", "linewidths": 0.6},
}
_MAX_ROWS_FOR_LARGE_MARKERS = 200  # with more rows, the markers are small and rasterized


def _annotate_extreme_categories(
    ax: Axes, explanation: Explanation, feature_index: int, y: int
) -> list[Any]:
    """Label the categories with the most negative and the most positive mean SHAP value.

    Unordered categories have no order for a color scale to show. Returns the annotations.
    """
    shap_values = explanation.values[:, feature_index]
    codes = explanation.numbers[:, feature_index]
    present_rows = np.flatnonzero(~np.isnan(codes))
    _, first_occurrences, category_indices = np.unique(
        codes[present_rows], return_index=True, return_inverse=True
    )
    category_sums = np.bincount(category_indices, shap_values[present_rows])
    category_means = category_sums / np.bincount(category_indices)

    annotations = []
    for direction, x in [(-1, shap_values.min()), (1, shap_values.max())]:
        directed_means = direction * category_means
        if not (directed_means > 0).any():
            continue
        row_index = present_rows[first_occurrences[np.argmax(directed_means)]]
        category = explanation.get_feature_value(row_index, feature_index)
        text = truncate_middle(format_feature_value(category), 20)
        annotation = axes.annotate_point(ax, text, x, y, direction)
        annotation.set(fontsize="x-small", color=_CATEGORY_COLOR)
        annotations.append(annotation)
    return annotations


def _add_colorbar(ax: Axes, collection: Any) -> None:
    colorbar = ax.figure.colorbar(collection, cax=ax.inset_axes((1.02, 0.1, 0.02, 0.8)))
    colorbar.set_ticks([0, 1], labels=["low", "high"], fontsize="small")
    colorbar.set_label("Feature value", labelpad=-16, fontsize="small")
    colorbar.solids.set_alpha(1)
    colorbar.outline.set_visible(False)
    colorbar.ax.tick_params(length=0)


def _add_color_keys(ax: Axes, collections_by_kind: dict[str, Any], n_features: int) -> None:
    """Add a colorbar for ordered values, and a legend for the kinds that have a fixed color."""
    if "ordered" in collections_by_kind:
        _add_colorbar(ax, collections_by_kind["ordered"])
    legend_entries = [
        (collections_by_kind[kind], kind)
        for kind in _FIXED_COLOR_STYLES
        if kind in collections_by_kind
    ]
    if legend_entries:
        axes.add_legend(
            ax,
            legend_entries,
            loc="lower right",
            ncols=2,
            markerscale=1.5,
            fontsize="small",
            frameon=False,
            borderaxespad=0,
            handletextpad=0,
        )
        ax.set_ylim(bottom=-1 - n_features / 30)  # space for the legend below the last feature


def _draw_points(
    ax: Axes, explanation: Explanation, feature_indices: np.ndarray, max_rows: int | None
) -> dict[str, Any]:
    """Draw the beeswarm of ``feature_indices[y]`` at each ``y``.

    Returns one scatter collection for each kind of value that occurs: "ordered", "category" or
    "missing".
    """
    from matplotlib.colors import LinearSegmentedColormap

    colormap = LinearSegmentedColormap.from_list("low_to_high", _COLORMAP_STOPS)
    shuffled_rows = np.random.default_rng(0).permutation(len(explanation))
    x_range = float(np.ptp(explanation.values[:, feature_indices]))
    is_dense = len(explanation) > _MAX_ROWS_FOR_LARGE_MARKERS
    marker_style = {"s": 9 if is_dense else 24, "alpha": 0.8, "rasterized": is_dense}

    collections_by_kind = {}
    for y, feature_index in enumerate(feature_indices):
        rows = beeswarm.sample_rows(explanation.values[:, feature_index], shuffled_rows, max_rows)
        shap_values = explanation.values[rows, feature_index]
        feature_values = explanation.numbers[rows, feature_index]
        y_positions = y + beeswarm.compute_y_offsets(shap_values, x_range)
        is_missing = np.isnan(feature_values)
        present_kind = "category" if explanation.kinds[feature_index] == "category" else "ordered"
        for kind, mask in [(present_kind, ~is_missing), ("missing", is_missing)]:
            if not mask.any():
                continue
            if kind == "ordered":
                color_style = {
                    "c": beeswarm.compute_color_values(feature_values[mask]),
                    "cmap": colormap,
                    "vmin": 0,
                    "vmax": 1,
                    "linewidths": 0,
                }
            else:
                color_style = _FIXED_COLOR_STYLES[kind]
            collections_by_kind[kind] = ax.scatter(
                shap_values[mask], y_positions[mask], **color_style, **marker_style
            )
    return collections_by_kind


def plot_shap_summary(
    source: Any,
    X: Any = None,
    *,
    output: Any = None,
    max_num_features: int | None = 15,
    max_rows: int | None = 3000,
    ax: Axes | None = None,
) -> Axes:
    """Plot SHAP values as a beeswarm, with one point per row and feature.

    Features are sorted by mean absolute SHAP value, with the largest at the top.

    Parameters
    ----------
    source : Explanation, estimator or Booster
        The result of ``explain``, or a fitted model with which to explain ``X``.
    X : table of shape (n_rows, n_features), optional
        The rows to explain. Required if ``source`` is a model, and not allowed otherwise.
    output : class label or int, optional
        The class, or the index of the output. Required if the model has more than two classes or
        several outputs. For a binary classifier, the default is the second class.
    max_num_features : int or None, default=15
        The maximum number of features. None plots all features.
    max_rows : int or None, default=3000
        The maximum number of points per feature. Beyond it, a deterministic sample that includes
        the extreme values of each feature is drawn; the feature order still uses all rows. None
        draws all rows.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is sized to fit the plot.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that contains the plot.

    Examples
    --------
    >>> from gpuboost import GPUBoostRegressor, plot_shap_summary
    >>> X = {"size": [1, 2, 3, 4], "floor": [0, 0, 0, 0]}
    >>> model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [0, 0, 1, 1])
    >>> ax = plot_shap_summary(model, X)
    >>> [label.get_text() for label in ax.get_yticklabels()]  # from the bottom
    ['floor', 'size']
    """
    axes.require_matplotlib()
    if max_num_features is not None:
        validate_integer("max_num_features", max_num_features, 1)
    if max_rows is not None:
        validate_integer("max_rows", max_rows, 2)
    explanation, scale_name = select_output(resolve_explanation(source, X), output)
    n_rows, n_features = explanation.values.shape
    mean_absolute_values = np.abs(explanation.values).mean(axis=0)
    top_features = np.argsort(-mean_absolute_values, kind="stable")[:max_num_features]
    feature_indices = top_features[::-1]  # rows are numbered from the bottom

    feature_names = [explanation.feature_names[index] for index in feature_indices]
    ax = axes.prepare_row_axes(ax, feature_names, row_inches=0.42)
    ax.axvline(0, color=axes.GRAY, linewidth=0.8, zorder=0)
    ax.grid(axis="y", alpha=0.3, linestyle=":")
    collections_by_kind = _draw_points(ax, explanation, feature_indices, max_rows)
    _add_color_keys(ax, collections_by_kind, len(feature_indices))
    annotations = []
    for y, feature_index in enumerate(feature_indices):
        if explanation.kinds[feature_index] == "category":
            annotations += _annotate_extreme_categories(ax, explanation, feature_index, y)

    xlabel = f"Effect on the {scale_name}"
    if max_rows is not None and n_rows > max_rows:
        xlabel += f"\n({max_rows:,} of {n_rows:,} rows, with the extremes)"
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    if len(feature_indices) < n_features:
        ax.set_ylabel(f"Top {len(feature_indices):,} of {n_features:,}")
    axes.fit_row_labels(ax, annotations)
    x_min, x_max = ax.get_xlim()
    axes.fit_x_limits(ax, annotations, x_min, x_max)
    return ax
