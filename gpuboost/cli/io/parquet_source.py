"""The input source for a Parquet file or a directory of Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from gpuboost.cli.io.base_source import DataSource, translate_read_errors
from gpuboost.cli.options import FileOptions
from gpuboost.data.adapters.parquet import is_unnamed_index, open_parquet, read_fragment


class ParquetSource(DataSource):
    """The Parquet data at ``seekable_path``, which is ``path`` or, for a pipe, a copy.

    Each column is promoted to a type common to all files.
    """

    def __init__(self, path: Path, file_options: FileOptions, seekable_path: Path) -> None:
        fragments_with_schemas = open_parquet(seekable_path, include_unnamed_index=True)
        if not fragments_with_schemas:
            raise ValueError("the directory has no Parquet files")
        self._fragments, fragment_schemas = zip(*fragments_with_schemas, strict=True)
        try:
            schema = pa.unify_schemas(fragment_schemas, promote_options="permissive")
        except TypeError as error:
            raise ValueError(f"its files have incompatible schemas. {error}") from None
        super().__init__(path, file_options, schema, list(filter(is_unnamed_index, schema.names)))

        required_names = set(self.column_names).difference(self.unnamed_columns)
        for fragment, fragment_schema in fragments_with_schemas:
            missing_names = required_names.difference(fragment_schema.names)
            if missing_names:
                raise ValueError(f"{fragment.path} has no column {min(missing_names)!r}")

    def iter_batches(self, column_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        unique_names = list(dict.fromkeys(column_names))
        with translate_read_errors(self.path, self.file_options):
            for fragment in self._fragments:
                yield from read_fragment(fragment, self.schema, unique_names, self.rows_per_batch)
