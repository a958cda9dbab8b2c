"""SHAP values and interaction values in XGBoost's layout, bitwise identical on every backend."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.codegen.tracer import F64, I64, F64Array, repeat_step
from gpuboost.explain.row_blocks import encode_block_keys, iter_row_blocks
from gpuboost.model.model import Model
from gpuboost.model.shap_plan import TraversalPlan, build_traversal_plan
from gpuboost.utils.device_arrays import to_host
from gpuboost.utils.threads import split_range

# An output's trees are summed in several ranges, so that a GPU has work for all its threads.
_MAX_RANGES_PER_OUTPUT = 16
_MAX_PARTIAL_SUMS = 4096  # per row and output, unless a single range has more

# The size of the partial sums of one block of rows.
_HOST_BLOCK_BYTES = 8 << 20
_DEVICE_BLOCK_BYTES = 256 << 20  # also the upper limit on the host
_MIN_HOST_BLOCK_ROWS = 32

# A device writes complete result rows, unless the feature count exceeds both of these limits.
_MAX_DENSE_FEATURES = 4096
_MAX_FEATURES_PER_USED_FEATURE = 8

# A plan holds a copy of each node per output of a vector leaf, at about 300 bytes each.
_MAX_EXPANDED_NODES = 1 << 21

_traversal_plan_cache: WeakKeyDictionary[Model, TraversalPlan] = WeakKeyDictionary()


class DeviceExplainer(Protocol):
    """The additional SHAP operation of a backend whose arrays are in device memory."""

    def write_contributions(
        self,
        matrix: Any,
        traversal_plan: TraversalPlan,
        n_ranges: int,
        biases: np.ndarray,
        results: np.ndarray,
    ) -> None:
        """Write ``results`` (n_rows, n_outputs, n_features + 1) for a host or device ``matrix``.

        Each output's trees are summed in ``n_ranges`` ranges. The last column receives ``biases``,
        which is (n_rows, n_outputs), or (1, n_outputs) if it is the same for all rows.
        """


def _sum_ranges(
    total_index: I64, partial_sums: F64Array, n_ranges: I64, range_stride: I64, totals: F64Array
) -> None:
    """Sum ``partial_sums`` (n_outputs, n_ranges, range_stride) over its second axis, in order."""

    def add_range(range_index: I64, total: F64, first_index: I64) -> tuple[F64]:
        return (total + partial_sums[first_index + range_index * range_stride],)

    output_index = total_index // range_stride
    first_index = output_index * range_stride * n_ranges + total_index % range_stride
    (total,) = repeat_step(n_ranges, add_range, (0.0,), first_index)
    totals[total_index] = total


def _get_traversal_plan(model: Model) -> TraversalPlan:
    """Return the plan of ``model``, which is built once and cached for the model's lifetime."""
    if model not in _traversal_plan_cache:
        scalar_model = model.separate_outputs()
        packed_forest = scalar_model.get_packed_forest(np.dtype(np.float64))
        n_outputs = len(model.base_margins)
        _traversal_plan_cache[model] = build_traversal_plan(
            scalar_model.forest, packed_forest, n_outputs
        )
    return _traversal_plan_cache[model]


