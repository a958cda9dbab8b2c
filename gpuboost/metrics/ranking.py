"""NDCG, mean average precision and precision at k: weighted means over queries.

Rows with tied scores count as the mean over all their orders, so row order does not matter.
See ``objectives.query_groups`` for *rank* and *position*.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuboost.codegen.tracer import (
    F64,
    I64,
    U64,
    F64Array,
    Formula,
    I32Array,
    U64Array,
    bind_formula,
    repeat_step,
)
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.formulas.math import maximum, minimum
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.objectives.query_groups import MAX_TOP_K, QueryGroups, get_group_extent
from gpuboost.objectives.ranking import NdcgRanking
from gpuboost.objectives.scan_sort import find_tie_end, launch_exact_sums


class RankedQuery(NamedTuple):
    """One query, as the formulas below see it."""

    offset: I64
    size: I64
    top_k: I64
    keys: U64Array
    index_bits: U64


class TieSums(NamedTuple):
    """Sums over a run of tied rows. Positions past ``top_k`` have a weight of 0."""

    row_count: F64
    value_sum: F64
    weight_sum: F64
    offset_weight_sum: F64  # of each position's weight times its offset within the run


def _sum_over_ties(
    query: RankedQuery, get_value: Formula, get_weight: Formula, score_run: Formula
) -> F64:
    """Sum ``score_run(sums, preceding_value_sum)`` over the runs that reach into the top k.

    ``get_value`` takes a rank, and ``get_weight`` a position.
    """
    keys = query.keys
    index_bits = query.index_bits

    def add_row(position: I64, total: F64, preceding_sum: F64, *state: Any) -> tuple:
        row_count, value_sum, weight_sum, offset_weight_sum, offset, count = state
        weight = np.where(position < query.top_k, get_weight(position), 0.0)
        sums = TieSums(
            row_count + 1.0,
            value_sum + get_value(offset + position),
            weight_sum + weight,
            offset_weight_sum + row_count * weight,
        )
        next_key = keys[offset + minimum(position + 1, count - 1)]
        is_next_tied = next_key >> index_bits == keys[offset + position] >> index_bits
        is_run_open = is_next_tied & (position + 1 < count)
        return (
            np.where(is_run_open, total, total + score_run(sums, preceding_sum)),
            np.where(is_run_open, preceding_sum, preceding_sum + sums.value_sum),
            *(np.where(is_run_open, partial_sum, 0.0) for partial_sum in sums),
        )

    last_position = minimum(query.size, query.top_k) - 1
    count = find_tie_end(keys, query.offset, query.size, last_position, index_bits)
    return repeat_step(count, add_row, (0.0,) * 6, query.offset, count)[0]


def _score_mean_value(sums: TieSums, preceding_sum: F64) -> F64:
    return sums.value_sum / sums.row_count * sums.weight_sum


def _score_precisions(sums: TieSums, n_preceding: F64) -> F64:
    """The expected sum of the precisions at a run's relevant rows (McSherry and Najork, 2008)."""
    other_relevant_fraction = (sums.value_sum - 1.0) / maximum(sums.row_count - 1.0, 1.0)
    precision_sum = (n_preceding + 1.0) * sums.weight_sum
    precision_sum = precision_sum + other_relevant_fraction * sums.offset_weight_sum
    return sums.value_sum / sums.row_count * precision_sum


def _get_relevance(gains: F64Array, rank: I64) -> F64:
    return (gains[rank] > 0.0).astype(np.float64)


# Each of these returns a query's numerator and denominator, which is 0 if no row is relevant.


def compute_ndcg_terms(
    query: RankedQuery, gains: F64Array, discounts: F64Array, ideal_dcg: F64
) -> tuple[F64, F64]:
    dcg = _sum_over_ties(query, gains.__getitem__, discounts.__getitem__, _score_mean_value)
    return dcg, ideal_dcg


def compute_average_precision_terms(
    query: RankedQuery, gains: F64Array, discounts: F64Array, ideal_dcg: F64
) -> tuple[F64, F64]:
    def count_relevant(position: I64, count: F64, offset: I64) -> tuple[F64]:
        return (count + _get_relevance(gains, offset + position),)

    def get_reciprocal(position: I64) -> F64:
        return 1.0 / (position + 1).astype(np.float64)

    (n_relevant,) = repeat_step(query.size, count_relevant, (0.0,), query.offset)
    get_relevance = partial(_get_relevance, gains)
    precision_sum = _sum_over_ties(query, get_relevance, get_reciprocal, _score_precisions)
    return precision_sum, minimum(n_relevant, query.top_k.astype(np.float64))


def compute_precision_terms(
    query: RankedQuery, gains: F64Array, discounts: F64Array, ideal_dcg: F64
) -> tuple[F64, F64]:
    get_relevance = partial(_get_relevance, gains)
    n_relevant = _sum_over_ties(query, get_relevance, lambda position: 1.0, _score_mean_value)
    return n_relevant, minimum(query.size, query.top_k).astype(np.float64)


def _write_query_scores(
    group: I64,
    group_offsets: I32Array,
    top_k: I64,
    keys: U64Array,
    index_bits: U64,
    gains: F64Array,
    discounts: F64Array,
    ideal_dcg: F64Array,
    undefined_score: F64,
    weights: F64Array,
    terms: F64Array,
    compute_terms: Formula,
) -> None:
    offset, size = get_group_extent(group_offsets, group)
    query = RankedQuery(offset, size, top_k, keys, index_bits)
    numerator, denominator = compute_terms(query, gains, discounts, ideal_dcg[group])
    score = np.where(denominator > 0.0, numerator / denominator, undefined_score)
    terms[group] = weights[group] * score


@dataclass(frozen=True)
class RankingMetric(Metric):
    """A query with no relevant row scores 1, or 0 if the name ends in "-"."""

    compute_terms: Formula
    has_exponential_gain: bool = False  # if `ndcg_exp_gain` is set too

    def has_valid_suffix(self) -> bool:
        top_k = self.argument
        return top_k is None or (1 <= top_k <= MAX_TOP_K and top_k.is_integer())

    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        query_groups = inputs.device_labels.get_derived_state(QueryGroups)
        backend = query_groups.backend
        top_k = int(self.argument or MAX_TOP_K)
        ndcg_exp_gain = NdcgRanking.ndcg_exp_gain.get_value(inputs.objective.params)
        is_exponential = self.has_exponential_gain and ndcg_exp_gain
        _, gains, keys = query_groups.rank_rows(inputs.margins[0], is_exponential)
        terms = query_groups.allocate_vector(query_groups.n_groups)
        backend.launch_elementwise(
            bind_formula(_write_query_scores, compute_terms=self.compute_terms),
            query_groups.n_groups,
            query_groups.group_offsets,
            top_k,
            keys,
            query_groups.index_bits,
            gains,
            query_groups.discounts,
            query_groups.get_ideal_dcg(is_exponential, top_k),
            0.0 if self.has_minus_suffix else 1.0,
            query_groups.weights,
            terms,
            cost=query_groups.mean_group_size,
        )

        def finalize_score(host_buckets: np.ndarray) -> float:
            (total,) = round_exact_sums(query_groups.communicator.allreduce_sum(host_buckets))
            return total / query_groups.total_weight

        return PendingScore([launch_exact_sums(backend, [terms])], finalize_score)
