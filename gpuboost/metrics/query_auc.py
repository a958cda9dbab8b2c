"""Areas under the ROC and precision-recall curves within each query, averaged over queries."""

from typing import Any

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.codegen.tracer import (
    F64,
    I64,
    U64,
    F64Array,
    I32Array,
    U64Array,
    repeat_step,
)
from gpuboost.data.reductions import compute_exact_sum
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.formulas.math import maximum, minimum
from gpuboost.metrics.base import PendingScore
from gpuboost.metrics.curve_segments import compute_pr_segment_area
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.query_groups import QueryGroups, get_group_extent
from gpuboost.objectives.scan_sort import (
    count_keys_up_to,
    find_tie_end,
    get_index_in_group,
    launch_exact_sums,
)


def _write_score_ranks(
    rank: I64,
    keys: U64Array,
    index_bits: U64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    score_ranks: I32Array,
) -> None:
    """Per row, how many rows of its query have at least its score."""
    offset, size = get_group_extent(group_offsets, row_group_ids[rank])
    row = offset + get_index_in_group(keys[rank], index_bits)
    score_ranks[row] = find_tie_end(keys, offset, size, rank - offset, index_bits).astype(np.int32)


def _write_bucket_keys(
    row: I64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    label_ranks: I32Array,
    score_ranks: I32Array,
    level: I64,
    keys: U64Array,
) -> None:
    """The high half of a key is the query's offset plus the label's bucket at ``level``."""
    offset, _ = get_group_extent(group_offsets, row_group_ids[row])
    bucket = offset + (label_ranks[row].astype(np.int64) >> level)
    keys[row] = bucket.astype(np.uint64) << 32 | score_ranks[row].astype(np.uint64)


def _count_concordant_pairs(
    index: I64,
    keys: U64Array,
    index_bits: U64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    pair_counts: F64Array,
) -> None:
    """A row of an even bucket counts the lower scores in the next bucket. A tie counts half."""
    offset, size = get_group_extent(group_offsets, row_group_ids[index])
    is_even_bucket = ((keys[index] >> 32).astype(np.int64) - offset) & 1 == 0
    tied_key = keys[index] + (1 << 32)
    tie_start = count_keys_up_to(keys, offset, size, tied_key - 1, index_bits)
    tie_end = count_keys_up_to(keys, offset, size, tied_key, index_bits)
    bucket_end = count_keys_up_to(keys, offset, size, tied_key | 0xFFFFFFFF, index_bits)
    count = 0.5 * (2 * bucket_end - tie_end - tie_start).astype(np.float64)
    pair_counts[index] = pair_counts[index] + np.where(is_even_bucket, count, 0.0)


def _write_query_roc_areas(
    group: I64,
    group_offsets: I32Array,
    pair_counts: F64Array,
    n_pairs: F64Array,
    weights: F64Array,
    terms: F64Array,
) -> None:
    def add_count(index: I64, total: F64, offset: I64) -> tuple[F64]:
        return (total + pair_counts[offset + index],)

    offset, size = get_group_extent(group_offsets, group)
    (n_concordant,) = repeat_step(size, add_count, (0.0,), offset)
    terms[group] = weights[group] * n_concordant / maximum(n_pairs[group], 1.0)


