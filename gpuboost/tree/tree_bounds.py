"""Upper bounds on the size of a tree group, so that it can grow without a readback of its size.

The *width* of a level is its number of nodes, over all trees of the group.
"""

from gpuboost.backends.protocol import Backend
from gpuboost.backends.workspace import HistogramLayout
from gpuboost.parameters.model_params import ModelParams

# For trees that need readbacks, the number of levels to split without one.
_LEVELS_BEFORE_FIRST_READBACK = 12
_LEVELS_BETWEEN_READBACKS = 4

_UNLIMITED_DEPTH = 64  # stands in for `max_depth=0`


def is_depthwise_growth(params: ModelParams) -> bool:
    """Return whether ``max_leaves`` cannot bind, so that the growth order does not matter."""
    max_depth = min(params.max_depth or _UNLIMITED_DEPTH, _UNLIMITED_DEPTH)
    return not 0 < params.max_leaves < 2**max_depth


def compute_max_tree_group_size(
    params: ModelParams, n_outputs: int, backend: Backend, n_values: int
) -> int:
    """Return how many trees, one per output, may grow together on a table of ``n_values``."""
    can_sample = params.colsample_bytree == 1 or n_values < backend.max_group_sampling_values
    can_group = params.num_parallel_tree == 1 and can_sample and is_depthwise_growth(params)
    return n_outputs if can_group else 1


def estimate_max_leaves(params: ModelParams, n_rows: int) -> int:
    """Estimate the peak leaf count of a tree, including leaves that best-first growth prunes."""
    max_leaves = 2 ** min(params.max_depth or _UNLIMITED_DEPTH, n_rows.bit_length() + 1)
    if params.max_leaves:
        return min(max_leaves, 6 * params.max_leaves)
    return max_leaves


class TreeBounds:
    """The level widths and level counts that ``params`` allow, with the rows of all ranks."""

    def __init__(
        self, backend: Backend, layout: HistogramLayout, params: ModelParams, n_global_rows: int
    ) -> None:
        self.backend = backend
        self.layout = layout
        self.params = params
        self.n_global_rows = n_global_rows
        self.is_depthwise = is_depthwise_growth(params)
        self.n_levels = params.max_depth  # the levels that can split; 0 if there is no limit
        if not self.is_depthwise:
            max_splits = max(params.max_leaves - 1, 1)
            self.n_levels = min(params.max_depth or max_splits, max_splits)

    def clamp_level_width(self, width: int, n_trees: int) -> int:
        """Limit the ``width`` of a level below the roots: each node has a row and a sibling."""
        max_width = n_trees * self.n_global_rows
        if not self.is_depthwise:
            # w splits at one depth have at least w - 1 splits above them, so 2w <= max_leaves.
            max_width = min(max_width, self.params.max_leaves - self.params.max_leaves % 2)
        return min(width, max(max_width + max_width % 2, 2))

    def list_level_widths(self, width: int, n_levels: int, n_trees: int) -> tuple[int, ...]:
        """Return ``width``, followed by bounds on the widths of the next ``n_levels`` levels."""
        widths = [width]
        for _ in range(n_levels):
            widths.append(self.clamp_level_width(2 * widths[-1], n_trees))
        return tuple(widths)

    def list_next_level_widths(self, depth: int, width: int, n_trees: int) -> tuple[int, ...]:
        """Return ``list_level_widths`` for the levels to split before the next readback."""
        n_levels = _LEVELS_BETWEEN_READBACKS if depth else _LEVELS_BEFORE_FIRST_READBACK
        if self.n_levels:
            n_levels = min(n_levels, self.n_levels - depth)
        widths = self.list_level_widths(width, n_levels, n_trees)
        while len(widths) > 2 and widths[-2] > self.layout.n_slots:
            widths = widths[:-1]
        return widths

    def count_unrolled_levels(self) -> int:
        """Return how many levels best-first growth splits before its ``repeat_while`` loop."""
        if self.n_levels <= self.backend.max_async_depth:
            return self.n_levels
        n_levels = self.params.max_leaves.bit_length() + _LEVELS_BETWEEN_READBACKS
        return min(n_levels, _LEVELS_BEFORE_FIRST_READBACK)

    def count_static_nodes(self) -> int | None:
        """Return a tree group's maximum node count, or None if its growth needs readbacks."""
        if self.is_depthwise and not 0 < self.n_levels <= self.backend.max_async_depth:
            return None
        if not self.is_depthwise and self.params.max_leaves > self.backend.max_queued_leaves:
            return None
        n_trees = self.layout.tree_group_size
        widths = self.list_level_widths(n_trees, self.n_levels, n_trees)
        return sum(widths) if self.backend.can_grow_without_readback(self.layout, widths) else None
