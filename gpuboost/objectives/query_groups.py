"""A dataset's queries in the backend's memory, for ranking objectives and metrics.

A *rank* is an index into the whole dataset after each query's rows are sorted by descending
score. A *position* is such an index within one query.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.codegen.tracer import I64, U64, F64Array, I32Array, U64Array
from gpuboost.data.reductions import compute_exact_sum
from gpuboost.formulas.math import compute_power_of_two, exp, log
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.scan_sort import RowGroups, get_index_in_group
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

LN_2 = 0.6931471805599453
MAX_TOP_K = 2**31 - 1
_MAX_EXPONENTIAL_RELEVANCE = 31


class RankedRows(NamedTuple):
    """The row, its gain and its ``sort_by_score`` key at each rank."""

    row_indices: Array
    gains: Array
    keys: Array


def _gather_ranked_rows(
    rank: I64,
    keys: U64Array,
    index_bits: U64,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    gains: F64Array,
    ranked_rows: I32Array,
    ranked_gains: F64Array,
) -> None:
    index_in_group = get_index_in_group(keys[rank], index_bits).astype(np.int32)
    row = group_offsets[row_group_ids[rank]] + index_in_group
    ranked_rows[rank] = row
    ranked_gains[rank] = gains[row]


def get_group_extent(group_offsets: I32Array, group: Any) -> tuple[I64, I64]:
    """A group's first rank and its size."""
    size = group_offsets[group + 1] - group_offsets[group]
    return group_offsets[group].astype(np.int64), size.astype(np.int64)


class QueryGroups(RowGroups):
    """A dataset without groups is one query."""

    def __init__(self, device_labels: DeviceLabels) -> None:
        backend = device_labels.backend
        label_info = device_labels.label_info
        communicator = self.communicator = label_info.communicator
        offsets = label_info.group_offsets
        if offsets is None:
            if communicator.world_size > 1:
                raise ValueError("Ranking on several workers needs qid")
            offsets = np.array([0, device_labels.n_rows])
        self.global_group_count = communicator.allreduce_sum(len(offsets) - 1)
        max_group_size = communicator.allreduce_max(int(np.diff(offsets).max(initial=1)))
        super().__init__(backend, offsets, self.global_group_count, max_group_size)

        global_group_indices = label_info.compute_global_indices(offsets[:-1])
        self.global_group_indices = backend.upload_array(global_group_indices.astype(np.uint64))
        self.mean_group_size = self.n_rows / max(self.n_groups, 1)
        self.labels = label_info.labels[0].astype(np.float64)
        self.host_weights = device_labels.host_weights[offsets[:-1]]
        self.total_weight = float(compute_exact_sum(self.host_weights, communicator))
        self.weights = backend.upload_array(self.host_weights)
        self._host_discounts = LN_2 / log(np.arange(max_group_size) + 2.0)
        self.discounts = backend.upload_array(self._host_discounts)
        self._cached_gains: dict[bool, Array] = {}
        self._cached_ideal_dcg: dict[tuple[bool, int], Array] = {}

    @cached_property
    def _descending_labels(self) -> np.ndarray:
        return np.unique(self.labels)[::-1]

    @cached_property
    def label_keys(self) -> np.ndarray:
        """Per row, its query in the high 32 bits and its index in ``_descending_labels`` below."""
        label_indices = np.searchsorted(-self._descending_labels, -self.labels)
        return self.host_row_group_ids.astype(np.int64) << 32 | label_indices

    @cached_property
    def sorted_label_keys(self) -> np.ndarray:
        """The ideal ranking. Sorting these keys is far faster than a ``lexsort`` of the rows."""
        return np.sort(self.label_keys)

    def _compute_gains(self, label_keys: np.ndarray, is_exponential: bool) -> np.ndarray:
        gains = self._descending_labels
        if is_exponential:
            if gains.max(initial=0) > _MAX_EXPONENTIAL_RELEVANCE:
                raise ValueError(
                    f"y has relevance above {_MAX_EXPONENTIAL_RELEVANCE}, "
                    "which needs ndcg_exp_gain=False"
                )
            exponents = np.floor(gains)
            gains = (
                compute_power_of_two(exponents, np.float64) * exp((gains - exponents) * LN_2) - 1.0
            )
        return gains[label_keys & 0xFFFFFFFF]

    def get_gains(self, is_exponential: bool) -> Array:
        """Per row, 2**label - 1 if ``is_exponential``, else the label."""
        if is_exponential not in self._cached_gains:
            gains = self._compute_gains(self.label_keys, is_exponential)
            self._cached_gains[is_exponential] = self.backend.upload_array(gains)
        return self._cached_gains[is_exponential]

    def get_ideal_dcg(self, is_exponential: bool, top_k: int) -> Array:
        """Per query, the maximum discounted cumulative gain of its first ``top_k`` positions."""
        if (is_exponential, top_k) not in self._cached_ideal_dcg:
            counts = np.minimum(self.group_sizes, top_k)
            ranks = concatenate_ranges(compute_segment_offsets(self.group_sizes)[:-1], counts)
            positions = concatenate_ranges(np.zeros_like(counts), counts)
            keys = self.sorted_label_keys[ranks]
            terms = self._compute_gains(keys, is_exponential) * self._host_discounts[positions]
            ideal_dcg = np.bincount(keys >> 32, terms).astype(np.float64)
            self._cached_ideal_dcg[is_exponential, top_k] = self.backend.upload_array(ideal_dcg)
        return self._cached_ideal_dcg[is_exponential, top_k]

    def allocate_vector(self, count: int) -> Array:
        return self.backend.empty((count,), np.float64)

    def rank_rows(self, scores: Array, is_exponential: bool) -> RankedRows:
        row_indices = self.backend.empty((self.n_rows,), np.int32)
        ranked_gains = self.allocate_vector(self.n_rows)
        gains = self.get_gains(is_exponential)
        keys = self.sort_by_score(scores)
        self.backend.launch_elementwise(
            _gather_ranked_rows,
            self.n_rows,
            keys,
            self.index_bits,
            self.row_group_ids,
            self.group_offsets,
            gains,
            row_indices,
            ranked_gains,
            cost=2,
        )
        return RankedRows(row_indices, ranked_gains, keys)
