"""Interventional SHAP values, relative to a background data set and identical on every backend.

A feature outside a coalition takes its value from a background row. The result is the weighted mean
of the exact Shapley values for each background row. ``interventional_kernels`` has the method.
"""

import math
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.explain import interventional_kernels as kernels
from gpuboost.explain.probability_scale import ProbabilityScale
from gpuboost.explain.row_blocks import encode_block_keys, iter_row_blocks
from gpuboost.formulas.links import IDENTITY_LINK, SIGMOID_LINK, SOFTMAX_LINK, Link
from gpuboost.model.leaf_paths import LeafGroup, LeafPaths, build_leaf_paths
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.validation import validate_choice

# The number of values in the largest temporary array.
_HOST_BLOCK_VALUES = 1 << 22
_DEVICE_BLOCK_VALUES = 1 << 25
# Neither is a power of two, because such a stride would map an item's values to one cache set.
# Both must fit a lane of `interventional_kernels`.
_MAX_MARGIN_BLOCK_ROWS = 8000  # the rows of a block share a table of coefficients
_MAX_PROBABILITY_BLOCK_ROWS = 1000

# By whether vector leaves are expanded to one tree per output.
_leaf_path_cache: WeakKeyDictionary[Model, dict[bool, LeafPaths]] = WeakKeyDictionary()


class Background(NamedTuple):
    """The encoded background rows, in host memory."""

    matrix: Any
    weights: np.ndarray  # (n_rows,), with a sum of 1


class _Keys(NamedTuple):
    """The keys of a block of rows, in the backend's memory."""

    array: Array  # (n_used_features, n_rows rounded up to whole words of lanes)
    n_rows: int

    @property
    def n_lane_words(self) -> int:
        return self.array.shape[1] // kernels.LANE_COUNT


def select_output_link(model: Model, model_output: str, has_background: bool) -> Link:
    """Validate ``model_output``, and return the link from the margins to that scale."""
    if validate_choice("model_output", model_output, "raw", "probability") == "raw":
        return IDENTITY_LINK
    link = OBJECTIVES[model.params.objective].get_response_link()
    if link not in (SIGMOID_LINK, SOFTMAX_LINK):
        raise ValueError(
            'model_output="probability" requires a logistic or softmax objective, not '
            f"{model.params.objective!r}"
        )
    if not has_background:
        raise ValueError(
            'model_output="probability" requires background, such as 100 rows of the training data'
        )
    return link


def _get_leaf_paths(model: Model, is_expanded: bool) -> LeafPaths:
    paths_by_layout = _leaf_path_cache.setdefault(model, {})
    if is_expanded not in paths_by_layout:
        source = model.separate_outputs() if is_expanded else model
        packed_forest = source.get_packed_forest(np.dtype(np.float64))
        paths_by_layout[is_expanded] = build_leaf_paths(source.forest, packed_forest)
    return paths_by_layout[is_expanded]


@cache
def _compute_gain_factors(path_length: int) -> np.ndarray:
    """Return ``(m - 1)! n! / (m + n)!`` at index (n, m), or 0 where m is 0."""
    counts = range(path_length + 1)
    return np.array([[m and 1 / (m * math.comb(m + n, n)) for m in counts] for n in counts], float)


