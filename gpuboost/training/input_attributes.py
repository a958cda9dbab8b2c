"""Recording of the attributes in ``model.input_attributes`` during training."""

import json

import numpy as np
import scipy.sparse

from gpuboost.data.adapters.table import Table
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.dataset import Dataset
from gpuboost.model.input_attributes import (
    FLOAT32_COLLISIONS_ATTRIBUTE,
    SPARSE_INPUT_ATTRIBUTE,
    SPARSE_WITH_MISSING,
    SPARSE_WITHOUT_MISSING,
    get_collision_columns,
    infer_collision_columns,
)
from gpuboost.model.model import Model

# In a large sample of a continuous column, a few bin edges collide by chance, each with one row.
_MIN_ROWS_FOR_TOLERANCE = 10_000
_MAX_TOLERATED_EDGE_FRACTION = 0.02


def record_sparse_input(model: Model, dataset: Dataset) -> None:
    """Update the attribute ``sparse_input`` of ``model``, before it is trained on ``dataset``."""
    table = dataset.table
    missing = model.schema.missing if dataset.missing is None else dataset.missing
    value = None
    if isinstance(table, Table) and scipy.sparse.issparse(table.data):
        if missing == 0 or model.schema.is_implicit_missing:
            return
        value = SPARSE_WITH_MISSING if np.isnan(table.data.data).any() else SPARSE_WITHOUT_MISSING
    if model.n_rounds and value != model.attributes.get(SPARSE_INPUT_ATTRIBUTE):
        value = SPARSE_WITH_MISSING  # the dense one of the two matrices may have missing values
    if value is not None:
        model.attributes[SPARSE_INPUT_ATTRIBUTE] = value


class CollisionRecorder:
    """Maintains the attribute ``float32_collisions`` of a model that is trained on ``bin_edges``.

    ``n_rows`` is the row count over all ranks.
    """

    def __init__(self, initial_model: Model, bin_edges: BinEdges, n_rows: int) -> None:
        self._initial_columns = get_collision_columns(initial_model)
        edges = bin_edges.lower_edges
        bin_counts = bin_edges.bin_counts
        features = np.arange(len(bin_counts)).repeat(bin_counts)
        with np.errstate(over="ignore"):
            is_collision = bin_edges.previous_values.astype(np.float32) == edges.astype(np.float32)
        is_collision &= (edges > -np.inf) & (initial_model.schema.column_kinds == "float64")[
            features
        ]
        collision_counts = np.bincount(features[is_collision], minlength=len(bin_counts))
        # Later dates, times and identifiers fall between those of training, where they can collide.
        is_fractional = np.floor(bin_edges.previous_values) < bin_edges.previous_values
        is_integer_column = np.bincount(features[is_fractional], minlength=len(bin_counts)) == 0
        self._can_collide = (collision_counts > 0) | is_integer_column
        is_tolerated = (
            (n_rows >= _MIN_ROWS_FOR_TOLERANCE)
            & (bin_counts >= initial_model.params.max_bin)
            & (collision_counts <= _MAX_TOLERATED_EDGE_FRACTION * bin_counts)
        )
        is_collision &= ~is_tolerated[features]
        self._colliding_splits = set(
            zip(features[is_collision].tolist(), edges[is_collision].tolist(), strict=True)
        )

    def update_attribute(self, model: Model) -> None:
        """Set or remove the attribute, according to the splits that ``model`` has now."""
        inferred_columns = infer_collision_columns(model)
        columns = self._initial_columns | {
            index for index in inferred_columns if self._can_collide[index]
        }
        if self._colliding_splits:
            forest = model.forest
            splits = zip(forest.feature.tolist(), forest.threshold.tolist(), strict=True)
            columns |= {index for index, _ in self._colliding_splits.intersection(splits)}
        if columns == inferred_columns:
            model.attributes.pop(FLOAT32_COLLISIONS_ATTRIBUTE, None)
        else:
            model.attributes[FLOAT32_COLLISIONS_ATTRIBUTE] = json.dumps(sorted(columns))
