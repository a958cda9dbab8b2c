"""A table in partitions: batches that are read one at a time, or a worker's Dask partitions.

Batches are processed with only one in memory. Every result equals that for the concatenated table.
"""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.collective.communicator import LOCAL_COMMUNICATOR, Communicator
from gpuboost.data.adapters.table import Table
from gpuboost.data.column_encoding import (
    EMPTY_COLUMN,
    build_categorical_column,
    describe_column_kind,
)
from gpuboost.data.encoding import infer_array_columns, infer_schema_and_transform, transform_table
from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.utils.arrays import compute_segment_offsets, concatenate_ranges
from gpuboost.utils.device_arrays import to_host


@dataclass(frozen=True)
class LocalPartitions:
    """The partitions of a distributed table that are assigned to one worker."""

    communicator: Communicator
    n_partitions: int  # on all workers
    partition_indices: list[int]  # ascending
    row_counts: list[int]  # of the partitions in `partition_indices`


# The union of `Table.get_numeric_dtypes` over partitions.
NumericDtypes = set[tuple[str | int, np.dtype]]


def _promote_dtypes(numeric_dtypes: NumericDtypes) -> dict[str | int, np.dtype]:
    """Return, by column key, the dtype after concatenation of each column that has several."""
    dtypes_by_key = defaultdict(list)
    for key, dtype in numeric_dtypes:
        dtypes_by_key[key].append(dtype)
    return {
        key: np.result_type(*dtypes) for key, dtypes in dtypes_by_key.items() if len(dtypes) > 1
    }


