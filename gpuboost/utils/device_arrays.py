"""Detect user data in GPU memory, and copy it to the host.

Supported are cuDF objects and arrays that export DLPack or the CUDA array interface, such as
those of CuPy, PyTorch and Numba.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpuboost.utils.cupy_import import get_cupy_view, get_pointer_device

_DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_cudf(values: Any) -> bool:
    """Return whether ``values`` is a cuDF DataFrame or Series, without importing cuDF."""
    cudf = sys.modules.get("cudf")
    return cudf is not None and isinstance(values, (cudf.DataFrame, cudf.Series))


def _get_array_interface_device_id(values: Any) -> int | None:
    """Return the device ID from the CUDA array interface, or None if CuPy cannot use it."""
    is_instance_attribute = "__cuda_array_interface__" in getattr(values, "__dict__", ())
    if not (is_instance_attribute or hasattr(type(values), "__cuda_array_interface__")):
        return None
    try:
        interface = values.__cuda_array_interface__
    except (AttributeError, TypeError, NotImplementedError):  # unsupported for this dtype
        return None
    if interface.get("mask") is not None:
        return None
    return get_pointer_device(interface["data"][0])


def get_array_device_id(values: Any) -> int | None:
    """Return the ID of the GPU that holds ``values``, or None for host data."""
    if isinstance(values, np.ndarray):
        return None
    if is_cudf(values):  # cuDF uses only the current device
        return get_pointer_device(0)
    if not hasattr(type(values), "__dlpack_device__"):
        return _get_array_interface_device_id(values)
    try:
        device_type, device_id = values.__dlpack_device__()
    except (TypeError, BufferError):  # Arrow defines the method, but it raises for strings
        return None
    return int(device_id) if device_type in _DLPACK_CUDA_DEVICE_TYPES else None


def to_host(values: Any) -> Any:
    """Copy a cuDF object to pandas or a device array to NumPy. Host data is returned unchanged."""
    if is_cudf(values):
        return values.to_pandas()
    if get_array_device_id(values) is None:
        return values
    array = get_cupy_view(values)
    with activate_array_device(array):
        return array.get()


def activate_array_device(array: Any) -> AbstractContextManager:
    """Return a context in which the device of a CuPy ``array`` is current; a no-op for host data.

    CuPy launches kernels on the current device, which may differ from that of ``array``.
    """
    return nullcontext() if get_array_device_id(array) is None else array.device
