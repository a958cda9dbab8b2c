"""Import CuPy on first use, and wrap other libraries' device arrays with it."""

import importlib
import shutil
from typing import Any

from gpuboost.utils.device_errors import DeviceUnavailableError

_INSTALL_INSTRUCTIONS = (
    'pip install "cupy-cuda13x[ctk]" "cuda-bindings==13.*", '
    "or the same with 12 for a CUDA 12 driver or a V100"
)


def import_cupy() -> Any:
    """Return the ``cupy`` module, or raise ``DeviceUnavailableError`` with the install command."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        has_driver = shutil.which("nvidia-smi") is not None
        message = f"CuPy cannot be imported ({error}). Run: {_INSTALL_INSTRUCTIONS}."
        if not has_driver:
            message += " No NVIDIA driver was found either."
        raise DeviceUnavailableError(message, has_driver) from error


def get_cupy_view(array: Any) -> Any:
    """Return a zero-copy CuPy view of a device array of any library.

    The current stream is ordered after the stream that produces ``array``.
    """
    cupy = import_cupy()
    if isinstance(array, cupy.ndarray):
        return array
    if hasattr(array, "__dlpack__"):
        return cupy.from_dlpack(array)
    address = array.__cuda_array_interface__["data"][0]
    # `asarray` copies unless the device that owns the memory is current.
    with cupy.cuda.Device(get_pointer_device(address)):
        return cupy.asarray(array)


def get_pointer_device(address: int) -> int | None:
    """Return the ID of the device that owns ``address``, or of the current device if it is 0.

    Return None if CuPy cannot be imported.
    """
    try:
        runtime = import_cupy().cuda.runtime
    except DeviceUnavailableError:
        return None
    if not address:
        return runtime.getDevice()
    return runtime.pointerGetAttributes(address).device
