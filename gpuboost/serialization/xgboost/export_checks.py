"""Checks that reject a model that XGBoost's format, which stores only float32, cannot represent."""

import numpy as np

from gpuboost.data.category_codes import are_category_codes
from gpuboost.data.schema import MAX_LEVELS, Schema
from gpuboost.data.temporal import TEMPORAL_KIND_DESCRIPTIONS
from gpuboost.model.input_attributes import get_collision_columns
from gpuboost.model.model import Model
from gpuboost.objectives.load_only import LoadOnlyObjective
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.serialization.errors import make_column_export_error
from gpuboost.serialization.xgboost.json_dialect import UNSUPPORTED_CHARACTER_PATTERN

_PRECISION_REMEDY = 'Train on it as float32, or use format="onnx"'


def check_exportable_objective(model: Model, format: str) -> None:
    name = model.params.objective
    if issubclass(OBJECTIVES[name], LoadOnlyObjective):
        raise ValueError(
            f'Cannot export to {format}: it has no objective {name}. Use format="onnx"'
        )


def check_exportable_columns(model: Model, format: str) -> None:
    """Reject a split on a temporal or float16 column. Unused columns may have any kind."""
    forest = model.forest
    for feature_index in np.unique(forest.feature[forest.left >= 0]):
        kind = model.schema.columns[feature_index].kind
        if kind in TEMPORAL_KIND_DESCRIPTIONS or kind == "float16":
            description = TEMPORAL_KIND_DESCRIPTIONS.get(kind, kind)
            reason = f"holds {description}, which the format does not support. {_PRECISION_REMEDY}"
            raise make_column_export_error(model.schema, feature_index, format, reason)


def check_exportable_thresholds(model: Model, format: str) -> None:
    """Reject thresholds that overflow, underflow or become equal when rounded to float32."""
    forest = model.forest
    node_indices = np.flatnonzero(~np.isnan(forest.threshold))
    order = np.lexsort([forest.threshold[node_indices], forest.feature[node_indices]])
    features = forest.feature[node_indices[order]]
    thresholds = forest.threshold[node_indices[order]]
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)

    is_out_of_range = (np.isinf(rounded) | (rounded == 0)) & (rounded != thresholds)
    if is_out_of_range.any():
        index = int(is_out_of_range.argmax())
        reason = (
            f"has the threshold {thresholds[index]}, outside the range of float32. "
            f"{_PRECISION_REMEDY}"
        )
        raise make_column_export_error(model.schema, features[index], format, reason)

    is_merged_with_next = (
        (rounded[1:] == rounded[:-1])
        & (thresholds[1:] != thresholds[:-1])
        & (features[1:] == features[:-1])
    )
    if is_merged_with_next.any():
        index = int(is_merged_with_next.argmax())
        reason = (
            f"has the thresholds {thresholds[index]} and {thresholds[index + 1]}, which are equal "
            f"as float32. {_PRECISION_REMEDY}"
        )
        raise make_column_export_error(model.schema, features[index], format, reason)


def check_float32_collisions(model: Model, format: str) -> None:
    """Reject a column whose values can cross a threshold when they are rounded to float32."""
    collision_columns = get_collision_columns(model)
    if collision_columns:
        reason = (
            "needs float64: values on opposite sides of a threshold can be equal as float32. "
            'Subtract an offset from it, train on it as float32, or use format="onnx". '
            'To accept such differences, call set_attr(float32_collisions="[]") on the booster'
        )
        raise make_column_export_error(model.schema, min(collision_columns), format, reason)


def check_exportable_values(model: Model, format: str) -> None:
    """Reject a model whose largest base margin or node value overflows or underflows float32."""
    magnitudes = np.abs(np.append(model.base_margins, model.forest.value))
    limits = np.finfo(np.float32)
    if magnitudes.any() and not float(limits.tiny) <= magnitudes.max() <= float(limits.max):
        raise ValueError(
            f"Cannot export to {format}: the model's largest absolute value, {magnitudes.max():g}, "
            'is outside the range of float32. Rescale y, or use format="onnx"'
        )


def check_fractional_sentinel(schema: Schema, format: str) -> None:
    """Reject a sentinel that XGBoost would truncate to the code of a category."""
    missing = schema.missing
    if missing is None or not 0 < missing < MAX_LEVELS or missing.is_integer():
        return
    for column_index, column in enumerate(schema.columns):
        if int(missing) in column.level_to_code and are_category_codes(column.levels):
            reason = (
                f"has the category {int(missing)}, to which XGBoost would truncate "
                f'missing={missing}. Replace that value with NaN, or use format="onnx"'
            )
            raise make_column_export_error(schema, column_index, format, reason)


def check_exportable_levels(schema: Schema, column_index: int, levels: tuple) -> None:
    """Reject categories that XGBoost cannot look up by name. ``levels`` is in its code order."""
    has_only_strings = all(isinstance(level, str) for level in levels)
    has_only_int64 = all(type(level) is int and -(2**63) <= level < 2**63 for level in levels)
    if not has_only_strings and not has_only_int64:
        reason = "has categories that are neither all strings nor all integers"
    elif not has_only_strings and schema.feature_names is None and not are_category_codes(levels):
        reason = "has categories that XGBoost would interpret as codes in an array"
    elif schema.missing in range(len(levels)):
        reason = f"has a category whose code in XGBoost equals missing={schema.missing:g}"
    else:
        return
    raise make_column_export_error(schema, column_index, "xgboost", reason)


def check_json_strings(schema: Schema, attributes: dict[str, str], format: str) -> None:
    """Reject a feature name or an attribute that XGBoost's JSON parser cannot read."""
    reason = "has a control character, which XGBoost cannot read from JSON. Use a .ubj path"
    for column_index, name in enumerate(schema.feature_names or ()):
        if UNSUPPORTED_CHARACTER_PATTERN.search(name):
            raise make_column_export_error(schema, column_index, format, reason)
    for name, value in attributes.items():
        if UNSUPPORTED_CHARACTER_PATTERN.search(name + value):
            raise ValueError(f"Cannot export to {format}: attribute {name!r} {reason}")
