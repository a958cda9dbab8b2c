"""Encode a dataset as a numeric matrix with a schema, and bin it. Both results are cached."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, cast

import numpy as np

from gpuboost.backends.protocol import Array, Backend, BinnedMatrix, SparseColumns
from gpuboost.backends.sparse import BackendCsrMatrix, bin_sparse_matrix, upload_sparse_matrix
from gpuboost.data.adapters.table import Table
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.category_pooling import pool_rare_categories
from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import get_column_indices, infer_schema_and_transform, transform_table
from gpuboost.data.partitioned_table import PartitionedMatrix, infer_partitioned_schema
from gpuboost.data.quantile_sketch import (
    SketchPlan,
    build_sketch_plan,
    compute_bin_edges,
    sample_row_indices,
)
from gpuboost.data.raw_encoding import infer_raw_schema_and_transform, transform_raw_table
from gpuboost.data.raw_matrix import RawMatrix
from gpuboost.data.row_values import RowValues
from gpuboost.data.schema import Schema
from gpuboost.data.sparse import SparseMatrix
from gpuboost.data.strides import is_column_major
from gpuboost.utils import memmap
from gpuboost.utils.device_arrays import get_array_device_id

# The number of rows from which a GPU first infers the categories of a row-major host array.
_CODE_SAMPLE_ROWS = 1 << 17
# Sorting takes up to 64 bytes per entry, so the host finds the edges of a larger sparse matrix.
_MAX_DEVICE_ENTRIES = 1 << 26


class DeviceBinningBackend(Backend, Protocol):
    """The extra methods of a backend that is not ``is_host``: see ``backends.cuda.binning``."""

    def find_codes(
        self, matrix: RawMatrix, code_counts: dict[int, int], row_indices: np.ndarray | None = None
    ) -> dict[int, np.ndarray] | None: ...

    def fit_bins(self, matrix: RawMatrix, plan: SketchPlan) -> tuple[BinEdges, Array, bool]: ...

    def find_sparse_edges(self, entries: BackendCsrMatrix, plan: SketchPlan) -> BinEdges: ...


@dataclass
class EncodedTable:
    """A table's encoded values. The latest bins are cached, so that another fit can reuse them."""

    schema: Schema
    source: Any  # a matrix from `data.encoding`, a PartitionedMatrix or a RawMatrix
    weights: RowValues | None
    is_schema_inferred: bool  # whether the schema was inferred from these rows
    global_row_indices: np.ndarray | None = None  # (n_rows,), in distributed training
    device: str | None = None  # the only device that can read `source`; None if any can
    build_matrix: Callable[[], Any] | None = None  # returns `matrix`, if `source` is a RawMatrix
    has_unknown_codes: bool = False  # whether binning found a category code that `schema` lacks
    reference: "EncodedTable | None" = None  # the table whose bin edges this one uses
    _cache: dict[str, tuple] = field(default_factory=dict)  # name: (key, value)

    @cached_property
    def matrix(self) -> Any:
        """The encoded matrix that ``data.encoding`` describes, built on first use."""
        return self.source if self.build_matrix is None else self.build_matrix()

    def _get_cached_value(self, name: str, key: tuple, build_value: Callable[[], Any]) -> Any:
        """Return the value cached under ``name``. Rebuild it if its ``key`` has changed."""
        if name not in self._cache or self._cache[name][0] != key:
            self._cache.pop(name, None)  # free the old value before building the new one
            self._cache[name] = (key, build_value())
        return self._cache[name][1]

    def get_bin_edges(self, max_bin: int, n_threads: int) -> BinEdges:
        """Return this table's bin edges, computed on the host."""
        if self.reference is not None:
            return self.reference.get_bin_edges(max_bin, n_threads)

        def build_bin_edges() -> BinEdges:
            weights = None if self.weights is None else self.weights.get_host_array()
            return compute_bin_edges(
                self.matrix, weights, self.schema, max_bin, n_threads, self.global_row_indices
            )

        return self._get_cached_value("bin_edges", (max_bin,), build_bin_edges)

    def get_latest_bin_edges(self) -> BinEdges | None:
        """Return the edges of the cached training bins, or None if there are none."""
        return self._cache["bins"][1][0] if "bins" in self._cache else None

    def _bin_source(self, backend: Backend, bin_edges: BinEdges) -> Array:
        """Return ``BinnedMatrix.columns`` for ``source``."""
        source = self.source
        if isinstance(source, SparseMatrix):
            return bin_sparse_matrix(backend, upload_sparse_matrix(backend, source), bin_edges)
        if not isinstance(source, PartitionedMatrix):
            return backend.bin_matrix(source, bin_edges)
        columns = self._allocate_host_array(source.shape[::-1], bin_edges.dtype)
        for row_slice, partition in source:
            columns[:, row_slice] = backend.download_array(backend.bin_matrix(partition, bin_edges))
        return backend.upload_if_fits(columns)

    def _allocate_host_array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Allocate an array for bins. It is memory-mapped if the table is not held in memory."""
        source = self.source
        if isinstance(source, PartitionedMatrix) and source.table.local_partitions is None:
            return memmap.allocate_memmap(source.table.cache_directory, shape, dtype)
        return np.empty(shape, dtype)

    def get_binned_columns(self, backend: Backend, bin_edges: BinEdges) -> Array:
        """Return this table's columns, binned with the ``bin_edges`` of the training set."""
        key = (type(backend), backend.name, bin_edges)
        return self._get_cached_value("columns", key, partial(self._bin_source, backend, bin_edges))

    def _compute_edges_and_columns(self, backend: Backend, max_bin: int) -> tuple[BinEdges, Array]:
        """Compute this table's bin edges, on the GPU if possible, and bin it with them."""
        source = self.source
        is_too_large = isinstance(source, SparseMatrix) and source.csr.nnz > _MAX_DEVICE_ENTRIES
        needs_host = is_too_large or isinstance(source, PartitionedMatrix) or self.reference
        if backend.is_host or needs_host:
            bin_edges = self.get_bin_edges(max_bin, backend.n_threads)
            return bin_edges, self._bin_source(backend, bin_edges)

        weights = None if self.weights is None else self.weights.upload(backend)
        sketch_plan = build_sketch_plan(source, weights, self.schema, max_bin)
        device_backend = cast(DeviceBinningBackend, backend)
        if isinstance(source, SparseMatrix):
            csr_matrix = upload_sparse_matrix(backend, source)
            bin_edges = device_backend.find_sparse_edges(csr_matrix, sketch_plan)
            return bin_edges, bin_sparse_matrix(backend, csr_matrix, bin_edges)
        matrix = source if isinstance(source, RawMatrix) else RawMatrix.from_floats(source)
        bin_edges, columns, self.has_unknown_codes = device_backend.fit_bins(matrix, sketch_plan)
        return bin_edges, columns

    def get_training_bins(self, backend: Backend, max_bin: int) -> tuple[BinEdges, BinnedMatrix]:
        """Return this table's bin edges, and the table binned with them for training."""

        def build_training_bins() -> tuple[BinEdges, BinnedMatrix]:
            bin_edges, columns = self._compute_edges_and_columns(backend, max_bin)
            bin_counts = bin_edges.bin_counts
            if isinstance(columns, SparseColumns):
                return bin_edges, BinnedMatrix(columns, bin_counts)
            return bin_edges, backend.build_tiles(columns, bin_counts, self._allocate_host_array)

        key = (type(backend), backend.name, max_bin)
        return self._get_cached_value("bins", key, build_training_bins)


