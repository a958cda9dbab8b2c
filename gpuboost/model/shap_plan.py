"""The traversal plan for SHAP values: depth-first, with a down step and an up step per split.

The path to a leaf has one factor for each of its features, ``f(t) = z (1 - t) + o t``. The zero
fraction z is the fraction of cover that passes that feature's splits. The one fraction o is 1 if
the row passes them all, and otherwise 0. A feature's SHAP value is the integral over t from 0 to 1
of ``leaf value * product of all f * g``, where ``g = (o - z) / f`` is that feature's coefficient.
The integrand is a polynomial, so Gauss-Legendre quadrature is exact. No factor exceeds 1, so
accuracy does not decrease with depth. This is Quadrature-TreeSHAP, by Wettenstein, Mitchell and Yu.

A down step multiplies the product by the change in f of the split's feature. An up step adds the
subtree's sums, times the change in g, to that feature's SHAP value. Two such changes on one path
give an interaction value. The changes are tabulated here for three cases of an edge:

on path
    The row takes the edge.
sibling path
    The row takes the edge to the sibling.
excluded
    The row left the path at an earlier split on the same feature.

For each row, a *slot* holds an on-path flag and one product per quadrature point. The children of a
split at depth d use slots 2d + 2 and 2d + 3. Slot 1 holds a true flag and products of 1, and slot 0
receives the root's sums.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gpuboost.model.forest import Forest
from gpuboost.model.packed_forest import PackedForest
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

TRAVERSAL_STEP = np.dtype(
    [
        ("excluded_left", "f8"),  # the factors on the product for an excluded row
        ("excluded_right", "f8"),
        ("first_point", "i8"),  # an index into `quadrature_points`
        ("n_points", "i4"),
        ("is_up", "i4"),
        ("node", "i4"),  # an index into the packed forest's nodes
        ("used_feature", "i4"),
        ("slot", "i4"),
        ("child_slot", "i4"),  # the left child's slot
        ("earlier_slot", "i4"),  # the slot of the nearest ancestor edge on this feature, or 1
        ("parent", "i4"),  # the index of the parent's down step, or -1
    ]
)
QUADRATURE_POINT = np.dtype(
    [
        # Factors on the product. They include a leaf's value and, at a root, the point's weight.
        ("on_path_left", "f8"),
        ("on_path_right", "f8"),
        ("sibling_path_left", "f8"),
        ("sibling_path_right", "f8"),
        # Changes in g.
        ("coefficient_delta_left", "f8"),
        ("coefficient_delta_right", "f8"),
        ("coefficient_delta_sibling", "f8"),
    ]
)
_SPLITS_PER_BLOCK = 2048  # keeps the temporary arrays of a block's points in the CPU cache

# The node indices of the splits at one depth, and those of their left children.
_Level = tuple[np.ndarray, np.ndarray]


class NodePlan(NamedTuple):
    """Arrays with one entry per node of the forest. An edge is identified by its child node."""

    parents: np.ndarray  # -1 for a root
    earlier_edges: np.ndarray  # the last edge on a split's path that tests its feature, or -1
    fractions: np.ndarray  # the node's fraction of its parent's cover
    path_fractions: np.ndarray  # z of the parent's feature, including the edge to this node
    down_steps: np.ndarray  # the index of a split's down step
    step_counts: np.ndarray  # the number of steps in the subtree
    heights: np.ndarray  # the longest distance to a leaf
    point_offsets: np.ndarray  # of a split's quadrature points; an extra entry holds the total


@dataclass(frozen=True, eq=False)
class TraversalPlan:
    """The row-independent part of the SHAP computation for one forest.

    ``steps`` and ``quadrature_points`` are built on first use, because the CUDA backend builds them
    on the device from ``node_plan``.
    """

    packed_forest: PackedForest  # for float64 feature values
    node_plan: NodePlan
    node_depths: np.ndarray
    tree_step_offsets: np.ndarray  # in `steps`, with the trees sorted by output
    expected_values: np.ndarray  # (n_outputs,): the cover-weighted mean of the summed leaf values
    max_depth: int
    max_point_count: int

    @property
    def n_slots(self) -> int:
        return 2 * self.max_depth + 2

    def compute_range_offsets(self, ranges_per_output: int) -> np.ndarray:
        """Divide each output's trees into ranges, and return the ranges' offsets in ``steps``."""
        n_ranges = ranges_per_output * len(self.expected_values)
        n_trees = len(self.tree_step_offsets) - 1
        tree_offsets = np.arange(n_ranges + 1) * n_trees // n_ranges
        return self.tree_step_offsets[tree_offsets]

    def _get_child_factors(self, splits: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the children's cover fractions and values, each as a [left, right] list.

        The value of a child that is not a leaf is 1.
        """
        left_children = self.packed_forest.nodes["left"][splits].astype(np.intp)
        right_children = left_children + 1
        fractions = self.node_plan.fractions
        values = np.where(self.node_plan.heights == 0, self.packed_forest.node_values, 1.0)
        return (
            [fractions[left_children], fractions[right_children]],
            [values[left_children], values[right_children]],
        )

    @cached_property
    def quadrature_points(self) -> np.ndarray:
        """The ``QUADRATURE_POINT`` records of all splits, in node order."""
        node_plan = self.node_plan
        splits = np.flatnonzero(node_plan.heights)
        child_fractions, child_values = self._get_child_factors(splits)
        # A split without an earlier edge has index -1, which selects the appended 1.
        zero_fractions = np.append(node_plan.path_fractions, 1.0)[node_plan.earlier_edges[splits]]
        point_counts = np.diff(node_plan.point_offsets)[splits]
        is_root = node_plan.parents[splits] < 0
        points = np.empty(node_plan.point_offsets[-1], QUADRATURE_POINT)
        for start in range(0, len(splits), _SPLITS_PER_BLOCK):
            block = slice(start, start + _SPLITS_PER_BLOCK)
            first_point = node_plan.point_offsets[splits[start]]
            _write_quadrature_points(
                point_counts[block],
                is_root[block],
                zero_fractions[block],
                [fractions[block] for fractions in child_fractions],
                [values[block] for values in child_values],
                points[first_point : first_point + point_counts[block].sum()],
            )
        return points

    @cached_property
    def steps(self) -> np.ndarray:
        """The ``TRAVERSAL_STEP`` records, ordered by output and then by tree."""
        node_plan = self.node_plan
        packed_nodes = self.packed_forest.nodes
        splits = np.flatnonzero(node_plan.heights)
        child_fractions, child_values = self._get_child_factors(splits)
        slots = np.append(2 * self.node_depths, 1)  # index -1 selects the appended slot 1
        slots[packed_nodes["left"][splits] + 1] += 1
        slots[self.packed_forest.trees["root"]] = 1

        split_records = np.zeros(len(splits), TRAVERSAL_STEP)
        split_records["excluded_left"] = child_fractions[0] * child_values[0]
        split_records["excluded_right"] = child_fractions[1] * child_values[1]
        split_records["first_point"] = node_plan.point_offsets[splits]
        split_records["n_points"] = np.diff(node_plan.point_offsets)[splits]
        split_records["node"] = splits
        split_records["used_feature"] = packed_nodes["used_feature"][splits]
        split_records["slot"] = slots[splits]
        split_records["child_slot"] = 2 * self.node_depths[splits] + 2
        split_records["earlier_slot"] = slots[node_plan.earlier_edges[splits]]
        split_records["parent"] = np.append(node_plan.down_steps, -1)[node_plan.parents[splits]]

        # A split's down step and up step are copies of the same record.
        down_steps = node_plan.down_steps[splits]
        up_steps = down_steps + node_plan.step_counts[splits] - 1
        record_indices = np.empty(2 * len(splits), np.intp)
        record_indices[down_steps] = record_indices[up_steps] = np.arange(len(splits))
        steps = split_records.take(record_indices)
        steps["is_up"][up_steps] = 1
        is_root = node_plan.parents[splits] < 0
        steps["slot"][up_steps[is_root]] = 0
        return steps


