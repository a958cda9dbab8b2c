"""Order-preserving unsigned integer keys for feature values, and the split test on them.

Binning and prediction compare keys instead of floats, because GPUs would flush subnormal float32
values to zero and many compare float64 slowly. Key 0 is the missing value, like bin 0. The values
-0.0 and 0.0 have the same key.
"""

from typing import Any

import numpy as np

from gpuboost.codegen.tracer import F32, F64, U32, U64, Bool, Formula, formula


def _encode_key(value: Any, is_category: Bool) -> Any:
    float_info = np.finfo(value.dtype)
    signed_dtype = f"i{float_info.bits // 8}"
    unsigned_dtype = f"u{float_info.bits // 8}"
    sign_bit = 1 << (float_info.bits - 1)
    infinity_bits = sign_bit - (1 << float_info.nmant)

    bits = value.view(unsigned_dtype)
    magnitude_bits = bits & (sign_bit - 1)
    is_present = magnitude_bits <= infinity_bits
    category_value = np.where(is_category & is_present, value, 0.0)
    category_code = category_value.astype(signed_dtype).astype(unsigned_dtype)
    numeric_key = np.where(bits >= sign_bit, sign_bit - magnitude_bits, sign_bit + magnitude_bits)
    return np.where(is_present, np.where(is_category, category_code + 1, numeric_key), 0)


@formula
def encode_key32(value: F32, is_category: Bool) -> U32:
    """Return the key of a numeric value or of a category code. A code's key is ``code + 1``."""
    return _encode_key(value, is_category)


@formula
def encode_key64(value: F64, is_category: Bool) -> U64:
    """Like ``encode_key32``, for float64."""
    return _encode_key(value, is_category)


def decode_key64(key: int) -> float:
    """Return the float64 value that has this numeric ``key``."""
    magnitude = float(np.uint64(abs(key - 2**63)).view(np.float64))
    return magnitude if key >= 2**63 else -magnitude


def decode_keys(keys: np.ndarray) -> np.ndarray:
    """Return the float32 or float64 values that have these numeric ``keys``. No key may be 0."""
    sign_bit = keys.dtype.type(1 << (8 * keys.itemsize - 1))
    bits = np.where(keys >= sign_bit, keys - sign_bit, (sign_bit - keys) | sign_bit)
    return bits.view(f"f{keys.itemsize}")


def _is_routed_left(key: Any, low: Any, span: Any, missing_left: Bool) -> Bool:
    # If `low` is at least 1, the unsigned difference for the missing key wraps past any `span`.
    return (key - low < span) | ((key == 0) & missing_left)


@formula
def is_routed_left32(key: U32, low: U32, span: U32, missing_left: Bool) -> Bool:
    """Return whether a key or bin is in [low, low + span), or is missing with ``missing_left``."""
    return _is_routed_left(key, low, span, missing_left)


@formula
def is_routed_left64(key: U64, low: U64, span: U64, missing_left: Bool) -> Bool:
    """Like ``is_routed_left32``, for 64-bit keys."""
    return _is_routed_left(key, low, span, missing_left)


def get_key_formula(dtype: np.dtype) -> Formula:
    """Return the key encoder for values of ``dtype``: float32 or float64."""
    return encode_key32 if dtype.itemsize == 4 else encode_key64


def get_routing_formula(dtype: np.dtype) -> Formula:
    """Return the split test for keys of the same width as ``dtype``."""
    return is_routed_left32 if dtype.itemsize == 4 else is_routed_left64


def compute_threshold_keys(thresholds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the key of the lowest ``dtype`` value that is not below each float64 threshold."""
    with np.errstate(over="ignore"):
        rounded_thresholds = thresholds.astype(dtype)
    # Consecutive floats have consecutive keys, so adding 1 corrects a threshold rounded down.
    is_rounded_down = rounded_thresholds < thresholds
    return get_key_formula(dtype)(rounded_thresholds, np.False_) + is_rounded_down
