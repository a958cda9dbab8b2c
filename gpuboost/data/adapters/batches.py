"""Data sources that are read in batches, in several passes: Parquet, and user-defined iterables."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from gpuboost.data import label_validation
from gpuboost.data.adapters.parquet import is_arrow_dataset, open_parquet, read_fragment
from gpuboost.data.adapters.table import Table, is_dask
from gpuboost.data.partitioned_table import NumericDtypes, PartitionedTable

# The per-row fields that a batch may have besides "data", named as in XGBoost's `DataIter`.
ROW_METADATA_FIELDS = (
    "label",
    "weight",
    "base_margin",
    "qid",
    "label_lower_bound",
    "label_upper_bound",
)
_VALUES_PER_BATCH = 1 << 22
_LABEL_SAMPLE_STRIDE = 7  # later passes compare every 7th label with the first pass

Batch = dict[str, Any]
RowMetadata = dict[str, np.ndarray]  # the keys are in ROW_METADATA_FIELDS


def compute_batch_row_count(n_columns: int) -> int:
    """Return the number of rows, at least 1, in a batch of about ``_VALUES_PER_BATCH`` values."""
    return _VALUES_PER_BATCH // max(n_columns, 1) + 1


class DataIter:
    """Base class for an iterator that supplies a ``DMatrix`` with batches, as in XGBoost.

    A subclass defines ``next`` and ``reset``. The batches are read several times, and every pass
    must yield the same rows in the same order.

    Parameters
    ----------
    cache_prefix : str or os.PathLike, optional
        A path prefix. Its directory holds the memory-mapped temporary files of the ``DMatrix``,
        unless that has a ``cache_dir``.
    release_data : bool, default=True
        Accepted for compatibility with XGBoost, and ignored.
    **ignored_options
        Other keywords of XGBoost's ``DataIter``, such as ``on_host``. They are ignored.

    Examples
    --------
    >>> import numpy as np
    >>> import gpuboost
    >>> class TwoBatches(gpuboost.DataIter):
    ...     def reset(self):
    ...         self.offsets = [0, 10]
    ...
    ...     def next(self, input_data):
    ...         if not self.offsets:
    ...             return False
    ...         y = self.offsets.pop(0) + np.arange(10.0)
    ...         input_data(data=y[:, None], label=y)
    ...         return True
    >>> dtrain = gpuboost.DMatrix(TwoBatches())
    >>> dtrain.num_row()
    20
    >>> gpuboost.train({"device": "numpy"}, dtrain, 2).num_boosted_rounds()
    2
    """

    def __init__(
        self, cache_prefix: Any = None, release_data: bool = True, **ignored_options: Any
    ) -> None:
        self.cache_prefix = cache_prefix

    def next(self, input_data: Callable[..., None]) -> bool:
        """Pass the next batch to ``input_data``. A subclass must define this method.

        Parameters
        ----------
        input_data : callable
            Takes keyword arguments only: ``data``, an array, sparse matrix or data frame of shape
            (n_batch_rows, n_features); optionally ``feature_names`` and ``feature_types``; and
            optionally ``label``, ``weight``, ``base_margin``, ``qid``, ``label_lower_bound`` and
            ``label_upper_bound``, each of length n_batch_rows.

        Returns
        -------
        bool
            True if a batch was passed, False at the end of the data.
        """
        raise NotImplementedError(f"{type(self).__name__} must define next")

    def reset(self) -> None:
        """Rewind to the first batch, before every pass. A subclass must define this method."""
        raise NotImplementedError(f"{type(self).__name__} must define reset")

    def __iter__(self) -> Iterator[Batch]:
        pending_batches: list[Batch] = []

        def input_data(*arguments: Any, **batch: Any) -> None:
            if arguments:
                raise TypeError("Keyword arguments are required: call input_data(data=X, label=y)")
            pending_batches.append(batch)

        self.reset()
        while self.next(input_data):
            yield from pending_batches
            pending_batches.clear()


def _iter_parquet_batches(fragments: list[tuple[Any, Any]]) -> Iterator[Any]:
    """Yield Arrow tables from the result of ``open_parquet``."""
    import pyarrow

    for fragment, schema in fragments:
        max_batch_rows = compute_batch_row_count(len(schema.names))
        yield from map(pyarrow.table, read_fragment(fragment, schema, schema.names, max_batch_rows))
    pyarrow.default_memory_pool().release_unused()


def _is_table(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 2


def _is_tuple_batch(batch: Any) -> bool:
    """Return whether ``batch`` is a sequence that starts with a table, such as ``(X, y)``."""
    return isinstance(batch, list | tuple) and len(batch) > 0 and _is_table(batch[0])


def _is_parquet_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or is_arrow_dataset(source)


def is_batch_source(source: Any) -> bool:
    """Return whether ``source`` supplies batches, as opposed to being a single table."""
    if isinstance(source, list | tuple):
        if not source:
            return False
        first_item = source[0]
        if isinstance(first_item, Mapping):
            return _is_table(first_item.get("data"))
        return _is_tuple_batch(first_item) or _is_table(first_item)
    if (
        hasattr(type(source), "shape")
        or hasattr(type(source), "__array__")
        or isinstance(source, Mapping)
        or is_dask(source)
    ):
        return False
    return _is_parquet_source(source) or callable(source) or isinstance(source, Iterable)


def _to_batch_dict(batch: Any) -> Batch:
    """Return a new dict of fields for a table, an ``(X, y, weights)`` tuple or a mapping."""
    if _is_tuple_batch(batch):
        return dict(zip(("data", "label", "weight"), batch, strict=False))
    if isinstance(batch, Mapping) and "data" in batch:
        return dict(batch)
    return {"data": batch}


def _parse_batch(
    batch: Any, column_names_by_field: dict[str, str], feature_names: Any, feature_types: Any
) -> tuple[Table, RowMetadata]:
    """Validate one batch, and split it into its feature table and its row metadata."""
    fields = _to_batch_dict(batch)
    X = fields.pop("data")
    feature_names = fields.pop("feature_names", feature_names)
    feature_types = fields.pop("feature_types", feature_types)
    unexpected_fields = fields.keys() - ROW_METADATA_FIELDS
    if unexpected_fields:
        raise ValueError(
            f"A batch has the unexpected field {min(unexpected_fields)!r}; "
            f"expected 'data' and any of {ROW_METADATA_FIELDS}"
        )
    if column_names_by_field:
        table = Table(X)
        for field, column_name in column_names_by_field.items():
            if column_name not in (table.feature_names or ()):
                raise ValueError(
                    f"{field} names the column {column_name!r}, which is not in the batches"
                )
            fields[field] = table.pop_column(column_name)
        X = table.data
    table = Table(X, feature_names, feature_types)
    row_metadata = {
        field: label_validation.to_row_array(values, field, table.n_rows, allow_2d=True)
        for field, values in fields.items()
        if values is not None
    }
    return table, row_metadata


def _read_first_pass(
    batches: Iterable[tuple[Table, RowMetadata]],
) -> tuple[Table, int, RowMetadata, NumericDtypes, bool]:
    """Return the first table without rows, and the total row count, row metadata and dtypes.

    The last result is whether any batch is sparse.
    """
    has_sparse_batch = False
    numeric_dtypes: NumericDtypes = set()
    empty_table = None
    n_rows = 0
    arrays_by_field: dict[str, list[np.ndarray]] = {}
    for table, row_metadata in batches:
        if empty_table is None:
            empty_table = table.copy_without_rows()
            arrays_by_field = {field: [] for field in row_metadata}
        mismatched_fields = row_metadata.keys() ^ arrays_by_field.keys()
        if mismatched_fields:
            raise ValueError(f"Only some of the batches have a {min(mismatched_fields)} field")
        numeric_dtypes |= table.get_numeric_dtypes()
        has_sparse_batch |= scipy.sparse.issparse(table.data)
        if table.n_rows == 0:
            continue
        n_rows += table.n_rows
        for field, values in row_metadata.items():
            arrays_by_field[field].append(values.copy())  # the source may reuse its buffers
    if empty_table is None or n_rows == 0:
        raise ValueError("The batches contain no rows")
    all_metadata = {field: np.concatenate(arrays) for field, arrays in arrays_by_field.items()}
    return empty_table, n_rows, all_metadata, numeric_dtypes, has_sparse_batch


def _check_labels_unchanged(labels: np.ndarray, row_offset: int, label_sample: np.ndarray) -> None:
    """Compare the ``labels`` of the batch at ``row_offset`` with the first pass's sample."""
    first_sampled_row = -row_offset % _LABEL_SAMPLE_STRIDE
    actual = labels[first_sampled_row::_LABEL_SAMPLE_STRIDE]
    sample_offset = (row_offset + first_sampled_row) // _LABEL_SAMPLE_STRIDE
    expected = label_sample[sample_offset : sample_offset + len(actual)]
    if not np.array_equal(actual, expected):
        raise ValueError(
            "The labels of the batches changed between passes. "
            "Every pass must yield the same rows in the same order: do not shuffle."
        )


