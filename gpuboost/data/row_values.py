"""Labels or weights, stored on the host, on a GPU or on both."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from gpuboost.data.raw_matrix import RAW_DTYPES
from gpuboost.utils.cupy_import import get_cupy_view
from gpuboost.utils.device_arrays import get_array_device_id, is_cudf
from gpuboost.utils.device_errors import DeviceOutOfMemoryError

# A 1-D NumPy array or a `backends.cuda.vectors.DeviceVector`.
Vector = Any


class RowValues:
    """An array with a host copy, a GPU copy or both.

    ``host_source`` is the host array, or a function that builds it on first use. Values that were
    validated on a GPU are therefore copied to the host only if host code reads them.
    """

    def __init__(
        self, host_source: np.ndarray | Callable[[], np.ndarray], device_vector: Vector = None
    ) -> None:
        self._host_source = host_source
        self.device_vector = device_vector

    def __reduce__(self) -> tuple:
        return RowValues, (self.get_host_array(),)

    @property
    def is_on_host(self) -> bool:
        return not callable(self._host_source)

    def get_host_array(self) -> np.ndarray:
        if callable(self._host_source):
            self._host_source = self._host_source()
        return self._host_source

    def get_values(self) -> Vector:
        """Return the GPU copy if there is one, else the host array."""
        device_vector = self.device_vector
        return self.get_host_array() if device_vector is None else device_vector

    def upload(self, backend: Any) -> Vector:
        """Return the values on the GPU of ``backend``. A new copy is not cached."""
        device_vector = self.device_vector
        if device_vector is not None and device_vector.driver.name == backend.name:
            return device_vector
        host_array = self.get_host_array()
        return backend.upload_vector(host_array, host_array.dtype)

    def copy_with_device_vector(self, device_vector: Vector) -> "RowValues":
        """Return values with another GPU copy, or none, and the same host array."""
        host_source = self._host_source if self.is_on_host else self.get_host_array
        return RowValues(host_source, device_vector)


def _is_numeric_without_nulls(series: Any) -> bool:
    """Return whether a cuDF series has one of ``RAW_DTYPES`` and no nulls."""
    return (
        isinstance(series.dtype, np.dtype) and series.dtype in RAW_DTYPES and not series.null_count
    )


def get_numeric_vector(values: Any, backend: Any) -> Any:
    """Return ``values`` as an array that ``backend.upload_vector`` accepts, or None."""
    shape: tuple[int, ...] = getattr(values, "shape", ())
    if len(shape) != 1 or not shape[0]:
        return None
    device_id = get_array_device_id(values)
    if device_id is None:
        if isinstance(values, np.ma.MaskedArray):
            return None
        array = np.asarray(values)
    elif backend.name != f"cuda:{device_id}":
        return None
    elif is_cudf(values):
        if not _is_numeric_without_nulls(values):
            return None
        array = values.to_cupy(copy=False)
    else:
        array = get_cupy_view(values)
    return array if array.dtype in RAW_DTYPES else None


def upload_numeric_vector(values: Any, backend: Any, minimum: float, maximum: float) -> Vector:
    """Copy ``values`` to the GPU of ``backend`` as float64.

    Returns None if ``backend`` is None, if the GPU is out of memory, or if ``values`` is not a
    numeric vector within [``minimum``, ``maximum``].
    """
    if backend is None:
        return None
    # The fit raises its own out-of-memory error later, which states the memory required.
    with suppress(DeviceOutOfMemoryError), backend.activate_context():
        array = get_numeric_vector(values, backend)
        if array is None:
            return None
        vector = backend.upload_vector(array, np.float64)
        if minimum <= vector.min(maximum) and vector.max(minimum) <= maximum:
            return vector
    return None