def _choose_block_row_count(backend: Backend, bytes_per_row: int) -> int:
    """Return the number of rows per block, given the size of one row's partial sums."""
    max_rows = _DEVICE_BLOCK_BYTES // bytes_per_row + 1
    if not backend.is_host:
        return max_rows
    return min(max(_HOST_BLOCK_BYTES // bytes_per_row, _MIN_HOST_BLOCK_ROWS), max_rows)


def _compute_block_sums(
    backend: Backend, traversal_plan: TraversalPlan, block: np.ndarray, n_ranges: int, n_sums: int
) -> np.ndarray:
    """Run the plan on ``block`` (n_rows, n_used_features). Return (n_rows, n_outputs, n_sums).

    Each output's trees are summed in ``n_ranges`` ranges. ``n_sums`` is ``n_used_features``, or its
    square for interaction values.
    """
    n_rows = len(block)
    n_outputs = len(traversal_plan.expected_values)
    keys = encode_block_keys(backend, traversal_plan.packed_forest.used_features, block)

    sums = backend.zeros((n_outputs * n_ranges, n_sums, n_rows), np.float64)
    range_offsets = traversal_plan.compute_range_offsets(n_ranges)
    backend.accumulate_shap_values(keys, traversal_plan, range_offsets, sums)
    if n_ranges > 1:
        partial_sums = sums
        sums = backend.empty((n_outputs, n_sums, n_rows), np.float64)
        range_stride = n_sums * n_rows
        n_totals = n_outputs * range_stride
        backend.launch_elementwise(
            _sum_ranges, n_totals, partial_sums, n_ranges, range_stride, sums, cost=2 * n_ranges
        )
    return backend.download_array(sums).transpose(2, 0, 1)


def _symmetrize_interactions(sums: np.ndarray) -> np.ndarray:
    """Return interaction values from ``sums`` (..., n, n), whose diagonal holds the SHAP values.

    A pair's interaction is divided equally between (i, j) and (j, i). The diagonal becomes the main
    effect: the SHAP value minus the feature's interactions.
    """
    diagonal = np.arange(sums.shape[-1])
    interactions = np.ascontiguousarray(sums + sums.swapaxes(-1, -2)) / 2
    interactions[..., diagonal, diagonal] = 0
    main_effects = sums[..., diagonal, diagonal] - interactions.sum(axis=-1)
    interactions[..., diagonal, diagonal] = main_effects
    return interactions


def _iter_output_groups(model: Model) -> Iterator[tuple[slice, Model]]:
    """Divide a model with vector leaves into models of two or more consecutive outputs."""
    n_outputs = len(model.base_margins)
    n_groups = min(-(-model.forest.value.size // _MAX_EXPANDED_NODES), n_outputs // 2)
    for group_index in range(n_groups):
        outputs = slice(*split_range(n_outputs, group_index, n_groups))
        forest = replace(model.forest, value=model.forest.value[:, outputs])
        yield outputs, replace(model, base_margins=model.base_margins[outputs], forest=forest)


def compute_shap_values(
    backend: Backend, model: Model, matrix: Any, base_margins: np.ndarray, with_interactions: bool
) -> np.ndarray:
    """Return the SHAP values of ``matrix``, as float64 (n_rows, n_outputs, n_features + 1).

    The last feature is the bias. ``with_interactions`` adds a second feature axis. ``base_margins``
    is (n_outputs, n_rows), or has one column for all rows.
    """
    n_outputs = len(model.base_margins)
    if model.has_vector_leaves and n_outputs >= 4 and model.forest.value.size > _MAX_EXPANDED_NODES:
        group_results = [
            compute_shap_values(backend, group, matrix, base_margins[outputs], with_interactions)
            for outputs, group in _iter_output_groups(model)
        ]
        return np.concatenate(group_results, axis=1)
    n_features = len(model.schema.columns)
    traversal_plan = _get_traversal_plan(model)
    columns = traversal_plan.packed_forest.used_features["column"]
    n_used_features = len(columns)
    biases = base_margins.T + traversal_plan.expected_values
    if with_interactions:
        results = np.zeros((len(matrix), n_outputs, n_features + 1, n_features + 1))
        n_sums = n_used_features**2
    else:
        results = np.zeros((len(matrix), n_outputs, n_features + 1))
        n_sums = n_used_features
    n_ranges = min(max(_MAX_PARTIAL_SUMS // n_sums, 1), _MAX_RANGES_PER_OUTPUT)

    max_features = max(_MAX_DENSE_FEATURES, _MAX_FEATURES_PER_USED_FEATURE * n_used_features)
    if not backend.is_host and not with_interactions and n_features <= max_features:
        explainer = cast(DeviceExplainer, backend)
        explainer.write_contributions(matrix, traversal_plan, n_ranges, biases, results)
        return results

    if with_interactions:
        results[:, :, -1, -1] = biases
    else:
        results[:, :, -1] = biases
    max_rows = _choose_block_row_count(backend, bytes_per_row=8 * n_outputs * n_ranges * n_sums)
    for rows, block in iter_row_blocks(to_host(matrix), columns, max_rows):
        sums = _compute_block_sums(backend, traversal_plan, block, n_ranges, n_sums)
        if with_interactions:
            pair_sums = sums.reshape(len(block), n_outputs, n_used_features, n_used_features)
            results[rows, :, columns[:, None], columns] = _symmetrize_interactions(pair_sums)
        else:
            results[rows, :, columns] = sums
    return results
