"""The native model file: versioned, strict JSON, as specified in docs/model-file.md."""

import json
import math
import zlib
from itertools import chain
from typing import Any

import numpy as np

from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.model.forest import NODE_FIELDS, Forest
from gpuboost.model.model import Model
from gpuboost.parameters.model_params import ModelParams
from gpuboost.serialization.validation import check_condition, validate_model

FORMAT_NAME = "gpuboost"
FORMAT_VERSION = 1
VECTOR_LEAF_FORMAT_VERSION = 2  # written only for a model with vector leaves
_DOCUMENT_KEYS = {
    "format",
    "version",
    "objective",
    "params",
    "attributes",
    "names",
    "columns",
    "missing",
    "classes",
    "base_margins",
    "trees",
    "absent_is_missing",
    "crc32",
}
_JSON_TYPES_BY_DTYPE_KIND: dict[str, set[type]] = {"i": {int}, "f": {int, float}, "b": {bool}}
_NON_FINITE_FLOATS = {"inf": math.inf, "-inf": -math.inf, None: math.nan}
_CHECKSUM_PREFIX = b',"crc32":'


def encode_json_float(value: float) -> float | str | None:
    """Encode infinities as "inf" and "-inf", and NaN as None: strict JSON has neither."""
    if math.isfinite(value):
        return value
    return None if math.isnan(value) else str(value)


def _decode_array(values: list, dtype: Any, key: str) -> np.ndarray:
    """Convert a JSON list to ``dtype``, rejecting items of another type. Errors name ``key``."""
    allowed_types = _JSON_TYPES_BY_DTYPE_KIND[np.dtype(dtype).kind]
    check_condition(
        isinstance(values, list) and set(map(type, values)) <= allowed_types,
        f'"{key}" has a value of the wrong type',
    )
    return np.array(values, dtype)


def _encode_tree(forest: Forest, tree_index: int) -> dict[str, Any]:
    begin, end = forest.tree_offsets[tree_index : tree_index + 2]
    node_lists = {name: getattr(forest, name)[begin:end].tolist() for name in NODE_FIELDS}
    node_lists["threshold"] = list(map(encode_json_float, node_lists["threshold"]))
    categories = forest.categories[forest.category_offsets[begin] : forest.category_offsets[end]]
    output_key = (
        {} if forest.has_vector_leaves else {"output": int(forest.tree_outputs[tree_index])}
    )
    return {**output_key, **node_lists, "categories": categories.tolist()}


def _decode_vector_values(vectors: list, n_outputs: int) -> np.ndarray:
    """Convert the "value" list of a tree with vector leaves to shape (n_nodes, n_outputs)."""
    check_condition(
        all(isinstance(vector, list) and len(vector) == n_outputs for vector in vectors),
        f'"value" has an entry that is not a list of {n_outputs} numbers',
    )
    values = _decode_array(list(chain.from_iterable(vectors)), np.float64, "value")
    return values.reshape(-1, n_outputs)


def _decode_tree(tree: dict[str, Any], vector_size: int | None) -> Forest:
    """Return a forest of one tree. ``vector_size`` is None unless it has vector leaves."""
    thresholds = [_NON_FINITE_FLOATS.get(value, value) for value in tree["threshold"]]
    tree = {**tree, "threshold": thresholds}
    node_arrays = {}
    if vector_size is not None:
        tree["output"] = 0
        node_arrays["value"] = _decode_vector_values(tree["value"], vector_size)
    for name, dtype in NODE_FIELDS.items():
        if name not in node_arrays:
            node_arrays[name] = _decode_array(tree[name], dtype, name)
    lengths = {len(array) for array in node_arrays.values()}
    check_condition(len(lengths) == 1, "the node arrays of a tree differ in length")
    categories = _decode_array(tree["categories"], np.int32, "categories")
    check_condition(
        node_arrays["n_categories"].sum() == len(categories),
        'the "n_categories" of a tree do not sum to the length of its "categories"',
    )
    return Forest(
        tree_sizes=np.array([len(node_arrays["left"])], np.int32),
        tree_outputs=_decode_array([tree["output"]], np.int32, "output"),
        categories=categories,
        **node_arrays,
    )


def _encode_column(column: ColumnSchema) -> dict[str, Any]:
    optional_keys = {"unnamed": True} if column.has_unnamed_levels else {}
    return {"kind": column.kind, "levels": column.levels, **optional_keys}


def _decode_column(column: dict[str, Any]) -> ColumnSchema:
    return ColumnSchema(column["kind"], tuple(column["levels"]), column.get("unnamed") is True)


def _encode_classes(classes: np.ndarray) -> dict[str, Any]:
    """Return the "classes" object. Dates and durations are stored as integers of their unit."""
    if classes.dtype.kind == "O":
        return {"dtype": "text", "values": classes.tolist()}
    values = classes.astype(np.int64) if classes.dtype.kind in "Mm" else classes
    return {"dtype": classes.dtype.name, "values": values.tolist()}