@cache
def compute_quadrature_rule(n_points: int) -> np.ndarray:
    """Return the Gauss-Legendre points on [0, 1] and their weights, as a (2, n_points) array."""
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return np.array([points + 1, weights]) / 2


def _concatenate_quadrature_rules(point_counts: np.ndarray) -> np.ndarray:
    """Return the rules with these ``point_counts``, as a (2, point_counts.sum()) array."""
    unique_counts = np.flatnonzero(np.bincount(np.append(point_counts, 1)))
    unique_rules = np.concatenate(
        [compute_quadrature_rule(int(n_points)) for n_points in unique_counts], axis=1
    )
    rule_indices = np.searchsorted(unique_counts, point_counts)
    rule_offsets = compute_segment_offsets(unique_counts)[rule_indices]
    return unique_rules[:, concatenate_ranges(rule_offsets, point_counts)]


def _write_quadrature_points(
    point_counts: np.ndarray,
    is_root: np.ndarray,
    zero_fractions: np.ndarray,
    child_fractions: list[np.ndarray],
    child_values: list[np.ndarray],
    points: np.ndarray,
) -> None:
    """Write the ``points`` of consecutive splits. Every other array has one entry per split.

    ``zero_fractions`` is z of the split's feature before the split. The module docstring defines
    t, z, f and g.
    """
    t, weights = _concatenate_quadrature_rules(point_counts)
    z = np.repeat(zero_fractions, point_counts)
    f = z * (1 - t) + t
    g = (1 - z) / f
    scale = np.where(np.repeat(is_root, point_counts), weights, 1.0) / f
    for side, fractions, values in zip(
        ("left", "right"), child_fractions, child_values, strict=True
    ):
        child_z = z * np.repeat(fractions, point_counts)
        child_f = child_z * (1 - t) + t
        child_scale = scale * np.repeat(values, point_counts)
        points[f"on_path_{side}"] = child_f * child_scale
        points[f"sibling_path_{side}"] = child_z * (1 - t) * child_scale
        points[f"coefficient_delta_{side}"] = (1 - child_z) / child_f - g
    points["coefficient_delta_sibling"] = -1 / (1 - t) - g


