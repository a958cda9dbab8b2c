"""Validation of a loaded model: the nodes form trees, and every index is in range."""

from typing import Any, get_args

import numpy as np

from gpuboost.data.schema import MAX_LEVELS, ColumnKind, Schema
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES, create_objective


def check_condition(condition: Any, message: str) -> None:
    """Raise ``ValueError(message)`` unless every element of ``condition`` is true.

    The loaders prefix ``message`` with the name of the file, which "it" refers to.
    """
    if not np.all(condition):
        raise ValueError(message)


def _validate_schema(schema: Schema) -> None:
    check_condition(len(schema.columns) > 0, "it has no columns")
    # Columns can share one `ColumnSchema` object, which is then validated once.
    for column in {id(column): column for column in schema.columns}.values():
        check_condition(
            column.kind in get_args(ColumnKind), f"a column has the unknown kind {column.kind!r}"
        )
        n_levels = len(column.levels)
        max_levels = 0 if column.is_numeric else MAX_LEVELS
        check_condition(
            n_levels <= max_levels,
            f"a {column.kind} column has {n_levels} levels; the limit is {max_levels}",
        )
        has_scalar_levels = all(isinstance(level, str | int | float) for level in column.levels)
        check_condition(
            has_scalar_levels and len(column.level_to_code) == n_levels,
            "the levels of a column are not distinct strings or numbers",
        )
    feature_names = schema.feature_names
    if feature_names is not None:
        has_string_names = all(isinstance(name, str) for name in feature_names)
        counts = {len(feature_names), len(set(feature_names)), len(schema.columns)}
        check_condition(
            has_string_names and len(counts) == 1,
            "the feature names are not one distinct string per column",
        )


def _validate_tree_structure(forest: Forest) -> None:
    """Check that children follow their parent in its tree, and that each has exactly one."""
    check_condition(forest.tree_sizes > 0, "a tree has no nodes")
    parents = np.flatnonzero(forest.left >= 0)
    left_children = forest.left_child_indices[parents]
    right_children = left_children + 1
    tree_ends = forest.tree_offsets[forest.node_tree_indices[parents] + 1]
    check_condition(forest.left >= -1, "a child index is out of range")
    check_condition(
        (parents < left_children) & (right_children < tree_ends), "a child index is out of range"
    )
    referenced_nodes = np.concatenate([forest.tree_offsets[:-1], left_children, right_children])
    reference_counts = np.bincount(referenced_nodes, minlength=len(forest.left))
    check_condition(reference_counts == 1, "a node does not have a unique parent")


def _validate_splits(forest: Forest, schema: Schema) -> None:
    """Check the feature, threshold and category set of each node against ``schema``."""
    is_split = forest.left >= 0
    is_feature_in_range = (forest.feature >= 0) & (forest.feature < len(schema.columns))
    check_condition(
        np.where(is_split, is_feature_in_range, forest.feature == -1),
        "a feature index is out of range",
    )
    is_categorical_split = is_split & (schema.column_kinds == "category")[forest.feature]
    check_condition(
        np.isnan(forest.threshold) == (is_categorical_split | ~is_split),
        "a numeric split has no threshold, or a leaf or categorical split has one",
    )
    check_condition(
        np.where(is_categorical_split, forest.n_categories >= 0, forest.n_categories == 0),
        "a category count is negative, or is nonzero outside a categorical split",
    )
    # The node of each entry of `forest.categories`.
    category_nodes = np.repeat(np.arange(len(is_split)), forest.n_categories)
    level_counts = np.array([len(column.levels) for column in schema.columns])
    n_levels = level_counts[forest.feature[category_nodes]]
    check_condition(
        (forest.categories >= 0) & (forest.categories < n_levels), "a category code is out of range"
    )
    check_condition(
        (np.diff(forest.categories) > 0) | (np.diff(category_nodes) > 0),
        "the category codes of a split are not in ascending order",
    )


def _validate_outputs(model: Model) -> None:
    """Check the output count against the objective, the order of the trees and the classes."""
    objective = create_objective(model.params)
    n_outputs = len(model.base_margins)
    is_valid_count = objective.is_valid_output_count(n_outputs)
    check_condition(
        is_valid_count and n_outputs > 0,
        f"the output count {n_outputs} is invalid for objective {model.params.objective!r}",
    )
    n_trees = len(model.forest.tree_sizes)
    expected_outputs = np.arange(n_trees) % model.trees_per_round // model.params.num_parallel_tree
    check_condition(
        model.forest.tree_outputs == expected_outputs, "a tree has the wrong output index"
    )
    check_condition(
        n_trees % model.trees_per_round == 0,
        f"the last round is incomplete: {n_trees} trees, with {model.trees_per_round} per round "
        f"for {n_outputs} outputs",
    )
    if model.classes is not None:
        n_classes = n_outputs if objective.is_multiclass else 2
        check_condition(
            model.classes.shape == (n_classes,),
            f"the classes have shape {model.classes.shape}; the outputs require ({n_classes},)",
        )


def validate_model(model: Model) -> None:
    """Raise ``ValueError`` unless ``model`` is consistent and safe to predict with."""
    check_condition(
        model.params.objective in OBJECTIVES, f"unknown objective {model.params.objective!r}"
    )
    forest = model.forest
    _validate_schema(model.schema)
    _validate_tree_structure(forest)
    _validate_splits(forest, model.schema)
    _validate_outputs(model)
    for values in (model.base_margins, forest.value, forest.gain, forest.cover):
        check_condition(
            np.isfinite(values), "a base margin, node value, gain or cover is not finite"
        )
    check_condition(
        [isinstance(value, str) for value in model.attributes.values()],
        "an attribute value is not a string",
    )