def _decode_classes(classes: dict[str, Any]) -> np.ndarray:
    dtype_name = classes["dtype"]
    if dtype_name == "text":
        check_condition(
            all(isinstance(value, str) for value in classes["values"]),
            '"classes" has the dtype "text" and a value that is not a string',
        )
        return np.array(classes["values"], object)
    check_condition(
        np.dtype(dtype_name).kind in "biufMm", f'"classes" has the unsupported dtype {dtype_name!r}'
    )
    return np.array(classes["values"], dtype_name)


def _encode_checksum_payload(document: dict[str, Any]) -> bytes:
    """Return the bytes that the checksum covers: compact JSON without the closing brace."""
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode()[:-1]


def _append_checksum(payload: bytes) -> bytes:
    """Append the "crc32" key and the closing brace to ``payload``."""
    return payload + b"%b%d}" % (_CHECKSUM_PREFIX, zlib.crc32(payload))


def _verify_integrity(content: bytes, document: dict[str, Any]) -> None:
    """Reject unknown keys and a checksum mismatch. ``document`` is the parsed ``content``.

    A corrupt file can still be a valid model with different values, so validation alone is not
    enough. Changes to whitespace are allowed.
    """
    unknown_keys = sorted(document.keys() - _DOCUMENT_KEYS)
    check_condition(not unknown_keys, f"it has the unknown keys {unknown_keys}")
    if "crc32" not in document:
        return
    if content == _append_checksum(content.rpartition(_CHECKSUM_PREFIX)[0]):
        return
    # The file may have been reformatted: compute the checksum of its compact form.
    expected_checksum = document.pop("crc32")
    check_condition(
        zlib.crc32(_encode_checksum_payload(document)) == expected_checksum,
        "checksum mismatch: it has changed since it was saved. "
        'If you edited it, remove its "crc32" key',
    )


def _get_format_version(has_vector_leaves: bool) -> int:
    return VECTOR_LEAF_FORMAT_VERSION if has_vector_leaves else FORMAT_VERSION


def dumps(model: Model) -> bytes:
    """Return the content of the model file."""
    schema = model.schema
    params = model.saved_params.to_saved_dict()
    objective_name = params.pop("objective")
    n_trees = len(model.forest.tree_sizes)
    document = {
        "format": FORMAT_NAME,
        "version": _get_format_version(model.has_vector_leaves),
        "objective": objective_name,
        "params": params,
        "attributes": dict(sorted(model.attributes.items())),
        "names": schema.feature_names,
        "columns": list(map(_encode_column, schema.columns)),
        "missing": None if schema.missing is None else encode_json_float(schema.missing),
        "classes": None if model.classes is None else _encode_classes(model.classes),
        "base_margins": model.base_margins.tolist(),
        "trees": [_encode_tree(model.forest, tree_index) for tree_index in range(n_trees)],
    }
    if schema.is_implicit_missing:
        document["absent_is_missing"] = True
    return _append_checksum(_encode_checksum_payload(document))


def _decode_model(document: dict[str, Any]) -> Model:
    feature_names = document["names"]
    missing = document["missing"]
    classes = document["classes"]
    schema = Schema(
        columns=tuple(map(_decode_column, document["columns"])),
        feature_names=None if feature_names is None else tuple(feature_names),
        missing=None if missing is None else float(missing),
        is_implicit_missing=document.get("absent_is_missing") is True,
    )
    params = ModelParams.from_mapping({**document["params"], "objective": document["objective"]})
    base_margins = _decode_array(document["base_margins"], np.float64, "base_margins")
    has_vector_leaves = params.has_vector_leaves(len(base_margins))
    expected_version = _get_format_version(has_vector_leaves)
    check_condition(
        document["version"] == expected_version,
        f"it has format version {document['version']}, but a model of {len(base_margins)} outputs "
        f"with multi_strategy={params.multi_strategy!r} requires version {expected_version}",
    )
    vector_size = len(base_margins) if has_vector_leaves else None
    return Model(
        params=params,
        schema=schema,
        classes=None if classes is None else _decode_classes(classes),
        base_margins=base_margins,
        forest=Forest.concatenate([_decode_tree(tree, vector_size) for tree in document["trees"]]),
        attributes=dict(document.get("attributes", {})),
    )


def loads(content: bytes, source: str) -> Model:
    """Parse and validate a model file. ``source`` names ``content`` in error messages.

    Validation is mandatory because compiled loops index the arrays without bounds checks.
    """
    try:
        document = json.loads(content)
        check_condition(isinstance(document, dict), "it is not a JSON object")
        check_condition(document.get("format") == FORMAT_NAME, f'"format" is not "{FORMAT_NAME}"')
        version = document["version"]
        check_condition(
            version in (FORMAT_VERSION, VECTOR_LEAF_FORMAT_VERSION),
            f"it has format version {version!r} and this release reads versions "
            f"{FORMAT_VERSION} and {VECTOR_LEAF_FORMAT_VERSION}",
        )
        model = _decode_model(document)
        validate_model(model)
        _verify_integrity(content, document)
    except KeyError as error:
        raise ValueError(f"Cannot load a model from {source}: the key {error} is missing") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load a model from {source}: {error}") from None
    return model
