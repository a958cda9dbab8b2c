"""Build the node labels and the edge labels of a tree diagram."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpuboost.data.schema import ColumnSchema
from gpuboost.explain.explanation import format_feature_value
from gpuboost.model.model import Model, convert_labels_to_list
from gpuboost.parameters.validation import validate_integer
from gpuboost.plotting.text import format_count, format_number, format_value_list, wrap_text
from gpuboost.serialization.dump import iter_tree_node_dicts

_LINE_WIDTH = 24  # characters


@dataclass(frozen=True)
class NodeBox:
    """One box of the diagram: a split, a leaf, or a subtree collapsed by the depth limit."""

    kind: Literal["split", "leaf", "collapsed"]
    text: str
    depth: int  # relative to the root of the diagram
    edge_label: str  # of the edge from the parent: "yes" or "no", plus any ", missing"; or ""
    children: tuple[int, ...] = ()  # indices into the list of boxes, with the "yes" child first


class _LeafSummary(NamedTuple):
    """The number and the value range of the leaves of a subtree."""

    n_leaves: int
    min_value: float
    max_value: float


def _summarize_subtrees(nodes: list[dict[str, Any]]) -> dict[int, _LeafSummary]:
    """Return the leaf summary of every node, by node index. Children follow their parent."""
    summaries: dict[int, _LeafSummary] = {}
    for node_index in reversed(range(len(nodes))):
        node = nodes[node_index]
        if "leaf" in node:
            summaries[node_index] = _LeafSummary(1, np.min(node["leaf"]), np.max(node["leaf"]))
        else:
            left = summaries[node["yes"]]
            right = summaries[node["no"]]
            summaries[node_index] = _LeafSummary(
                n_leaves=left.n_leaves + right.n_leaves,
                min_value=min(left.min_value, right.min_value),
                max_value=max(left.max_value, right.max_value),
            )
    return summaries


def _find_ambiguous_thresholds(nodes: list[dict[str, Any]]) -> set[tuple[str, str]]:
    """Return the (feature name, rounded text) pairs that represent several distinct thresholds."""
    thresholds_by_text: dict[tuple[str, str], set[float]] = defaultdict(set)
    for node in nodes:
        threshold = node.get("split_condition")
        if isinstance(threshold, float):
            thresholds_by_text[node["split"], format_feature_value(threshold)].add(threshold)
    return {key for key, thresholds in thresholds_by_text.items() if len(thresholds) > 1}


def _join_name_and_condition(feature_name: str, condition: str) -> str:
    """Join with a space if ``condition`` fits on the name's last line, or else with a newline."""
    last_line = feature_name.rpartition("\n")[2]
    if "\n" not in condition and len(last_line) + len(condition) < _LINE_WIDTH:
        return f"{feature_name} {condition}"
    return f"{feature_name}\n{condition}"


def _format_categorical_condition(
    column: ColumnSchema, left_categories: list[Any], max_categories: int
) -> str:
    """Format the condition that is true for ``left_categories``, as "=", "≤", "in" or "not in"."""
    n_left = len(left_categories)
    # A category that starts with an operator uses set notation, to avoid text like "= <=50K".
    if n_left == 1 and not str(left_categories[0]).startswith(("<", ">", "=")):
        return f"= {format_value_list(left_categories, 1, _LINE_WIDTH)}"
    if column.kind == "ordinal" and n_left > 1:
        return f"≤ {format_value_list(left_categories[-1:], 1, _LINE_WIDTH)}"
    if n_left > max(max_categories, len(column.levels) / 2):
        left_set = set(left_categories)
        right_categories = [category for category in column.levels if category not in left_set]
        return f"not in {{{format_value_list(right_categories, max_categories, _LINE_WIDTH)}}}"
    return f"in {{{format_value_list(left_categories, max_categories, _LINE_WIDTH)}}}"


