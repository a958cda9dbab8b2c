"""Similarity, split gain and leaf weight.

The ``grad`` and ``hess`` arguments are a node's sums of quantized gradients and hessians: integers,
represented exactly in float64. With G and H the sums in true units, and T(G) the soft threshold of
G by ``reg_alpha``:

    similarity = T(G)**2 / (H + reg_lambda)
    gain       = similarity(left) + similarity(right) - similarity(parent)
    weight     = -T(G) / (H + reg_lambda)

``lower`` and ``upper`` bound a node's weight. Where ``max_delta_step`` or a monotone constraint
clips the weight to w, the similarity is -(2 G w + (H + reg_lambda) w**2 + 2 reg_alpha |w|).

In a tree with vector leaves, a split's score is the sum of its components' scores.
"""

import numpy as np

from gpuboost.codegen.tracer import F64, I32, Bool, TreeParams, formula
from gpuboost.formulas.math import maximum

NO_SPLIT = -1.0  # the score of an invalid split


def _soft_threshold_magnitude(grad: F64, tree_params: TreeParams) -> F64:
    """Return |T(G)|."""
    return maximum(np.abs(grad * tree_params["grad_unit"]) - tree_params["reg_alpha"], 0.0)


@formula
def compute_node_cover(hess: F64, tree_params: TreeParams) -> F64:
    """Return H, the hessian sum in true units."""
    return hess * tree_params["hess_unit"]


@formula
def compute_node_weight(grad: F64, hess: F64, tree_params: TreeParams) -> F64:
    """Return the unclipped weight, or 0 if ``H + reg_lambda`` is not positive."""
    true_grad = grad * tree_params["grad_unit"]
    magnitude = _soft_threshold_magnitude(grad, tree_params)
    denominator = compute_node_cover(hess, tree_params) + tree_params["reg_lambda"]
    numerator = np.where(true_grad > 0.0, -magnitude, magnitude)
    weight = numerator / np.where(denominator > 0.0, denominator, 1.0)
    # The second term converts -0.0 to 0.0, and propagates a NaN `grad_unit`.
    return np.where(denominator > 0.0, weight, 0.0) + np.abs(true_grad) * 0.0


def _compute_bounded_weight(
    grad: F64, hess: F64, lower: F64, upper: F64, tree_params: TreeParams
) -> F64:
    weight = compute_node_weight(grad, hess, tree_params)
    return np.where(weight < lower, lower, np.where(weight > upper, upper, weight))


@formula
def compute_leaf_value(
    grad: F64, hess: F64, lower: F64, upper: F64, tree_params: TreeParams
) -> F64:
    """Return the weight, clipped to [lower, upper] and multiplied by the learning rate."""
    learning_rate = tree_params["learning_rate"]
    return learning_rate * _compute_bounded_weight(grad, hess, lower, upper, tree_params)


@formula
def compute_child_bounds(
    left_grad: F64,
    left_hess: F64,
    grad: F64,
    hess: F64,
    lower: F64,
    upper: F64,
    direction: I32,
    tree_params: TreeParams,
) -> tuple[F64, F64, F64, F64]:
    """Return the lower and upper weight bounds of the left child, then those of the right child.

    A monotone constraint (``direction`` 1 or -1) separates the children's ranges at the midpoint
    of their weights.
    """
    left_weight = _compute_bounded_weight(left_grad, left_hess, lower, upper, tree_params)
    right_weight = _compute_bounded_weight(
        grad - left_grad, hess - left_hess, lower, upper, tree_params
    )
    midpoint = (left_weight + right_weight) * 0.5
    return (
        np.where(direction < 0, midpoint, lower),
        np.where(direction > 0, midpoint, upper),
        np.where(direction > 0, midpoint, lower),
        np.where(direction < 0, midpoint, upper),
    )


def _has_min_child_cover(left_hess: F64, hess: F64, tree_params: TreeParams) -> Bool:
    """Return whether both children have a cover that is positive and at least ``min_hess``."""
    min_cover = maximum(tree_params["min_hess"], tree_params["hess_unit"])
    is_left_valid = compute_node_cover(left_hess, tree_params) >= min_cover
    is_right_valid = compute_node_cover(hess - left_hess, tree_params) >= min_cover
    return is_left_valid & is_right_valid


