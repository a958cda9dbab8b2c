"""A packed forest in device memory, in the format that the prediction kernels traverse.

Trees are ordered by output and divided into groups of ``TREES_PER_GROUP``, which a thread traverses
together. An output's last group is padded with a leaf of -0.0, which changes no sum. Trees with
vector leaves are grouped as if they had one output.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import CudaProgram, get_program
from gpuboost.formulas.keys import get_routing_formula
from gpuboost.model.packed_forest import PackedForest, get_packed_node_dtype
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges

TREES_PER_GROUP = 4  # a power of two
# A narrow node is one 64-bit word instead of two. It needs 32-bit keys, and these limits.
MAX_NARROW_FEATURES = 1 << 14
MAX_NARROW_CHILD_OFFSET = (1 << 16) - 1

# `output_begin` and `output_end` delimit the groups of the same output.
TREE_GROUP = np.dtype([(name, "i4") for name in ("depth", "output", "output_begin", "output_end")])
# `max_key` is 0 for a numerical feature. A categorical feature's larger keys are clamped to it,
# since no bitset contains them.
USED_FEATURE = np.dtype([("column", "i4"), ("max_key", "u4")])


@dataclass(eq=False)
class CompactForest:
    """The device arrays of a forest, and the properties that select its prediction kernel."""

    kernel_arguments: dict[str, Any]  # of both prediction kernels
    used_columns: np.ndarray  # the column index of each used feature, ascending
    has_narrow_nodes: bool
    has_categories: bool
    has_vector_leaves: bool
    _cached_base_margins: tuple[bytes, DeviceArray] | None = None

    def upload_base_margins(self, driver: CudaDriver, base_margins: np.ndarray) -> DeviceArray:
        """Return ``base_margins`` in device memory.

        The first array of shape (n_outputs, 1) is cached, since it is the model's intercept.
        """
        if base_margins.shape[1] != 1:
            return driver.upload_array(base_margins)
        if self._cached_base_margins is None:
            device_margins = driver.upload_array(base_margins)
            driver.synchronize()  # so that any stream may use the array
            self._cached_base_margins = base_margins.tobytes(), device_margins
        cached_bytes, device_margins = self._cached_base_margins
        if cached_bytes == base_margins.tobytes():
            return device_margins
        return driver.upload_array(base_margins)

    @cached_property
    def column_to_used_feature(self) -> np.ndarray:
        """Each column's used-feature index, or -1, up to the column after the last used one."""
        column_to_used_feature = np.full(self.used_columns[-1] + 2, -1, np.int32)
        column_to_used_feature[self.used_columns] = np.arange(len(self.used_columns))
        return column_to_used_feature


# By `device_key`. A forest stays on each device that has used it, for the lifetime of the model.
_forest_cache: WeakKeyDictionary[PackedForest, dict[str, CompactForest]] = WeakKeyDictionary()


def get_routing_variants(dtype: np.dtype) -> dict[str, Any]:
    """Return the variants of packed_forest.cuh for values of type ``dtype``."""
    return {
        "Key": np.dtype(f"u{dtype.itemsize}"),
        "PackedNode": get_packed_node_dtype(dtype),
        "is_routed_left": get_routing_formula(dtype),
    }


def get_compaction_program(dtype: np.dtype, has_narrow_nodes: bool) -> CudaProgram:
    return get_program(
        "compact_forest", HAS_NARROW_NODES=has_narrow_nodes, **get_routing_variants(dtype)
    )


