"""Labels or weights on the device, with the reductions that a fit needs.

The results equal those of the host code in ``data.reductions``.
"""

from functools import cached_property
from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.binning import decode_columns
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.edges import KeySummaries
from gpuboost.backends.cuda.elementwise import launch_elementwise
from gpuboost.backends.cuda.program_builder import (
    DEFAULT_BLOCK_THREADS,
    WARP_SIZE,
    CudaProgram,
    get_program,
)
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.backends.cuda.sorting import sort_keys
from gpuboost.codegen.tracer import F64, I64, F64Array, Formula, bind_formula
from gpuboost.data.raw_matrix import RawMatrix
from gpuboost.formulas.keys import decode_keys

_MAX_REDUCTION_THREADS = 1 << 16
_VALUES_PER_THREAD = 64  # in a reduction; more once `_MAX_REDUCTION_THREADS` is reached
_DIGIT_BITS = 4  # the key bits that each pass of the radix select determines


def get_vectors_program(dtype: np.dtype) -> CudaProgram:
    other_dtype = np.dtype(np.float32 if dtype == np.float64 else np.float64)
    return get_program("vectors", Value=dtype, OtherValue=other_dtype, N_DIGITS=1 << _DIGIT_BITS)


def _apply_function(
    row_index: I64,
    left: F64Array,
    right: F64Array,
    scalar: F64,
    output: F64Array,
    operation: Formula,
) -> None:
    output[row_index] = operation(left[row_index], right[row_index], scalar)


def bind_elementwise(function: Formula) -> Formula:
    """Return an elementwise formula that stores ``function(left, right, scalar)`` for each row."""
    return bind_formula(_apply_function, operation=function)


