"""Floating-point summation whose result does not depend on the order of the terms.

Each value is rounded to 24 significant bits and added, as an integer, to the bucket of its
exponent. A bucket covers 8 consecutive float64 exponents.
"""

import math

import numpy as np

from gpuboost.codegen.structs import N_BUCKETS
from gpuboost.codegen.tracer import F64, I64, formula

# The value of the integer 1 in each bucket.
_BUCKET_UNITS = np.array([math.ldexp(1, 8 * index - 1023 - 23) for index in range(N_BUCKETS)])


@formula
def compute_sum_bucket(value: F64) -> tuple[I64, I64]:
    """Return the bucket index of ``value``, and the integer (at most 2**31 in magnitude) to add.

    The last bucket counts the values that are not finite, or are at least 2**1017 in magnitude.
    """
    bits = value.view(np.int64)
    exponent = (bits >> 52) & 0x7FF
    significand = (bits & ((1 << 52) - 1)) + (1 << 52)
    rounded_significand = (significand + (1 << 28)) >> 29
    magnitude = rounded_significand << (exponent & 7)
    increment = np.where(exponent == 0, 0, np.where(bits < 0, -magnitude, magnitude))
    return exponent >> 3, np.where(exponent >> 3 == N_BUCKETS - 1, 1, increment)


def round_exact_sums(buckets: np.ndarray) -> list[float]:
    """Return the sum that each row of ``buckets`` (n_sums, N_BUCKETS) represents.

    A sum is infinity if its last bucket is not 0.
    """
    terms = (buckets * _BUCKET_UNITS).tolist()
    return [math.inf if row[-1] else math.fsum(row) for row in terms]
