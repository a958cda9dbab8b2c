"""Validate constraints and feature weights, and convert them to feature indices."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.validation import format_name_suggestion


def _resolve_feature_index(parameter: str, feature: Any, schema: Schema) -> int:
    """Return the index of ``feature``, a column name or index that appears in ``parameter``."""
    feature_names = schema.display_names
    if isinstance(feature, str):
        for name in (feature, feature.replace(" ", "_")):  # LightGBM stores the second
            if name in feature_names:
                return feature_names.index(name)
    if isinstance(feature, numbers.Integral) and 0 <= int(feature) < len(feature_names):
        return int(feature)
    suggestion = format_name_suggestion(feature, feature_names) if isinstance(feature, str) else ""
    raise ValueError(f"{parameter} names {feature!r}, which is not a column of X.{suggestion}")


def _convert_to_list(parameter: str, value: Any) -> list:
    if not isinstance(value, list | tuple | set | range | np.ndarray):
        raise TypeError(f"{parameter} has {value!r} where a list is expected")
    return list(value)


def _normalize_monotone_constraints(constraints: Any, schema: Schema) -> list[int] | None:
    """Return a direction (-1, 0 or 1) for each feature, or None if none is constrained."""
    if constraints is None:
        return None
    parameter = "monotone_constraints"
    feature_names = schema.display_names
    if isinstance(constraints, int):
        constraints = [constraints]
    if not isinstance(constraints, Mapping):
        constraints = dict(enumerate(_convert_to_list(parameter, constraints)))
        if len(constraints) > len(feature_names):
            raise ValueError(
                f"{parameter} has {len(constraints)} values, but X has {len(feature_names)} columns"
            )

    directions = [0] * len(feature_names)
    for feature, direction in constraints.items():
        feature_index = _resolve_feature_index(parameter, feature, schema)
        feature_name = feature_names[feature_index]
        if not isinstance(direction, numbers.Real) or direction not in (-1, 0, 1):
            raise ValueError(
                f"{parameter} must be -1, 0 or 1, not {direction!r} for {feature_name!r}"
            )
        if direction and schema.column_kinds[feature_index] == "category":
            raise ValueError(
                f"{parameter} cannot apply to the unordered categories of {feature_name!r}: "
                "convert the column to an ordered categorical"
            )
        directions[feature_index] = int(float(direction))
    return directions if any(directions) else None


def _normalize_interaction_constraints(constraints: Any, schema: Schema) -> list[list[int]] | None:
    """Return each group as sorted, distinct feature indices, or None if there are no groups."""
    if constraints is None:
        return None
    parameter = "interaction_constraints"
    groups = [
        _convert_to_list(parameter, group) for group in _convert_to_list(parameter, constraints)
    ]
    index_groups = [
        sorted({_resolve_feature_index(parameter, feature, schema) for feature in group})
        for group in groups
    ]
    return index_groups or None


def _normalize_feature_weights(weights: Any, schema: Schema) -> list[float] | None:
    """Return a weight for each feature, or None if ``weights`` is empty."""
    if not weights:
        return None
    n_features = len(schema.columns)
    if isinstance(weights, Mapping):
        weights_by_index = {
            _resolve_feature_index("feature_weights", feature, schema): weight
            for feature, weight in weights.items()
        }
        weights = [weights_by_index.get(index, 1.0) for index in range(n_features)]
    if len(weights) != n_features:
        raise ValueError(
            f"feature_weights has {len(weights)} values, but X has {n_features} columns"
        )
    if not any(weights):
        raise ValueError("feature_weights must have a positive value")
    return list(weights)


def normalize_constraints(params: ModelParams, schema: Schema) -> ModelParams:
    """Return ``params`` with its constraints validated, as plain lists that use feature indices."""
    return replace(
        params,
        monotone_constraints=_normalize_monotone_constraints(params.monotone_constraints, schema),
        interaction_constraints=_normalize_interaction_constraints(
            params.interaction_constraints, schema
        ),
        feature_weights=_normalize_feature_weights(params.feature_weights, schema),
    )
