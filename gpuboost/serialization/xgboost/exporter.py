"""Export of a model in XGBoost's format. docs/shipping.md lists the limitations.

XGBoost needs the category names to re-encode a DataFrame, but Treelite rejects a file that contains
them. The format "treelite" is therefore the same file without the ``cats`` block.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.category_codes import are_category_codes
from gpuboost.data.schema import Schema
from gpuboost.model.input_attributes import (
    FLOAT32_COLLISIONS_ATTRIBUTE,
    IMPORTED_FROM_ATTRIBUTE,
    SPARSE_INPUT_ATTRIBUTE,
)
from gpuboost.model.model import Model, convert_labels_to_list
from gpuboost.model.search_record import remove_search_record
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.serialization.xgboost import embedded_model, export_checks, json_dialect, ubjson
from gpuboost.serialization.xgboost.columns import write_xgboost_categories
from gpuboost.serialization.xgboost.importer import (
    CATEGORIES_ATTRIBUTE,
    CLASSES_ATTRIBUTE,
    MISSING_ATTRIBUTE,
)
from gpuboost.serialization.xgboost.missing_values import (
    add_sentinel_splits,
    compute_default_directions,
)
from gpuboost.serialization.xgboost.objectives import (
    compute_base_scores,
    convert_scores_to_margins,
    format_base_scores,
    write_xgboost_objective,
)
from gpuboost.serialization.xgboost.threshold_rounding import round_thresholds
from gpuboost.serialization.xgboost.tree_writer import write_xgboost_trees

# The first release that reads category names and one base score per output.
XGBOOST_VERSION = [3, 1, 0]
# A relative base margin error up to this size is float32 rounding, and is not corrected.
_BASE_MARGIN_TOLERANCE = 1e-6


def _assign_category_codes(levels: tuple) -> tuple[tuple, np.ndarray]:
    """Return the levels in XGBoost's code order, and XGBoost's code for each of ``levels``.

    Small non-negative integers are their own codes, so both libraries read an array the same way.
    """
    if levels and are_category_codes(levels):
        return tuple(range(int(max(levels)) + 1)), np.array(levels, np.int32)
    return levels, np.arange(len(levels), dtype=np.int32)


def _needs_category_names(schema: Schema, column_levels: list[tuple]) -> bool:
    """Return False if there are no categories, or the input is an array of category codes."""
    if all(column.has_unnamed_levels for column in schema.columns if column.levels) and all(
        map(are_category_codes, column_levels)
    ):
        return False
    return schema.feature_names is not None or not all(map(are_category_codes, column_levels))


def _build_attributes(model: Model) -> dict[str, str]:
    """Return the model's attributes, plus those that carry its classes and ``missing``."""
    attributes = remove_search_record(model.attributes)
    attributes.pop(SPARSE_INPUT_ATTRIBUTE, None)
    attributes.pop(FLOAT32_COLLISIONS_ATTRIBUTE, None)
    # XGBoost would stop predicting at `best_iteration`, while gpuboost uses all rounds.
    if attributes.get("best_iteration") != str(model.n_rounds - 1):
        attributes.pop("best_iteration", None)
        attributes.pop("best_score", None)
    if model.classes is not None:
        attributes["scikit_learn"] = json.dumps({"_estimator_type": "classifier"})
        labels = convert_labels_to_list(model.classes)
        attributes[CLASSES_ATTRIBUTE] = json.dumps(labels, default=str)
    # An import replaces the sentinel with NaN, which the export of a sparse model predicts as 0.
    if model.schema.missing is not None and SPARSE_INPUT_ATTRIBUTE not in model.attributes:
        attributes[MISSING_ATTRIBUTE] = str(model.schema.missing)
    return dict(sorted(attributes.items()))


def _compute_node_values(model: Model, base_scores: np.ndarray) -> np.ndarray:
    """Return the node values to export, with the shape of ``forest.value``.

    If ``base_scores`` cannot represent a base margin, the residual is added to the first tree of
    that output.
    """
    forest = model.forest
    exported_margins = convert_scores_to_margins(
        model.params.objective, base_scores, XGBOOST_VERSION
    )
    residuals = model.base_margins - exported_margins
    tolerances = _BASE_MARGIN_TOLERANCE * np.maximum(np.abs(model.base_margins), 1)
    residuals[np.abs(residuals) <= tolerances] = 0
    if forest.has_vector_leaves:
        return forest.value + np.outer(forest.node_tree_indices == 0, residuals)
    n_trees = len(forest.tree_sizes)
    first_trees = np.arange(n_trees)[: model.trees_per_round : model.params.num_parallel_tree]
    tree_corrections = np.zeros(n_trees)
    tree_corrections[first_trees] = residuals[: len(first_trees)]
    return forest.value + tree_corrections[forest.node_tree_indices]