class TreeLabeler:
    """Builds the labeled boxes of one tree of a model, for any root node and depth limit."""

    def __init__(
        self, model: Model, tree_index: int, with_stats: bool, max_categories: int, max_outputs: int
    ) -> None:
        forest = model.forest.select_trees(np.array([tree_index]))
        self._nodes = next(iter_tree_node_dicts(replace(model, forest=forest)))
        self._node_columns = [model.schema.columns[index] for index in forest.feature]
        self._with_stats = with_stats
        self._max_categories = max_categories
        self._max_outputs = max_outputs
        labels = model.class_labels
        self._class_labels = None if labels is None else convert_labels_to_list(labels)
        self._leaf_summaries = _summarize_subtrees(self._nodes)
        self._ambiguous_thresholds = _find_ambiguous_thresholds(self._nodes)

    def build_boxes(self, root: int, max_depth: int | None) -> list[NodeBox]:
        """Return the boxes of the subtree of node ``root``, in breadth-first order.

        Splits that are ``max_depth`` levels below ``root`` are collapsed.
        """
        root_index = validate_integer("root", root, 0, len(self._nodes) - 1)
        # The queue grows during iteration. A node's index in it is also the index of its box.
        queue = [(root_index, 0, "")]
        boxes = []
        for node_index, depth, edge_label in queue:
            node = self._nodes[node_index]
            if "leaf" in node:
                text = self._append_stats(self._format_leaf(node["leaf"]), node)
                boxes.append(NodeBox("leaf", text, depth, edge_label))
            elif depth == max_depth:
                text = self._format_collapsed_subtree(node_index)
                boxes.append(NodeBox("collapsed", text, depth, edge_label))
            else:
                condition, is_missingness_test = self._format_condition(node_index)
                heading = _join_name_and_condition(wrap_text(node["split"], _LINE_WIDTH), condition)
                text = self._append_stats(heading, node)
                children = (len(queue), len(queue) + 1)
                boxes.append(NodeBox("split", text, depth, edge_label, children))
                for branch in ("yes", "no"):
                    child_edge_label = branch
                    if node["missing"] == node[branch] and not is_missingness_test:
                        child_edge_label += ", missing"
                    queue.append((node[branch], depth + 1, child_edge_label))
        return boxes

    def _format_leaf(self, value: float | list[float]) -> str:
        """Return a scalar, or a line for each of a vector's largest outputs, in output order."""
        if not isinstance(value, list):
            return format_number(value, with_sign=True)
        lines = []
        for index in sorted(np.argsort(-np.abs(value), kind="stable")[: self._max_outputs]):
            name = self._class_labels[index] if self._class_labels else f"output {index}"
            name_text = format_value_list([name], 1, _LINE_WIDTH // 2)
            lines.append(f"{name_text}: {format_number(value[index], with_sign=True)}")
        if len(value) > self._max_outputs:
            lines.append(f"… {len(value) - self._max_outputs:,} more")
        return "\n".join(lines)

    def _format_condition(self, node_index: int) -> tuple[str, bool]:
        """Return the text after the feature name, and whether the split only tests missingness."""
        node = self._nodes[node_index]
        column = self._node_columns[node_index]
        condition = node["split_condition"]  # a threshold, or the list of left categories
        is_missing_left = node["missing"] == node["yes"]
        if is_missing_left and condition in ("-inf", []):
            return "is missing", True
        if not isinstance(condition, list):
            rounded_text = format_feature_value(condition)
            if (node["split"], rounded_text) in self._ambiguous_thresholds:
                return f"< {condition}", False
            return f"< {rounded_text}", False
        if len(condition) == len(column.levels) and not is_missing_left:
            return "is present", True
        return _format_categorical_condition(column, condition, self._max_categories), False

    def _append_stats(self, heading: str, node: dict[str, Any]) -> str:
        """Return ``heading`` plus, if enabled, lines for the gain and the cover of ``node``."""
        lines = [heading]
        if self._with_stats:
            for name in ("gain", "cover"):
                if name in node:
                    lines.append(f"{name} {format_number(node[name])}")
        return "\n".join(lines)

    def _format_collapsed_subtree(self, node_index: int) -> str:
        summary = self._leaf_summaries[node_index]
        lines = [
            f"node {node_index} …",
            format_count(summary.n_leaves, "leaf", "leaves"),
            f"{format_number(summary.min_value, with_sign=True)} to",
            format_number(summary.max_value, with_sign=True),
        ]
        return "\n".join(lines)
