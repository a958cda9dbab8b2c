"""Text, JSON and Graphviz dumps of trees, in the layout of XGBoost's ``get_dump``."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuboost.data.temporal import format_temporal_value
from gpuboost.model.importance import get_left_categories
from gpuboost.model.model import Model
from gpuboost.serialization.json_format import encode_json_float

_STATISTIC_KEYS = ("gain", "cover")

# The nodes of one tree, indexed by node ID, with the keys of XGBoost's JSON dump.
NodeDicts = list[dict[str, Any]]


def _get_split_condition(model: Model, node_index: int) -> Any:
    """Return the threshold of a numeric split, or else the list of categories that go left."""
    column = model.schema.columns[model.forest.feature[node_index]]
    if not column.is_numeric:
        return get_left_categories(model, node_index)
    threshold = model.forest.threshold[node_index].item()
    if column.is_temporal:
        return format_temporal_value(threshold, column.kind)
    return encode_json_float(threshold)


def iter_tree_node_dicts(model: Model) -> Iterator[NodeDicts]:
    """Yield the nodes of each tree. Node IDs are indices within the tree."""
    forest = model.forest
    feature_names = model.schema.display_names
    for root_index, n_nodes in zip(forest.tree_offsets[:-1], forest.tree_sizes, strict=True):
        nodes: NodeDicts = []
        depths = {0: 0}
        for node_id in range(n_nodes):
            node_index = root_index + node_id
            left_id = int(forest.left[node_index])
            cover = float(forest.cover[node_index])
            if left_id < 0:
                leaf_value = forest.value[node_index].tolist()  # a list for a vector leaf
                nodes.append({"nodeid": node_id, "leaf": leaf_value, "cover": cover})
                continue
            right_id = left_id + 1
            depths[left_id] = depths[right_id] = depths[node_id] + 1
            nodes.append(
                {
                    "nodeid": node_id,
                    "depth": depths[node_id],
                    "split": feature_names[forest.feature[node_index]],
                    "split_condition": _get_split_condition(model, node_index),
                    "yes": left_id,
                    "no": right_id,
                    "missing": left_id if forest.missing_left[node_index] else right_id,
                    "gain": float(forest.gain[node_index]),
                    "cover": cover,
                }
            )
        yield nodes


def _escape_text(text: str) -> str:
    """Escape quotes, backslashes and control characters, so that a node stays on one line."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _format_split(node: dict[str, Any]) -> str:
    """Return ``feature<threshold`` or ``feature:{category,category}``."""
    condition = node["split_condition"]
    if isinstance(condition, list):
        categories = ",".join(map(str, condition))
        return f"{node['split']}:{{{categories}}}"
    return f"{node['split']}<{condition}"


def _format_tree_as_text(nodes: NodeDicts, with_stats: bool) -> str:
    """Return one line per node, in depth-first order and indented by depth."""
    lines = []
    stack = [(0, 0)]  # (node ID, depth)
    while stack:
        node_id, depth = stack.pop()
        node = nodes[node_id]
        if "leaf" in node:
            prefix = f"{node_id}:"
            keys = ["leaf"]
        else:
            prefix = f"{node_id}:[{_escape_text(_format_split(node))}] "
            keys = ["yes", "no", "missing"]
            stack += [(node["no"], depth + 1), (node["yes"], depth + 1)]
        if with_stats:
            keys += [key for key in _STATISTIC_KEYS if key in node]
        fields = ",".join(f"{key}={node[key]}" for key in keys)
        lines.append("\t" * depth + f"{prefix}{fields}\n")
    return "".join(lines)


def _format_tree_as_json(nodes: NodeDicts, with_stats: bool) -> str:
    """Return the tree as nested JSON objects. Modifies ``nodes`` in place."""
    for node in nodes:
        if not with_stats:
            for key in _STATISTIC_KEYS:
                node.pop(key, None)
        if "leaf" not in node:
            node["children"] = [nodes[node["yes"]], nodes[node["no"]]]
    return json.dumps(nodes[0])


@dataclass(frozen=True)
class DotStyle:
    """The Graphviz attributes of a tree."""

    graph: Mapping[str, Any] = field(default_factory=dict)
    split_node: Mapping[str, Any] = field(default_factory=dict)
    leaf_node: Mapping[str, Any] = field(default_factory=dict)
    yes_color: str | None = None
    no_color: str | None = None


def _format_dot_attributes(attributes: Mapping[str, Any]) -> str:
    pairs = " ".join(f'{name}="{_escape_text(str(value))}"' for name, value in attributes.items())
    return f"[ {pairs} ]"


def format_tree_as_dot(nodes: NodeDicts, with_stats: bool, style: DotStyle | None = None) -> str:
    """Return the tree in Graphviz's DOT language."""
    style = style or DotStyle()
    edge_colors = {"yes": style.yes_color or "#0000FF", "no": style.no_color or "#FF0000"}
    statements = ["graph " + _format_dot_attributes({"rankdir": "TB", **style.graph})]
    for node in nodes:
        is_leaf = "leaf" in node
        label_lines = [f"leaf={node['leaf']}" if is_leaf else _format_split(node)]
        if with_stats:
            label_lines += [f"{key}={node[key]}" for key in _STATISTIC_KEYS if key in node]
        node_style = style.leaf_node if is_leaf else style.split_node
        attributes = {"label": "\n".join(label_lines), **node_style}
        statements.append(f"{node['nodeid']} {_format_dot_attributes(attributes)}")
        if is_leaf:
            continue
        for branch, color in edge_colors.items():
            label = f"{branch}, missing" if node[branch] == node["missing"] else branch
            edge_attributes = _format_dot_attributes({"label": label, "color": color})
            statements.append(f"{node['nodeid']} -> {node[branch]} {edge_attributes}")
    return "digraph {\n" + "".join(f"    {statement}\n" for statement in statements) + "}\n"


DUMP_FORMATTERS: dict[str, Callable[[NodeDicts, bool], str]] = {
    "text": _format_tree_as_text,
    "json": _format_tree_as_json,
    "dot": format_tree_as_dot,
}
