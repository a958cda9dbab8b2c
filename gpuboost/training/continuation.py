"""Adapt the initial model of continued training to the categories that the new data adds.

The existing trees treated a new category as a missing value. They are recoded so that they still
do, and therefore predict exactly what they did before.
"""

from dataclasses import replace

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import ColumnSchema
from gpuboost.data.schema_extension import extend_schema
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.constraints import normalize_constraints


def _find_left_codes(
    forest: Forest, feature_index: int, old_column: ColumnSchema, new_column: ColumnSchema
) -> dict[int, np.ndarray]:
    """Return, by node index, the codes of ``new_column`` that each split on it must send left."""
    node_indices = np.flatnonzero(forest.feature == feature_index).tolist()
    n_old_levels = len(old_column.levels)
    # A new level has the old code -1, which indexes the direction of missing values.
    old_codes = np.array([old_column.level_to_code.get(level, -1) for level in new_column.levels])
    left_codes = {}
    for node_index in node_indices:
        if old_column.kind == "ordinal":
            is_left = np.arange(n_old_levels + 1) < forest.threshold[node_index]
        else:
            is_left = np.zeros(n_old_levels + 1, bool)
            is_left[forest.get_node_categories(node_index)] = True
        is_left[-1] = forest.missing_left[node_index]
        left_codes[node_index] = np.flatnonzero(is_left[old_codes]).astype(np.int32)
    return left_codes


def _is_prefix(codes: np.ndarray) -> bool:
    """Return whether the ascending ``codes`` are 0, 1, 2 and so on, which a threshold selects."""
    return len(codes) == 0 or codes[-1] == len(codes) - 1


def _replace_splits(
    forest: Forest, left_codes: dict[int, np.ndarray], columns: list[ColumnSchema]
) -> Forest:
    """Return ``forest`` with a threshold or a category set that selects each of ``left_codes``."""
    threshold = forest.threshold.copy()
    category_sets = {
        node_index: forest.get_node_categories(node_index)
        for node_index in np.flatnonzero(forest.n_categories).tolist()
    }
    for node_index, codes in left_codes.items():
        if columns[forest.feature[node_index]].kind == "ordinal":
            threshold[node_index] = len(codes) or -np.inf
        else:
            threshold[node_index] = np.nan
            category_sets[node_index] = codes
    n_categories = np.zeros_like(forest.n_categories)
    n_categories[list(category_sets)] = list(map(len, category_sets.values()))
    ordered_sets = [category_sets[node_index] for node_index in sorted(category_sets)]
    categories = np.concatenate([np.empty(0, np.int32), *ordered_sets])
    return replace(forest, threshold=threshold, n_categories=n_categories, categories=categories)


def _check_monotone_constraints(
    model: Model, params: ModelParams, columns: list[ColumnSchema]
) -> None:
    """Reject a monotone constraint on an ordered column that is unordered in ``columns``."""
    directions = normalize_constraints(params, model.schema).monotone_constraints or ()
    for feature_index, direction in enumerate(directions):
        was_ordered = model.schema.columns[feature_index].kind == "ordinal"
        if direction and was_ordered and columns[feature_index].kind == "category":
            name = model.schema.display_names[feature_index]
            raise ValueError(
                f"monotone_constraints cannot hold for {name!r}: it has new categories, which the "
                "trees of xgb_model treat as missing values. Declare all ordered categories in "
                "the first fit, or train a new model"
            )


def extend_model(model: Model | None, params: ModelParams, dataset: Dataset) -> Model | None:
    """Return a model that predicts like ``model``, with a schema that covers ``dataset``.

    A collective operation. ``params`` are those of the continued fit. An ordered column becomes
    unordered if no threshold sends its new levels in the direction of missing values.
    """
    if model is None:
        return None
    schema = extend_schema(model.schema, dataset)
    if schema is model.schema:
        return model
    columns = list(schema.columns)
    left_codes: dict[int, np.ndarray] = {}
    for feature_index, old_column in enumerate(model.schema.columns):
        new_column = columns[feature_index]
        if old_column.kind == "empty" or new_column == old_column:
            continue
        column_codes = _find_left_codes(model.forest, feature_index, old_column, new_column)
        if not all(map(_is_prefix, column_codes.values())):
            columns[feature_index] = replace(new_column, kind="category")
        left_codes |= column_codes
    _check_monotone_constraints(model, params, columns)
    forest = _replace_splits(model.forest, left_codes, columns)
    return replace(model, schema=replace(schema, columns=tuple(columns)), forest=forest)
