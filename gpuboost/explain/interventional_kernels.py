"""The elementwise kernels of interventional SHAP. ``model.leaf_paths`` defines the terms.

Consider one leaf, an explained row that fails n conditions of its path, and a background row that
fails m. If both fail the same condition, no mixture of the two rows reaches the leaf. Otherwise the
background row is *compatible*, and each of its m failed features gains the leaf's value times
``(m - 1)! n! / (m + n)!``. The explained row's n failed features share a loss equally: the sum of
those gains or, if m is 0, the leaf's value.

An entry's *coefficient* is the weighted sum of these factors over the background rows. It depends
on an explained row only through the row's weights and its *pattern*, the conditions that it fails.
A *column* of coefficients belongs to a row or, if all rows have the same weights, to a pattern.

Sets of background rows are bitsets of 64-bit words. Failure flags and patterns are 16-bit *lanes*
of such words, so that one item processes ``LANE_COUNT`` rows, and row counts are multiples of that.
"""

from functools import reduce
from typing import Any

import numpy as np

from gpuboost.codegen.tracer import (
    F64,
    I64,
    U64,
    Bool,
    F64Array,
    I32Array,
    I64Array,
    U8Array,
    U64Array,
    repeat_step,
)
from gpuboost.formulas.keys import is_routed_left64

WORD_BITS = 64
LANE_COUNT = 4
_LANE_BITS = WORD_BITS // LANE_COUNT
_LANE_MASK = 2**_LANE_BITS - 1
_LANE_ONES = (2**WORD_BITS - 1) // _LANE_MASK  # the lowest bit of each lane
_ALL_BITS = np.uint64(2**64 - 1)


def _count_bits(word: U64) -> I64:
    """Return the number of set bits. Compilers reduce this sequence to one instruction."""
    word = word - ((word >> 1) & 0x5555555555555555)
    word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((word * 0x0101010101010101) >> 56).astype(np.int64)


def _remove_lowest_bit(word: U64) -> tuple[U64, I64]:
    """Return nonzero ``word`` without its lowest set bit, and the index of that bit."""
    return word & (word - 1), _count_bits((word ^ _ALL_BITS) & (word - 1))


def _pack_lanes(flags: list[Bool]) -> U64:
    words = [flag.astype(np.uint64) << (_LANE_BITS * lane) for lane, flag in enumerate(flags)]
    return reduce(np.bitwise_or, words)


def evaluate_conditions(
    index: I64,
    keys: U64Array,
    n_lane_words: I64,
    condition_features: I32Array,
    edge_offsets: I64Array,
    lows: U64Array,
    spans: U64Array,
    missing_left: I32Array,
    first_bits: I32Array,
    is_left_edge: U8Array,
    category_bits: U8Array,
    is_failed: U64Array,
) -> None:
    """Write ``is_failed`` (n_conditions, n_lane_words) for ``keys`` (n_used_features, n_rows).

    The arrays from ``lows`` to ``first_bits`` are the fields of each edge's packed split.
    """

    def is_in_range(edge: I64, key: U64) -> Bool:
        return is_routed_left64(key, lows[edge], spans[edge], missing_left[edge] != 0)

    def is_in_bitset(edge: I64, key: U64) -> Bool:
        uses_bitset = is_in_range(edge, key) & (key != 0)
        bit_offset = np.where(uses_bitset, (key - lows[edge]).astype(np.int64), 0)
        bit_index = first_bits[edge].astype(np.int64) + bit_offset
        bit = (category_bits[bit_index >> 3].astype(np.int64) >> (bit_index & 7)) & 1
        return (bit != 0) | (key == 0)

    def apply_bitset(step: I64, is_left: U64, edge: I64, *row_keys: U64) -> tuple[U64]:
        return (is_left & _pack_lanes([is_in_bitset(edge, key) for key in row_keys]),)

    def test_edge(step: I64, has_failed: U64, first_edge: I64, *row_keys: U64) -> tuple[U64]:
        edge = first_edge + step
        is_left = _pack_lanes([is_in_range(edge, key) for key in row_keys])
        n_bitsets = (first_bits[edge] >= 0).astype(np.int64)
        (is_left,) = repeat_step(n_bitsets, apply_bitset, (is_left,), edge, *row_keys)
        return (has_failed | (is_left ^ (is_left_edge[edge].astype(np.uint64) * _LANE_ONES)),)

    condition = index // n_lane_words
    feature = condition_features[condition].astype(np.int64)
    first_key = (feature * n_lane_words + index % n_lane_words) * LANE_COUNT
    row_keys = [keys[first_key + lane] for lane in range(LANE_COUNT)]
    first_edge = edge_offsets[condition]
    n_edges = edge_offsets[condition + 1] - first_edge
    (is_failed[index],) = repeat_step(n_edges, test_edge, (np.uint64(0),), first_edge, *row_keys)


