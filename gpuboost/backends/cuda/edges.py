"""Choose bin edges on the device, for many columns per launch.

``data.quantile_sketch`` specifies the edges. A *segment* holds the keys of one column.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.backends.cuda import chunks
from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.blocks import (
    build_column_sources,
    get_binning_program,
    launch_on_columns,
)
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import (
    DEFAULT_BLOCK_THREADS,
    WARP_SIZE,
    CudaProgram,
    get_program,
)
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.backends.cuda.sorting import sort_keys
from gpuboost.data.raw_matrix import RawMatrix
from gpuboost.utils.arrays import compute_segment_offsets

_SCRATCH_BYTES_PER_KEY = 32  # an upper bound for sorting and summarizing
_MAX_KEYS_PER_BATCH = 1 << 23


@dataclass(frozen=True)
class EdgeKeys:
    """The bins of a batch of columns, concatenated. Key 0 marks an empty bin."""

    column_indices: np.ndarray
    distinct_counts: np.ndarray  # of each column, which has min(distinct_count, n_bins) bins
    keys: np.ndarray  # the lowest key in each bin
    previous_keys: np.ndarray  # the highest key below each bin


def get_edges_program(key_dtype: np.dtype) -> CudaProgram:
    return get_program("edges", Key=key_dtype)


def upload_integer_weights(driver: CudaDriver, integer_weights: Any) -> DeviceArray:
    """Return an int64 host array or ``vectors.DeviceIntegerWeights`` as a device array."""
    if isinstance(integer_weights, np.ndarray):
        return driver.upload_array(integer_weights)
    return integer_weights.array


def copy_and_sort_keys(driver: CudaDriver, keys: DeviceArray) -> DeviceArray:
    sorted_keys = driver.empty(keys.shape, keys.dtype)
    driver.copy(keys, sorted_keys)
    sort_keys(driver, sorted_keys)
    return sorted_keys


class KeySummaries:
    """The distinct nonzero keys of each segment of ``sorted_keys``, and their weights.

    Segment s is ``sorted_keys[key_offsets[s] : key_offsets[s + 1]]``, counting in C order.

    Attributes
    ----------
    distinct_counts : the number of distinct keys of each segment, on the host.
    distinct_offsets : int64 (n_segments + 1,), delimits the segments in the next two arrays.
    distinct_keys : ascending within each segment.
    integer_weights : int64, of each distinct key. Initially its number of occurrences.
    """

    def __init__(
        self, driver: CudaDriver, sorted_keys: DeviceArray, key_offsets: np.ndarray
    ) -> None:
        self._driver = driver
        self._program = get_edges_program(sorted_keys.dtype)
        self.n_segments = len(key_offsets) - 1
        device_counts = driver.empty((self.n_segments,), np.int64)
        input_arguments = {
            "sorted_keys": sorted_keys,
            "key_offsets": driver.upload_array(key_offsets),
            "distinct_counts": device_counts,
            "n_segments": self.n_segments,
        }
        n_threads = self.n_segments * DEFAULT_BLOCK_THREADS

        # The first launch only counts. It ignores the output arrays, which need the declared types.
        arguments = input_arguments | {
            "distinct_offsets": device_counts,
            "distinct": sorted_keys,
            "integer_weights": device_counts,
            "writes_runs": 0,
        }
        driver.launch_kernel(self._program, "find_distinct_keys", n_threads, arguments)
        self.distinct_counts = driver.download_array(device_counts)

        distinct_offsets = compute_segment_offsets(self.distinct_counts)
        n_distinct = int(distinct_offsets[-1])
        self.distinct_offsets = driver.upload_array(distinct_offsets)
        self.distinct_keys = driver.empty((n_distinct,), sorted_keys.dtype)
        self.integer_weights = driver.empty((n_distinct,), np.int64)
        arguments = input_arguments | self._get_summary_arguments() | {"writes_runs": 1}
        driver.launch_kernel(self._program, "find_distinct_keys", n_threads, arguments)

    def _get_summary_arguments(self) -> dict[str, Any]:
        return {
            "n_segments": self.n_segments,
            "distinct_offsets": self.distinct_offsets,
            "distinct": self.distinct_keys,
            "integer_weights": self.integer_weights,
        }

    def accumulate_row_weights(self, keys: DeviceArray, row_weights: DeviceArray) -> None:
        """Set ``integer_weights`` to sums of ``row_weights``. ``keys`` is (n_segments, n_rows)."""
        self.integer_weights = self._driver.zeros(self.integer_weights.shape, np.int64)
        n_rows = keys.shape[1]
        arguments = self._get_summary_arguments() | {
            "keys": keys,
            "row_weights": row_weights,
            "n_rows": n_rows,
        }
        n_threads = self.n_segments * divide_rounding_up(n_rows, WARP_SIZE)
        self._driver.launch_kernel(self._program, "add_row_weights", n_threads, arguments)

    def accumulate_entry_weights(self, keys: DeviceArray, entry_weights: DeviceArray) -> None:
        """Like ``accumulate_row_weights``, for 1-D ``keys`` of all segments in any order.

        Each segment's keys must exceed those of the previous one, so that all form one segment.
        """
        self.integer_weights = self._driver.zeros(self.integer_weights.shape, np.int64)
        single_segment_offsets = np.array([0, len(self.distinct_keys)], np.int64)
        arguments = self._get_summary_arguments() | {
            "n_segments": 1,
            "distinct_offsets": self._driver.upload_array(single_segment_offsets),
            "keys": keys,
            "row_weights": entry_weights,
            "n_rows": len(keys),
        }
        n_threads = divide_rounding_up(len(keys), WARP_SIZE)
        self._driver.launch_kernel(self._program, "add_row_weights", n_threads, arguments)

    def select_edges(self, column_indices: np.ndarray, n_bins: int) -> EdgeKeys:
        """Return at most ``n_bins`` edges per segment. ``column_indices`` labels the segments."""
        driver = self._driver
        weight_arguments = {
            "integer_weights": self.integer_weights,
            "distinct_offsets": self.distinct_offsets,
            "n_segments": self.n_segments,
            "n_bins": n_bins,
            "caps": driver.empty((self.n_segments,), np.float64),
            "cumulative_weights": driver.empty(self.distinct_keys.shape, np.float64),
        }
        n_threads = self.n_segments * DEFAULT_BLOCK_THREADS
        driver.launch_kernel(self._program, "accumulate_weights", n_threads, weight_arguments)

        edge_offsets = compute_segment_offsets(np.minimum(self.distinct_counts, n_bins))
        n_edges = int(edge_offsets[-1])
        output_keys = driver.empty((2, n_edges), self.distinct_keys.dtype)  # one download for both
        arguments = weight_arguments | {
            "distinct": self.distinct_keys,
            "edge_offsets": driver.upload_array(edge_offsets),
            "edge_keys": output_keys[0],
            "previous_keys": output_keys[1],
        }
        driver.launch_kernel(self._program, "select_edges", n_edges, arguments)
        edge_keys, previous_keys = driver.download_array(output_keys)
        return EdgeKeys(column_indices, self.distinct_counts, edge_keys, previous_keys)


def _gather_keys(
    driver: CudaDriver,
    matrix: RawMatrix,
    column_indices: np.ndarray,
    row_indices: np.ndarray | None,
) -> DeviceArray:
    """Return the keys of the selected values, with shape (len(column_indices), n_selected_rows)."""
    n_rows = len(matrix if row_indices is None else row_indices)
    keys = driver.empty((len(column_indices), n_rows), f"u{matrix.dtype.itemsize}")
    sources = build_column_sources(matrix, column_indices, {})
    sources["target"] = np.arange(len(column_indices))
    program = get_binning_program(matrix.dtype)
    arguments = {"keys": keys, "n_rows": n_rows}
    launch_on_columns(
        driver, program, "gather_keys", matrix, column_indices, sources, row_indices, arguments
    )
    return keys


def _summarize_columns(
    driver: CudaDriver, keys: DeviceArray, row_weights: DeviceArray | None
) -> KeySummaries:
    """Summarize ``keys`` (n_columns, n_rows). Without ``row_weights``, they are sorted in place."""
    n_columns, n_rows = keys.shape
    key_offsets = np.arange(n_columns + 1) * n_rows
    if row_weights is None:
        sort_keys(driver, keys)
        return KeySummaries(driver, keys, key_offsets)
    sorted_keys = copy_and_sort_keys(driver, keys)
    summaries = KeySummaries(driver, sorted_keys, key_offsets)
    summaries.accumulate_row_weights(keys, row_weights)
    return summaries


def find_edge_keys(
    driver: CudaDriver,
    matrix: RawMatrix,
    column_indices: np.ndarray,
    row_indices: np.ndarray | None,
    integer_weights: Any,
    n_bins: int,
) -> list[EdgeKeys]:
    """Return the edges of the numeric ``column_indices``, from ``row_indices`` (None for all).

    ``integer_weights`` are those rows' weights: a host array, ``DeviceIntegerWeights`` or None.

    Each pass over the matrix gathers the keys of some columns, which are then summarized in
    batches. The keys of a pass and the scratch memory of a batch each get about half of what
    training will allocate, so they do not raise the peak memory.
    """
    if not len(column_indices):
        return []
    n_rows = max(len(matrix if row_indices is None else row_indices), 1)
    budget_bytes = max(len(matrix) * (matrix.shape[1] + 8), chunks.CHUNK_BYTES // 2)
    columns_per_pass = max(budget_bytes // (n_rows * matrix.dtype.itemsize), 1)
    keys_per_batch = min(budget_bytes // _SCRATCH_BYTES_PER_KEY, _MAX_KEYS_PER_BATCH)
    columns_per_batch = max(keys_per_batch // n_rows, 1)
    row_weights = None
    if integer_weights is not None:
        row_weights = upload_integer_weights(driver, integer_weights)

    batches = []
    for pass_offset in range(0, len(column_indices), columns_per_pass):
        pass_columns = column_indices[pass_offset : pass_offset + columns_per_pass]
        keys = _gather_keys(driver, matrix, pass_columns, row_indices)
        for batch_offset in range(0, len(keys), columns_per_batch):
            batch_range = slice(batch_offset, batch_offset + columns_per_batch)
            summaries = _summarize_columns(driver, keys[batch_range], row_weights)
            batches.append(summaries.select_edges(pass_columns[batch_range], n_bins))
            del summaries  # free them before the next batch is allocated
        del keys
    return batches
