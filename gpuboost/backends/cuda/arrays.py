"""Typed device arrays, and the type check of kernel arguments, which CuPy does not perform."""

import math
from typing import Any

import numpy as np

from gpuboost.backends.cuda.program_builder import KernelParameter


class DeviceArray:
    """A C-contiguous array in device memory.

    ``memory`` is a 1-D uint8 CuPy array, so ``dtype`` may be any structured type. ``lease`` is the
    ``graphs.BufferLease`` of a temporary buffer in a recording, and otherwise None.
    """

    def __init__(
        self, memory: Any, shape: tuple[int, ...], dtype: np.dtype, lease: Any = None
    ) -> None:
        self.memory = memory
        self.shape = shape
        self.dtype = dtype
        self.lease = lease

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> "DeviceArray":
        """Return a view along the first axis."""
        selection = range(len(self))[index]
        item_shape = self.shape[1:]
        if isinstance(selection, int):
            first_item = selection
            n_items = 1
            shape = item_shape
        elif selection.step == 1:
            first_item = selection.start
            n_items = len(selection)
            shape = (n_items, *item_shape)
        else:
            raise IndexError(
                f"A DeviceArray is contiguous, so a slice must have step 1, not {selection.step}"
            )
        item_bytes = math.prod(item_shape) * self.dtype.itemsize
        memory = self.memory[first_item * item_bytes : (first_item + n_items) * item_bytes]
        return DeviceArray(memory, shape, self.dtype, self.lease)

    def ravel(self) -> "DeviceArray":
        """Return a 1-D view."""
        return DeviceArray(self.memory, (math.prod(self.shape),), self.dtype, self.lease)

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        raise TypeError("A DeviceArray does not convert to NumPy implicitly. Use `download_array`.")


def convert_kernel_argument(kernel_name: str, parameter: KernelParameter, value: Any) -> Any:
    """Return ``value`` in the form that CuPy passes to ``parameter``, or raise ``TypeError``.

    Device arrays and NumPy scalars must have the parameter's dtype. A Python number is converted
    to that dtype, and an integer out of its range raises ``OverflowError``.
    """
    dtype = parameter.dtype
    if parameter.is_array:
        if isinstance(value, DeviceArray) and value.dtype == dtype:
            return value.memory
    elif isinstance(value, np.generic):
        if value.dtype == dtype:
            return value
    elif isinstance(value, float if dtype.kind == "f" else int):
        return dtype.type(value)
    expected_type = f"a device array of {dtype}" if parameter.is_array else dtype
    actual_type = f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()
    raise TypeError(f"{kernel_name}: {parameter.name} must be {expected_type}, not {actual_type}")