def _pack_words(flags: np.ndarray) -> np.ndarray:
    """Pack the last axis of ``flags`` into uint64 words, lowest bit first."""
    n_words = -(-flags.shape[1] // kernels.WORD_BITS)
    packed_bytes = np.zeros((len(flags), 8 * n_words), np.uint8)
    packed_bytes[:, : -(-flags.shape[1] // 8)] = np.packbits(flags, axis=1, bitorder="little")
    return packed_bytes.view("<u8")


def _pad_rows(array: np.ndarray, axis: int) -> np.ndarray:
    """Repeat the last row until the rows fill whole words of lanes."""
    n_rows = array.shape[axis]
    return array.take(np.arange(n_rows + -n_rows % kernels.LANE_COUNT), axis, mode="clip")


def _convert_to_lanes(integers: np.ndarray) -> np.ndarray:
    return integers.astype("<u2").view("<u8")


class _BlockExplainer:
    """Runs the kernels on one block of explained rows, a group of leaves at a time."""

    def __init__(
        self, backend: Backend, paths: LeafPaths, keys: _Keys, background_keys: _Keys
    ) -> None:
        self._backend = backend
        self._paths = paths
        self._keys = keys
        self._background_keys = background_keys
        self._category_bits = backend.upload_array(paths.packed_forest.category_bits)

    def _upload(self, array: np.ndarray) -> Array:
        return self._backend.upload_array(np.ascontiguousarray(array))

    def _evaluate_conditions(self, group: LeafGroup) -> list[Array]:
        """Return the lanes ``is_failed`` of the explained and the background rows."""
        split_fields = ("low", "span", "missing_left", "first_bit")
        arrays = [
            group.condition_features,
            group.edge_offsets,
            *(group.edge_splits[name] for name in split_fields),
            group.is_left_edge.view(np.uint8),
        ]
        conditions = *map(self._upload, arrays), self._category_bits
        results = []
        for keys in (self._keys, self._background_keys):
            shape = len(group.condition_features), keys.n_lane_words
            results.append(self._backend.empty(shape, np.uint64))
            self._backend.launch_elementwise(
                kernels.evaluate_conditions,
                math.prod(shape),
                keys.array,
                keys.n_lane_words,
                *conditions,
                results[-1],
                cost=20,
            )
        return results

    def _summarize_background(self, group: LeafGroup, is_failed: Array) -> list[Array]:
        """Return the three arrays that describe the background to ``write_coefficients``."""
        lanes = self._backend.download_array(is_failed).view("<u2")
        flags = lanes[:, : self._background_keys.n_rows] != 0
        failure_counts = flags[group.entry_conditions].sum(axis=1, dtype=np.int32)
        entry_words = _pack_words(flags)[group.entry_conditions]
        return list(
            map(self._upload, [entry_words, _pack_words(failure_counts == 0), failure_counts])
        )

    def _compute_coefficients(self, group: LeafGroup, weights: Array) -> tuple[Array, Array]:
        """Return the coefficients, and the lanes of each row's column: per leaf, or for all."""
        backend = self._backend
        n_leaves, length = group.entry_conditions.shape
        n_rows = self._keys.array.shape[1]
        n_lane_words = self._keys.n_lane_words
        n_background_rows = self._background_keys.n_rows
        has_row_weights = len(weights.shape) > 1
        is_failed, is_background_failed = self._evaluate_conditions(group)
        flag_indices = self._upload(group.entry_conditions.astype(np.int64))
        if has_row_weights or 2**length >= n_rows:
            n_columns = n_rows
            columns = self._upload(_convert_to_lanes(np.arange(n_rows)[None]))
        else:
            n_columns = max(2**length, kernels.LANE_COUNT)
            columns = backend.empty((n_leaves, n_lane_words), np.uint64)
            arguments = is_failed, n_lane_words, flag_indices, length, columns
            backend.launch_elementwise(
                kernels.write_patterns, n_leaves * n_lane_words, *arguments, cost=2 * length
            )
            steps = np.arange(length, dtype=np.int64)
            is_failed = self._upload(_convert_to_lanes(np.arange(n_columns) >> steps[:, None] & 1))
            flag_indices = self._upload(np.tile(steps, n_leaves))

        n_weight_sets = weights.shape[0] if has_row_weights else 1
        coefficients = backend.empty((n_weight_sets, n_leaves * length, n_columns), np.float64)
        backend.launch_elementwise(
            kernels.write_coefficients,
            n_weight_sets * n_leaves * n_columns,
            is_failed,
            flag_indices,
            n_columns,
            n_leaves,
            length,
            *self._summarize_background(group, is_background_failed),
            n_background_rows,
            weights,
            n_background_rows if has_row_weights else 0,
            self._upload(_compute_gain_factors(length)),
            coefficients,
            cost=length * (10 + n_background_rows / 8),
        )
        return coefficients, columns

    def _add_group(self, group: LeafGroup, weights: Array, sums: Array) -> None:
        coefficients, columns = self._compute_coefficients(group, weights)
        n_weight_sets, n_entries, n_columns = coefficients.shape
        n_targets, n_used_features, _ = sums.shape
        n_lane_words = self._keys.n_lane_words
        n_leaves, length = group.entry_conditions.shape
        entry_features = group.condition_features[group.entry_conditions].ravel()
        term_entries = np.argsort(entry_features, kind="stable").astype(np.int64)
        features, term_offsets = np.unique(entry_features[term_entries], return_index=True)
        self._backend.launch_elementwise(
            kernels.add_contributions,
            n_targets * len(features) * n_lane_words,
            self._upload(features),
            len(features),
            n_lane_words,
            self._upload(np.append(term_offsets, n_entries).astype(np.int64)),
            self._upload(term_entries),
            self._upload(term_entries // length),
            columns,
            n_lane_words if columns.shape[0] > 1 else 0,
            coefficients,
            n_columns,
            n_entries * n_columns if n_weight_sets > 1 else 0,
            self._upload(group.leaf_values.T),
            n_leaves if group.leaf_values.ndim > 1 else 0,
            n_used_features,
            sums,
            cost=4 * n_entries / len(features),
        )

    def explain_trees(self, output_index: int, weights: np.ndarray, n_targets: int) -> np.ndarray:
        """Return (n_rows, n_targets, n_used_features): the SHAP values of one output's trees.

        ``weights`` is (n_background_rows,), or (n_targets, n_rows, n_background_rows).
        """
        n_used_features, n_rows = self._keys.array.shape
        n_weight_sets = len(weights) if weights.ndim > 1 else 1
        values_per_entry = max(n_weight_sets * n_rows, self._background_keys.n_rows)
        max_entries = _get_max_block_values(self._backend) // values_per_entry
        sums = self._backend.zeros((n_targets, n_used_features, n_rows), np.float64)
        device_weights = self._upload(_pad_rows(weights, 1) if weights.ndim > 1 else weights)
        for group in self._paths.iter_groups(output_index, max_entries):
            self._add_group(group, device_weights, sums)
        return self._backend.download_array(sums).transpose(2, 0, 1)[: self._keys.n_rows]


def _get_max_block_values(backend: Backend) -> int:
    return _HOST_BLOCK_VALUES if backend.is_host else _DEVICE_BLOCK_VALUES


def _sum_leaf_values(backend: Backend, model: Model, matrix: Any) -> np.ndarray:
    """Return the margins without the base margins, as (n_outputs, n_rows)."""
    zeros = np.zeros((len(model.base_margins), 1))
    return backend.predict(matrix, model.get_packed_forest(matrix.dtype), zeros, IDENTITY_LINK)


def compute_interventional_values(
    backend: Backend,
    model: Model,
    matrix: Any,
    base_margins: np.ndarray,
    background: Background,
    link: Link,
) -> np.ndarray:
    """Return the SHAP values of host ``matrix``, as float64 (n_rows, n_outputs, n_features + 1).

    They are on the scale of ``link``, and the last feature is the base value. ``base_margins`` is
    (n_outputs, n_rows), or has one column for all rows. A row's base margin also applies to the
    background rows that it is compared with.
    """
    n_outputs = len(model.base_margins)
    is_raw = link is IDENTITY_LINK
    paths = _get_leaf_paths(model, is_expanded=model.has_vector_leaves and not is_raw)
    used_features = paths.packed_forest.used_features
    columns = used_features["column"]
    n_background_rows = len(background.weights)

    def encode_keys(block: np.ndarray) -> _Keys:
        return _Keys(encode_block_keys(backend, used_features, _pad_rows(block, 0)), len(block))

    background_blocks = iter_row_blocks(background.matrix, columns, n_background_rows)
    background_keys = encode_keys(np.concatenate([block for _, block in background_blocks]))
    background_sums = _sum_leaf_values(backend, model, background.matrix)
    results = np.zeros((len(matrix), n_outputs, len(model.schema.columns) + 1))
    if is_raw:
        results[:, :, -1] = base_margins.T + (background_sums * background.weights).sum(axis=1)
        max_rows = _MAX_MARGIN_BLOCK_ROWS
        values_per_row = len(columns) * (n_outputs if model.has_vector_leaves else 1)
    else:
        margins = base_margins + _sum_leaf_values(backend, model, matrix)
        max_rows = _MAX_PROBABILITY_BLOCK_ROWS
        values_per_row = 2 * n_outputs * max(n_background_rows, len(columns))
    max_rows = min(max_rows, _get_max_block_values(backend) // values_per_row + 1)

    # The trees of one output contribute to all outputs, or only to their own.
    has_all_targets = link is SOFTMAX_LINK or paths.forest.has_vector_leaves
    n_targets = n_outputs if has_all_targets else 1
    for rows, block in iter_row_blocks(matrix, columns, max_rows):
        explainer = _BlockExplainer(backend, paths, encode_keys(block), background_keys)
        if not is_raw:
            block_base_margins = base_margins[:, rows if base_margins.shape[1] > 1 else slice(1)]
            background_margins = block_base_margins[..., None] + background_sums[:, None]
            scale = ProbabilityScale(
                margins[:, rows, None], background_margins, is_softmax=link is SOFTMAX_LINK
            )
            results[rows, :, -1] = (scale.background_probabilities * background.weights).sum(2).T
        for output_index in range(1 if paths.forest.has_vector_leaves else n_outputs):
            weights = background.weights
            if not is_raw:
                weights = weights * scale.compute_factors(output_index)
            targets = slice(None) if has_all_targets else slice(output_index, output_index + 1)
            results[rows, targets, columns] += explainer.explain_trees(
                output_index, weights, n_targets
            )
    return results
