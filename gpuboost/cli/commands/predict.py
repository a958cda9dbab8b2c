"""``gpuboost predict``: stream a file through a model, and write one output row per input row."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from gpuboost.booster import Booster
from gpuboost.cli.io.reader import TypedReader
from gpuboost.cli.io.writer import check_output_path, get_output_format, open_batch_writer
from gpuboost.cli.model_metadata import (
    get_feature_types,
    get_list_attribute,
    get_training_formats,
    open_source_for_model,
)
from gpuboost.cli.options import FileOptions
from gpuboost.inference.intervals import predict_intervals
from gpuboost.inference.predictor import to_dataset
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES, create_objective

# Computes the output columns, keyed by name, for one batch of feature rows.
OutputFunction = Callable[[Booster, pa.Table], dict[str, pa.Array]]


def _build_regression_columns(model: Model, outputs: np.ndarray) -> dict[str, pa.Array]:
    """Return one column per output, suffixed with its name: a quantile, say, or its index."""
    n_outputs = outputs.shape[1]
    if n_outputs == 1:
        return {"prediction": pa.array(outputs[:, 0])}
    suffixes = create_objective(model.params).get_output_names(n_outputs)
    return {
        f"prediction_{suffix}": pa.array(values)
        for suffix, values in zip(suffixes, outputs.T, strict=True)
    }


def _build_classification_columns(model: Model, outputs: np.ndarray) -> dict[str, pa.Array]:
    """Return the predicted class and, if the objective provides them, the class probabilities."""
    probabilities = outputs if outputs.shape[1] > 1 else np.hstack([1 - outputs, outputs])
    class_labels = pa.array(model.class_labels)
    columns = {"prediction": class_labels.take(probabilities.argmax(axis=1))}
    if model.params.objective != "binary:hinge":
        class_names = class_labels.cast(pa.string()).to_pylist()
        for class_name, values in zip(class_names, probabilities.T, strict=True):
            columns[f"probability_{class_name}"] = pa.array(values)
    return columns


def compute_prediction_columns(booster: Booster, table: pa.Table) -> dict[str, pa.Array]:
    """Return the ``prediction`` and ``probability_`` columns for the rows of ``table``."""
    model = booster.model
    predictor = booster._create_predictor()
    if model.class_labels is None:
        return _build_regression_columns(model, predictor.predict_outputs(table))
    link = OBJECTIVES[model.params.objective].get_response_link()
    return _build_classification_columns(model, predictor.predict_outputs(table, link))


def compute_interval_columns(
    booster: Booster, table: pa.Table, coverage: float
) -> dict[str, pa.Array]:
    """Return the ``prediction``, ``lower`` and ``upper`` columns, indexed for several targets."""
    predictor = booster._create_predictor()
    bounds = predict_intervals(predictor, booster.model, to_dataset(table), coverage)
    columns = compute_prediction_columns(booster, table)
    n_targets = bounds.shape[1]
    for target_index in range(n_targets):
        suffix = f"_{target_index}" if n_targets > 1 else ""
        columns[f"lower{suffix}"] = pa.array(bounds[:, target_index, 0])
        columns[f"upper{suffix}"] = pa.array(bounds[:, target_index, 1])
    return columns


def _infer_computed_schema(booster: Booster, compute_columns: OutputFunction) -> pa.Schema:
    """Return the schema of the result of ``compute_columns``, by calling it on zero rows."""
    feature_names = booster.model.schema.display_names
    empty_table = pa.table({name: pa.nulls(0, pa.float64()) for name in feature_names})
    return pa.record_batch(compute_columns(booster, empty_table)).schema


def write_row_outputs(
    booster: Booster,
    compute_columns: OutputFunction,
    *,
    model_path: Path,
    input_path: Path,
    file_options: FileOptions,
    output_path: Path | None,
    keep: list[str] | None,
    keep_all: bool,
) -> None:
    """Write the copied input columns and the result of ``compute_columns``, batch by batch.

    The copied columns are all columns if ``keep_all``, else those in ``keep``, else the ID columns
    of training. An ``output_path`` of None or "-" selects stdout. ``model_path`` is used only to
    check that the output does not overwrite the model.
    """
    if output_path == Path("-"):
        output_path = None
    if output_path:
        check_output_path(output_path, [model_path, input_path])
        get_output_format(output_path)  # rejects an unsupported suffix before the input is read
    computed_schema = _infer_computed_schema(booster, compute_columns)

    with open_source_for_model(booster, input_path, file_options) as source:
        id_columns = [
            name for name in get_list_attribute(booster, "ids") if name in source.column_names
        ]
        non_feature_columns = source.resolve_column_names(keep) or id_columns
        copied_columns = source.column_names if keep_all else non_feature_columns
        conflicting_names = set(copied_columns) & set(computed_schema.names)
        if conflicting_names:
            raise ValueError(
                f"Cannot keep {min(conflicting_names)!r}: the output has a column with that name"
            )
        feature_types = get_feature_types(booster.model, source, non_feature_columns)
        reader = TypedReader(
            source, feature_types, get_training_formats(booster), keep_empty_rows=True
        )
        copied_fields = [source.schema.field(name) for name in copied_columns]
        output_schema = pa.schema([*copied_fields, *computed_schema])
        # With disable=None, tqdm shows the progress bar only if stderr is a terminal.
        disable_progress = None if output_path else True
        with (
            open_batch_writer(output_path, output_schema) as write_batch,
            tqdm(total=reader.n_rows, unit="row", delay=2, disable=disable_progress) as progress,
        ):
            for typed_batch, raw_batch in reader.iter_batches_with_raw_columns(copied_columns):
                computed_columns = compute_columns(booster, pa.table(typed_batch))
                output_columns = [*raw_batch.columns, *computed_columns.values()]
                write_batch(pa.record_batch(output_columns, schema=output_schema))
                progress.update(len(typed_batch))
        reader.warn_unseen_categories()
