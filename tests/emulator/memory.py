"""Emulated device memory, which is poisoned on allocation and has guard pages on both sides."""

import ctypes
import mmap

import numpy as np

POISON = 0xA5
_ALIGNMENT_BYTES = 16
_GUARD_BYTES = 1 << 20
_RED_ZONE_BYTES = 256
_PROT_NONE = 0
_libc = ctypes.CDLL(None)


def _round_up(value, multiple):
    return -(-value // multiple) * multiple


class Allocation:
    """A uint8 array, ``bytes``, that ends less than 16 bytes before a guard page.

    An access to a guard page faults. Poisoned red zones on both sides detect nearer writes.
    """

    def __init__(self, n_bytes):
        padded_size = _round_up(n_bytes, _ALIGNMENT_BYTES)
        accessible_size = _round_up(padded_size + _RED_ZONE_BYTES, mmap.PAGESIZE)
        mapping = np.frombuffer(mmap.mmap(-1, accessible_size + 2 * _GUARD_BYTES), np.uint8)
        for guard in (mapping[:_GUARD_BYTES], mapping[-_GUARD_BYTES:]):
            address = ctypes.c_void_p(guard.ctypes.data)
            assert _libc.mprotect(address, ctypes.c_size_t(_GUARD_BYTES), _PROT_NONE) == 0
        accessible = mapping[_GUARD_BYTES:-_GUARD_BYTES]
        accessible[:] = POISON
        start = accessible_size - padded_size
        end = start + n_bytes
        self.bytes = accessible[start:end]
        self._red_zones = accessible[start - _RED_ZONE_BYTES : start], accessible[end:]

    def is_intact(self):
        """Return whether both red zones still hold only ``POISON``."""
        return not any(red_zone.tobytes().strip(bytes([POISON])) for red_zone in self._red_zones)
