"""The elementwise kernels of LambdaMART (Burges, 2010).

Each pair of a query's rows adds a gradient to both, weighted by the change in the metric if they
swapped positions. A row sums its own pairs, so no two threads write one gradient. See
``query_groups`` for *rank* and *position*.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.codegen.tracer import (
    F64,
    I64,
    U64,
    F32Array,
    F64Array,
    Formula,
    I32Array,
    RoundStateArray,
    U64Array,
    repeat_step,
)
from gpuboost.formulas.math import evaluate_polynomial, exp, log1p, maximum, minimum
from gpuboost.formulas.random import hash_counter, scale_random_bits
from gpuboost.objectives.base import MIN_HESSIAN
from gpuboost.objectives.query_groups import LN_2, get_group_extent

# The Chebyshev interpolant of -log(1 - p) / p on [0, 1/2], highest power first.
_LOG_LOSS_COEFFICIENTS = (
    0.9695362,
    -0.6067933,
    0.5055297,
    0.1919038,
    0.3384119,
    0.4998374,
    1.0000008,
)


class PairMember(NamedTuple):
    """One row of a pair. The metric defines its two terms."""

    rank: I64
    gain: F64
    upper_term: F64
    lower_term: F64


def compute_pairwise_delta(row: PairMember, partner: PairMember) -> F64:
    return (row.gain != partner.gain).astype(np.float64)


def compute_ndcg_delta(row: PairMember, partner: PairMember) -> F64:
    return np.abs((row.gain - partner.gain) * (row.upper_term - partner.upper_term))


def compute_map_delta(row: PairMember, partner: PairMember) -> F64:
    delta = np.where(
        row.rank < partner.rank,
        row.upper_term - partner.lower_term,
        partner.upper_term - row.lower_term,
    )
    return np.where((row.gain > 0.0) != (partner.gain > 0.0), np.abs(delta), 0.0)


def write_ndcg_terms(
    group: I64,
    group_offsets: I32Array,
    discounts: F64Array,
    ideal_dcg: F64Array,
    upper_terms: F64Array,
) -> None:
    """A row's term is the discount of its position over the query's ideal DCG."""

    def write_term(position: I64, offset: I64, inverse_dcg: F64) -> tuple:
        upper_terms[offset + position] = discounts[position] * inverse_dcg
        return ()

    offset, size = get_group_extent(group_offsets, group)
    inverse_dcg = np.where(ideal_dcg[group] > 0.0, 1.0 / ideal_dcg[group], 0.0)
    repeat_step(size, write_term, (), offset, inverse_dcg)


def write_map_terms(
    group: I64,
    group_offsets: I32Array,
    gains: F64Array,
    upper_terms: F64Array,
    lower_terms: F64Array,
) -> None:
    """A swap changes the average precision by the upper row's term minus the lower row's.

    The relevant row's precision changes, and each relevant row between the two gains or loses the
    inverse of its one-based position.
    """

    def count_relevant(position: I64, count: F64, offset: I64) -> tuple[F64]:
        return (count + (gains[offset + position] > 0.0).astype(np.float64),)

    def write_terms(
        position: I64, count: F64, reciprocal_sum: F64, offset: I64, n_relevant: F64
    ) -> tuple[F64, F64]:
        relevance = (gains[offset + position] > 0.0).astype(np.float64)
        n_retrieved = (position + 1).astype(np.float64)
        next_sum = reciprocal_sum + relevance / n_retrieved
        upper_terms[offset + position] = ((count + 1.0) / n_retrieved - next_sum) / n_relevant
        precision = (count + relevance) / n_retrieved
        lower_terms[offset + position] = (precision - reciprocal_sum) / n_relevant
        return count + relevance, next_sum

    offset, size = get_group_extent(group_offsets, group)
    (n_relevant,) = repeat_step(size, count_relevant, (0.0,), offset)
    repeat_step(size, write_terms, (0.0, 0.0), offset, maximum(n_relevant, 1.0))


def write_relative_scores(
    rank: I64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    ranked_rows: I32Array,
    margins: F64Array,
    scores: F64Array,
    odds: F64Array,
) -> None:
    """Each margin minus the highest of its query, and the exponential of that."""
    top_row = ranked_rows[group_offsets[row_group_ids[rank]]]
    score = margins[ranked_rows[rank]] - margins[top_row]
    scores[rank] = score
    odds[rank] = exp(maximum(score, -300.0))


def write_relevant_positions(
    group: I64,
    group_offsets: I32Array,
    gains: F64Array,
    k: I64,
    relevant_positions: I32Array,
    relevant_counts: I32Array,
) -> None:
    """List a query's positions of positive gain. Count those in the top ``k``, and all of them."""

    def append_position(position: I64, top_count: I64, count: I64, offset: I64) -> tuple[I64, I64]:
        relevant_positions[offset + count] = position.astype(np.int32)
        count = count + (gains[offset + position] > 0.0).astype(np.int64)
        return np.where(position < k, count, top_count), count

    offset, size = get_group_extent(group_offsets, group)
    top_count, count = repeat_step(size, append_position, (size * 0, size * 0), offset)
    relevant_counts[2 * group] = top_count.astype(np.int32)
    relevant_counts[2 * group + 1] = count.astype(np.int32)


