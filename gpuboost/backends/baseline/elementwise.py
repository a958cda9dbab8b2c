"""Run elementwise formulas, exact sums and binning."""

from typing import Any

import numpy as np

from gpuboost.backends.baseline.control_flow import (
    add_to_element,
    assign_variable,
    create_variable,
    iter_range,
)
from gpuboost.backends.baseline.kernel import Kernel, run_in_ranges
from gpuboost.backends.numpy.elementwise import cast_kernel_arguments
from gpuboost.backends.protocol import Backend
from gpuboost.codegen.tracer import Formula
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.strides import flatten_with_strides
from gpuboost.formulas.exact_sum import compute_sum_bucket
from gpuboost.formulas.keys import get_key_formula
from gpuboost.formulas.math import minimum

_BLOCK_ROWS = 256  # rows that stay in cache while each of their columns is binned


@Kernel
def _run_formula(begin: Any, end: Any, formula: Formula, *arguments: Any) -> None:
    for index in iter_range(begin, end):
        formula(index, *arguments)


def launch_elementwise(
    backend: Backend, formula: Formula, n_items: int, *arguments: Any, cost: float = 1
) -> None:
    typed_arguments = cast_kernel_arguments(formula, arguments)
    run_in_ranges(_run_formula, backend.n_threads, n_items, cost, formula, *typed_arguments)


@Kernel
def _accumulate_buckets(n_values: Any, values: Any, buckets: Any) -> None:
    for index in iter_range(n_values):
        bucket, addend = compute_sum_bucket(values[index])
        add_to_element(buckets, bucket, addend)


def accumulate_exact_sum(backend: Backend, values: np.ndarray, buckets: np.ndarray) -> None:
    _accumulate_buckets(len(values), values, buckets)


@Kernel
def _bin_rows(
    begin: Any,
    end: Any,
    values: Any,
    row_stride: Any,
    column_stride: Any,
    n_rows: Any,
    n_features: Any,
    features: Any,
    n_steps: Any,
    edge_keys: Any,
    keys: Any,
    bins: Any,
    columns: Any,
) -> None:
    """Run a binary search on a block of rows in lockstep, so that their loads overlap."""
    encode_key = get_key_formula(values.dtype)
    for block in iter_range((end - begin + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        start = begin + block * _BLOCK_ROWS
        n_block_rows = minimum(end - start, _BLOCK_ROWS)
        for feature in iter_range(n_features):
            bin_offset = features[feature]["bin_offset"].astype(np.int64)
            last_bin = features[feature]["n_bins"].astype(np.int64) - 1
            first_entry = feature * n_rows + start
            for i in iter_range(n_block_rows):
                value = values[(start + i) * row_stride + feature * column_stride]
                keys[i] = encode_key(value, create_variable(np.False_))
                bins[i] = 0
            step = create_variable(1 << n_steps[feature])
            for _ in iter_range(n_steps[feature]):
                assign_variable(step, step >> 1)
                for i in iter_range(n_block_rows):
                    bin_index = bins[i]
                    candidate = minimum(bin_index + step, last_bin)
                    is_reached = edge_keys[bin_offset + candidate] <= keys[i]
                    bins[i] = np.where(is_reached, candidate, bin_index)
            for i in iter_range(n_block_rows):
                columns[first_entry + i] = bins[i].astype(columns.dtype)


def bin_matrix(backend: Backend, matrix: np.ndarray, bin_edges: BinEdges) -> np.ndarray:
    n_rows, n_features = matrix.shape
    columns = np.empty((n_features, n_rows), bin_edges.dtype)
    edge_keys = bin_edges.compute_edge_keys(matrix.dtype)
    n_steps = np.frexp(bin_edges.bin_counts - 1)[1].astype(np.int64)  # the bit length
    layout = (*flatten_with_strides(matrix), n_rows, n_features, bin_edges.build_ordered_features())

    def bin_range(begin: int, end: int) -> None:
        keys = np.empty(_BLOCK_ROWS, edge_keys.dtype)
        bins = np.empty(_BLOCK_ROWS, np.int64)
        _bin_rows(begin, end, *layout, n_steps, edge_keys, keys, bins, columns)

    run_in_ranges(bin_range, backend.n_threads, n_rows, 10 * n_features)
    return columns
