"""Validate and encode the background data set of interventional SHAP values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.adapters.table import Table, is_dask
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.explain.interventional import Background
from gpuboost.inference.device_decoding import decode_dataset
from gpuboost.utils.device_arrays import to_host


@contextmanager
def _name_background_in_errors() -> Iterator[None]:
    """Distinguish an error in ``background`` from the same error in the explained rows."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_class = TypeError if isinstance(error, TypeError) else ValueError
        raise error_class(f"Invalid background: {error}") from None


def create_background_dataset(data: Any, create_dataset: Callable[[Any], Dataset]) -> Dataset:
    with _name_background_in_errors():
        if is_dask(data):
            raise TypeError("it is a Dask collection. Call compute() on a sample of its rows")
        dataset = data if isinstance(data, Dataset) else create_dataset(data)
        if not isinstance(dataset.table, Table):
            raise TypeError("it was built from batches. Pass a sample of the rows as one table")
        if not dataset.num_row():
            raise ValueError("it has no rows")
    return dataset


def encode_background(dataset: Dataset, schema: Schema, backend: Backend) -> Background:
    with _name_background_in_errors():
        matrix = to_host(decode_dataset(dataset, schema, backend))
        row_weights = dataset.validate_host_weights()
    weights = np.ones(len(matrix)) if row_weights is None else row_weights.astype(np.float64)
    return Background(matrix, weights / weights.sum())
