"""Elementary functions built from correctly rounded operations, in float32 or float64.

The library implementations in NumPy, LLVM and CUDA differ in their last bits. These functions give
bitwise identical results on all three.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# ln 2 as a high and a low part, by item size in bytes. The high part has few enough bits that its
# product with an exponent is exact.
_LN2_PARTS = {
    4: (0.693359375, -2.1219444005469057e-4),
    8: (0.6931471803691238, 1.9082149292705877e-10),
}
_LOG2_E = 1.4426950408889634
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # the bit pattern of float64 sqrt(1/2)
HALF_LOG_TWO_PI = 0.9189385332046728
_STIRLING_COEFFICIENTS = (-1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
# The Chebyshev interpolant of (z + 4) * Mills ratio in (z - 4) / (z + 4), highest power first.
_MILLS_COEFFICIENTS = (
    1.5870480357276337e-08, 3.275692807049741e-08, -1.3681749338950457e-07,
    -3.7123715748905315e-07, 5.785472262536756e-07, 2.531386078086649e-06,
    -1.492706015399443e-06, -1.4814839784877637e-05, 1.7502263307257173e-06,
    8.808231050243576e-05, -4.7672745653957025e-06, -0.0005792653953829843,
    0.00033424116543716547, 0.004087855008125706, -0.00872229484217272,
    -0.01890045079948543, 0.1513917622850391, -0.4675409630008595,
    0.9704095548682439, -1.5237709108199562, 1.8932190633084829,
)  # fmt: skip


def maximum(x: Any, bound: Any) -> Any:
    """Return the larger argument, or ``bound`` if either is NaN."""
    return np.where(x > bound, x, bound)


def minimum(x: Any, bound: Any) -> Any:
    """Return the smaller argument, or ``bound`` if either is NaN."""
    return np.where(x < bound, x, bound)


def clamp(x: Any, low: Any, high: Any) -> Any:
    """Return ``x`` limited to [low, high]. NaN becomes ``low``."""
    return minimum(maximum(x, low), high)


def compute_power_of_two(exponent: Any, dtype: Any) -> Any:
    """Return ``2**exponent``, for an integer-valued ``exponent`` in ``dtype``'s normal range."""
    float_info = np.finfo(dtype)
    biased_exponent = exponent.astype(f"i{float_info.bits // 8}") + (float_info.maxexp - 1)
    return (biased_exponent << float_info.nmant).view(dtype)


def evaluate_polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Apply Horner's method. ``coefficients`` starts with the highest power."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def exp(x: Any) -> Any:
    """Return ``e**x`` to about 1 ULP. ``x`` is clamped so that the result is finite and normal."""
    if x.dtype == np.float32:
        max_abs_x = 80.0
        degree = 7
    else:
        max_abs_x = 700.0
        degree = 13
    ln2_high, ln2_low = _LN2_PARTS[x.dtype.itemsize]
    x = clamp(x, -max_abs_x, max_abs_x)
    exponent = np.rint(x * _LOG2_E)
    remainder = (x - exponent * ln2_high) - exponent * ln2_low
    taylor_coefficients = [1 / math.factorial(power) for power in range(degree, -1, -1)]
    return evaluate_polynomial(taylor_coefficients, remainder) * compute_power_of_two(
        exponent, x.dtype
    )


def log(x: Any) -> Any:
    """Return the natural logarithm of float64 ``x``, after clamping it to [1e-300, 1e300]."""
    bits = clamp(x, 1e-300, 1e300).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    significand = (bits - exponent * (1 << 52)).view(np.float64)  # from sqrt(1/2) to sqrt(2)
    ratio = (significand - 1.0) / (significand + 1.0)
    series = evaluate_polynomial([2 / power for power in range(21, 0, -2)], ratio * ratio)
    ln2_high, ln2_low = _LN2_PARTS[8]
    high_part = exponent.astype(np.float64) * ln2_high
    low_part = exponent.astype(np.float64) * ln2_low + ratio * series
    return high_part + low_part


def log1p(x: Any) -> Any:
    """Return ``log(1 + x)`` for float64 ``x``, without loss of precision near 0."""
    one_plus_x = 1.0 + x
    return np.where(one_plus_x == 1.0, x, log(one_plus_x) * (x / (one_plus_x - 1.0)))


def compute_log_factorial(x: Any) -> Any:
    """Return ``log(gamma(x + 1))`` for ``x >= 0``, to 1e-12.

    This is Stirling's series. For ``x < 10`` it is evaluated at ``x + 10``, and the logarithm of
    the 10 additional factors is subtracted.
    """
    is_small = x < 10.0
    product: Any = 1.0
    for offset in range(1, 11):
        product = product * np.where(is_small, x + float(offset), 1.0)
    x = np.where(is_small, x + 10.0, x)
    correction = evaluate_polynomial(_STIRLING_COEFFICIENTS, 1.0 / (x * x)) / x
    return (x + 0.5) * log(x) - x + HALF_LOG_TWO_PI + correction - log(product)


def compute_mills_ratio(z: Any) -> Any:
    """Return the standard normal survival function over the density, for ``z >= 0``, to 1e-13."""
    return evaluate_polynomial(_MILLS_COEFFICIENTS, (z - 4.0) / (z + 4.0)) / (z + 4.0)