def select_top_k_pairs(position: I64, size: I64, k: I64) -> tuple[I64, Formula]:
    """All pairs with a row in the top ``k``: a row's pair count and its partner function."""

    def get_partner(pair_index: I64, position: I64, size: I64, seed: U64) -> I64:
        return pair_index

    return np.where(position < k, size, minimum(k, size)), get_partner


def select_random_pairs(position: I64, size: I64, k: I64) -> tuple[I64, Formula]:
    """Each of ``k`` draws pairs every row with those a random cyclic distance before and after."""

    def get_partner(pair_index: I64, position: I64, size: I64, seed: U64) -> I64:
        random_bits = hash_counter(seed + (pair_index >> 1).astype(np.uint64))
        distance = 1 + scale_random_bits(random_bits, size - 1)
        return (position + np.where(pair_index & 1 == 1, distance, size - distance)) % size

    return np.where(size > 1, 2 * k, 0), get_partner


def ignore_position_bias() -> None:
    """As ``compute_loss``, it selects the kernel that does not correct for position bias."""


def compute_position_loss(score_difference: F64, min_probability: F64) -> F64:
    """XGBoost's pair loss: the softplus of the more relevant row's score minus the other's."""
    log_term = min_probability * evaluate_polynomial(_LOG_LOSS_COEFFICIENTS, min_probability)
    return maximum(score_difference, 0.0) + log_term