def _build_gbtree_model(
    model: Model, column_codes: list[np.ndarray], base_scores: np.ndarray, format: str
) -> dict[str, Any]:
    """Return the object ``gradient_booster.model``, without its ``cats`` block."""
    forest = model.forest
    n_trees = len(forest.tree_sizes)
    node_values = _compute_node_values(model, base_scores)
    default_left = compute_default_directions(model, format)
    return {
        "gbtree_model_param": {
            "num_parallel_tree": str(model.params.num_parallel_tree),
            "num_trees": str(n_trees),
        },
        "iteration_indptr": list(range(0, n_trees + 1, model.trees_per_round)),
        "tree_info": forest.tree_outputs.tolist(),
        "trees": write_xgboost_trees(forest, model.schema, column_codes, node_values, default_left),
    }


def _build_learner(model: Model, format: str) -> dict[str, Any]:
    """Return the object ``learner``, which is all of the file but its version."""
    schema = model.schema
    column_levels = []
    column_codes = []
    for column in schema.columns:
        levels, codes = _assign_category_codes(column.levels)
        column_levels.append(levels)
        column_codes.append(codes)

    attributes = _build_attributes(model)
    gbtree_model: dict[str, Any] = {}
    if format == "treelite":
        named_levels = zip(schema.display_names, column_levels, strict=True)
        levels_by_name = {name: levels for name, levels in named_levels if levels}
        attributes[CATEGORIES_ATTRIBUTE] = json.dumps(levels_by_name)
    elif _needs_category_names(schema, column_levels):
        for column_index, levels in enumerate(column_levels):
            export_checks.check_exportable_levels(schema, column_index, levels)
        gbtree_model["cats"] = write_xgboost_categories(column_levels)
    base_scores = compute_base_scores(model)
    gbtree_model |= _build_gbtree_model(model, column_codes, base_scores, format)

    n_outputs = len(model.base_margins)
    is_multiclass = OBJECTIVES[model.params.objective].is_multiclass
    feature_types = ["c" if levels else "float" for levels in column_levels]
    return {
        "attributes": attributes,
        "feature_names": list(schema.feature_names or ()),
        "feature_types": feature_types if schema.feature_names or "c" in feature_types else [],
        "gradient_booster": {"model": gbtree_model, "name": "gbtree"},
        "learner_model_param": {
            "base_score": format_base_scores(base_scores),
            "boost_from_average": "0",
            "num_class": str(n_outputs if is_multiclass else 0),
            "num_feature": str(len(schema.columns)),
            "num_target": str(1 if is_multiclass else n_outputs),
        },
        "objective": write_xgboost_objective(model),
    }


def dumps(model: Model, format: str, is_binary: bool) -> bytes:
    """Return ``model`` as UBJSON if ``is_binary``, and otherwise as JSON.

    ``format`` is "xgboost" or "treelite". Raises ``ValueError`` if it cannot represent ``model``.
    """
    export_checks.check_exportable_objective(model, format)
    export_checks.check_exportable_columns(model, format)
    export_checks.check_exportable_thresholds(model, format)
    export_checks.check_exportable_values(model, format)
    is_imported = IMPORTED_FROM_ATTRIBUTE in model.attributes
    rounded_model = round_thresholds(model) if is_imported else model
    export_checks.check_float32_collisions(rounded_model, format)
    export_checks.check_fractional_sentinel(model.schema, format)
    forest = add_sentinel_splits(rounded_model, format)
    learner = _build_learner(replace(model, forest=forest), format)
    if not is_binary:
        export_checks.check_json_strings(model.schema, learner["attributes"], format)
    document = {"learner": learner, "version": XGBOOST_VERSION}
    if not is_binary:
        return json_dialect.dumps(document)
    if format == "treelite":
        return ubjson.dumps(document)
    return embedded_model.dumps_with_model(document, model)