def _group_trees(packed_forest: PackedForest, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``TREE_GROUP`` records, and their root nodes (n_groups, TREES_PER_GROUP).

    The padding leaf follows the last node. An output without trees gets one group of padding.
    """
    trees = packed_forest.trees[np.argsort(packed_forest.trees["output"], kind="stable")]
    tree_counts = np.bincount(trees["output"], minlength=n_outputs)
    group_counts = np.maximum((tree_counts + TREES_PER_GROUP - 1) // TREES_PER_GROUP, 1)
    group_offsets = compute_segment_offsets(group_counts)
    tree_indices = concatenate_ranges(group_offsets[:-1] * TREES_PER_GROUP, tree_counts)
    padding_leaf = len(packed_forest.nodes)
    roots = np.full((group_offsets[-1], TREES_PER_GROUP), padding_leaf, np.uint32)
    depths = np.zeros(roots.shape, np.int32)
    roots.flat[tree_indices] = trees["root"]
    depths.flat[tree_indices] = trees["depth"]
    groups = np.empty(len(roots), TREE_GROUP)
    groups["depth"] = depths.max(axis=1)
    groups["output"] = np.repeat(np.arange(n_outputs), group_counts)
    groups["output_begin"] = group_offsets[groups["output"]]
    groups["output_end"] = group_offsets[groups["output"] + 1]
    return groups, roots


def _plan_bitsets(
    packed_forest: PackedForest, is_split: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each used feature's ``max_key``, and the word offsets of the nodes' bitsets.

    Without categorical features, the offsets are a single 0.
    """
    max_keys = packed_forest.used_features["is_category"].astype(np.uint32)
    if not max_keys.any():
        return max_keys, np.zeros(1, np.uint32)
    nodes = packed_forest.nodes
    categorical_splits = np.flatnonzero(is_split & (max_keys != 0)[nodes["used_feature"]])
    split_features = nodes["used_feature"][categorical_splits]
    end_keys = (nodes["low"] + nodes["span"])[categorical_splits].astype(np.uint32)
    np.maximum.at(max_keys, split_features, end_keys)
    word_counts = np.zeros(len(nodes), np.int64)
    word_counts[categorical_splits] = max_keys[split_features] // 32 + 1
    word_offsets = compute_segment_offsets(word_counts)
    n_words = word_offsets[-1]
    if n_words >= 2**32:
        raise ValueError(f"The model's category bitsets need {n_words} words; the limit is 2**32")
    return max_keys, word_offsets.astype(np.uint32)


def _build_compact_forest(
    driver: CudaDriver, packed_forest: PackedForest, dtype: np.dtype, n_outputs: int
) -> CompactForest:
    n_nodes = len(packed_forest.nodes)
    child_offsets = packed_forest.nodes["left"] - np.arange(n_nodes, dtype=np.int32)
    has_narrow_nodes = bool(
        dtype.itemsize == 4
        and len(packed_forest.used_features) <= MAX_NARROW_FEATURES
        and child_offsets.max(initial=0) <= MAX_NARROW_CHILD_OFFSET
    )
    max_keys, bitset_offsets = _plan_bitsets(packed_forest, child_offsets != 0)
    has_categories = bool(max_keys.any())
    node_arrays = {
        "node_words": driver.empty((n_nodes + 1, 1 if has_narrow_nodes else 2), np.uint64),
        "bitsets": driver.empty((int(bitset_offsets[-1]),), np.uint32),
    }
    packed_arguments = {
        "packed_nodes": driver.upload_array(packed_forest.nodes),
        "n_nodes": n_nodes,
        "bits": driver.upload_array(packed_forest.category_bits),
        "bitset_offsets": driver.upload_array(bitset_offsets),
        "has_categories": int(has_categories),
    }
    program = get_compaction_program(dtype, has_narrow_nodes)
    driver.launch_kernel(program, "compact_forest", n_nodes + 1, packed_arguments | node_arrays)

    used_features = np.empty(len(packed_forest.used_features), USED_FEATURE)
    used_features["column"] = packed_forest.used_features["column"]
    used_features["max_key"] = max_keys
    has_vector_leaves = packed_forest.has_vector_leaves
    groups, roots = _group_trees(packed_forest, 1 if has_vector_leaves else n_outputs)
    node_axis = 1 if has_vector_leaves else 0
    leaf_values = np.insert(packed_forest.node_values, n_nodes, -0.0, axis=node_axis)
    arguments = node_arrays | {
        "used_features": driver.upload_array(used_features),
        "n_used_features": len(used_features),
        "leaf_values": driver.upload_array(leaf_values),
        "n_nodes": n_nodes,
        "groups": driver.upload_array(groups),
        "roots": driver.upload_array(roots),
        "n_groups": len(groups),
    }
    driver.synchronize()  # so that any stream may use the arrays
    return CompactForest(
        arguments, used_features["column"], has_narrow_nodes, has_categories, has_vector_leaves
    )


def get_compact_forest(
    driver: CudaDriver, packed_forest: PackedForest, dtype: np.dtype, n_outputs: int
) -> CompactForest:
    """Return ``packed_forest``, which is packed for ``dtype``, on the driver's device."""
    forests_by_device = _forest_cache.setdefault(packed_forest, {})
    if driver.device_key not in forests_by_device:
        forests_by_device[driver.device_key] = _build_compact_forest(
            driver, packed_forest, dtype, n_outputs
        )
    return forests_by_device[driver.device_key]
