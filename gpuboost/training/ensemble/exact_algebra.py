"""Linear algebra that gives the same bits on every machine and for any number of ranks.

A matrix holds integers, and a vector is rounded to integers before it is multiplied. Every partial
sum is then an integer below 2**53, so neither the order of additions nor a fused multiply-add can
change it. Other sums are sequential, which ``ndarray.sum`` does not guarantee.
"""

from typing import Any

import numpy as np

from gpuboost.collective.communicator import LOCAL_COMMUNICATOR, Communicator

_MIN_EXPONENT = -900  # keeps a unit and its inverse in the normal range


def sum_rows(values: np.ndarray) -> np.ndarray:
    """Sum over the first axis, in order."""
    return np.cumsum(values, axis=0)[-1] if len(values) else np.zeros(values.shape[1:])


def round_to_integers(
    values: np.ndarray, n_bits: int, communicator: Communicator = LOCAL_COMMUNICATOR
) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 integers of at most ``2**n_bits``, and the unit of each column."""
    max_values = communicator.allreduce(np.abs(values).max(axis=0, initial=0), np.maximum)
    units = np.ldexp(1.0, np.maximum(np.frexp(max_values)[1], _MIN_EXPONENT) - n_bits)
    return np.rint(values / units), units


def multiply_exactly(
    matrix: Any, values: np.ndarray, n_bits: int, communicator: Communicator = LOCAL_COMMUNICATOR
) -> np.ndarray:
    """Return ``matrix @ values``, summed over all ranks, with ``values`` rounded to ``n_bits``.

    ``matrix`` is a SciPy sparse array of integers, whose absolute row sums over all ranks are at
    most ``2**(53 - n_bits)``.
    """
    integers, units = round_to_integers(values, n_bits, communicator)
    return communicator.allreduce_sum(matrix @ integers) * units
