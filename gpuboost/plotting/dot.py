"""Convert a tree to a Graphviz graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.plotting.inputs import resolve_booster
from gpuboost.plotting.tree import resolve_tree_index
from gpuboost.serialization import dump
from gpuboost.serialization.feature_map import FeatureMapPath, apply_feature_map


@fill_docstring
def to_graphviz(
    booster: Any,
    *,
    fmap: FeatureMapPath = "",
    num_trees: int | None = None,
    rankdir: str | None = None,
    yes_color: str | None = None,
    no_color: str | None = None,
    condition_node_params: Mapping[str, Any] | None = None,
    leaf_node_params: Mapping[str, Any] | None = None,
    with_stats: bool = False,
    tree_idx: int = 0,
    **kwargs: Any,
) -> Any:
    """Return one tree as a Graphviz graph. It requires the ``graphviz`` package.

    Parameters
    ----------
    booster : estimator or Booster
        A fitted model.
    fmap : {fmap}
    num_trees : int, optional
        XGBoost's former name for ``tree_idx``.
    rankdir : {"TB", "LR", "BT", "RL"}, default="TB"
        The direction from the root to the leaves.
    yes_color : str, optional
        The color of the edges on which a split's condition holds.
    no_color : str, optional
        The color of the other edges.
    condition_node_params : dict, optional
        Graphviz attributes of the split nodes, such as ``{"shape": "box"}``.
    leaf_node_params : dict, optional
        Graphviz attributes of the leaves.
    with_stats : {with_stats}
    tree_idx : int, default=0
        The index of the tree. Negative indices count from the end.
    **kwargs
        Graphviz attributes of the graph, such as ``size="7,7"``.

    Returns
    -------
    graphviz.Source
        The graph. A notebook displays it, and its ``render`` method writes an image.

    Examples
    --------
    >>> import gpuboost
    >>> booster = gpuboost.train({"device": "numpy"}, gpuboost.DMatrix([[0], [1]], [0, 1]))
    >>> gpuboost.to_graphviz(booster, rankdir="LR").render("tree", format="svg")  # doctest: +SKIP
    'tree.svg'
    """
    import graphviz

    model = apply_feature_map(resolve_booster(booster).model, fmap)
    tree_index = resolve_tree_index(model, tree_idx, num_trees)
    model = replace(model, forest=model.forest.select_trees(np.array([tree_index])))
    style = dump.DotStyle(
        graph={"rankdir": rankdir or "TB", **kwargs},
        split_node=condition_node_params or {},
        leaf_node=leaf_node_params or {},
        yes_color=yes_color,
        no_color=no_color,
    )
    (nodes,) = dump.iter_tree_node_dicts(model)
    return graphviz.Source(dump.format_tree_as_dot(nodes, with_stats, style))
