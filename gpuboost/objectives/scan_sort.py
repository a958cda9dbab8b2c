"""Exact sums, prefix sums and segmented sorting, with identical results on every backend."""

from functools import cached_property

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.codegen import structs
from gpuboost.codegen.tracer import F64, I64, U64, F64Array, I32Array, U64Array, repeat_step
from gpuboost.formulas.keys import encode_key64
from gpuboost.formulas.math import minimum

_SCAN_BLOCK_SIZE = 64
_MIN_SCORE_BITS = 28  # the sign, the exponent and 16 bits of the mantissa


def allocate_sum_buckets(backend: Backend, count: int = 1) -> Array:
    """``count`` zeroed exact sums, for ``accumulate_exact_sum`` and then ``round_exact_sums``."""
    return backend.zeros((count, structs.N_BUCKETS), np.int64)


def launch_exact_sums(backend: Backend, arrays: list[Array]) -> Array:
    """The buckets of an exact sum of each of the float64 ``arrays``."""
    buckets = allocate_sum_buckets(backend, len(arrays))
    for index, values in enumerate(arrays):
        backend.accumulate_exact_sum(values, buckets[index])
    return buckets


def _scan_blocks(block: I64, values: F64Array, count: I64, block_sums: F64Array) -> None:
    def add_value(index: I64, total: F64, offset: I64) -> tuple[F64]:
        total = total + values[offset + index]
        values[offset + index] = total
        return (total,)

    offset = block * _SCAN_BLOCK_SIZE
    size = minimum(count - offset, _SCAN_BLOCK_SIZE)
    (block_sums[block],) = repeat_step(size, add_value, (0.0,), offset)


def _add_preceding_blocks(index: I64, values: F64Array, block_sums: F64Array) -> None:
    target = index + _SCAN_BLOCK_SIZE
    values[target] = values[target] + block_sums[index // _SCAN_BLOCK_SIZE]


def compute_prefix_sums(backend: Backend, values: Array) -> None:
    """Replace float64 ``values`` by their inclusive prefix sums, added in a fixed tree order."""
    count = len(values)
    n_blocks = -(-count // _SCAN_BLOCK_SIZE)
    block_sums = backend.empty((n_blocks,), np.float64)
    backend.launch_elementwise(
        _scan_blocks, n_blocks, values, count, block_sums, cost=_SCAN_BLOCK_SIZE
    )
    if n_blocks > 1:
        compute_prefix_sums(backend, block_sums)
        backend.launch_elementwise(
            _add_preceding_blocks, count - _SCAN_BLOCK_SIZE, values, block_sums
        )


def compute_score_sort_key(score: F64, group_bits: U64, index_bits: U64) -> U64:
    """The leading bits of a descending key, between ``group_bits`` and ``index_bits`` zeros."""
    is_category = index_bits > 64  # a traced False
    return encode_key64(-score, is_category) >> group_bits >> index_bits << index_bits


def _write_sort_keys(
    row: I64,
    scores: F64Array,
    row_group_ids: I32Array,
    group_offsets: I32Array,
    group_bits: U64,
    index_bits: U64,
    keys: U64Array,
) -> None:
    group = row_group_ids[row]
    group_key = group.astype(np.uint64) << 1 << 63 - group_bits  # a shift by 64 is undefined
    score_key = compute_score_sort_key(scores[row], group_bits, index_bits)
    index_in_group = (row - group_offsets[group].astype(np.int64)).astype(np.uint64)
    keys[row] = group_key | score_key | index_in_group


def get_index_in_group(key: U64, index_bits: U64) -> I64:
    """The row's index within its group, from a key of ``RowGroups.sort_by_score``."""
    return (key - (key >> index_bits << index_bits)).astype(np.int64)


def count_keys_up_to(keys: U64Array, offset: I64, size: I64, limit: U64, index_bits: U64) -> I64:
    """How many of ``size`` sorted keys from ``offset`` are at most ``limit``, by binary search.

    ``size`` is from 1 to 2**index_bits.
    """
    n_bits = index_bits.astype(np.int64)

    def advance_search(
        iteration: I64, count: I64, offset: I64, size: I64, limit: U64
    ) -> tuple[I64]:
        candidate = minimum(count + ((1 << n_bits) >> iteration), size)
        return (np.where(keys[offset + candidate - 1] <= limit, candidate, count),)

    (count,) = repeat_step(n_bits + 1, advance_search, (size * 0,), offset, size, limit)
    return count


def find_tie_end(keys: U64Array, offset: I64, size: I64, position: I64, index_bits: U64) -> I64:
    """The position after the last of a group's ``sort_by_score`` keys that ties with ``position``.

    Scores tie if their keys have the same score bits.
    """
    last_tied_key = keys[offset + position] | ((1 << index_bits) - 1)
    return count_keys_up_to(keys, offset, size, last_tied_key, index_bits)


class RowGroups:
    """Groups of consecutive rows, in the backend's memory."""

    def __init__(
        self,
        backend: Backend,
        group_offsets: np.ndarray,
        global_group_count: int,
        max_group_size: int,
    ) -> None:
        """``group_offsets`` ends with the row count. The last two are over all workers."""
        self.backend = backend
        self.group_sizes = np.diff(group_offsets)
        self.n_groups = len(self.group_sizes)
        self.n_rows = int(group_offsets[-1])
        if self.n_groups == 1:
            self.row_group_ids = backend.zeros((self.n_rows,), np.int32)
        else:
            self.row_group_ids = backend.upload_array(self.host_row_group_ids)
        self.group_offsets = backend.upload_array(group_offsets.astype(np.int32))
        self.group_bits = (global_group_count - 1).bit_length()
        self.index_bits = (max_group_size - 1).bit_length()
        if 64 - self.group_bits - self.index_bits < _MIN_SCORE_BITS:
            raise ValueError(
                f"qid has {global_group_count} groups and one of {max_group_size} rows; "
                f"their product must be less than 2**{63 - _MIN_SCORE_BITS}"
            )

    @cached_property
    def host_row_group_ids(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_groups, dtype=np.int32), self.group_sizes)

    def sort_by_score(self, scores: Array) -> Array:
        """Keys sorted by group, then by descending score, then by row.

        A key holds the group, as many leading bits of the score as fit, and the index in the group.
        """
        keys = self.backend.empty((self.n_rows,), np.uint64)
        self.backend.launch_elementwise(
            _write_sort_keys,
            self.n_rows,
            scores,
            self.row_group_ids,
            self.group_offsets,
            self.group_bits,
            self.index_bits,
            keys,
        )
        self.backend.sort(keys, 1 << self.index_bits)
        return keys
