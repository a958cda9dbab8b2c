"""Checksummed cache files, which any process may read or replace at any time."""

import contextlib
import os
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path

DEFAULT_CACHE_DIRECTORY = "~/.cache/gpuboost"
_CHECKSUM_BYTES = 4


def get_user_cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("GPUBOOST_CACHE_DIR") or DEFAULT_CACHE_DIRECTORY))


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def read_cache_entry(directories: Iterable[Path], name: str) -> bytes | None:
    """Return the first intact entry ``name`` in ``directories``, or None."""
    for directory in directories:
        with contextlib.suppress(OSError):
            data = (directory / name).read_bytes()
            content = data[_CHECKSUM_BYTES:]
            if data[:_CHECKSUM_BYTES] == _compute_checksum(content):
                return content
    return None


def write_cache_entry(directories: Iterable[Path], name: str, content: bytes) -> Path | None:
    """Write atomically to the first writable of ``directories``, and return it, or None."""
    for directory in directories:
        temporary_path = directory / f".{uuid.uuid4().hex}.tmp"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(content) + content)
            temporary_path.replace(directory / name)
        except OSError:
            with contextlib.suppress(OSError):
                temporary_path.unlink()
        else:
            return directory
    return None