def write_patterns(
    index: I64,
    is_failed: U64Array,
    n_lane_words: I64,
    entry_conditions: I64Array,
    path_length: I64,
    patterns: U64Array,
) -> None:
    """Write ``patterns`` (n_leaves, n_lane_words). Bit j is set if a row fails a path's entry j."""

    def add_bit(step: I64, pattern: U64, first_entry: I64, word: I64) -> tuple[U64]:
        flags = is_failed[entry_conditions[first_entry + step] * n_lane_words + word]
        return (pattern | (flags << step.astype(np.uint64)),)

    first_entry = index // n_lane_words * path_length
    word = index % n_lane_words
    (patterns[index],) = repeat_step(path_length, add_bit, (np.uint64(0),), first_entry, word)


def write_coefficients(
    index: I64,
    is_failed: U64Array,
    entry_flag_indices: I64Array,
    n_columns: I64,
    n_leaves: I64,
    path_length: I64,
    entry_failed_words: U64Array,
    reaching_words: U64Array,
    failure_counts: I32Array,
    n_background_rows: I64,
    weights: F64Array,
    weight_stride: I64,
    gain_factors: F64Array,
    coefficients: F64Array,
) -> None:
    """Write ``coefficients`` (n_weight_sets, n_leaves, path_length, n_columns), a path per item.

    A column fails an entry if its lane of ``is_failed[entry_flag_indices[entry]]`` is set. The
    background is:

    - ``entry_failed_words`` (n_entries, n_words): the rows that fail each entry.
    - ``reaching_words`` (n_leaves, n_words): the rows that fail no entry of a leaf.
    - ``failure_counts`` (n_leaves, n_background_rows): m of each row.
    - ``weights`` (n_weight_sets, n_columns, n_background_rows), or one vector for all items if
      ``weight_stride`` is 0.

    ``gain_factors`` is indexed by (n, m), each from 0 to ``path_length``.
    """
    n_lane_words = n_columns // LANE_COUNT
    n_words = (n_background_rows + WORD_BITS - 1) // WORD_BITS

    def is_entry_failed(entry: I64, column: I64) -> Bool:
        word = is_failed[entry_flag_indices[entry] * n_lane_words + column // LANE_COUNT]
        return (word >> (column % LANE_COUNT * _LANE_BITS).astype(np.uint64)) & 1 != 0

    def count_failure(
        step: I64, count: I64, first_entry: I64, column: I64, first_result: I64
    ) -> tuple[I64]:
        coefficients[first_result + step * n_columns] = 0.0
        return (count + is_entry_failed(first_entry + step, column).astype(np.int64),)

    def exclude_rows(
        step: I64, excluded: U64, first_entry: I64, column: I64, word: I64
    ) -> tuple[U64]:
        entry = first_entry + step
        failed_rows = entry_failed_words[entry * n_words + word]
        return (excluded | np.where(is_entry_failed(entry, column), failed_rows, 0),)

    def add_row_weight(step: I64, total: F64, rows: U64, first_weight: I64) -> tuple[F64, U64]:
        rows, bit = _remove_lowest_bit(rows)
        return total + weights[first_weight + bit], rows

    def add_row_gain(
        step: I64, total: F64, rows: U64, first_weight: I64, first_count: I64, first_factor: I64
    ) -> tuple[F64, U64]:
        rows, bit = _remove_lowest_bit(rows)
        factor = gain_factors[first_factor + failure_counts[first_count + bit].astype(np.int64)]
        return total + weights[first_weight + bit] * factor, rows

    def add_entry_gain(
        step: I64, loss: F64, compatible: U64, first_word: I64, first_result: I64, *offsets: I64
    ) -> tuple[F64]:
        rows = compatible & entry_failed_words[first_word + step * n_words]
        gain, _ = repeat_step(_count_bits(rows), add_row_gain, (0.0, rows), *offsets)
        result_index = first_result + step * n_columns
        coefficients[result_index] = coefficients[result_index] + gain
        return (loss + gain,)

    def add_word(
        word: I64,
        loss: F64,
        leaf: I64,
        column: I64,
        first_result: I64,
        first_weight: I64,
        first_factor: I64,
    ) -> tuple[F64]:
        first_entry = leaf * path_length
        first_weight = first_weight + word * WORD_BITS
        first_count = leaf * n_background_rows + word * WORD_BITS
        reaching = reaching_words[leaf * n_words + word]
        loss, _ = repeat_step(_count_bits(reaching), add_row_weight, (loss, reaching), first_weight)
        (excluded,) = repeat_step(path_length, exclude_rows, (reaching,), first_entry, column, word)
        n_word_rows = n_background_rows - word * WORD_BITS
        has_gains = _count_bits(excluded) < np.where(
            n_word_rows < WORD_BITS, n_word_rows, WORD_BITS
        )
        return repeat_step(
            np.where(has_gains, path_length, 0),
            add_entry_gain,
            (loss,),
            excluded ^ _ALL_BITS,
            first_entry * n_words + word,
            first_result,
            first_weight,
            first_count,
            first_factor,
        )

    def write_loss(step: I64, first_entry: I64, column: I64, first_result: I64, loss: F64) -> tuple:
        result_index = first_result + step * n_columns
        is_loss = is_entry_failed(first_entry + step, column)
        coefficients[result_index] = np.where(is_loss, -loss, coefficients[result_index])
        return ()

    column = index % n_columns
    path_index = index // n_columns
    leaf = path_index % n_leaves
    first_entry = leaf * path_length
    first_result = path_index * path_length * n_columns + column
    first_weight = (path_index // n_leaves * n_columns + column) * weight_stride
    (n_failed,) = repeat_step(path_length, count_failure, (0,), first_entry, column, first_result)
    first_factor = n_failed * (path_length + 1)
    (loss,) = repeat_step(
        n_words, add_word, (0.0,), leaf, column, first_result, first_weight, first_factor
    )
    feature_loss = loss / np.where(n_failed > 0, n_failed, 1).astype(np.float64)
    n_loss_steps = np.where(loss != 0, path_length, 0)
    repeat_step(n_loss_steps, write_loss, (), first_entry, column, first_result, feature_loss)


def add_contributions(
    index: I64,
    features: I32Array,
    n_features: I64,
    n_lane_words: I64,
    term_offsets: I64Array,
    term_entries: I64Array,
    term_leaves: I64Array,
    columns: U64Array,
    column_stride: I64,
    coefficients: F64Array,
    n_columns: I64,
    coefficient_stride: I64,
    leaf_values: F64Array,
    value_stride: I64,
    n_used_features: I64,
    sums: F64Array,
) -> None:
    """Add coefficients times leaf values to ``sums`` (n_targets, n_used_features, n_rows).

    An item is a target, one of ``features`` and a word of rows. The *terms* of a feature are its
    entries, in leaf order. ``columns`` (n_leaves, n_lane_words) has each row's column of
    coefficients. ``column_stride`` is between leaves, and the other two strides are between
    targets. A stride is 0 if they all share the array.
    """

    def add_term(step: I64, *arguments: Any) -> tuple[F64, ...]:
        *totals, first_term, word, first_coefficient, first_value = arguments
        leaf = term_leaves[first_term + step]
        row_columns = columns[leaf * column_stride + word].astype(np.int64)
        offset = first_coefficient + term_entries[first_term + step] * n_columns
        value = leaf_values[first_value + leaf]
        return tuple(
            total + value * coefficients[offset + (row_columns >> (_LANE_BITS * lane) & _LANE_MASK)]
            for lane, total in enumerate(totals)
        )

    word = index % n_lane_words
    feature_index = index // n_lane_words % n_features
    target = index // n_lane_words // n_features
    used_feature = features[feature_index].astype(np.int64)
    first_sum = ((target * n_used_features + used_feature) * n_lane_words + word) * LANE_COUNT
    first_term = term_offsets[feature_index]
    totals = repeat_step(
        term_offsets[feature_index + 1] - first_term,
        add_term,
        tuple(sums[first_sum + lane] for lane in range(LANE_COUNT)),
        first_term,
        word,
        target * coefficient_stride,
        target * value_stride,
    )
    for lane, total in enumerate(totals):
        sums[first_sum + lane] = total
