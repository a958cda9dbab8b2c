"""Read the schema and the feature values of a dataset, on the host and outside of training."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from gpuboost.data.category_pooling import pool_rare_categories
from gpuboost.data.column_encoding import EMPTY_COLUMN
from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import infer_schema_and_transform
from gpuboost.data.partitioned_table import (
    PartitionedMatrix,
    PartitionedTable,
    infer_partitioned_schema,
)
from gpuboost.data.schema import Schema
from gpuboost.data.sparse import SparseMatrix


def _infer_full_schema(dataset: Dataset) -> Schema:
    """Infer the schema from all rows, without a limit on the number of levels."""
    table = dataset.table
    if dataset.num_row() == 0 or table.n_columns == 0:
        return Schema((EMPTY_COLUMN,) * table.n_columns, table.feature_names, dataset.missing)
    if isinstance(table, PartitionedTable):
        return infer_partitioned_schema(table, dataset.missing, dataset.row_indices, n_threads=1)
    schema, _ = infer_schema_and_transform(
        table.to_device("cpu"), dataset.missing, dataset.row_indices
    )
    return schema


def infer_dataset_schema(dataset: Dataset) -> Schema:
    """Return the schema that a fit on all rows would infer."""
    return pool_rare_categories(_infer_full_schema(dataset), dataset.table, dataset.row_indices)


def _remove_missing_values(matrix: Any) -> Any:
    """Return a CSR matrix of the stored entries of an encoded matrix that are not NaN."""
    if isinstance(matrix, SparseMatrix):
        entries = matrix.csr.tocoo()
        is_valid = ~np.isnan(entries.data)
        values, rows, columns = entries.data[is_valid], entries.row[is_valid], entries.col[is_valid]
    else:
        rows, columns = np.nonzero(~np.isnan(matrix))
        values = matrix[rows, columns]
    return scipy.sparse.csr_matrix((values, (rows, columns)), matrix.shape)


def _iter_value_blocks(dataset: Dataset) -> Iterator[tuple[Any, Any]]:
    """Yield the row selector and the encoded matrix of each partition. Numbers are not recoded."""
    dataset = copy.copy(dataset)
    dataset.set_categorical_indices(set())
    schema = _infer_full_schema(dataset)
    matrix = dataset.build_matrix(schema, "cpu")
    yield from matrix if isinstance(matrix, PartitionedMatrix) else [(slice(None), matrix)]


def count_nonmissing_values(dataset: Dataset) -> int:
    """Return the number of entries of ``build_csr_matrix``, with one partition in memory."""
    if dataset.table.n_columns == 0:
        return 0
    blocks = (block for _, block in _iter_value_blocks(dataset))
    return sum(
        int(
            np.count_nonzero(
                ~np.isnan(block.csr.data if isinstance(block, SparseMatrix) else block)
            )
        )
        for block in blocks
    )


def build_csr_matrix(dataset: Dataset) -> Any:
    """Return the values that are stored and not missing, with level indices for categories."""
    shape = (dataset.num_row(), dataset.table.n_columns)
    if 0 in shape:
        return scipy.sparse.csr_matrix(shape, dtype=np.float32)
    all_row_indices = np.arange(shape[0])
    row_indices = []
    blocks = []
    for row_selector, block in _iter_value_blocks(dataset):
        row_indices.append(all_row_indices[row_selector])
        blocks.append(_remove_missing_values(block))
    if len(blocks) == 1 and np.array_equal(row_indices[0], all_row_indices):
        return blocks[0]
    return scipy.sparse.vstack(blocks, format="csr")[np.argsort(np.concatenate(row_indices))]
