"""The sections of a LightGBM text model, as strings."""

import json
import re
from typing import NamedTuple

import numpy as np

from gpuboost.serialization.validation import check_condition

Section = dict[str, str]  # the lines `key=value`. A line without "=" has the value ""

_PARAMETER_PATTERN = re.compile(r"^\[(\w+): (.*)\]$", re.MULTILINE)
_PANDAS_CATEGORIES_PATTERN = re.compile(r"^pandas_categorical:(.*)$", re.MULTILINE)


class ModelText(NamedTuple):
    header: Section
    trees: list[Section]
    params: dict[str, str]  # of training
    pandas_categories: list[list]  # of each column that had the pandas dtype `category`, in order


def _parse_section(text: str) -> Section:
    return {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}


def parse_model_text(content: bytes) -> ModelText:
    """Split a file into its sections. Raises ``ValueError`` if it is truncated."""
    text = re.sub(r"[ \t]*\r\n?|[ \t]+\n", "\n", content.decode("utf-8-sig"))
    body, end_marker, footer = text.partition("\nend of trees")
    categories_match = _PANDAS_CATEGORIES_PATTERN.search(footer)
    check_condition(
        bool(end_marker and (categories_match or "\nend of parameters" in footer)),
        "it is truncated",
    )
    header, *trees = map(_parse_section, re.split(r"\n(?=Tree=)", body))
    tree_indices = [tree["Tree"] for tree in trees]
    first_index = int(tree_indices[0]) if trees else 0
    n_trees = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(trees)
    check_condition(
        tree_indices == [str(first_index + index) for index in range(n_trees)],
        f"it has {len(trees)} trees, which are not the {n_trees} consecutive ones of tree_sizes",
    )
    try:
        pandas_categories = json.loads(categories_match[1]) if categories_match else None
    except ValueError as error:
        raise ValueError(f"pandas_categorical is truncated or malformed: {error}") from None
    return ModelText(
        header, trees, dict(_PARAMETER_PATTERN.findall(footer)), pandas_categories or []
    )


def parse_array(tree: Section, key: str, dtype: type, length: int) -> np.ndarray:
    """Return the ``length`` numbers of ``tree[key]``."""
    try:
        array: np.ndarray = np.array(tree[key].split() if length else [], dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{key} of tree {tree['Tree']} has an invalid number: {error}") from None
    if len(array) != length:
        raise ValueError(f"{key} of tree {tree['Tree']} has {len(array)} values; expected {length}")
    return array
