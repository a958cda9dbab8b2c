"""The attributes in which a model stores the scores and the intervals of its search.

They describe the trees as they were when the fit ended. A checksum of those trees is stored with
them, so that they are not served for a model that was sliced, continued or edited.
"""

import json
import zlib
from typing import Any

import numpy as np

from gpuboost.model.model import Model

RESULTS_ATTRIBUTE = "search_results"
INTERVALS_ATTRIBUTE = "prediction_intervals"
CHECKSUM_ATTRIBUTE = "search_checksum"
RECORD_ATTRIBUTES = (RESULTS_ATTRIBUTE, INTERVALS_ATTRIBUTE, CHECKSUM_ATTRIBUTE)


def compute_model_checksum(model: Model) -> str:
    """Return the CRC-32 of the intercept and the node values."""
    checksum = zlib.crc32(np.ascontiguousarray(model.base_margins, "<f8").data)
    return str(zlib.crc32(np.ascontiguousarray(model.forest.value, "<f8").data, checksum))


def remove_search_record(attributes: dict[str, str]) -> dict[str, str]:
    """Return a copy of ``attributes`` for a model with other trees."""
    return {name: value for name, value in attributes.items() if name not in RECORD_ATTRIBUTES}


def get_record_attribute(model: Model, name: str) -> str | None:
    """Return one of ``RECORD_ATTRIBUTES``, or None if it is absent or describes other trees."""
    if name not in model.attributes:
        return None
    is_current = model.attributes.get(CHECKSUM_ATTRIBUTE) == compute_model_checksum(model)
    return model.attributes[name] if is_current else None


def load_search_results(model: Model) -> dict[str, Any] | None:
    """Return the object in ``RESULTS_ATTRIBUTE``, which docs/model-file.md describes, or None."""
    text = get_record_attribute(model, RESULTS_ATTRIBUTE)
    return None if text is None else json.loads(text)