def _compute_similarity(grad: F64, hess: F64, tree_params: TreeParams) -> F64:
    magnitude = _soft_threshold_magnitude(grad, tree_params)
    numerator = magnitude * magnitude
    return numerator / (compute_node_cover(hess, tree_params) + tree_params["reg_lambda"])


@formula
def compute_split_score(
    left_grad: F64, left_hess: F64, grad: F64, hess: F64, tree_params: TreeParams
) -> F64:
    """Return the sum of the children's similarities.

    The result is ``NO_SPLIT`` if a child is empty or has a cover below ``min_hess``. The two
    fractions use one division. Swapping the children gives a bitwise identical result.
    """
    left_cover = compute_node_cover(left_hess, tree_params)
    right_cover = compute_node_cover(hess - left_hess, tree_params)
    left_magnitude = _soft_threshold_magnitude(left_grad, tree_params)
    right_magnitude = _soft_threshold_magnitude(grad - left_grad, tree_params)
    left_denominator = left_cover + tree_params["reg_lambda"]
    right_denominator = right_cover + tree_params["reg_lambda"]
    left_term = left_magnitude * left_magnitude * right_denominator
    right_term = right_magnitude * right_magnitude * left_denominator
    score = (left_term + right_term) / (left_denominator * right_denominator)
    is_valid = _has_min_child_cover(left_hess, hess, tree_params) & (score >= 0.0)
    return np.where(is_valid, score, NO_SPLIT)


def compute_bounded_weight_and_similarity(
    grad: F64, hess: F64, lower: F64, upper: F64, tree_params: TreeParams
) -> tuple[F64, F64]:
    weight = _compute_bounded_weight(grad, hess, lower, upper, tree_params)
    gradient_term = grad * tree_params["grad_unit"] * weight
    linear_term = gradient_term + tree_params["reg_alpha"] * np.abs(weight)
    regularized_cover = compute_node_cover(hess, tree_params) + tree_params["reg_lambda"]
    return weight, -(2.0 * linear_term + regularized_cover * weight * weight)


@formula
def compute_bounded_split_score(
    left_grad: F64,
    left_hess: F64,
    grad: F64,
    hess: F64,
    lower: F64,
    upper: F64,
    direction: I32,
    tree_params: TreeParams,
) -> F64:
    """Like ``compute_split_score``, with clipped weights that must be ordered by ``direction``.

    Clipped similarities can be negative, so the score is the gain plus the parent's unclipped
    similarity, which ``compute_split_gain`` subtracts.
    """
    left_weight, left_similarity = compute_bounded_weight_and_similarity(
        left_grad, left_hess, lower, upper, tree_params
    )
    right_weight, right_similarity = compute_bounded_weight_and_similarity(
        grad - left_grad, hess - left_hess, lower, upper, tree_params
    )
    unclipped_parent_similarity = _compute_similarity(grad, hess, tree_params)
    _, parent_similarity = compute_bounded_weight_and_similarity(
        grad, hess, lower, upper, tree_params
    )
    offset = unclipped_parent_similarity - parent_similarity
    score = (left_similarity + right_similarity) + offset
    is_allowed_increase = (left_weight < right_weight) & (direction >= 0)
    is_allowed_decrease = (left_weight > right_weight) & (direction <= 0)
    is_ordered = is_allowed_increase | is_allowed_decrease
    is_valid = _has_min_child_cover(left_hess, hess, tree_params) & is_ordered & (score > 0.0)
    return np.where(is_valid, score, NO_SPLIT)


@formula
def compute_min_split_score(grad: F64, hess: F64, tree_params: TreeParams) -> F64:
    """Return the minimum score of a split whose gain reaches ``gamma``, up to rounding error."""
    return _compute_similarity(grad, hess, tree_params) + tree_params["gamma"]


def subtract_parent_similarity(score: F64, similarity: F64, tree_params: TreeParams) -> F64:
    """Return the gain of a split with this ``score``, or 0 if it is invalid or below ``gamma``.

    A gain below ``2**-30 * score`` is rounding error, and also gives 0. The tolerance is relative
    because an absolute one would reject every split for labels of very small magnitude.
    """
    gain = score - similarity
    is_accepted = (score > 0.0) & (gain >= tree_params["gamma"]) & (gain > score * 2.0**-30)
    return np.where(is_accepted, gain, 0.0)


@formula
def compute_split_gain(score: F64, grad: F64, hess: F64, tree_params: TreeParams) -> F64:
    """Apply ``subtract_parent_similarity`` to a node with these sums."""
    similarity = _compute_similarity(grad, hess, tree_params)
    return subtract_parent_similarity(score, similarity, tree_params)


