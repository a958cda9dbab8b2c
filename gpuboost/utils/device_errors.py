"""Exceptions that a GPU backend raises."""


class DeviceUnavailableError(Exception):
    """A GPU cannot be used. ``has_gpu`` is False if the machine has no GPU at all."""

    def __init__(self, reason: str, has_gpu: bool) -> None:
        super().__init__(reason)
        self.has_gpu = has_gpu


class DeviceOutOfMemoryError(MemoryError):
    """A device allocation failed. ``total_bytes`` is the memory capacity of the device."""

    def __init__(self, detail: str, total_bytes: int) -> None:
        super().__init__(f"Out of GPU memory (capacity: {total_bytes / 1e9:.3g} GB). {detail}")
        self.total_bytes = total_bytes