def accumulate_pair_gradients(
    rank: I64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    ranked_rows: I32Array,
    gains: F64Array,
    scores: F64Array,
    odds: F64Array,
    upper_terms: F64Array,
    lower_terms: F64Array,
    sampling_weights: F64Array,
    k: I64,
    round_state: RoundStateArray,
    global_group_indices: U64Array,
    has_score_normalization: I64,
    grads: F64Array,
    hessians: F64Array,
    lambda_sums: F64Array,
    relevant_positions: I32Array,
    relevant_counts: I32Array,
    rank_weights: F64Array,
    row_losses: F64Array,
    compute_delta: Formula,
    select_pairs: Formula,
    compute_loss: Formula,
) -> None:
    """Sum a row's gradient, hessian and absolute gradient over its pairs.

    With ``ignore_position_bias`` as ``compute_loss``, it uses neither ``rank_weights`` nor
    ``row_losses``. ``PositionBias`` describes them.
    """
    is_unbiased = compute_loss is not ignore_position_bias
    group = row_group_ids[rank].astype(np.int64)
    offset, size = get_group_extent(group_offsets, group)
    n_pairs, get_partner = select_pairs(rank - offset, size, k)
    if select_pairs is select_top_k_pairs:  # a row without gain pairs only with relevant rows
        n_relevant = relevant_counts[2 * group + (rank - offset < k).astype(np.int64)]
        n_pairs = np.where(gains[rank] > 0.0, n_pairs, n_relevant.astype(np.int64))

    def get_member(rank: I64) -> PairMember:
        return PairMember(rank, gains[rank], upper_terms[rank], lower_terms[rank])

    def add_pair(pair_index: I64, *arguments: Any) -> tuple[F64, ...]:
        grad, hess, lambda_sum, *losses, rank, offset, size, seed, is_normalized = arguments
        partner = offset + get_partner(pair_index, rank - offset, size, seed)
        if select_pairs is select_top_k_pairs:
            relevant_partner = offset + relevant_positions[partner].astype(np.int64)
            partner = np.where(gains[rank] > 0.0, partner, relevant_partner)
        delta = compute_delta(get_member(rank), get_member(partner))
        if select_pairs is select_random_pairs:
            row_weight = sampling_weights[ranked_rows[rank]]
            delta = delta * (row_weight + sampling_weights[ranked_rows[partner]])
        distance = np.where(is_normalized, np.abs(scores[rank] - scores[partner]) + 0.01, 1.0)
        odds_sum = odds[rank] + odds[partner]
        inverse = 1.0 / (odds_sum * distance)  # one division serves all three quotients
        probability = odds[rank] * inverse * distance
        partner_probability = odds[partner] * inverse * distance
        delta = delta * odds_sum * inverse
        is_better = gains[rank] > gains[partner]
        if is_unbiased:
            side = np.where(is_better, 0, 1)
            partner_weight = rank_weights[2 * partner + 1 - side]
            score_difference = (scores[rank] - scores[partner]) * np.where(is_better, 1.0, -1.0)
            loss = compute_loss(score_difference, minimum(probability, partner_probability))
            loss = loss * delta * partner_weight
            losses[0] = losses[0] + np.where(is_better, loss, 0.0)
            losses[1] = losses[1] + np.where(is_better, 0.0, loss)
            pair_weight = rank_weights[2 * rank + side] * partner_weight
            delta = delta * np.where(pair_weight > 0.0, pair_weight, 1.0)
        pair_grad = delta * np.where(is_better, -partner_probability, probability)
        pair_hess = 2.0 * delta * maximum(probability * partner_probability, MIN_HESSIAN)
        return grad + pair_grad, hess + pair_hess, lambda_sum + np.abs(pair_grad), *losses

    is_normalized = (has_score_normalization != 0) & (scores[offset + size - 1] != 0.0)
    seed = hash_counter(round_state["pair_seed"][0] + global_group_indices[group])
    initial_sums = (0.0,) * (5 if is_unbiased else 3)
    grads[rank], hessians[rank], lambda_sums[rank], *losses = repeat_step(
        n_pairs, add_pair, initial_sums, rank, offset, size, seed, is_normalized
    )
    for side, loss in enumerate(losses):
        row_losses[2 * ranked_rows[rank].astype(np.int64) + side] = loss


def write_ranking_gradients(
    group: I64,
    group_offsets: I32Array,
    ranked_rows: I32Array,
    grads: F64Array,
    hessians: F64Array,
    lambda_sums: F64Array,
    group_weights: F64Array,
    weight_scale: F64,
    has_normalization: I64,
    n_rows: I64,
    gradients: F32Array,
) -> None:
    """Weight a query's gradients, normalize them by its lambda sum, and store them by row."""

    def add_lambda(position: I64, total: F64, offset: I64) -> tuple[F64]:
        return (total + lambda_sums[offset + position],)

    def store_gradient(position: I64, offset: I64, scale: F64) -> tuple:
        row = ranked_rows[offset + position].astype(np.int64)
        gradients[row] = (grads[offset + position] * scale).astype(np.float32)
        gradients[n_rows + row] = (hessians[offset + position] * scale).astype(np.float32)
        return ()

    offset, size = get_group_extent(group_offsets, group)
    (total,) = repeat_step(size, add_lambda, (0.0,), offset)
    is_normalized = (has_normalization != 0) & (total > 0.0)
    normalization = np.where(is_normalized, log1p(total) / (LN_2 * total), 1.0)
    scale = group_weights[group] * weight_scale * normalization
    repeat_step(size, store_gradient, (), offset, scale)
