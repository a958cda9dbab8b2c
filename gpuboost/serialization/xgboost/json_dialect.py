"""XGBoost's dialect of JSON: raw UTF-8, ``Infinity``, and floats that never look like integers."""

import json
import re
from typing import Any

import numpy as np

# XGBoost cannot read the escape sequences of these characters.
UNSUPPORTED_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def _encode_float_array(array: np.ndarray) -> str:
    """Encode each value with nine significant digits, which identify a float32."""
    template = ",".join(["%.8e"] * len(array))
    numbers = template % tuple(array.tolist())
    numbers = numbers.replace("0.00000000e+00", "0.0").replace("inf", "Infinity")
    return f"[{numbers}]"


def _encode_value(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{_encode_value(key)}:{_encode_value(item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_encode_value, value)) + "]"
    if not isinstance(value, np.ndarray):
        return json.dumps(value, ensure_ascii=False)
    if value.dtype.kind == "f":
        return _encode_float_array(value)
    return json.dumps(value.tolist(), separators=(",", ":"))


def dumps(document: dict[str, Any]) -> bytes:
    """Serialize ``document``, which may contain dicts, lists, 1-D arrays, strings and integers."""
    return _encode_value(document).encode()


def read_json_array(values: Any, dtype: Any, name: str) -> np.ndarray:
    """Convert a JSON list or a UBJSON typed array to a 1-D array. Errors refer to it as ``name``.

    Floats are accepted only if ``dtype`` is a float type, and booleans only if it is not.
    """
    array = np.asarray(values)
    allowed_kinds = "iuf" if np.dtype(dtype).kind == "f" else "iub"
    if array.ndim != 1 or (len(array) and array.dtype.kind not in allowed_kinds):
        raise ValueError(f"{name} is not a one-dimensional array of {np.dtype(dtype)} values")
    return array.astype(dtype)
