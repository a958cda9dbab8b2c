"""Compute non-overlapping positions for the boxes and edges of a tree diagram.

All lengths are in points, at ``FONT_SIZE``. Positions are computed along a *breadth* axis, which
runs across siblings, and a *depth* axis, which runs from the root to the leaves. ``rankdir`` then
maps these to x and y.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.plotting.tree_labels import NodeBox

FONT_SIZE = 9.0
_BOX_PADDING = np.array([12.0, 9.0])  # added to the (width, height) of the text
_EDGE_LABEL_PADDING = np.array([6.0, 4.0])
_SUBTREE_GAP = 7.0  # between adjacent subtrees
_EDGE_STEM_LENGTH = 9.0  # of an edge, before and after the point where it forks
_BORDER = 4.0  # around the diagram


@dataclass(frozen=True)
class TreeLayout:
    """The geometry of a diagram that spans (0, 0) to ``size``.

    The center and size arrays have shape (n_boxes, 2), with one (x, y) pair per box.
    """

    boxes: Sequence[NodeBox]
    box_centers: np.ndarray
    box_sizes: np.ndarray
    edge_label_centers: np.ndarray
    edge_label_sizes: np.ndarray
    # By box index: the (4, 2) vertices of the polyline from the parent to the edge label.
    edge_vertices: dict[int, np.ndarray]
    size: np.ndarray


def _compute_breadth_centers(boxes: Sequence[NodeBox], breadths: np.ndarray) -> np.ndarray:
    """Return the center of each box on the breadth axis, on which the diagram starts at 0.

    As in the Reingold-Tilford algorithm, sibling subtrees are moved together until their contours
    are ``_SUBTREE_GAP`` apart, and the parent is centered between its children. The contour of a
    subtree has shape (n_levels, 2): the minimum and maximum coordinate of each level, relative to
    the root of the subtree.
    """
    centers = np.zeros(len(boxes))  # relative to the parent, until the second loop
    contours: dict[int, np.ndarray] = {}
    for box_index in reversed(range(len(boxes))):
        contour = np.array([[-0.5, 0.5]]) * breadths[box_index]
        if boxes[box_index].children:
            left_child, right_child = boxes[box_index].children
            left_contour = contours.pop(left_child)
            right_contour = contours.pop(right_child)
            n_common = min(len(left_contour), len(right_contour))  # levels in both subtrees
            overlap = (left_contour[:n_common, 1] - right_contour[:n_common, 0]).max()
            offset = (overlap + _SUBTREE_GAP) / 2
            centers[left_child] = -offset
            centers[right_child] = offset
            left_contour = left_contour - offset
            right_contour = right_contour + offset
            merged = np.column_stack([left_contour[:n_common, 0], right_contour[:n_common, 1]])
            contour = np.vstack(
                [contour, merged, left_contour[n_common:], right_contour[n_common:]]
            )
        contours[box_index] = contour
    for box_index, box in enumerate(boxes):
        centers[list(box.children)] += centers[box_index]
    return centers - contours[0].min()


def _compute_depth_offsets(
    boxes: Sequence[NodeBox], lengths: np.ndarray, level_gap: float
) -> np.ndarray:
    """Return the start of each box on the depth axis. A level is as long as its longest box."""
    depths = np.array([box.depth for box in boxes])
    level_lengths = np.zeros(depths.max() + 1)
    np.maximum.at(level_lengths, depths, lengths)
    level_offsets = np.cumsum(level_lengths + level_gap) - level_lengths - level_gap
    return level_offsets[depths]


def compute_tree_layout(
    boxes: Sequence[NodeBox], measure_text: Callable[[str], np.ndarray], rankdir: str
) -> TreeLayout:
    """Lay out ``boxes``, which are in breadth-first order.

    ``measure_text`` returns the (width, height) of a string. ``rankdir`` is the direction from the
    root to the leaves: "TB", "BT", "LR" or "RL".
    """
    box_sizes = np.array([measure_text(box.text) for box in boxes]) + _BOX_PADDING
    label_sizes = np.array([measure_text(box.edge_label) for box in boxes]) + _EDGE_LABEL_PADDING
    is_vertical = rankdir in ("TB", "BT")
    axis_order = [0, 1] if is_vertical else [1, 0]  # maps (x, y) to (breadth, depth) and back
    box_breadths, box_lengths = box_sizes.T[axis_order]
    label_breadths, label_lengths = label_sizes.T[axis_order]

    breadths = np.maximum(box_breadths, label_breadths)
    breadth_centers = _compute_breadth_centers(boxes, breadths)
    level_gap = 2 * _EDGE_STEM_LENGTH + label_lengths.max()
    depth_offsets = _compute_depth_offsets(boxes, box_lengths, level_gap)
    total_breadth = (breadth_centers + breadths / 2).max()
    total_length = (depth_offsets + box_lengths).max()

    def convert_to_xy(breadth_positions: np.ndarray, depth_positions: np.ndarray) -> np.ndarray:
        if not is_vertical:
            breadth_positions = total_breadth - breadth_positions  # the "yes" child is on top
        if rankdir in ("TB", "RL"):
            depth_positions = total_length - depth_positions
        return np.column_stack([breadth_positions, depth_positions])[:, axis_order] + _BORDER

    edge_vertices = {}
    for parent, box in enumerate(boxes):
        for child in box.children:
            edge_start = depth_offsets[parent] + box_lengths[parent]
            edge_fork = depth_offsets[child] - level_gap + _EDGE_STEM_LENGTH
            edge_end = depth_offsets[child] - label_lengths[child]
            edge_vertices[child] = convert_to_xy(
                breadth_centers[[parent, parent, child, child]],
                np.array([edge_start, edge_fork, edge_fork, edge_end]),
            )
    return TreeLayout(
        boxes=boxes,
        box_centers=convert_to_xy(breadth_centers, depth_offsets + box_lengths / 2),
        box_sizes=box_sizes,
        edge_label_centers=convert_to_xy(breadth_centers, depth_offsets - label_lengths / 2),
        edge_label_sizes=label_sizes,
        edge_vertices=edge_vertices,
        size=np.array([total_breadth, total_length])[axis_order] + 2 * _BORDER,
    )