def _has_interleaved_codes(table: Table) -> bool:
    """Return whether scanning the categorical columns requires an upload of all columns."""
    is_host_array = isinstance(table.data, np.ndarray)
    return bool(table.categorical_indices) and is_host_array and not is_column_major(table.data)


def _encode_raw_table(
    table: Table,
    schema: Schema | None,
    missing: float | None,
    row_indices: np.ndarray | None,
    weights: RowValues | None,
    backend: DeviceBinningBackend,
    max_bin: int | None,
) -> EncodedTable | None:
    """Encode ``table`` as a ``RawMatrix``, which the GPU converts. Return None if unsupported."""

    def create_encoded_table(resolved_schema: Schema, matrix: RawMatrix) -> EncodedTable:
        return EncodedTable(
            resolved_schema,
            matrix,
            weights,
            is_schema_inferred=schema is None,
            device=backend.name,
            build_matrix=partial(transform_table, table, resolved_schema, missing, row_indices),
        )

    def infer_and_encode(find_codes: Callable[..., Any]) -> EncodedTable | None:
        result = infer_raw_schema_and_transform(table, missing, row_indices, find_codes)
        if result is None:
            return None
        inferred_schema, matrix = result
        return create_encoded_table(inferred_schema, matrix)

    if schema is not None:
        matrix = transform_raw_table(table, schema, missing, row_indices)
        return None if matrix is None else create_encoded_table(schema, matrix)
    n_rows = table.n_rows if row_indices is None else len(row_indices)
    if max_bin is not None and n_rows > _CODE_SAMPLE_ROWS and _has_interleaved_codes(table):
        # Infer the categories from a sample. Binning reads every row, and so verifies them.
        sample_indices = sample_row_indices(n_rows, _CODE_SAMPLE_ROWS)
        encoded_table = infer_and_encode(partial(backend.find_codes, row_indices=sample_indices))
        if encoded_table is not None:
            encoded_table.get_training_bins(backend, max_bin)
            if not encoded_table.has_unknown_codes:
                return encoded_table
    return infer_and_encode(backend.find_codes)


