"""Counter-based random numbers, which do not depend on the thread, the rank or the call order."""

import numpy as np

from gpuboost.codegen.tracer import F64, I64, U64, Bool, formula, repeat_step
from gpuboost.formulas.math import log

_SHUFFLE_ROUNDS = 12
_UINT64_MASK = 2**64 - 1  # makes Python integers wrap like uint64


@formula
def hash_counter(counter: U64) -> U64:
    """Return SplitMix64's output for the state ``counter`` times its golden-ratio increment."""
    state = ((counter + 1) * 0x9E3779B97F4A7C15) & _UINT64_MASK
    state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
    state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _UINT64_MASK
    return state ^ (state >> 31)


def derive_seed(*components: int) -> np.uint64:
    """Hash a sequence of integers to a seed. Different sequences give independent seeds."""
    seed = 0
    for component in components:
        seed = hash_counter((seed + component) & _UINT64_MASK)
    return np.uint64(seed)


@formula
def derive_feature_seed(counter: U64) -> U64:
    """Return the seed of a tree's feature sample: ``derive_seed(hash_counter(counter), 1)``."""
    return hash_counter((hash_counter(hash_counter(counter)) + 1) & _UINT64_MASK)


def generate_permutation(seed: np.uint64, n_items: int) -> np.ndarray:
    """Return a random permutation of ``range(n_items)``."""
    return np.argsort(hash_counter(seed + np.arange(n_items, dtype=np.uint64)))


def scale_random_bits(random_bits: U64, limit: I64) -> I64:
    """Map ``random_bits`` to an integer in [0, limit). ``limit`` must be below 2**31."""
    return ((random_bits >> 32).astype(np.int64) * limit) >> 32


@formula
def is_row_sampled(row_index: I64, seed: U64, probability: F64) -> Bool:
    """Return the row's Bernoulli draw, which is true with this ``probability``."""
    threshold = (probability * 2.0**32).astype(np.int64)
    return (hash_counter(seed + row_index.astype(np.uint64)) >> 32).astype(np.int64) < threshold


def permute_index(index: I64, n_items: I64, seed: U64, is_enabled: Bool) -> I64:
    """Return the image of ``index`` under a random permutation of ``range(n_items)``.

    Unless ``is_enabled``, return ``index`` unchanged. This is the swap-or-not shuffle (Hoang,
    Morris and Rogaway, 2012), which needs no lookup table.
    """

    def apply_swap_round(round_index: I64, index: I64, seed: U64) -> tuple[I64]:
        random_bits = hash_counter(seed + round_index.astype(np.uint64))
        partner_index = scale_random_bits(random_bits, n_items) - index
        partner_index = np.where(partner_index < 0, partner_index + n_items, partner_index)
        max_index = np.where(partner_index > index, partner_index, index).astype(np.uint64)
        is_swapped = (hash_counter(random_bits + max_index) & 1) == 1
        return (np.where(is_swapped, partner_index, index),)

    n_rounds = np.where(is_enabled, _SHUFFLE_ROUNDS, 0)
    (permuted_index,) = repeat_step(n_rounds, apply_swap_round, (index,), seed)
    return permuted_index


@formula
def compute_weighted_key(seed: U64, item: I64, weight: F64) -> U64:
    """Return a key below 2**63 whose low 32 bits are ``item``.

    The n items with the lowest keys are a sample without replacement, in which each draw is
    proportional to ``weight`` (Efraimidis and Spirakis, 2006). ``weight`` must be in [1e-200, 1].
    """
    random_bits = hash_counter(seed + item.astype(np.uint64))
    uniform = ((random_bits >> 12).astype(np.float64) + 0.5) * 2.0**-52
    arrival_time = np.abs(log(uniform)) / weight
    return (arrival_time.view(np.uint64) >> 32 << 32) | item.astype(np.uint64)
