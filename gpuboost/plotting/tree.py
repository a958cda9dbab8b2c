"""Plot one tree of a model as a diagram."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from gpuboost.model.model import Model
from gpuboost.parameters.validation import validate_choice, validate_integer
from gpuboost.plotting import axes
from gpuboost.plotting.axes import Axes
from gpuboost.plotting.inputs import format_output_name, resolve_booster
from gpuboost.plotting.text import LITERAL_TEXT
from gpuboost.plotting.tree_labels import TreeLabeler
from gpuboost.plotting.tree_layout import TreeLayout, compute_tree_layout
from gpuboost.serialization.feature_map import FeatureMapPath, apply_feature_map

# The (width, height) that `max_depth="auto"` may fill in a new figure.
_MAX_AUTO_SIZE_POINTS = np.array([15.0, 11.0]) * axes.POINTS_PER_INCH
# The range of the font scale on a user-supplied Axes.
_MIN_FONT_SCALE = 0.7
_MAX_FONT_SCALE = 1.3
_RANKDIR_ALIASES = {None: "TB", "UT": "TB"}


def resolve_tree_index(model: Model, tree_idx: int, num_trees: int | None) -> int:
    """Return the non-negative tree index that ``tree_idx`` or its alias ``num_trees`` selects."""
    if num_trees is not None:
        if tree_idx not in (0, num_trees):
            raise ValueError(
                f"num_trees={num_trees!r} conflicts with tree_idx={tree_idx!r}. They are aliases; "
                "pass only one."
            )
        tree_idx = num_trees
    n_trees = len(model.forest.tree_sizes)
    if n_trees == 0:
        raise ValueError("The model has no trees to plot")
    return validate_integer("tree_idx", tree_idx, -n_trees, n_trees - 1) % n_trees


def _find_deepest_layout(
    compute_layout: Callable[[int], TreeLayout], max_size: np.ndarray
) -> TreeLayout:
    """Return the layout of the greatest depth, at least 1, that fits in ``max_size`` points."""
    depth = 1
    layout = compute_layout(depth)
    while any(box.kind == "collapsed" for box in layout.boxes):
        depth += 1
        deeper_layout = compute_layout(depth)
        if (deeper_layout.size > max_size).any():
            break
        layout = deeper_layout
    return layout


def _format_title(model: Model, tree_index: int, root: int) -> str:
    """Name the tree, any root node other than 0, and the class or output of the tree's margin."""
    title = f"Tree {tree_index}"
    if root:
        title += f" from node {root}"
    n_outputs = len(model.base_margins)
    if model.has_vector_leaves:
        return f"{title}, {n_outputs} {'outputs' if model.class_labels is None else 'classes'}"
    output_index = int(model.forest.tree_outputs[tree_index])
    if model.classes is not None and len(model.classes) == max(n_outputs, 2):
        # The single margin of a binary classifier is that of the second class.
        class_index = output_index if n_outputs > 1 else 1
        class_label = model.classes.tolist()[class_index]
        return f"{title}, {format_output_name(class_label, is_class=True)}"
    if n_outputs > 1:
        return f"{title}, {format_output_name(output_index, is_class=False)}"
    return title


