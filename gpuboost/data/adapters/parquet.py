"""Read a Parquet file, a directory of Parquet files or a ``pyarrow.dataset`` in batches."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import narwhals as nw

# The column names that pandas and Dask generate for an unnamed index.
_UNNAMED_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_KEY_METADATA = {b"gpuboost": b"partition_key"}
_ARROW_TYPE_BY_PANDAS_TYPE = {
    "unicode": "string",
    "object": "string",
    "bool": "bool",
    "float32": "float32",
    "float64": "float64",
    "date": "date32",
    "datetime": "timestamp[ns]",
}


def is_arrow_dataset(source: Any) -> bool:
    """Return whether ``source`` is a ``pyarrow.dataset.Dataset``, without importing PyArrow."""
    return hasattr(type(source), "get_fragments")


def _get_natural_sort_key(fragment: Any) -> list[int | str]:
    """Return a key that compares digit runs numerically, so part.2 sorts before part.10."""
    tokens = re.split("([0-9]+)", fragment.path)  # the digit runs have odd indices
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def is_unnamed_index(column_name: str) -> bool:
    """Return whether ``column_name`` is a generated name for the unnamed index of a data frame."""
    return column_name.startswith(_UNNAMED_INDEX_PREFIXES)


def is_partition_key(native_frame: Any, column_index: int) -> bool:
    """Return whether a column was parsed from directory names, so that its type is inferred."""
    is_arrow_table = nw.dependencies.is_pyarrow_table(native_frame)
    return is_arrow_table and native_frame.field(column_index).metadata == _KEY_METADATA


def _parse_partition_keys(file_path: str, root_path: str) -> dict[str, str | None]:
    """Return the names and values of the ``name=value`` directories below ``root_path``."""
    keys = {}
    for directory_name in Path(file_path).relative_to(root_path).parts[:-1]:
        name, separator, value = map(unquote, directory_name.partition("="))
        if separator:
            keys[name] = None if value == _NULL_PARTITION_VALUE else value
    return keys


def _convert_partition_values(name: str, values: list[str | None], file_schema: Any) -> Any:
    """Return the ``values`` of the partition key ``name`` as an Arrow array.

    It has the type that pandas recorded in ``file_schema``. If there is none, it has integers if
    they preserve the text of every value, which "007" does not, and otherwise strings.
    """
    import pyarrow

    strings = pyarrow.array(values, pyarrow.string())
    pandas_columns = (file_schema.pandas_metadata or {}).get("columns", ())
    pandas_types = {column["name"]: column["pandas_type"] for column in pandas_columns}
    pandas_type = pandas_types.get(name, "")
    with suppress(pyarrow.ArrowInvalid):
        if pandas_type in _ARROW_TYPE_BY_PANDAS_TYPE:
            return strings.cast(_ARROW_TYPE_BY_PANDAS_TYPE[pandas_type])
    for integer_type in ("int32", "int64"):
        with suppress(pyarrow.ArrowInvalid):
            integers = strings.cast(integer_type)
            if integers.cast(pyarrow.string()).equals(strings):
                return integers
    return strings


def _open_path(path: str) -> list[tuple[Any, Any]]:
    """Return the (fragment, schema) pair of each file, including its Hive partition keys."""
    import pyarrow.dataset

    dataset = pyarrow.dataset.dataset(path, format="parquet")
    files = sorted(dataset.get_fragments(), key=_get_natural_sort_key)
    keys_by_file = [_parse_partition_keys(file.path, path) for file in files]
    values_by_name = {
        name: _convert_partition_values(
            name, [keys.get(name) for keys in keys_by_file], dataset.schema
        )
        for name in {name for keys in keys_by_file for name in keys}
    }
    fragments = []
    for file_index, (file, keys) in enumerate(zip(files, keys_by_file, strict=True)):
        schema = file.physical_schema
        expression = pyarrow.dataset.scalar(True)
        for name in keys:
            if name in schema.names:  # Polars also stores the column, with its exact type
                continue
            value = values_by_name[name][file_index]
            schema = schema.append(pyarrow.field(name, value.type, metadata=_KEY_METADATA))
            field = pyarrow.dataset.field(name)
            expression &= (field == value) if value.is_valid else field.is_null()
        fragment = dataset.format.make_fragment(file.path, dataset.filesystem, expression)
        fragments.append((fragment, schema))
    return fragments


def open_parquet(source: Any, include_unnamed_index: bool = False) -> list[tuple[Any, Any]]:
    """Return the (fragment, Arrow schema) pairs of a path or a dataset, in reading order.

    Each file of a directory retains its physical schema, extended by its Hive partition keys, so
    column types may differ between files as they may between batches. A data frame's named index
    is an ordinary column. Its unnamed index is omitted unless ``include_unnamed_index`` is set.
    """
    import pyarrow

    if is_arrow_dataset(source):
        fragments = [(fragment, source.schema) for fragment in source.get_fragments()]
    else:
        path = os.path.abspath(source)
        if not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", os.fspath(source))
        try:
            fragments = _open_path(path)
        except pyarrow.ArrowInvalid as error:
            raise ValueError(f"{path!r} is not Parquet: {error}") from None

    def select_fields(schema: Any) -> Any:
        return pyarrow.schema(
            [field for field in schema if include_unnamed_index or not is_unnamed_index(field.name)]
        )

    return [(fragment, select_fields(schema)) for fragment, schema in fragments]


def read_fragment(
    fragment: Any, schema: Any, column_names: list[str], max_batch_rows: int
) -> Iterator[Any]:
    """Return an iterator of record batches of ``column_names``, with the types in ``schema``."""
    import pyarrow.dataset

    # By default, Arrow buffers entire files and reads many batches ahead.
    scan_options = None
    if isinstance(fragment, pyarrow.dataset.ParquetFileFragment):
        scan_options = pyarrow.dataset.ParquetFragmentScanOptions(
            use_buffered_stream=True, pre_buffer=False
        )
    return fragment.to_batches(
        schema=schema,
        columns=column_names,
        batch_size=max_batch_rows,
        batch_readahead=0,
        fragment_readahead=0,
        fragment_scan_options=scan_options,
        use_threads=False,
    )
