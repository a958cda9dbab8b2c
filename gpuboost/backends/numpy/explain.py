"""Compute SHAP values by running a ``TraversalPlan``. ``model.shap_plan`` derives the method.

Each row has a flag and a product for each quadrature point, in each of the plan's *slots*. These
are unrelated to histogram slots. Siblings use slots ``2k`` and ``2k + 1``, so ``slot ^ 1`` is the
sibling of ``slot``.

``is_on_path``
    bool (n_slots, n_rows): whether the row passes the edge into the slot's node, and all edges
    above it that split on the same feature.
``products``
    float64 (n_slots, n_points, n_rows): the product of the path's factors while descending, and
    the sum of these products over the subtree's leaves while ascending.
"""

import numpy as np

from gpuboost.backends.numpy.predict import compute_left_mask
from gpuboost.model.shap_plan import TraversalPlan


def _get_quadrature_points(traversal_plan: TraversalPlan, step: np.void) -> np.ndarray:
    """Return the step's points with shape (n_points, 1), to broadcast over rows."""
    first_point = int(step["first_point"])
    return traversal_plan.quadrature_points[first_point : first_point + int(step["n_points"]), None]


def _select_coefficient_deltas(points: np.ndarray, slot: int, is_on_path: np.ndarray) -> np.ndarray:
    """Return the change in the coefficient g on the edge into ``slot``, as (n_points, n_rows)."""
    on_path_deltas = points["coefficient_delta_right" if slot & 1 else "coefficient_delta_left"]
    off_path_deltas = np.where(is_on_path[slot ^ 1], points["coefficient_delta_sibling"], 0.0)
    return np.where(is_on_path[slot], on_path_deltas, off_path_deltas)


def _add_in_order(terms: np.ndarray, sums: np.ndarray) -> None:
    """Add ``terms`` to ``sums`` one point at a time. ``terms.sum`` could round differently."""
    for term in terms:
        sums += term


def _descend_split(
    traversal_plan: TraversalPlan,
    step: np.void,
    keys: np.ndarray,
    is_on_path: np.ndarray,
    products: np.ndarray,
) -> None:
    """Write the flags and the products of the split's two children."""
    packed_forest = traversal_plan.packed_forest
    node = int(step["node"])
    left_slot = int(step["child_slot"])
    right_slot = left_slot + 1
    is_left = compute_left_mask(
        packed_forest, packed_forest.nodes[node : node + 1], keys[step["used_feature"]]
    )
    was_on_path = is_on_path[step["earlier_slot"]]
    is_on_path[left_slot] = was_on_path & is_left
    is_on_path[right_slot] = was_on_path & ~is_left

    points = _get_quadrature_points(traversal_plan, step)
    parent_products = products[step["slot"]]
    for slot, side in ((left_slot, "left"), (right_slot, "right")):
        off_path_factors = np.where(
            is_on_path[slot ^ 1], points[f"sibling_path_{side}"], step[f"excluded_{side}"]
        )
        factors = np.where(is_on_path[slot], points[f"on_path_{side}"], off_path_factors)
        products[slot] = parent_products * factors


def _ascend_split(
    traversal_plan: TraversalPlan, step: np.void, is_on_path: np.ndarray, products: np.ndarray
) -> np.ndarray:
    """Sum the children's products into the split's slot. Return its (n_points, n_rows) terms."""
    points = _get_quadrature_points(traversal_plan, step)
    left_slot = int(step["child_slot"])
    right_slot = left_slot + 1
    left_terms = products[left_slot] * _select_coefficient_deltas(points, left_slot, is_on_path)
    right_terms = products[right_slot] * _select_coefficient_deltas(points, right_slot, is_on_path)
    products[step["slot"]] = products[left_slot] + products[right_slot]
    return left_terms + right_terms


def _add_interactions(
    traversal_plan: TraversalPlan,
    step: np.void,
    terms: np.ndarray,
    is_on_path: np.ndarray,
    feature_sums: np.ndarray,
) -> None:
    """Add a split's interaction with each ancestor on another feature j to ``feature_sums[j]``."""
    feature = step["used_feature"]
    child_step = step
    while child_step["parent"] >= 0:
        parent_step = traversal_plan.steps[child_step["parent"]]
        parent_feature = parent_step["used_feature"]
        if parent_feature != feature:
            points = _get_quadrature_points(traversal_plan, parent_step)
            deltas = _select_coefficient_deltas(points, int(child_step["slot"]), is_on_path)
            _add_in_order(terms * deltas, feature_sums[parent_feature])
        child_step = parent_step


def accumulate_shap_values(
    keys: np.ndarray, traversal_plan: TraversalPlan, range_offsets: np.ndarray, sums: np.ndarray
) -> None:
    """Run the plan's steps on all rows at once. See ``Backend.accumulate_shap_values``."""
    n_used_features, n_rows = keys.shape
    has_interactions = sums.shape[1] > n_used_features
    is_on_path = np.ones((traversal_plan.n_slots, n_rows), bool)
    products = np.ones((traversal_plan.n_slots, traversal_plan.max_point_count, n_rows))
    range_indices = np.repeat(np.arange(len(sums)), np.diff(range_offsets))
    for range_index, step in zip(range_indices, traversal_plan.steps, strict=True):
        step_products = products[:, : step["n_points"]]
        if not step["is_up"]:
            _descend_split(traversal_plan, step, keys, is_on_path, step_products)
            continue
        terms = _ascend_split(traversal_plan, step, is_on_path, step_products)
        feature = int(step["used_feature"])
        if has_interactions:
            start = feature * n_used_features
            feature_sums = sums[range_index, start : start + n_used_features]
            _add_in_order(terms, feature_sums[feature])
            _add_interactions(traversal_plan, step, terms, is_on_path, feature_sums)
        else:
            _add_in_order(terms, sums[range_index, feature])
