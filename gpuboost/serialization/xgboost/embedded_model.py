"""The copy of the gpuboost model file inside a UBJSON export, which makes reloading it lossless.

XGBoost and Treelite both ignore the top-level key "Config". XGBoost drops it when it saves the
model again, so the copy cannot become stale.
"""

import zlib
from typing import Any

import numpy as np

from gpuboost.model.model import Model
from gpuboost.serialization import json_format
from gpuboost.serialization.validation import check_condition
from gpuboost.serialization.xgboost import ubjson

_CONFIG_KEY = "Config"
_MODEL_KEY = "gpuboost_model"
_TRAILER_BYTES = 10  # the big-endian int64 value of "crc32", and two closing braces


def _replace_checksum(content: bytes) -> bytes:
    """Return ``content`` with the CRC-32 of all the bytes before its trailer in that trailer."""
    payload = content[:-_TRAILER_BYTES]
    return payload + zlib.crc32(payload).to_bytes(8, "big") + b"}}"


def dumps_with_model(document: dict[str, Any], model: Model) -> bytes:
    """Return XGBoost's ``document`` as UBJSON, with the compressed model file of ``model``."""
    compressed_file = np.frombuffer(zlib.compress(json_format.dumps(model), level=1), np.uint8)
    config = {_MODEL_KEY: compressed_file, "crc32": 0}
    return _replace_checksum(ubjson.dumps({**document, _CONFIG_KEY: config}))


def extract_model_file(document: dict[str, Any], content: bytes) -> bytes | None:
    """Return the model file in ``document``, the parsed ``content``, or None if it has none."""
    compressed_file = document.get(_CONFIG_KEY, {}).get(_MODEL_KEY)
    if compressed_file is None:
        return None
    check_condition(
        content == _replace_checksum(content),
        "checksum mismatch: it has changed since it was saved. "
        f'If you edited it, remove its "{_CONFIG_KEY}" key',
    )
    try:
        return zlib.decompress(compressed_file.tobytes())
    except zlib.error as error:
        raise ValueError(f'"{_MODEL_KEY}" cannot be decompressed: {error}') from None