class PartitionedTable:
    """The counterpart of ``Table`` for data that is read one partition at a time.

    ``read_partitions`` must yield the same ``n_rows`` rows in the same order on every call.
    ``first_partition`` defines the columns. With ``local_partitions``, the partitions are a
    worker's and are already in memory, and construction is a collective operation. Otherwise bins
    may be stored in ``cache_directory``, and ``numeric_dtypes`` is required if a column's dtype
    differs between partitions.
    """

    device_id = None
    has_implicit_columns = False

    def __init__(
        self,
        read_partitions: Callable[[], Iterable[Table]],
        first_partition: Table,
        n_rows: int,
        local_partitions: LocalPartitions | None = None,
        cache_directory: Any = None,
        numeric_dtypes: NumericDtypes | None = None,
    ) -> None:
        self.read_partitions = read_partitions
        self.n_rows = n_rows
        self.local_partitions = local_partitions
        self.cache_directory = cache_directory
        self.feature_names = first_partition.feature_names
        self.n_columns = first_partition.n_columns
        self.categorical_indices = first_partition.categorical_indices
        self.communicator = (
            LOCAL_COMMUNICATOR if local_partitions is None else local_partitions.communicator
        )
        self.source: Any = read_partitions
        if local_partitions is not None:
            local_dtypes = set().union(*map(Table.get_numeric_dtypes, read_partitions()))
            numeric_dtypes = self.communicator.allreduce(local_dtypes, operator.or_)
        self._promoted_dtypes = _promote_dtypes(numeric_dtypes or set())

    def copy_without_rows(self) -> Table:
        """Return a table of zero rows with the same feature names and categorical indices."""
        return Table.copy_without_rows(self)  # type: ignore[arg-type]

    def check_not_empty(self, n_rows: int) -> None:
        """Raise a ``ValueError`` if there are no columns, or ``n_rows`` is 0 on every rank."""
        n_global_rows = self.communicator.allreduce_sum(n_rows)
        Table.check_not_empty(self, n_global_rows)  # type: ignore[arg-type]

    def compute_global_indices(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the index of each selected row among the rows that all ranks select.

        A collective operation. ``row_indices`` must be in partition order.
        """
        if self.local_partitions is None:
            return np.arange(len(row_indices))
        partition_indices = self.local_partitions.partition_indices
        local_offsets = compute_segment_offsets(np.array(self.local_partitions.row_counts))
        local_counts = np.diff(np.searchsorted(row_indices, local_offsets))
        row_counts = np.zeros(self.local_partitions.n_partitions, int)
        row_counts[partition_indices] = local_counts
        global_offsets = compute_segment_offsets(self.communicator.allreduce_sum(row_counts))
        return concatenate_ranges(global_offsets[partition_indices], local_counts)

    def iter_partitions(
        self, row_indices: np.ndarray | None
    ) -> Iterator[tuple[Any, Table, np.ndarray | None]]:
        """Yield a tuple for each partition that has rows in ``row_indices`` (None for all rows).

        The tuple has the indices of those rows within ``row_indices`` (a slice or an array), the
        partition, and their indices within the partition (None for all rows).
        """
        sort_order = None
        if row_indices is not None and (row_indices[1:] < row_indices[:-1]).any():
            sort_order = np.argsort(row_indices, kind="stable")
            row_indices = row_indices[sort_order]
        row_count = 0
        for partition in self.read_partitions():
            row_offset = row_count
            row_count += partition.n_rows
            if row_count > self.n_rows:
                break
            if row_indices is None:
                row_slice = slice(row_offset, row_count)
            else:
                start, stop = np.searchsorted(row_indices, [row_offset, row_count])
                row_slice = slice(start, stop)
            if row_slice.stop > row_slice.start:
                partition = self._align_columns(partition)
                output_indices = row_slice if sort_order is None else sort_order[row_slice]
                local_indices = None if row_indices is None else row_indices[row_slice] - row_offset
                yield output_indices, partition, local_indices
        if row_count != self.n_rows:
            actual_count = f"at least {row_count}" if row_count > self.n_rows else str(row_count)
            raise ValueError(
                f"The batches yielded {actual_count} rows on this pass; expected {self.n_rows}. "
                "Every pass must yield the same number of rows."
            )

    def _align_columns(self, partition: Table) -> Table:
        """Check the columns, and return a host table with this table's feature types and dtypes."""
        feature_names = self.feature_names or ()
        mismatched_names = set(partition.feature_names or ()) ^ set(feature_names)
        if mismatched_names:
            raise ValueError(f"Column {min(mismatched_names)!r} is in only some partitions of X")
        if partition.n_columns != self.n_columns:
            raise ValueError(
                f"A partition of X has {partition.n_columns} columns; expected {self.n_columns}"
            )
        partition = copy.copy(partition.to_device("cpu"))
        if partition.feature_names:
            partition.categorical_indices = {
                partition.feature_names.index(feature_names[column_index])
                for column_index in self.categorical_indices
            }
        else:
            partition.categorical_indices = set(self.categorical_indices)
        if self._promoted_dtypes:
            partition_dtypes = partition.get_numeric_dtypes()
            partition.promoted_dtypes = {
                column_index: self._promoted_dtypes[key]
                for column_index, key in enumerate(partition.column_keys)
                if key in self._promoted_dtypes
                and (key, self._promoted_dtypes[key]) not in partition_dtypes
            }
        return partition


def iter_tables(
    table: Table | PartitionedTable, row_indices: np.ndarray | None
) -> Iterator[tuple[Table, np.ndarray | None]]:
    """Yield each partition that has selected rows, with their indices in it (None for all)."""
    if isinstance(table, PartitionedTable):
        for _, partition, local_indices in table.iter_partitions(row_indices):
            yield partition, local_indices
    elif table.n_rows if row_indices is None else len(row_indices):
        yield table, row_indices


def merge_column_schemas(left: ColumnSchema, right: ColumnSchema, description: str) -> ColumnSchema:
    """Merge the schemas that two partitions have for one column."""
    if left.kind == "empty":
        return right
    if left == right or right.kind == "empty":
        return left
    if left.is_float and right.is_float:
        return max(left, right, key=lambda column: column.kind)  # the higher precision
    first_kind, second_kind = sorted([describe_column_kind(left), describe_column_kind(right)])
    if left.kind == right.kind == "category" and first_kind == second_kind:
        return build_categorical_column({*left.levels, *right.levels})
    if left.kind == right.kind == "ordinal":
        raise ValueError(f"{description} has ordered categories that differ between partitions")
    raise TypeError(
        f"{description} holds {first_kind} in one partition and {second_kind} in another"
    )


def infer_partitioned_schema(
    table: PartitionedTable, missing: float | None, row_indices: np.ndarray | None, n_threads: int
) -> Schema:
    """Infer the schema of the selected rows of all ranks, in one pass. A collective operation."""
    column_keys = table.feature_names or range(table.n_columns)

    def merge_columns(left_columns: tuple, right_columns: tuple) -> tuple:
        return tuple(
            merge_column_schemas(left, right, f"column {key!r} of X")
            for left, right, key in zip(left_columns, right_columns, column_keys, strict=True)
        )

    def infer_columns(partition: Table, local_indices: np.ndarray | None) -> tuple:
        if partition.is_numeric_array and not partition.categorical_indices:
            columns = tuple(infer_array_columns(partition, missing, local_indices))
        else:
            schema, _ = infer_schema_and_transform(partition, missing, local_indices, n_threads)
            columns = schema.columns
        columns_by_key = dict(zip(partition.column_keys, columns, strict=True))
        return tuple(columns_by_key[key] for key in column_keys)

    local_columns = (EMPTY_COLUMN,) * table.n_columns
    for _, partition, local_indices in table.iter_partitions(row_indices):
        local_columns = merge_columns(local_columns, infer_columns(partition, local_indices))
    columns = table.communicator.allreduce(local_columns, merge_columns)
    return Schema(columns, table.feature_names, missing)


class PartitionedMatrix:
    """The encoded matrix of a ``PartitionedTable``.

    Iteration yields, for each partition, its row indices in the matrix (a slice or an array) and
    its encoded rows on the host. A worker's partitions are encoded once, and batches on every pass.
    """

    def __init__(
        self,
        table: PartitionedTable,
        schema: Schema,
        missing: float | None,
        row_indices: np.ndarray | None,
    ) -> None:
        self.table = table
        self.schema = schema
        self.missing = missing
        self.row_indices = row_indices
        n_rows = table.n_rows if row_indices is None else len(row_indices)
        self.shape = (n_rows, len(schema.columns))
        self._cached_partitions = (
            None if table.local_partitions is None else list(self._encode_partitions())
        )

    def __len__(self) -> int:
        return self.shape[0]

    def _encode_partitions(self) -> Iterator[tuple[Any, np.ndarray]]:
        partitions = self.table.iter_partitions(self.row_indices)
        for row_selector, partition, local_indices in partitions:
            yield row_selector, transform_table(partition, self.schema, self.missing, local_indices)

    def __iter__(self) -> Iterator[tuple[Any, np.ndarray]]:
        if self._cached_partitions is None:
            return self._encode_partitions()
        return iter(self._cached_partitions)


def map_matrix_partitions(
    function: Callable[[Any, np.ndarray], Any], matrix: Any, base_margins: np.ndarray
) -> Any:
    """Return ``function(matrix, base_margins)``, calling it once per partition if there are any.

    ``function`` returns an array with one entry per row. ``base_margins`` has the shape
    (n_outputs, n_rows) or (n_outputs, 1).
    """
    if not isinstance(matrix, PartitionedMatrix):
        return function(matrix, base_margins)

    def select_margins(row_selector: Any) -> np.ndarray:
        return base_margins if base_margins.shape[1] == 1 else base_margins[:, row_selector]

    # A call without rows gives the dtype and the trailing dimensions of the result.
    empty_result = function(np.empty((0, matrix.shape[1])), select_margins(slice(0)))
    results = np.empty((len(matrix), *empty_result.shape[1:]), empty_result.dtype)
    for row_selector, partition in matrix:
        results[row_selector] = to_host(function(partition, select_margins(row_selector)))
    return results