class DeviceVector:
    """An immutable, non-empty 1-D float array in device memory.

    ``min``, ``max`` and ``any`` behave like NumPy's, and share one cached reduction.
    """

    ndim = 1

    def __init__(self, driver: CudaDriver, array: DeviceArray) -> None:
        self.driver = driver
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype

    def __len__(self) -> int:
        return len(self.array)

    def _launch_kernel(self, kernel_name: str, n_threads: int, **arguments: Any) -> None:
        """Launch a kernel of vectors.cu on this vector."""
        arguments |= {"values": self.array, "count": len(self)}
        program = get_vectors_program(self.dtype)
        self.driver.launch_kernel(program, kernel_name, n_threads, arguments)

    def _count_reduction_threads(self) -> int:
        n_blocks = divide_rounding_up(len(self), DEFAULT_BLOCK_THREADS * _VALUES_PER_THREAD)
        return min(n_blocks * DEFAULT_BLOCK_THREADS, _MAX_REDUCTION_THREADS)

    def _reduce_by_warp(
        self, kernel_name: str, n_results: int, dtype: Any, **arguments: Any
    ) -> np.ndarray:
        """Return partial results (n_warps, n_results), which are zero for a warp not launched."""
        n_threads = self._count_reduction_threads()
        partial_results = self.driver.zeros((n_threads // WARP_SIZE, n_results), dtype)
        self._launch_kernel(kernel_name, n_threads, partial_results=partial_results, **arguments)
        return self.driver.download_array(partial_results)

    def download(self) -> np.ndarray:
        with self.driver.activate_context():
            return self.driver.download_array(self.array)

    @cached_property
    def summary_values(self) -> np.ndarray:
        """The minimum (NaN if any value is), the maximum, and a non-integer if there is one."""
        with self.driver.activate_context():
            keys = self._reduce_by_warp("find_extremes", 3, np.uint64).max(axis=0)
        keys[0] = ~keys[0]  # the kernel maximizes the complement of the lowest key
        if keys[2] == 0:  # all values are integers
            keys = keys[:2]
        return np.where(keys == 0, np.nan, decode_keys(keys))

    def min(self, initial: float) -> float:
        return np.minimum(self.summary_values[0], initial)

    def max(self, initial: float) -> float:
        return np.maximum(self.summary_values[1], initial)

    def any(self) -> bool:
        return bool(self.summary_values.any())

    def astype(self, dtype: Any) -> "DeviceVector":
        """Return the values as float32 or float64, without a copy if they have that ``dtype``."""
        if self.dtype == dtype:
            return self
        output = self.driver.empty(self.shape, dtype)
        self._launch_kernel("convert_values", len(self), output=output)
        return DeviceVector(self.driver, output)

    def to_row_matrix(self) -> DeviceArray:
        """Return a view of shape (1, n_rows)."""
        return DeviceArray(self.array.memory, (1, len(self)), self.dtype)

    def apply_elementwise(
        self, function: Formula, other: "DeviceVector", scalar: float
    ) -> "DeviceVector":
        """Return ``function(value, other_value, scalar)`` for each row, in float64."""
        left = self.astype(np.float64)
        right = left if other is self else other.astype(np.float64)
        output = self.driver.empty(self.shape, np.float64)
        formula = bind_elementwise(function)
        launch_elementwise(
            self.driver, formula, len(self), left.array, right.array, float(scalar), output
        )
        return DeviceVector(self.driver, output)

    def sum_limbs(self, bound: float, limb_bits: int) -> int:
        """Return the sum of ``values / bound``, each rounded to two limbs, as one integer."""
        partial_results = self._reduce_by_warp(
            "sum_limbs", 2, np.int64, bound=bound, limb_scale=2.0**limb_bits
        )
        high_limbs, low_limbs = partial_results.T.tolist()  # Python integers do not overflow
        return (sum(high_limbs) << limb_bits) + sum(low_limbs)

    def compute_integer_weights(self, bound: float) -> "DeviceIntegerWeights":
        """Quantize the values. ``bound`` is a power of two above all of them."""
        integer_weights = self.driver.empty(self.shape, np.int64)
        device_total = self.driver.zeros((1,), np.int64)
        self._launch_kernel(
            "compute_integer_weights",
            self._count_reduction_threads(),
            bound=bound,
            integer_weights=integer_weights,
            total=device_total,
        )
        total_weight = int(self.driver.download_array(device_total)[0])
        return DeviceIntegerWeights(self.driver, integer_weights, total_weight)

    def find_order_statistic(
        self, integer_weights: "DeviceIntegerWeights | None", target_weight: int
    ) -> int:
        """Return the smallest 64-bit key whose cumulative weight reaches ``target_weight``.

        Without ``integer_weights``, each value has weight 1. This is a radix select from the most
        significant digit.
        """
        if integer_weights is None:
            weight_array = self.driver.empty((0,), np.int64)
        else:
            weight_array = integer_weights.array
        n_threads = self._count_reduction_threads()
        prefix = 0
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            weights_below = self.driver.zeros((1 << _DIGIT_BITS,), np.int64)  # for each digit
            self._launch_kernel(
                "sum_weights_below",
                n_threads,
                integer_weights=weight_array,
                has_weights=int(integer_weights is not None),
                prefix=prefix,
                shift=shift,
                totals=weights_below,
            )
            digit = int((self.driver.download_array(weights_below) < target_weight).sum()) - 1
            prefix += digit << shift
        return prefix

    def count_distinct_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct values in ascending order, without NaN, and the count of each."""
        keys = self.driver.empty(self.shape, np.uint64)
        self._launch_kernel("compute_keys", len(self), keys=keys)
        sort_keys(self.driver, keys)
        summaries = KeySummaries(self.driver, keys, np.array([0, len(self)]))
        distinct_values = decode_keys(self.driver.download_array(summaries.distinct_keys))
        return distinct_values, self.driver.download_array(summaries.integer_weights)

    def find_indices(self, sorted_values: np.ndarray) -> "DeviceVector":
        """Return the float32 index of each value in ``sorted_values``, which has all of them."""
        indices = self.driver.empty(self.shape, np.float32)
        self._launch_kernel(
            "find_indices",
            len(self),
            sorted_values=self.driver.upload_array(sorted_values.astype(np.float64)),
            n_sorted=len(sorted_values),
            indices=indices,
        )
        return DeviceVector(self.driver, indices)


class DeviceIntegerWeights:
    """Row weights that are quantized to int64, in device memory, and their sum."""

    def __init__(self, driver: CudaDriver, array: DeviceArray, total_weight: int) -> None:
        self.driver = driver
        self.array = array
        self.total_weight = total_weight

    def __len__(self) -> int:
        return len(self.array)

    def sum(self) -> int:
        return self.total_weight

    def sample_rows(self, max_period: int, uniform_period: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of a weighted sample, in any order, and the weight that each represents.

        ``data.quantile_sketch`` specifies the sample.
        """
        driver = self.driver
        program = get_vectors_program(np.dtype(np.float64))
        capacity = 0
        for _ in range(2):  # the first launch only counts the rows
            sample = driver.empty((capacity, 2), np.int64)
            n_sampled = driver.zeros((1,), np.int64)
            arguments = {
                "integer_weights": self.array,
                "count": len(self),
                "max_period": max_period,
                "uniform_period": uniform_period,
                "capacity": capacity,
                "sample": sample,
                "n_sampled": n_sampled,
            }
            driver.launch_kernel(program, "sample_by_weight", len(self), arguments)
            capacity = int(driver.download_array(n_sampled)[0])
        row_indices, sampled_weights = driver.download_array(sample).T.copy()
        return row_indices, sampled_weights


def upload_vector(driver: CudaDriver, values: Any, dtype: Any) -> DeviceVector:
    """Copy a 1-D array of ``RAW_DTYPES``, from the host or the device, as a float ``dtype``."""
    matrix = RawMatrix([values], np.dtype(dtype), np.full(1, np.nan))
    return DeviceVector(driver, decode_columns(driver, matrix)[0])
