"""Read the text files that XGBoost's URIs name: ``path?format=libsvm`` and ``path?format=csv``."""

import math
import warnings
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from gpuboost.data.adapters.table import Table
from gpuboost.parameters.names import resolve_param_name
from gpuboost.parameters.validation import validate_choice

_OPTION_NAMES = {
    "libsvm": ("indexing_mode",),
    "csv": ("label_column", "weight_column", "delimiter"),
}
_FORMAT_DESCRIPTIONS = {
    "libsvm": 'Each line must be "label [qid:integer] index:value ...", in ASCII, and end in '
    "LF or CRLF",
    "csv": "It must be UTF-8, without a header, and hold numbers or empty fields, which are "
    "separated by the URI's delimiter (by default a comma)",
}

RowMetadata = dict[str, np.ndarray]  # by the name of the `DMatrix` argument


def parse_uri(uri: str) -> tuple[str, dict[str, str]]:
    """Split ``path?format=...&name=value``. A string without a format is a path with no options."""
    path, separator, query = uri.rpartition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    return (path, options) if separator and "format" in options else (uri, {})


def _parse_integer_option(options: dict[str, str], name: str, default: int) -> int:
    try:
        return int(options.get(name, default))
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {options[name]!r}") from None


def _read_libsvm(path: str, options: dict[str, str], n_columns: int | None) -> tuple[Table, Any]:
    from sklearn.datasets import load_svmlight_file

    indexing_mode = _parse_integer_option(options, "indexing_mode", 0)
    features, labels, query_ids = load_svmlight_file(
        path,
        n_features=n_columns,
        zero_based="auto" if indexing_mode < 0 else indexing_mode == 0,
        query_id=True,
    )
    row_metadata = {"label": labels}
    if len(query_ids):
        if len(query_ids) != len(labels):
            raise ValueError(f"only {len(query_ids)} of its {len(labels)} rows have a qid")
        row_metadata["qid"] = query_ids
    table = Table(features)
    table.has_implicit_columns = n_columns is None
    return table, row_metadata


def _parse_csv_field(field: str) -> float:
    return float(field) if field.strip() else math.nan


def _read_csv(path: str, options: dict[str, str]) -> tuple[Table, RowMetadata]:
    with open(path, encoding="utf-8-sig") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "loadtxt: input contained no data")
        values = np.loadtxt(
            (line for line in file if line.strip(" \n")),
            delimiter=options.get("delimiter", ","),
            converters=_parse_csv_field,
            comments=None,
            quotechar='"',
            ndmin=2,
        )
    column_indices: dict[str, int] = {}
    for field in ("label", "weight"):
        index = _parse_integer_option(options, f"{field}_column", -1)  # negative: there is none
        if index >= values.shape[1] or index in column_indices.values():
            raise ValueError(
                f"{field}_column is {index}, but must be an unused index below {values.shape[1]}"
            )
        if index >= 0:
            column_indices[field] = index
    row_metadata = {field: values[:, index] for field, index in column_indices.items()}
    return Table(np.delete(values, list(column_indices.values()), axis=1)), row_metadata


def read_text_file(
    path: str, options: dict[str, str], n_columns: int | None
) -> tuple[Table, RowMetadata]:
    """Read a result of ``parse_uri``. ``n_columns`` is the declared width of a LIBSVM file."""
    file_format = validate_choice("format", options["format"], *_OPTION_NAMES)
    for name in options:
        resolve_param_name(name, ["format", *_OPTION_NAMES[file_format]])
    try:
        if file_format == "csv":
            table, row_metadata = _read_csv(path, options)
        else:
            table, row_metadata = _read_libsvm(path, options, n_columns)
        if table.n_rows == 0:
            raise ValueError("it has no rows")
    except (ValueError, OverflowError, EOFError) as error:
        raise ValueError(
            f"Cannot read {path!r} as {file_format}: {str(error).rstrip('.')}. "
            f"{_FORMAT_DESCRIPTIONS[file_format]}"
        ) from None
    return table, row_metadata