def _copy_to_csr(batch: Table) -> Any:
    """A dense batch stores every entry, since an implicit one is missing for an XGBoost model."""
    if scipy.sparse.issparse(batch.data):
        return scipy.sparse.csr_array(batch.data, copy=True)
    if batch.is_frame or batch.data.dtype.kind not in "biuf":
        raise TypeError("If one batch is sparse, the others must be sparse or arrays of numbers")
    column_indices = np.tile(np.arange(batch.n_columns), batch.n_rows)
    row_offsets = np.arange(batch.n_rows + 1) * batch.n_columns
    values = batch.data.flatten()
    if values.dtype == np.float16:  # which SciPy does not support
        values = values.astype(np.float32)
    return scipy.sparse.csr_array((values, column_indices, row_offsets), batch.data.shape)


def _concatenate_as_sparse(batches: PartitionedTable) -> Table:
    matrices = []
    for _, batch, _ in batches.iter_partitions(None):
        if batch.feature_names != batches.feature_names:
            raise ValueError("Sparse batches must have their feature_names in the same order")
        matrices.append(_copy_to_csr(batch))
    table = Table(scipy.sparse.vstack(matrices, format="csr"), batches.feature_names)
    table.categorical_indices = batches.categorical_indices
    return table


def read_batches(
    source: Any,
    column_names_by_field: dict[str, str],
    feature_names: Any,
    feature_types: Any,
    cache_directory: Any,
) -> tuple[Table | PartitionedTable, RowMetadata]:
    """Read ``source`` once. Return a table that rereads it on demand, and the row metadata.

    ``column_names_by_field`` maps a metadata field, such as "label", to the column that holds it.
    Those columns are removed from the features. If a batch is sparse, all are read a second time
    and concatenated in memory.
    """
    if _is_parquet_source(source):
        source = partial(_iter_parquet_batches, open_parquet(source))
    elif isinstance(source, Iterator):
        raise TypeError(
            "Batches are read several times, but data is an iterator. "
            "Pass a function that returns a new iterator."
        )
    if cache_directory is None and getattr(source, "cache_prefix", None):
        cache_directory = os.path.dirname(os.path.abspath(source.cache_prefix))

    def iter_batches() -> Iterator[tuple[Table, RowMetadata]]:
        batches = source() if callable(source) else source
        for batch in batches:
            yield _parse_batch(batch, column_names_by_field, feature_names, feature_types)

    empty_table, n_rows, all_metadata, numeric_dtypes, has_sparse_batch = _read_first_pass(
        iter_batches()
    )
    label_sample = all_metadata.get("label", np.empty(0))[::_LABEL_SAMPLE_STRIDE].copy()

    def iter_tables() -> Iterator[Table]:
        row_offset = 0
        for table, row_metadata in iter_batches():
            if "label" in row_metadata:
                _check_labels_unchanged(row_metadata["label"], row_offset, label_sample)
            row_offset += table.n_rows
            yield table

    table = PartitionedTable(
        iter_tables,
        empty_table,
        n_rows,
        cache_directory=cache_directory,
        numeric_dtypes=numeric_dtypes,
    )
    return _concatenate_as_sparse(table) if has_sparse_batch else table, all_metadata
