"""Create Matplotlib Axes, and lay out their labels without overlap or clipping."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuboost.plotting.text import LITERAL_TEXT, wrap_text

Axes = Any  # matplotlib.axes.Axes; Matplotlib is an optional dependency

BLUE = "#2b6cb0"
RED = "#c8453b"
GRAY = "#8a8f98"
TEXT_COLOR = "#1f2328"

POINTS_PER_INCH = 72
_MAX_FIGURE_INCHES = 300
_ROW_LABEL_WIDTH = 36  # characters per line
# The sign of a move toward the center, for the left, bottom, right and top edges of a box.
_INWARD_SIGNS = np.array([1, 1, -1, -1])


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError("Plotting requires Matplotlib: pip install matplotlib") from error


def validate_axes(ax: Any) -> Axes:
    """Return ``ax``, or raise ``TypeError`` if it is not a single Matplotlib Axes."""
    import matplotlib.axes

    if not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}")
    return ax


def get_or_create_axes(ax: Axes | None, width_inches: float, height_inches: float) -> Axes:
    """Return ``ax`` or, if it is None, the Axes of a new figure of the specified size."""
    require_matplotlib()
    if ax is not None:
        return validate_axes(ax)
    from matplotlib import pyplot

    figsize = (min(width_inches, _MAX_FIGURE_INCHES), min(height_inches, _MAX_FIGURE_INCHES))
    _, ax = pyplot.subplots(figsize=figsize, layout="constrained")
    return ax


def get_size_in_points(artist: Any) -> np.ndarray:
    """Return the (width, height) of the bounding box of ``artist``."""
    return artist.get_window_extent().size * POINTS_PER_INCH / artist.figure.dpi


def _get_max_line_count(labels: Sequence[str]) -> int:
    return 1 + max((label.count("\n") for label in labels), default=0)


def prepare_row_axes(ax: Axes | None, row_names: Sequence[str], row_inches: float) -> Axes:
    """Return Axes with one labeled row per name, at y = 0, 1, 2, ... from the bottom.

    If ``ax`` is None, the new figure allows at least ``row_inches`` of height per row.
    """
    labels = [wrap_text(name, _ROW_LABEL_WIDTH) for name in row_names]
    max_line_length = max(len(line) for label in labels for line in label.split("\n"))
    row_inches = max(row_inches, 0.19 * _get_max_line_count(labels))
    ax = get_or_create_axes(
        ax,
        width_inches=6.4 + 0.075 * max_line_length,
        height_inches=1.4 + row_inches * max(len(labels), 3),
    )
    ax.set_yticks(range(len(labels)), labels, **LITERAL_TEXT)
    ax.set_ylim(-0.6, len(labels) - 0.4)
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def _compute_label_overflow(ax: Axes) -> np.ndarray:
    """Return the pixels by which the labels of ``ax`` cross the figure edge or adjacent Axes.

    The order is left, bottom, right, top. Each value includes 2 pixels of padding, and is limited
    to 45% of the width or height of ``ax``.
    """
    bbox = ax.get_window_extent()
    available_extents = np.array(ax.figure.bbox.extents)
    for other_ax in ax.figure.axes:
        other_bbox = other_ax.get_window_extent()
        overlaps_vertically = other_bbox.y0 < bbox.y1 and bbox.y0 < other_bbox.y1
        if not (other_ax.get_visible() and overlaps_vertically):
            continue
        if other_bbox.x1 <= bbox.x0:
            available_extents[0] = max(available_extents[0], other_ax.get_tightbbox().x1)
        elif other_bbox.x0 >= bbox.x1:
            available_extents[2] = min(available_extents[2], other_bbox.x0)
    overflow = _INWARD_SIGNS * (available_extents - ax.get_tightbbox().extents) + 2
    return np.clip(overflow, 0, 0.45 * np.tile(bbox.size, 2))


def finalize_layout(ax: Axes) -> None:
    """Resize ``ax`` to the size at which it will be rendered, leaving space for its labels."""
    root_figure = ax.figure.figure  # `ax.figure` may be a SubFigure
    layout_engine = root_figure.get_layout_engine()
    if layout_engine is not None:
        layout_engine.execute(root_figure)
    overflow = _compute_label_overflow(ax)
    if not overflow.any() or root_figure.get_constrained_layout():
        return
    gridspecs = {other_ax.get_gridspec() for other_ax in root_figure.axes}
    if ax.figure is root_figure and len(gridspecs) == 1 and None not in gridspecs:
        # Moving a single Axes off its grid would break a later `tight_layout` call by the user.
        root_figure.tight_layout()
    else:
        corners = (ax.get_window_extent().extents + _INWARD_SIGNS * overflow).reshape(2, 2)
        lower_left, upper_right = ax.figure.transSubfigure.inverted().transform(corners)
        width, height = upper_right - lower_left
        ax.set_position([lower_left[0], lower_left[1], width, height])


def fit_row_labels(ax: Axes, annotations: Sequence[Any]) -> None:
    """Reduce the font size of the row labels and ``annotations``, then finalize the layout.

    The labels of adjacent rows must not overlap, and must leave enough width for the data.
    """
    labels = ax.get_yticklabels()
    n_lines = _get_max_line_count([label.get_text() for label in labels])
    axes_width, axes_height = get_size_in_points(ax)
    label_width_ems = max(get_size_in_points(label)[0] / label.get_fontsize() for label in labels)
    row_height = axes_height / np.ptp(ax.get_ylim())
    font_size_for_height = row_height / (1.4 * n_lines)
    font_size_for_width = 0.55 * axes_width / max(label_width_ems, 1)
    max_font_size = max(min(font_size_for_height, font_size_for_width), 1)
    for text in (*labels, *annotations):
        text.set_fontsize(min(text.get_fontsize(), max_font_size))
    finalize_layout(ax)


def annotate_point(ax: Axes, text: str, x: float, y: float, direction: int) -> Any:
    """Add ``text`` to the right of (x, y) if ``direction`` is 1, or to the left if it is -1."""
    return ax.annotate(
        text,
        xy=(x, y),
        xytext=(4 * direction, 0),
        textcoords="offset points",
        ha="left" if direction > 0 else "right",
        va="center",
        fontsize="small",
        in_layout=False,
        **LITERAL_TEXT,
    )


def fit_x_limits(ax: Axes, annotations: Sequence[Any], x_min: float, x_max: float) -> None:
    """Set x limits that contain [x_min, x_max] and the ``annotations`` from ``annotate_point``."""
    axes_width = get_size_in_points(ax)[0]
    if not x_max > x_min:
        x_max = x_min + (abs(x_min) or 1)
    ax.set_xlim(x_min, x_max)
    if not annotations:
        return
    anchors = np.array([annotation.xy[0] for annotation in annotations])
    directions = np.sign([annotation.xyann[0] for annotation in annotations])
    widths = np.array([get_size_in_points(annotation)[0] + 10 for annotation in annotations])
    signed_width_fractions = np.clip(directions * widths / axes_width, -0.4, 0.4)
    # Fixed-point iteration: wider limits increase the width of each annotation in data units.
    left_limit = x_min
    right_limit = x_max
    for _ in range(20):
        outer_edges = anchors + signed_width_fractions * (right_limit - left_limit)
        left_limit = min(x_min, outer_edges.min())
        right_limit = max(x_max, outer_edges.max())
    ax.set_xlim(left_limit, right_limit)


def add_legend(ax: Axes, entries: Sequence[tuple[Any, str]], **legend_kwargs: Any) -> None:
    """Add a legend of (handle, label) ``entries``, with each label rendered literally.

    The labels are set after the legend is created, because ``Axes.legend`` omits any label that
    starts with an underscore.
    """
    handles = [handle for handle, _ in entries]
    legend = ax.legend(handles, ["-"] * len(entries), **legend_kwargs)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **LITERAL_TEXT)
