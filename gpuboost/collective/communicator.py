"""The interface for collective operations, and its single-process implementation."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_KEY_BITS = 64
_RADIX_BITS = 4  # key bits that `compute_order_statistics` determines per allreduce


class CollectiveAborted(Exception):
    """A collective operation cannot complete: another rank failed, or the fit was canceled."""


class Communicator:
    """The group of ranks over which the rows of a table are partitioned.

    All methods are collective operations. Every rank must call them in the same order. This base
    class has a single rank; a subclass overrides ``allreduce`` and ``allreduce_sum_in_place``.
    """

    rank = 0
    world_size = 1

    def allreduce(self, value: Any, reduce_function: Callable[[Any, Any], Any]) -> Any:
        """Reduce ``value`` over all ranks with a commutative, associative ``reduce_function``."""
        return value

    def allreduce_sum_in_place(self, backend: Any, sums: Any) -> None:
        """Sum ``sums``, an array of 64-bit integers in the memory of ``backend``, in place."""

    def allreduce_sum(self, value: Any) -> Any:
        """Sum an integer, a ``Fraction`` or an integer array. Float addition is not associative."""
        return self.allreduce(value, operator.add)

    def allreduce_max(self, value: Any) -> Any:
        return self.allreduce(value, max)

    def allreduce_any(self, flag: Any) -> bool:
        return self.allreduce(bool(flag), operator.or_)

    def allgather(self, value: Any) -> list[Any]:
        """Return the ``value`` of every rank, in rank order."""
        values_by_rank = self.allreduce({self.rank: value}, operator.or_)
        return [values_by_rank[rank] for rank in range(self.world_size)]

    def compute_order_statistics(
        self, keys: np.ndarray, weights: np.ndarray | None, targets: np.ndarray
    ) -> np.ndarray:
        """Return, for each target, the smallest key whose cumulative weight reaches the target.

        ``keys`` holds this rank's uint64 keys, and ``weights`` their integer weights (None means
        1 for every key). Cumulative weights are over all ranks. This is a radix selection, so the
        ranks exchange only counts, never keys.
        """
        cumulative_weights = None
        if weights is None:
            sorted_keys = np.sort(keys)
        else:
            order = np.argsort(keys)
            sorted_keys = keys[order]
            cumulative_weights = np.append(0, np.cumsum(weights[order]))

        digits = np.arange(1 << _RADIX_BITS, dtype=np.uint64)
        prefixes = np.zeros(len(targets), np.uint64)
        for shift in reversed(range(0, _KEY_BITS, _RADIX_BITS)):
            candidates = prefixes[:, None] + (digits << np.uint64(shift))
            weight_below = np.searchsorted(sorted_keys, candidates)
            if cumulative_weights is not None:
                weight_below = cumulative_weights[weight_below]
            is_below_target = self.allreduce_sum(weight_below) < targets[:, None]
            selected_digits = is_below_target.sum(axis=1) - 1
            prefixes = candidates[np.arange(len(targets)), selected_digits]
        return prefixes


LOCAL_COMMUNICATOR = Communicator()
