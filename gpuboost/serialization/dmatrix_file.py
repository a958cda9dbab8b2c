"""The file of ``DMatrix.save_binary``: a NumPy ``.npz`` archive without pickled objects.

The member "header" is JSON. The features are "matrix", or the CSR arrays "values", "indices" and
"offsets". Every other member is a ``DMatrix`` argument, such as "label".
"""

import json
import os
import zipfile
from typing import Any, get_args

import numpy as np
import scipy.sparse

from gpuboost.data.adapters.columns import CategoricalValues
from gpuboost.data.adapters.encoded_columns import EncodedColumnsTable
from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import read_training_column
from gpuboost.data.schema import ColumnKind, ColumnSchema
from gpuboost.data.temporal import TemporalValues
from gpuboost.parameters.validation import validate_choice
from gpuboost.serialization.files import replace_file_atomically

SIGNATURE = b"PK\x03\x04"
_FORMAT = "gpuboost-dmatrix 1"
_ARRAY_FIELDS = (
    "label",
    "weight",
    "base_margin",
    "qid",
    "label_lower_bound",
    "label_upper_bound",
    "feature_weights",
)
_OPTION_NAMES = ("missing", "feature_names", "feature_types", "max_bin")
# `zipfile` raises `RuntimeError` for invalid flags, and `OSError` for an invalid offset.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _encode_column(table: Table, index: int, dataset: Dataset) -> tuple[dict[str, Any], np.ndarray]:
    """Return the fields of a ``ColumnSchema``, and the values that it describes."""
    row_selector = slice(None) if dataset.row_indices is None else dataset.row_indices
    is_categorical = index in table.categorical_indices
    values = read_training_column(table, index, is_categorical, dataset.missing, row_selector)
    if isinstance(values, TemporalValues):
        return {"kind": values.kind, "levels": []}, values.seconds
    if isinstance(values, CategoricalValues):
        dtype = np.float32 if len(values.levels) <= 2**24 else np.float64
        codes = np.where(values.codes < 0, np.nan, values.codes).astype(dtype)
        kind = "ordinal" if values.is_ordered else "category"
        return {"kind": kind, "levels": list(values.levels)}, codes
    return {"kind": table.get_numeric_column_schema(index).kind, "levels": []}, values


def _encode_features(table: Table, dataset: Dataset) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header entries and the arrays that hold the rows of ``dataset``."""
    if not table.is_numeric_array and table.n_columns:
        columns, values = zip(
            *(_encode_column(table, index, dataset) for index in range(table.n_columns)),
            strict=True,
        )
        dtypes = map(table.get_column_dtype, range(table.n_columns))
        dtype_names = [None if dtype is None else dtype.name for dtype in dtypes]
        return {"columns": columns, "dtypes": dtype_names}, {"matrix": np.stack(values).T}
    if not table.is_numeric_array:
        return {}, {"matrix": np.empty((dataset.num_row(), 0))}
    array = table.data if dataset.row_indices is None else table.data[dataset.row_indices]
    if not scipy.sparse.issparse(array):
        return {}, {"matrix": array}
    header = {"shape": list(map(int, array.shape)), "implicit_columns": table.has_implicit_columns}
    return header, {"values": array.data, "indices": array.indices, "offsets": array.indptr}


def write_dmatrix_file(
    path: str | os.PathLike[str], dataset: Dataset, options: dict[str, Any]
) -> None:
    """Save ``dataset``. ``options`` has the ``DMatrix`` arguments in ``_OPTION_NAMES``."""
    if not isinstance(dataset.table, Table):
        raise TypeError("save_binary requires a table in memory, not a source of batches")
    table = dataset.table.to_device("cpu")
    header, arrays = _encode_features(table, dataset)
    fields = {
        field: values
        for field in _ARRAY_FIELDS
        if (values := dataset.group_ids if field == "qid" else getattr(dataset, field)) is not None
    }
    # The archive's directory has no checksum, so the header lists the members to expect.
    header |= {"format": _FORMAT, "fields": list(fields), **options}
    header["categorical"] = sorted(table.categorical_indices)
    arrays |= {**fields, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    with replace_file_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, **arrays)


def _decode_column(entry: dict[str, Any]) -> ColumnSchema:
    if not all(isinstance(level, str | int | float) for level in entry["levels"]):
        raise ValueError("a category is neither a string nor a number")
    kind = validate_choice("kind", entry["kind"], *get_args(ColumnKind))
    return ColumnSchema(kind, tuple(entry["levels"]))


def _decode_features(header: dict[str, Any], archive: Any) -> Table:
    if "columns" in header:
        columns = list(map(_decode_column, header["columns"]))
        dtypes = [None if name is None else np.dtype(name) for name in header["dtypes"]]
        return EncodedColumnsTable(archive["matrix"], columns, dtypes)
    if "shape" not in header:
        return Table(archive["matrix"])
    csr_arrays = (archive["values"], archive["indices"], archive["offsets"])
    table = Table(scipy.sparse.csr_array(csr_arrays, tuple(header["shape"])))
    table.has_implicit_columns = bool(header["implicit_columns"])
    return table


def read_dmatrix_file(path: str) -> tuple[Table, dict[str, Any]]:
    """Return the feature table, and the other ``DMatrix`` arguments by name."""
    with open(path, "rb") as file:
        try:
            archive = np.load(file, allow_pickle=False)
            header = json.loads(archive["header"].tobytes())
            if header["format"] != _FORMAT:
                raise ValueError(f"its format is {header['format']!r}, not {_FORMAT!r}")
            table = _decode_features(header, archive)
            table.categorical_indices = set(header["categorical"]) & set(range(table.n_columns))
            arguments = {name: header[name] for name in _OPTION_NAMES}
            arguments |= {name: archive[name] for name in _ARRAY_FIELDS if name in header["fields"]}
        except _CORRUPTION_ERRORS as error:
            raise ValueError(
                f"{path!r} is corrupt or is not a file from DMatrix.save_binary: {error}"
            ) from None
    return table, arguments
