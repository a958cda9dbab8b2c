"""General-purpose kernels: elementwise formulas and exact summation."""

from typing import Any

import numpy as np

from gpuboost.codegen.tracer import Formula, get_formula_arguments
from gpuboost.formulas.exact_sum import compute_sum_bucket

_ITEMS_PER_BLOCK = 1 << 15  # keeps a formula's temporary arrays in the CPU cache


def cast_kernel_arguments(formula: Formula, arguments: tuple) -> tuple:
    """Flatten array ``arguments``, and convert scalars to the types that ``formula`` declares."""
    declarations = get_formula_arguments(formula)[1:]  # the first parameter is the item index
    return tuple(
        value.reshape(-1) if declaration.is_array else declaration.dtype.type(value)
        for value, declaration in zip(arguments, declarations, strict=True)
    )


def launch_elementwise(formula: Formula, n_items: int, *arguments: Any, cost: float = 1) -> None:
    """Call ``formula`` with arrays of item indices, where other backends pass a single index."""
    typed_arguments = cast_kernel_arguments(formula, arguments)
    for start in range(0, n_items, _ITEMS_PER_BLOCK):
        end = min(start + _ITEMS_PER_BLOCK, n_items)
        formula(np.arange(start, end, dtype=np.int64), *typed_arguments)


def accumulate_exact_sum(values: np.ndarray, buckets: np.ndarray) -> None:
    """Add float64 ``values`` to the integer ``buckets`` of ``formulas.exact_sum``."""
    bucket_indices, increments = compute_sum_bucket(values)
    np.add.at(buckets, bucket_indices, increments)