def _make_box_style(
    fill_color: str, border_color: str, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return a box style keyed by Graphviz attribute names, as XGBoost's node parameters are."""
    defaults = {"fillcolor": fill_color, "color": border_color, "fontcolor": axes.TEXT_COLOR}
    return {**defaults, **(overrides or {})}


def _set_view_limits(ax: Axes, layout_size: np.ndarray, user_axes_size: np.ndarray | None) -> None:
    """Align the diagram to the top center, enlarged by at most ``_MAX_FONT_SCALE``."""
    view_size = layout_size
    if user_axes_size is not None:
        view_size = np.maximum(layout_size, user_axes_size / _MAX_FONT_SCALE)
    width, height = layout_size
    x_padding, y_padding = view_size - layout_size
    ax.set_xlim(-x_padding / 2, width + x_padding / 2)
    ax.set_ylim(-y_padding, height)


def plot_tree(
    booster: Any,
    ax: Axes | None = None,
    *,
    tree_idx: int = 0,
    num_trees: int | None = None,
    max_depth: int | Literal["auto"] | None = "auto",
    root: int = 0,
    rankdir: str | None = None,
    with_stats: bool = True,
    max_categories: int = 6,
    max_outputs: int = 4,
    yes_color: Any = None,
    no_color: Any = None,
    condition_node_params: Mapping[str, Any] | None = None,
    leaf_node_params: Mapping[str, Any] | None = None,
    fmap: FeatureMapPath = "",
) -> Axes:
    """Plot one tree of a model as a diagram. Graphviz is not required.

    Parameters
    ----------
    booster : estimator or Booster
        A fitted model.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is sized to fit the diagram.
    tree_idx : int, default=0
        The index of the tree. Negative indices count from the end.
    num_trees : int, optional
        XGBoost's former name for ``tree_idx``.
    max_depth : int, "auto" or None, default="auto"
        The number of split levels to draw. "auto" draws as many as remain readable on ``ax``, or
        in 15 by 11 inches. None draws all levels. Each deeper subtree is collapsed into a dashed
        box that gives its node index.
    root : int, default=0
        The index of the node to start from. Pass the index in a dashed box to draw that subtree.
    rankdir : {"TB", "LR", "BT", "RL"}, optional
        The direction from the root to the leaves. The default is "TB", top to bottom.
    with_stats : bool, default=True
        Whether to show gain and cover.
    max_categories : int, default=6
        The maximum number of categories listed in a split. The remainder is shown as a count.
    max_outputs : int, default=4
        The maximum number of outputs listed in a vector leaf: those of largest absolute value.
    yes_color, no_color : Matplotlib color, optional
        The colors of the "yes" and "no" branches. The defaults are blue and red.
    condition_node_params, leaf_node_params : dict, optional
        Graphviz attributes of the split boxes and the leaf boxes. "fillcolor", "color" and
        "fontcolor" are used, and other attributes are ignored.
    fmap : str, default=""
        An XGBoost feature map file, whose names replace those of the model.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes that contains the diagram.

    Examples
    --------
    >>> from gpuboost import GPUBoostRegressor, plot_tree
    >>> X = {"size": [1, 2, 3, 4]}
    >>> model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [0, 0, 1, 1])
    >>> ax = plot_tree(model, tree_idx=1, with_stats=False)
    >>> ax.get_title(), ax.texts[0].get_text()
    ('Tree 1', 'size < 3')
    """
    axes.require_matplotlib()
    from gpuboost.plotting.tree_artists import create_text_measurer, draw_tree

    model = apply_feature_map(resolve_booster(booster).model, fmap)
    rankdir = validate_choice(
        "rankdir", _RANKDIR_ALIASES.get(rankdir, rankdir), "TB", "LR", "BT", "RL"
    )
    tree_index = resolve_tree_index(model, tree_idx, num_trees)
    max_categories = validate_integer("max_categories", max_categories, 1)
    max_outputs = validate_integer("max_outputs", max_outputs, 1)
    labeler = TreeLabeler(model, tree_index, with_stats, max_categories, max_outputs)
    measure_text = create_text_measurer()

    def compute_layout(depth: int | None) -> TreeLayout:
        return compute_tree_layout(labeler.build_boxes(root, depth), measure_text, rankdir)

    if ax is None:
        user_axes_size = None
        max_auto_size = _MAX_AUTO_SIZE_POINTS
    else:
        user_axes_size = axes.get_size_in_points(axes.validate_axes(ax))
        max_auto_size = user_axes_size / _MIN_FONT_SCALE
    if max_depth == "auto":
        layout = _find_deepest_layout(compute_layout, max_auto_size)
    elif max_depth is None:
        layout = compute_layout(None)
    else:
        layout = compute_layout(validate_integer("max_depth", max_depth, 0))

    title = _format_title(model, tree_index, root)
    width_inches, height_inches = layout.size / axes.POINTS_PER_INCH
    title_inches = 0.1 * len(title)
    ax = axes.get_or_create_axes(ax, max(width_inches, title_inches) + 0.1, height_inches + 0.4)
    box_styles = {
        "split": _make_box_style("#eef3fa", "#7d93b2", condition_node_params),
        "leaf": _make_box_style("#fdf3dc", "#c9a13b", leaf_node_params),
        "collapsed": _make_box_style("white", axes.GRAY),
    }
    branch_colors = {"yes": yes_color or axes.BLUE, "no": no_color or axes.RED}
    draw_tree(ax, layout, box_styles, branch_colors)
    _set_view_limits(ax, layout.size, user_axes_size)
    ax.set(aspect="equal", xticks=[], yticks=[])
    ax.set_axis_off()
    ax.set_title(title, fontsize="medium", **LITERAL_TEXT)
    return ax
