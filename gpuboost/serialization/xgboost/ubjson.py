"""A reader and a writer for XGBoost's dialect of UBJSON. Typed arrays are NumPy arrays.

XGBoost reads only int64 lengths, which general-purpose UBJSON libraries do not write.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

# UBJSON's type markers for numbers, and the format characters of `struct` and NumPy for them.
_FORMATS_BY_MARKER = {b"i": "b", b"U": "B", b"I": "h", b"l": "i", b"L": "q", b"d": "f", b"D": "d"}
_STRUCTS_BY_MARKER = {
    marker: struct.Struct(f">{format}") for marker, format in _FORMATS_BY_MARKER.items()
}
_MARKERS_BY_DTYPE = {np.dtype(format): marker for marker, format in _FORMATS_BY_MARKER.items()}
_INTEGER_MARKERS = b"iUIlL"
_CONSTANTS_BY_MARKER = {b"Z": None, b"T": True, b"F": False}


class _Parser:
    """A recursive descent parser. ``offset`` is the index of the next byte of ``content``."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.offset = 0

    def read_bytes(self, n_bytes: int) -> bytes:
        begin = self.offset
        self.offset += n_bytes
        if self.offset > len(self.content):
            raise ValueError("it is truncated")
        return self.content[begin : self.offset]

    def consume_marker(self, marker: bytes) -> bool:
        """Advance past the next byte if it is ``marker``, and return whether it was."""
        if not self.content.startswith(marker, self.offset):
            return False
        self.offset += 1
        return True

    def read_length(self) -> int:
        """Read an item count. Each item takes at least a byte, so the bytes left bound it."""
        marker = self.read_bytes(1)
        length = self.read_value(marker) if marker in _INTEGER_MARKERS else -1
        if not 0 <= length <= len(self.content) - self.offset:
            raise ValueError(f"it is truncated, or has an invalid length before byte {self.offset}")
        return length

    def read_string(self) -> str:
        return self.read_bytes(self.read_length()).decode()

    def iter_items(self, end_marker: bytes) -> Iterator[Any]:
        """Yield once before each item of an array or an object. The caller reads the item."""
        if self.consume_marker(b"#"):
            yield from range(self.read_length())
        else:
            while not self.consume_marker(end_marker):
                yield None

    def read_typed_array(self) -> np.ndarray:
        """Read the array that follows ``[$``, as a read-only big-endian array."""
        format = _FORMATS_BY_MARKER.get(self.read_bytes(1))
        if format is None or not self.consume_marker(b"#"):
            raise ValueError(f"it has a malformed array before byte {self.offset}")
        dtype = np.dtype(f">{format}")
        return np.frombuffer(self.read_bytes(self.read_length() * dtype.itemsize), dtype)

    def read_value(self, marker: bytes = b"") -> Any:
        """Read one value. Pass its type ``marker`` if that has been read already."""
        marker = marker or self.read_bytes(1)
        number_struct = _STRUCTS_BY_MARKER.get(marker)
        if number_struct is not None:
            return number_struct.unpack(self.read_bytes(number_struct.size))[0]
        if marker == b"[":
            if self.consume_marker(b"$"):
                return self.read_typed_array()
            return [self.read_value() for _ in self.iter_items(b"]")]
        if marker == b"{":
            return {self.read_string(): self.read_value() for _ in self.iter_items(b"}")}
        if marker == b"S":
            return self.read_string()
        if marker not in _CONSTANTS_BY_MARKER:
            raise ValueError(f"it has the unknown type marker {marker!r} at byte {self.offset - 1}")
        return _CONSTANTS_BY_MARKER[marker]


def loads(content: bytes) -> Any:
    """Parse ``content``, which must be exactly one UBJSON value."""
    parser = _Parser(content)
    document = parser.read_value()
    if parser.offset < len(content):
        raise ValueError(f"it has trailing data at byte {parser.offset}")
    return document


def _encode_int64(value: int) -> bytes:
    return b"L" + _STRUCTS_BY_MARKER[b"L"].pack(value)


def _encode_string(text: str) -> bytes:
    """Return the length and the UTF-8 bytes. There is no type marker, as in an object's key."""
    encoded = text.encode()
    return _encode_int64(len(encoded)) + encoded


def _iter_encoded_chunks(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for key, item in value.items():
            yield _encode_string(key)
            yield from _iter_encoded_chunks(item)
        yield b"}"
    elif isinstance(value, list):
        yield b"[#" + _encode_int64(len(value))
        for item in value:
            yield from _iter_encoded_chunks(item)
    elif isinstance(value, np.ndarray):
        yield b"[$" + _MARKERS_BY_DTYPE[value.dtype] + b"#" + _encode_int64(len(value))
        yield value.astype(value.dtype.newbyteorder(">")).tobytes()
    elif isinstance(value, str):
        yield b"S" + _encode_string(value)
    else:
        yield _encode_int64(value)


def dumps(document: dict[str, Any]) -> bytes:
    """Serialize ``document``, which may contain dicts, lists, 1-D arrays, strings and integers."""
    return b"".join(_iter_encoded_chunks(document))