class LabelPairs:
    """The pairs of rows with unequal labels in each query, for the area under the ROC curve.

    That area is the fraction of such pairs whose scores are in the same order. A query's distinct
    labels are ranked from the highest, and a pair is counted at the level of the highest bit in
    which its two ranks differ. Each level is one sort, so the time is not quadratic in the rows.
    """

    def __init__(self, device_labels: DeviceLabels) -> None:
        query_groups = self._query_groups = device_labels.get_derived_state(QueryGroups)
        distinct_keys, key_indices, label_counts = np.unique(
            query_groups.label_keys, return_inverse=True, return_counts=True
        )
        first_key_indices = np.searchsorted(distinct_keys >> 32, np.arange(query_groups.n_groups))
        label_ranks = key_indices - first_key_indices[query_groups.host_row_group_ids]
        self._n_levels = int(label_ranks.max(initial=0)).bit_length()
        self._label_ranks = query_groups.backend.upload_array(label_ranks.astype(np.int32))

        n_equal_pairs = np.add.reduceat(label_counts**2, first_key_indices)
        n_pairs = (query_groups.group_sizes.astype(np.int64) ** 2 - n_equal_pairs) // 2
        weights = np.where(n_pairs > 0, query_groups.host_weights, 0.0)
        self._total_weight = float(compute_exact_sum(weights, query_groups.communicator))
        self._n_pairs = query_groups.backend.upload_array(n_pairs.astype(np.float64))

    def launch_roc_auc(self, scores: Array) -> PendingScore:
        query_groups = self._query_groups
        backend = query_groups.backend
        n_rows = query_groups.n_rows
        index_bits = query_groups.index_bits
        group_ids = query_groups.row_group_ids
        offsets = query_groups.group_offsets
        keys = query_groups.sort_by_score(scores)
        score_ranks = backend.empty((n_rows,), np.int32)
        backend.launch_elementwise(
            _write_score_ranks, n_rows, keys, index_bits, group_ids, offsets, score_ranks, cost=10
        )
        counts = backend.zeros((n_rows,), np.float64)
        for level in range(self._n_levels):
            backend.launch_elementwise(
                _write_bucket_keys,
                n_rows,
                group_ids,
                offsets,
                self._label_ranks,
                score_ranks,
                level,
                keys,
            )
            backend.sort(keys, 1 << index_bits)
            backend.launch_elementwise(
                _count_concordant_pairs,
                n_rows,
                keys,
                index_bits,
                group_ids,
                offsets,
                counts,
                cost=30,
            )
        terms = query_groups.allocate_vector(query_groups.n_groups)
        backend.launch_elementwise(
            _write_query_roc_areas,
            query_groups.n_groups,
            offsets,
            counts,
            self._n_pairs,
            query_groups.weights,
            terms,
            cost=query_groups.mean_group_size,
        )

        def finalize_score(host_buckets: np.ndarray) -> float:
            (total,) = round_exact_sums(query_groups.communicator.allreduce_sum(host_buckets))
            return total / (self._total_weight or np.nan)

        return PendingScore([launch_exact_sums(backend, [terms])], finalize_score)


def _write_query_pr_areas(
    group: I64,
    group_offsets: I32Array,
    keys: U64Array,
    index_bits: U64,
    gains: F64Array,
    weights: F64Array,
    terms: F64Array,
    defined_weights: F64Array,
) -> None:
    def add_row(position: I64, area: F64, tp: F64, *state: Any) -> tuple[F64, F64, F64, F64]:
        """A segment ends at the last of a run of tied scores."""
        previous_tp, previous_count, offset, size = state
        tp = tp + (gains[offset + position] > 0.0).astype(np.float64)
        count = (position + 1).astype(np.float64)
        score_key = keys[offset + position] >> index_bits
        next_score_key = keys[offset + minimum(position + 1, size - 1)] >> index_bits
        is_segment_end = (position + 1 == size) | (next_score_key != score_key)
        previous_fp = previous_count - previous_tp
        segment_area = compute_pr_segment_area(previous_tp, previous_fp, tp, count - tp)
        return (
            area + np.where(is_segment_end, segment_area, 0.0),
            tp,
            np.where(is_segment_end, tp, previous_tp),
            np.where(is_segment_end, count, previous_count),
        )

    offset, size = get_group_extent(group_offsets, group)
    area, tp, _, _ = repeat_step(size, add_row, (0.0, 0.0, 0.0, 0.0), offset, size)
    weight = np.where((tp > 0.0) & (tp < size.astype(np.float64)), weights[group], 0.0)
    defined_weights[group] = weight
    terms[group] = weight * area / maximum(tp, 1.0)


def launch_query_roc_auc(device_labels: DeviceLabels, scores: Array) -> PendingScore:
    """The weighted mean over the queries that have unequal labels."""
    return device_labels.get_derived_state(LabelPairs).launch_roc_auc(scores)


def launch_query_pr_auc(device_labels: DeviceLabels, scores: Array) -> PendingScore:
    """The weighted mean over the queries that have both relevant and irrelevant rows."""
    query_groups = device_labels.get_derived_state(QueryGroups)
    _, gains, keys = query_groups.rank_rows(scores, is_exponential=False)
    terms = query_groups.allocate_vector(query_groups.n_groups)
    defined_weights = query_groups.allocate_vector(query_groups.n_groups)
    query_groups.backend.launch_elementwise(
        _write_query_pr_areas,
        query_groups.n_groups,
        query_groups.group_offsets,
        keys,
        query_groups.index_bits,
        gains,
        query_groups.weights,
        terms,
        defined_weights,
        cost=10 * query_groups.mean_group_size,
    )

    def finalize_score(host_buckets: np.ndarray) -> float:
        total, weight = round_exact_sums(query_groups.communicator.allreduce_sum(host_buckets))
        return total / (weight or np.nan)

    buckets = launch_exact_sums(query_groups.backend, [terms, defined_weights])
    return PendingScore([buckets], finalize_score)