def _list_levels(forest: Forest) -> list[_Level]:
    """Return the splits of all trees, grouped by depth."""
    levels: list[_Level] = []
    nodes = forest.tree_offsets[:-1]
    while True:
        splits = nodes[forest.left[nodes] >= 0]
        if len(splits) == 0:
            return levels
        left_children = forest.left_child_indices[splits]
        levels.append((splits, left_children))
        # Interleaving keeps the indices ascending, for cache locality.
        nodes = np.stack([left_children, left_children + 1], axis=1).ravel()


def _find_earlier_edges(forest: Forest, levels: list[_Level], parents: np.ndarray) -> np.ndarray:
    """Return ``NodePlan.earlier_edges``.

    Each iteration moves every split's candidate edge up one level. The splits are ordered by depth,
    so those whose candidate has reached the root form a prefix, which is dropped.
    """
    earlier_edges = np.full(len(parents), -1)
    edge_features = forest.feature[parents]
    splits = np.concatenate([np.empty(0, np.intp), *(level_splits for level_splits, _ in levels)])
    features = forest.feature[splits]
    edges = splits
    for level_splits, _ in levels:
        n_finished = len(level_splits)
        splits = splits[n_finished:]
        features = features[n_finished:]
        edges = edges[n_finished:]
        matches = np.flatnonzero(edge_features[edges] == features)
        earlier_edges[splits[matches]] = edges[matches]
        features[matches] = -2  # matches no edge, so the nearest match is not overwritten
        edges = parents[edges]
    return earlier_edges