def _compute_similarity_terms(grad: F64, hess: F64, tree_params: TreeParams) -> tuple[F64, F64]:
    """Return the similarity's numerator and denominator: 0 and 1 if ``H + reg_lambda`` is 0."""
    magnitude = _soft_threshold_magnitude(grad, tree_params)
    denominator = compute_node_cover(hess, tree_params) + tree_params["reg_lambda"]
    is_defined = denominator > 0.0
    return np.where(is_defined, magnitude * magnitude, 0.0), np.where(is_defined, denominator, 1.0)


def compute_component_similarity(grad: F64, hess: F64, tree_params: TreeParams) -> F64:
    """Return the similarity of one component, whose hessian sum may be 0 in a nonempty node."""
    numerator, denominator = _compute_similarity_terms(grad, hess, tree_params)
    return numerator / denominator


@formula
def compute_component_score(
    left_grad: F64, left_hess: F64, grad: F64, hess: F64, tree_params: TreeParams
) -> F64:
    """Return one component's term of a vector split's score: its children's similarities."""
    left_numerator, left_denominator = _compute_similarity_terms(left_grad, left_hess, tree_params)
    right_numerator, right_denominator = _compute_similarity_terms(
        grad - left_grad, hess - left_hess, tree_params
    )
    numerator = left_numerator * right_denominator + right_numerator * left_denominator
    return numerator / (left_denominator * right_denominator)


def _violates_direction(left_weight: F64, right_weight: F64, direction: I32) -> Bool:
    return (right_weight - left_weight) * direction.astype(np.float64) < 0.0


@formula
def compute_bounded_component_score(
    left_grad: F64,
    left_hess: F64,
    grad: F64,
    hess: F64,
    lower: F64,
    upper: F64,
    direction: I32,
    tree_params: TreeParams,
) -> F64:
    """Like ``compute_component_score``, with clipped weights. See ``compute_bounded_split_score``.

    If the weights violate ``direction``, the component gains nothing, but the split stays valid.
    """
    left_weight, left_similarity = compute_bounded_weight_and_similarity(
        left_grad, left_hess, lower, upper, tree_params
    )
    right_weight, right_similarity = compute_bounded_weight_and_similarity(
        grad - left_grad, hess - left_hess, lower, upper, tree_params
    )
    _, parent_similarity = compute_bounded_weight_and_similarity(
        grad, hess, lower, upper, tree_params
    )
    gain = (left_similarity + right_similarity) - parent_similarity
    is_pooled = _violates_direction(left_weight, right_weight, direction) & (gain > 0.0)
    return np.where(is_pooled, 0.0, gain) + compute_component_similarity(grad, hess, tree_params)


def compute_component_bounds(
    grad: F64,
    hess: F64,
    parent_grad: F64,
    parent_hess: F64,
    lower: F64,
    upper: F64,
    direction: I32,
    tree_params: TreeParams,
) -> tuple[F64, F64]:
    """Return one component's weight bounds in a child, from its parent's ``lower`` and ``upper``.

    ``direction`` is 1 if the child's weight may not exceed its sibling's, and -1 for the reverse.
    Siblings that violate it are both bounded by their parent's weight.
    """
    weight = _compute_bounded_weight(grad, hess, lower, upper, tree_params)
    sibling_weight = _compute_bounded_weight(
        parent_grad - grad, parent_hess - hess, lower, upper, tree_params
    )
    boundary = np.where(
        _violates_direction(weight, sibling_weight, direction),
        _compute_bounded_weight(parent_grad, parent_hess, lower, upper, tree_params),
        (weight + sibling_weight) * 0.5,
    )
    return np.where(direction < 0, boundary, lower), np.where(direction > 0, boundary, upper)


@formula
def validate_vector_score(score: F64, left_cover: F64, cover: F64, min_cover: F64) -> F64:
    """Return ``score``, or ``NO_SPLIT`` if a child is empty or has a cover below ``min_cover``.

    The arguments are sums over the components.
    """
    right_cover = cover - left_cover
    min_child_cover = np.where(left_cover < right_cover, left_cover, right_cover)
    is_valid = (min_child_cover > 0.0) & (min_child_cover >= min_cover) & (score >= 0.0)
    return np.where(is_valid, score, NO_SPLIT)
