"""The columns of a LightGBM model.

The file lists the categories of each pandas ``category`` column, but not which column that was.
They are matched by their order, and by the values that each feature had in training.
"""

import warnings
from typing import NamedTuple

import numpy as np

from gpuboost.data.schema import ColumnSchema
from gpuboost.serialization.lightgbm.text_format import ModelText
from gpuboost.serialization.validation import check_condition

# Scores of a match. By default, LightGBM takes only `category` columns as categorical.
_CATEGORICAL_MATCH_SCORE = 4
_EXACT_RANGE_MATCH_SCORE = 1


class _Feature(NamedTuple):
    is_categorical: bool
    values: list  # its category codes, or its minimum and maximum. Empty if it has one bin


def _read_features(text: ModelText) -> list[_Feature]:
    declared_indices = text.params.get("categorical_feature", "").split(",")
    features = []
    for index, description in enumerate(text.header["feature_infos"].split()):
        if description == "none":
            features.append(_Feature(str(index) in declared_indices, []))
        elif description.startswith("["):
            features.append(_Feature(False, list(map(float, description[1:-1].split(":")))))
        else:
            codes = {int(code) for code in description.split(":")}
            features.append(_Feature(True, sorted(code for code in codes if code >= 0)))
    return features


def _score_matches(features: list[_Feature], category_lists: list[list]) -> np.ndarray:
    """Return how well each list fits each feature, or -inf. Shape (n_lists, n_features).

    An exact range is evidence only for strings, for which a wrong match makes ``predict`` raise.
    """
    is_categorical = np.array([feature.is_categorical for feature in features])
    max_values = np.array([max(feature.values, default=0) for feature in features], np.float64)
    has_codes = [all(value >= 0 and value % 1 == 0 for value in values) for _, values in features]
    scores = np.empty((len(category_lists), len(features)))
    for list_index, categories in enumerate(category_lists):
        max_code = max(len(categories) - 1, 0)
        has_strings = any(isinstance(category, str) for category in categories)
        range_scores = _EXACT_RANGE_MATCH_SCORE * has_strings * (max_values == max_code)
        row_scores = _CATEGORICAL_MATCH_SCORE * is_categorical + range_scores
        scores[list_index] = np.where(has_codes & (max_values <= max_code), row_scores, -np.inf)
    return scores


def _align_prefixes(scores: np.ndarray) -> np.ndarray:
    """Entry [i, j] is the best score of the first i lists, in order, in the first j features."""
    totals = np.full(np.add(scores.shape, 1), -np.inf)
    totals[0] = 0
    for list_index, row_scores in enumerate(scores):
        totals[list_index + 1, 1:] = np.maximum.accumulate(totals[list_index, :-1] + row_scores)
    return totals


def _match_category_lists(features: list[_Feature], category_lists: list[list]) -> list[set]:
    """Return each feature's categories in all the best alignments. None means plain numbers."""
    message = "pandas_categorical does not fit the features of feature_infos"
    check_condition(len(category_lists) <= len(features), message)
    scores = _score_matches(features, category_lists)
    prefixes = _align_prefixes(scores)
    suffixes = _align_prefixes(scores[::-1, ::-1])[::-1, ::-1]
    best_score = prefixes[-1, -1]
    check_condition(np.isfinite(best_score), message)
    can_be_unmatched = (prefixes[:, :-1] + suffixes[:, 1:] == best_score).any(axis=0)
    candidates: list[set] = [{None} if is_possible else set() for is_possible in can_be_unmatched]
    is_match = prefixes[:-1, :-1] + scores + suffixes[1:, 1:] == best_score
    for list_index, feature_index in np.argwhere(is_match):
        categories = tuple(category_lists[list_index])
        are_codes = categories == tuple(range(len(categories)))
        candidates[feature_index].add(None if are_codes else categories)
    return candidates


def read_feature_names(text: ModelText) -> tuple[str, ...] | None:
    """Return None if they are those that LightGBM gives to the columns of an array."""
    names = tuple(text.header["feature_names"].split(" "))
    return None if names == tuple(f"Column_{index}" for index in range(len(names))) else names


def read_columns(text: ModelText) -> tuple[tuple[ColumnSchema, ...], dict[int, np.ndarray]]:
    """Return the columns and, by the index of each categorical one, its levels' LightGBM codes."""
    features = _read_features(text)
    names = text.header["feature_names"].split(" ")
    check_condition(
        len(features) == len(names) == int(text.header["max_feature_idx"]) + 1,
        "feature_names, feature_infos and max_feature_idx differ in their number of features",
    )
    columns = []
    level_codes = {}
    ambiguous_names = []
    for index, candidates in enumerate(_match_category_lists(features, text.pandas_categories)):
        is_categorical, values = features[index]
        is_ambiguous = len(candidates) > 1
        categories = None if is_ambiguous else candidates.pop()
        if not values:
            columns.append(ColumnSchema("empty"))
            continue
        if is_ambiguous:
            ambiguous_names.append(names[index])
        if is_categorical:
            level_codes[index] = np.array(range(len(categories)) if categories else values, int)
            columns.append(ColumnSchema("category", categories or tuple(values), is_ambiguous))
        elif categories:
            columns.append(ColumnSchema("ordinal", categories))
        else:
            columns.append(ColumnSchema("float64", has_unnamed_levels=is_ambiguous))
    if ambiguous_names:
        warnings.warn(
            f"This LightGBM file does not show which categories, if any, {ambiguous_names} had. "
            "Pass those that are categorical as the codes used in training (pandas' .cat.codes)",
            stacklevel=6,
        )
    return tuple(columns), level_codes
