"""The inputs of an ONNX graph, and the nodes that encode them as one float64 matrix."""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.serialization.errors import make_column_export_error
from gpuboost.serialization.onnx.graph_builder import (
    ONNX_ML_DOMAIN,
    OnnxGraphBuilder,
    get_onnx_tensor_type,
)

MATRIX_INPUT_NAME = "X"
# In an unordered column, a missing value is encoded as an extra category. Set membership alone then
# routes every row, so a runtime that merges adjacent splits cannot lose a default direction.
MISSING_CATEGORY_CODE = 1
FIRST_CATEGORY_CODE = 2


class _ColumnGroup(NamedTuple):
    """A tensor of shape (n_rows, len(features)) whose columns all have the same encoding."""

    tensor: str
    dtype: Any
    features: list[int]


def _get_input_dtype(column: ColumnSchema) -> Any:
    """Return ``object`` for string categories, and otherwise the name of a float dtype."""
    if any(isinstance(level, str) for level in column.levels):
        return object
    return column.kind if column.is_float else "float64"


def _get_matrix_dtype(schema: Schema) -> str | None:
    """Return the dtype of the single matrix input, or None if each column needs its own input."""
    numeric_dtypes = {_get_input_dtype(column) for column in schema.columns if column.is_numeric}
    has_strings = any(_get_input_dtype(column) is object for column in schema.columns)
    if schema.feature_names is not None or has_strings or len(numeric_dtypes) > 1:
        return None
    return numeric_dtypes.pop() if numeric_dtypes else "float64"


def _round_to_dtype(values: Any, dtype: Any) -> np.ndarray:
    """Return ``values`` as float64, rounded to the precision of ``dtype``."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(dtype).astype(np.float64)


def _add_category_encoder(
    graph: OnnxGraphBuilder, schema: Schema, feature_index: int, tensor: str, dtype: Any
) -> str:
    """Add the node that maps categories to codes. An unknown category is encoded as missing."""
    column = schema.columns[feature_index]
    if dtype is object:
        keys = np.array(list(map(str, column.levels)), object)
    else:
        keys = _round_to_dtype(column.levels, dtype)
    if len(set(keys.tolist())) < len(keys):
        type_name = "strings" if dtype is object else dtype
        raise make_column_export_error(
            schema, feature_index, "onnx", f"has categories that are equal as {type_name}"
        )
    is_ordinal = column.kind == "ordinal"
    first_code = 0 if is_ordinal else FIRST_CATEGORY_CODE
    missing_code = np.nan if is_ordinal else MISSING_CATEGORY_CODE
    return graph.add_node(
        "LabelEncoder",
        tensor,
        domain=ONNX_ML_DOMAIN,
        keys_tensor=keys,
        values_tensor=first_code + np.arange(len(keys), dtype=np.float64),
        default_tensor=np.array([missing_code], np.float64),
    )


def _add_encoding_nodes(graph: OnnxGraphBuilder, schema: Schema, group: _ColumnGroup) -> str:
    """Convert ``group`` to float64: the missing-value sentinel to NaN, and categories to codes."""
    feature_index = group.features[0]
    column = schema.columns[feature_index]
    tensor = group.tensor
    if group.dtype not in (object, "float64"):
        tensor = graph.add_node("Cast", tensor, to=get_onnx_tensor_type(np.float64))
    if column.is_float and schema.missing is not None:
        is_sentinel = graph.add_node("Equal", tensor, _round_to_dtype(schema.missing, group.dtype))
        return graph.add_node("Where", is_sentinel, np.nan, tensor)
    if column.levels:
        return _add_category_encoder(graph, schema, feature_index, tensor, group.dtype)
    return tensor


def _split_matrix_input(
    graph: OnnxGraphBuilder, schema: Schema, matrix: str, dtype: str, used_features: list[int]
) -> list[_ColumnGroup]:
    """Return one group for the used float columns, and one for each other used column."""
    float_features = [index for index in used_features if schema.columns[index].is_float]
    other_features = sorted(set(used_features) - set(float_features))
    feature_lists = [float_features] if float_features else []
    feature_lists += [[index] for index in other_features]
    groups = []
    for features in feature_lists:
        tensor = graph.add_node("Gather", matrix, np.array(features, np.int64), axis=1)
        groups.append(_ColumnGroup(tensor, dtype, features))
    return groups


def _add_column_inputs(
    graph: OnnxGraphBuilder, schema: Schema, used_features: list[int]
) -> list[_ColumnGroup]:
    """Declare one input per column, and return one group for each used column."""
    names = schema.display_names
    dtypes = [_get_input_dtype(column) for column in schema.columns]
    if "" in names:
        raise make_column_export_error(schema, names.index(""), "onnx", "has an empty name")
    for name, dtype in zip(names, dtypes, strict=True):
        graph.add_input(name, dtype)
    groups = []
    for feature_index in used_features:
        tensor = graph.add_node("Unsqueeze", names[feature_index], np.ones(1, np.int64))
        groups.append(_ColumnGroup(tensor, dtypes[feature_index], [feature_index]))
    return groups


def add_input_nodes(
    graph: OnnxGraphBuilder, schema: Schema, used_features: list[int]
) -> tuple[str, list[int]]:
    """Declare the graph inputs and encode them as one float64 matrix.

    Return the name of the matrix and the feature index of each of its columns. The matrix contains
    at least ``used_features``.
    """
    matrix_dtype = _get_matrix_dtype(schema)
    if matrix_dtype is None:
        groups = _add_column_inputs(graph, schema, used_features)
    else:
        n_features = len(schema.columns)
        matrix = graph.add_input(MATRIX_INPUT_NAME, matrix_dtype, n_features)
        if all(column.is_float for column in schema.columns):
            group = _ColumnGroup(matrix, matrix_dtype, list(range(n_features)))
            return _add_encoding_nodes(graph, schema, group), group.features
        groups = _split_matrix_input(graph, schema, matrix, matrix_dtype, used_features)
    encoded_tensors = [_add_encoding_nodes(graph, schema, group) for group in groups]
    matrix_features = [index for group in groups for index in group.features]
    return graph.add_node("Concat", *encoded_tensors, axis=1), matrix_features