def _encode_table(
    table: Table,
    schema: Schema | None,
    missing: float | None,
    row_indices: np.ndarray | None,
    weights: RowValues | None,
    backend: Backend,
    max_bin: int | None,
) -> EncodedTable:
    """Encode the ``row_indices`` (None for all rows) of a table that is not partitioned."""
    if not backend.is_host:
        device_backend = cast(DeviceBinningBackend, backend)
        encoded_table = _encode_raw_table(
            table, schema, missing, row_indices, weights, device_backend, max_bin
        )
        if encoded_table is not None:
            return encoded_table
    is_schema_inferred = schema is None
    if schema is None:
        schema, matrix = infer_schema_and_transform(table, missing, row_indices, backend.n_threads)
    else:
        matrix = transform_table(table, schema, missing, row_indices)
    device = None if get_array_device_id(matrix) is None else backend.name
    return EncodedTable(schema, matrix, weights, is_schema_inferred, device=device)


def _encode_dataset(
    dataset: Dataset,
    schema: Schema | None,
    backend: Backend,
    is_training: bool,
    max_bin: int | None,
) -> EncodedTable:
    weights = dataset.validate_weights() if is_training else None
    missing = dataset.missing
    row_indices = dataset.row_indices
    if isinstance(dataset.table, Table):
        table = dataset.table.to_device(backend.name)
        return _encode_table(table, schema, missing, row_indices, weights, backend, max_bin)

    is_schema_inferred = schema is None
    if schema is None:
        schema = infer_partitioned_schema(dataset.table, missing, row_indices, backend.n_threads)
    matrix = dataset.build_matrix(schema, backend.name)
    encoded_table = EncodedTable(schema, matrix, weights, is_schema_inferred)
    if is_training and dataset.communicator.world_size > 1:
        local_row_indices = np.arange(dataset.num_row())
        encoded_table.global_row_indices = dataset.compute_global_indices(local_row_indices)
    return encoded_table


def _check_reference_columns(dataset: Dataset, reference: Dataset, schema: Schema) -> None:
    """Reject training data whose columns are not those of its ``ref``, which ``schema`` encodes."""
    table = dataset.table
    names = (table.feature_names, reference.table.feature_names)
    if None not in names and names[0] != names[1]:
        raise ValueError("A training DMatrix must have the columns of its ref, in the same order")
    for feature_index, column_index in enumerate(get_column_indices(table, schema)):  # type: ignore[arg-type]
        if column_index in table.categorical_indices and schema.columns[feature_index].is_float:
            raise ValueError(
                f"feature_types marks {schema.display_names[feature_index]!r} as categorical, "
                "but it is numeric in ref"
            )


def _encode_like_reference(
    dataset: Dataset, reference: Dataset, schema: Schema | None, backend: Backend
) -> EncodedTable:
    """Encode a training set for the bin edges of ``reference``, by default with its schema."""
    reference.table.check_not_empty(reference.num_row())
    sorted_reference = reference.sort_by_group(drop_zero_weights=True)
    reference_table = get_encoded_table(sorted_reference, schema, backend, is_training=True)
    resolved_schema = reference_table.schema
    _check_reference_columns(dataset, reference, resolved_schema)
    if schema is None:
        resolved_schema = replace(
            resolved_schema,
            feature_names=dataset.table.feature_names or resolved_schema.feature_names,
            missing=resolved_schema.missing if dataset.missing is None else dataset.missing,
        )
    encoded_table = _encode_dataset(dataset, resolved_schema, backend, True, None)
    return replace(encoded_table, is_schema_inferred=schema is None, reference=reference_table)


def _encode_with_pooling(
    dataset: Dataset, backend: Backend, is_training: bool, max_bin: int | None
) -> EncodedTable:
    """Infer a schema and encode ``dataset``, a second time if a column has too many categories."""
    encoded_table = _encode_dataset(dataset, None, backend, is_training, max_bin)
    schema = pool_rare_categories(encoded_table.schema, dataset.table, dataset.row_indices)
    if schema is encoded_table.schema:
        return encoded_table
    del encoded_table  # free the matrix before building the next one
    pooled_table = _encode_dataset(dataset, schema, backend, is_training, max_bin)
    return replace(pooled_table, is_schema_inferred=True)


def get_encoded_table(
    dataset: Dataset,
    schema: Schema | None,
    backend: Backend,
    is_training: bool,
    max_bin: int | None = None,
) -> EncodedTable:
    """Encode a ``dataset`` that is sorted by group, or return its cached encoding.

    If ``schema`` is None, it is inferred. With the ``max_bin`` that training will use, a GPU may
    bin the rows in the same pass.
    """
    cached_table = dataset.encoding_cache.get(is_training)
    if cached_table is not None and cached_table.device in (None, backend.name):
        if schema is None:
            has_same_schema = cached_table.is_schema_inferred
        else:
            has_same_schema = cached_table.schema == schema
        if has_same_schema:
            return cached_table
    if is_training and dataset.ref is not None:
        encoded_table = _encode_like_reference(dataset, dataset.ref, schema, backend)
    elif schema is None:
        encoded_table = _encode_with_pooling(dataset, backend, is_training, max_bin)
    else:
        encoded_table = _encode_dataset(dataset, schema, backend, is_training, max_bin)
    dataset.encoding_cache[is_training] = encoded_table
    return encoded_table
