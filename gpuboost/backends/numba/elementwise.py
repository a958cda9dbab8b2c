"""Run elementwise formulas and exact sums on threads."""

from typing import Any

import numpy as np
from numpy import uint64

from gpuboost.backends.numba.runtime.jit import jit_formula, split_range, unbound_placeholder
from gpuboost.backends.numba.runtime.thread_pool import ParallelExecutor, jit_parallel
from gpuboost.backends.numpy.elementwise import cast_kernel_arguments
from gpuboost.codegen.structs import N_BUCKETS
from gpuboost.codegen.tracer import Formula
from gpuboost.formulas import exact_sum

# Consecutive values add to different accumulators, so that an add does not wait for the last one.
_N_ACCUMULATORS = 4

kernel = unbound_placeholder
compute_sum_bucket = jit_formula(exact_sum.compute_sum_bucket)


def _run_kernel(thread_index: int, n_threads: int, n_items: int, arguments: tuple) -> None:
    begin, end = split_range(n_items, thread_index, n_threads)
    for index in range(begin, end):
        kernel(index, *arguments)


def launch_elementwise(
    executor: ParallelExecutor, formula: Formula, n_items: int, *arguments: Any, cost: float = 1
) -> None:
    typed_arguments = cast_kernel_arguments(formula, arguments)
    loop = jit_parallel(_run_kernel, kernel=formula)
    executor.run_parallel(loop, n_items * cost, n_items, typed_arguments)


@jit_parallel
def _accumulate_buckets(
    thread_index: int, n_threads: int, values: np.ndarray, partial_sums: np.ndarray
) -> None:
    begin, end = split_range(len(values), thread_index, n_threads)
    for index in range(uint64(begin), uint64(end)):
        bucket, addend = compute_sum_bucket(values[index])
        partial_sums[thread_index, index % uint64(_N_ACCUMULATORS), uint64(bucket)] += addend


def accumulate_exact_sum(
    executor: ParallelExecutor, values: np.ndarray, buckets: np.ndarray
) -> None:
    n_threads = executor.choose_thread_count(len(values))
    partial_sums = np.zeros((n_threads, _N_ACCUMULATORS, N_BUCKETS), np.int64)
    executor.run_on_threads(_accumulate_buckets, n_threads, values, partial_sums)
    buckets += partial_sums.sum(axis=(0, 1))
