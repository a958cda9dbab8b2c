"""Conversion of one LightGBM tree. Its splits become the first nodes, and its leaves the rest."""

from typing import NamedTuple

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.serialization.lightgbm.text_format import Section, parse_array
from gpuboost.serialization.source_trees import SourceTree
from gpuboost.serialization.validation import check_condition

# The bits of `decision_type`.
_CATEGORICAL_BIT = 1
_DEFAULT_LEFT_BIT = 2
_ZERO_IS_MISSING_BIT = 4  # 0 and NaN take the default direction
_NAN_IS_MISSING_BIT = 8  # NaN does. With neither bit, NaN is 0
_ZERO_BOUND = float(np.float32(1e-35))  # LightGBM reads a value up to this magnitude as 0


class _NumericTests(NamedTuple):
    threshold: np.ndarray
    missing_left: np.ndarray
    is_swapped: np.ndarray  # whether the children change sides


def has_zero_as_missing(tree: Section) -> bool:
    """Whether a numeric split treats 0 as a missing value."""
    decision_types = parse_array(tree, "decision_type", np.int64, int(tree["num_leaves"]) - 1)
    bits = decision_types & (_CATEGORICAL_BIT | _ZERO_IS_MISSING_BIT)
    return bool((bits == _ZERO_IS_MISSING_BIT).any())


def _convert_numeric_tests(
    bounds: np.ndarray, decision_types: np.ndarray, is_ordinal: np.ndarray
) -> _NumericTests:
    """Convert the tests ``x <= bound`` to ``x < threshold``."""
    is_default_left = decision_types & _DEFAULT_LEFT_BIT != 0
    has_default = decision_types & (_ZERO_IS_MISSING_BIT | _NAN_IS_MISSING_BIT) != 0
    missing_left = np.where(has_default, is_default_left, bounds >= 0)
    is_zero_left = np.where(decision_types & _ZERO_IS_MISSING_BIT, is_default_left, bounds >= 0)
    zero_thresholds = np.where(is_zero_left, np.nextafter(_ZERO_BOUND, 1), -_ZERO_BOUND)
    thresholds = np.where(
        np.abs(bounds) <= _ZERO_BOUND, zero_thresholds, np.nextafter(bounds, np.inf)
    )
    thresholds = np.where(is_ordinal, np.floor(bounds) + 1, thresholds)
    is_swapped = bounds == np.inf  # no threshold sends infinity left, but -inf sends all right
    return _NumericTests(
        np.where(is_swapped, -np.inf, thresholds), missing_left != is_swapped, is_swapped
    )


def _check_zero_as_missing(
    schema: Schema, features: np.ndarray, decision_types: np.ndarray, tests: _NumericTests
) -> None:
    """Reject a numeric split that the sentinel 0 of ``schema`` would change or would not reach."""
    is_zero_missing = decision_types & _ZERO_IS_MISSING_BIT != 0
    is_ordinal = schema.column_kinds[features] == "ordinal"
    separates_zero_from_nan = (tests.threshold > 0) != tests.missing_left
    is_numeric_split = decision_types & _CATEGORICAL_BIT == 0
    is_unsupported = is_numeric_split & separates_zero_from_nan & (is_zero_missing == is_ordinal)
    if is_unsupported.any():
        name = schema.display_names[features[is_unsupported.argmax()]]
        raise ValueError(
            f"zero_as_missing is not supported for {name!r}: it is an ordered categorical column, "
            "or a tree was trained without that parameter"
        )


def _read_category_sets(
    tree: Section,
    node_indices: np.ndarray,
    features: np.ndarray,
    bounds: np.ndarray,
    level_codes: dict[int, np.ndarray],
) -> dict[int, np.ndarray]:
    """Return the level indices that go left. A categorical split's bound indexes its bitset."""
    if not len(node_indices):
        return {}
    n_sets = int(tree["num_cat"])
    offsets = parse_array(tree, "cat_boundaries", np.int64, n_sets + 1)
    words = parse_array(tree, "cat_threshold", np.uint32, offsets[-1])
    check_condition(
        np.isin(bounds[node_indices], np.arange(n_sets)).all()
        and (np.diff([0, *offsets]) >= 0).all(),
        f"tree {tree['Tree']} has an invalid index into cat_threshold",
    )
    category_sets = {}
    for node_index in node_indices.tolist():
        set_index = int(bounds[node_index])
        bitset = words[offsets[set_index] : offsets[set_index + 1]].astype("<u4")
        codes = np.flatnonzero(np.unpackbits(bitset.view(np.uint8), bitorder="little"))
        is_left = np.isin(level_codes[features[node_index]], codes)
        check_condition(
            is_left.sum() == len(codes),
            f"tree {tree['Tree']} splits on a category that feature_infos does not list",
        )
        category_sets[node_index] = np.flatnonzero(is_left)
    return category_sets


def read_tree(
    tree: Section,
    output: int,
    value_scale: float,
    schema: Schema,
    level_codes: dict[int, np.ndarray],
) -> SourceTree:
    """Convert ``tree``. Its covers are row counts, by which LightGBM weights SHAP values."""
    check_condition(
        tree.get("is_linear", "0") == "0",
        "it has linear trees (linear_tree=true), but gpuboost's leaves are constants",
    )
    n_leaves = int(tree["num_leaves"])
    n_splits = n_leaves - 1
    values = parse_array(tree, "leaf_value", np.float64, n_leaves) * value_scale
    counts = parse_array(tree, "leaf_count", np.float64, n_leaves) if n_splits else np.ones(1)
    features, decision_types, left, right = (
        parse_array(tree, key, np.int64, n_splits)
        for key in ("split_feature", "decision_type", "left_child", "right_child")
    )
    bounds = parse_array(tree, "threshold", np.float64, n_splits)
    children = np.stack([left, right])
    check_condition((children < n_splits) & (~children < n_leaves), "a child index is out of range")
    check_condition(
        (features >= 0) & (features < len(schema.columns)), "a feature index is out of range"
    )
    kinds = schema.column_kinds[features]
    is_categorical = decision_types & _CATEGORICAL_BIT != 0
    check_condition(
        (is_categorical == (kinds == "category")) & (kinds != "empty"),
        f"a split of tree {tree['Tree']} does not match the type of its feature in feature_infos",
    )
    tests = _convert_numeric_tests(bounds, decision_types, kinds == "ordinal")
    if schema.missing == 0:
        _check_zero_as_missing(schema, features, decision_types, tests)
    children = np.where(children < 0, n_splits + ~children, children)
    left, right = np.where(tests.is_swapped, children[::-1], children)

    def append_leaves(split_values: np.ndarray) -> np.ndarray:
        return np.concatenate([split_values, np.full(n_leaves, -1)])

    return SourceTree(
        output=output,
        left=append_leaves(left),
        right=append_leaves(right),
        feature=append_leaves(features),
        threshold=append_leaves(np.where(is_categorical, np.nan, tests.threshold)),
        missing_left=append_leaves(tests.missing_left & ~is_categorical),
        value=np.concatenate([np.zeros(n_splits), values]),
        gain=append_leaves(parse_array(tree, "split_gain", np.float64, n_splits)),
        cover=np.concatenate([np.zeros(n_splits), counts]),
        category_sets=_read_category_sets(
            tree, np.flatnonzero(is_categorical), features, bounds, level_codes
        ),
    )