def build_traversal_plan(
    forest: Forest, packed_forest: PackedForest, n_outputs: int
) -> TraversalPlan:
    """Return the plan of ``forest``. ``packed_forest`` is the same forest, packed for float64."""
    n_nodes = len(forest.left)
    levels = _list_levels(forest)
    roots = forest.tree_offsets[:-1]

    # Bottom-up pass.
    cover = np.maximum(forest.cover, 0)
    parents = np.full(n_nodes, -1)
    fractions = np.ones(n_nodes)
    step_counts = np.zeros(n_nodes, np.int64)
    heights = np.zeros(n_nodes, np.int32)
    for splits, left_children in reversed(levels):
        right_children = left_children + 1
        total_cover = cover[left_children] + cover[right_children]
        for children in (left_children, right_children):
            parents[children] = splits
            default_fractions = np.full(len(splits), 0.5)
            fractions[children] = np.divide(
                cover[children], total_cover, out=default_fractions, where=total_cover > 0
            )
        step_counts[splits] = 2 + step_counts[left_children] + step_counts[right_children]
        heights[splits] = 1 + np.maximum(heights[left_children], heights[right_children])
    earlier_edges = _find_earlier_edges(forest, levels, parents)

    # Top-down pass.
    roots_by_output = roots[np.argsort(forest.tree_outputs, kind="stable")]
    tree_step_offsets = compute_segment_offsets(step_counts[roots_by_output])
    down_steps = np.zeros(n_nodes, np.int64)
    down_steps[roots_by_output] = tree_step_offsets[:-1]
    path_fractions = np.ones(n_nodes + 1)  # index -1 selects the extra entry, which stays 1
    root_fractions = np.ones(n_nodes)  # the node's fraction of its root's cover
    feature_counts = np.zeros(n_nodes, np.int32)  # distinct features on the path to the node
    node_depths = np.zeros(n_nodes, np.int32)
    for child_depth, (splits, left_children) in enumerate(levels, 1):
        split_earlier_edges = earlier_edges[splits]
        zero_fractions = path_fractions[split_earlier_edges]
        split_root_fractions = root_fractions[splits]
        is_new_feature = split_earlier_edges < 0
        child_feature_counts = feature_counts[splits] + is_new_feature
        right_children = left_children + 1
        left_down_steps = down_steps[splits] + 1
        down_steps[left_children] = left_down_steps
        down_steps[right_children] = left_down_steps + step_counts[left_children]
        for children in (left_children, right_children):
            child_fractions = fractions[children]
            path_fractions[children] = zero_fractions * child_fractions
            root_fractions[children] = split_root_fractions * child_fractions
            feature_counts[children] = child_feature_counts
            node_depths[children] = child_depth

    is_split = forest.left >= 0
    # A path with n features has an integrand of degree n - 1, which needs ceil(n / 2) points.
    tree_point_counts = (np.maximum.reduceat(feature_counts, roots) + 1) // 2
    node_point_counts = np.where(is_split, np.repeat(tree_point_counts, forest.tree_sizes), 0)
    node_plan = NodePlan(
        parents=parents,
        earlier_edges=earlier_edges,
        fractions=fractions,
        path_fractions=path_fractions[:-1],
        down_steps=down_steps,
        step_counts=step_counts,
        heights=heights,
        point_offsets=compute_segment_offsets(node_point_counts),
    )
    weighted_leaf_values = np.where(is_split, 0.0, forest.value * root_fractions)
    node_outputs = np.repeat(forest.tree_outputs, forest.tree_sizes)
    return TraversalPlan(
        packed_forest=packed_forest,
        node_plan=node_plan,
        node_depths=node_depths,
        tree_step_offsets=tree_step_offsets,
        expected_values=np.bincount(node_outputs, weighted_leaf_values, minlength=n_outputs),
        max_depth=len(levels),
        max_point_count=int(tree_point_counts.max(initial=1)),
    )
