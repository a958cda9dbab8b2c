"""``gpuboost explain``: per-row reasons or SHAP values, or the model's feature importances."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpuboost.booster import Booster
from gpuboost.cli.commands.predict import OutputFunction, compute_prediction_columns
from gpuboost.cli.io.reader import TypedReader
from gpuboost.cli.messages import print_table
from gpuboost.cli.model_metadata import (
    get_feature_types,
    get_list_attribute,
    get_training_formats,
    open_source_for_model,
)
from gpuboost.cli.options import FileOptions
from gpuboost.model.importance import IMPORTANCE_TYPES
from gpuboost.model.model import convert_labels_to_list


def print_importances(booster: Booster) -> None:
    """Print every importance type for each used feature, in descending order of total gain."""
    importances_by_type = {
        importance_type: booster.get_score(importance_type=importance_type)
        for importance_type in IMPORTANCE_TYPES
    }
    total_gains = importances_by_type["total_gain"]
    feature_names = sorted(total_gains, key=lambda name: total_gains[name])
    rows = [["", *IMPORTANCE_TYPES]]
    for name in reversed(feature_names):
        values = [f"{importances[name]:.5g}" for importances in importances_by_type.values()]
        rows.append([name, *values])
    print_table(rows)


def _resolve_output(booster: Booster, output_name: str | None) -> object:
    """Convert the value of ``--for`` to a class label, or to an output index if there are none.

    Returns None if ``output_name`` is None and the model has a default: a classifier explains the
    predicted class, and a single-output model its only output.
    """
    class_labels = booster.model.class_labels
    n_outputs = len(booster.model.base_margins)
    if output_name is None and (class_labels is not None or n_outputs == 1):
        return None
    outputs = np.arange(n_outputs) if class_labels is None else class_labels
    output_names = pa.array(outputs).cast(pa.string()).to_pylist()
    outputs_by_name = dict(zip(output_names, convert_labels_to_list(outputs), strict=True))
    if output_name not in outputs_by_name:
        raise ValueError(f"--for must be one of {', '.join(outputs_by_name)}")
    return outputs_by_name[output_name]


def _format_feature_value(value: object) -> str:
    if value is None:
        return "missing"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)


def _compute_reason_columns(
    booster: Booster, table: pa.Table, *, n_reasons: int, output: object, **options: Any
) -> dict[str, pa.Array]:
    """Return the prediction columns, then ``reason_N``, ``value_N`` and ``effect_N`` from N = 1.

    A row with fewer than N reasons has nulls in these columns.
    """
    reasons_by_row = booster.explain(table, **options).reasons(n_reasons, output=output)
    columns = compute_prediction_columns(booster, table)
    for reason_index in range(min(n_reasons, booster.num_features())):
        reasons = [
            row_reasons[reason_index] if reason_index < len(row_reasons) else None
            for row_reasons in reasons_by_row
        ]
        feature_names = [None if reason is None else reason.feature for reason in reasons]
        feature_values = [
            None if reason is None else _format_feature_value(reason.value) for reason in reasons
        ]
        effects = [None if reason is None else reason.effect for reason in reasons]
        columns[f"reason_{reason_index + 1}"] = pa.array(feature_names, pa.string())
        columns[f"value_{reason_index + 1}"] = pa.array(feature_values, pa.string())
        columns[f"effect_{reason_index + 1}"] = pa.array(effects, pa.float64())
    return columns


def _compute_shap_columns(
    booster: Booster, table: pa.Table, *, output: object, **options: Any
) -> dict[str, pa.Array]:
    """Return ``base_value`` and one ``shap_`` column per feature."""
    explanation = booster.explain(table, **options)
    if output is not None:
        explanation = explanation.of_output(output)
    elif explanation.values.ndim == 3:
        raise ValueError("--values requires --for to select one class of a multiclass model")
    columns = {"base_value": pa.array(explanation.base_values)}
    for name, shap_values in zip(explanation.feature_names, explanation.values.T, strict=True):
        columns[f"shap_{name}"] = pa.array(shap_values)
    return columns


def read_background(
    booster: Booster, path: Path, file_options: FileOptions, max_rows: int, keep: list[str] | None
) -> pa.Table:
    """Read the features of ``path``. If it has over ``max_rows`` rows, return a seeded sample."""
    with open_source_for_model(booster, path, file_options) as source:
        excluded_names = [*(keep or ()), *get_list_attribute(booster, "ids")]
        feature_types = get_feature_types(booster.model, source, excluded_names)
        reader = TypedReader(source, feature_types, get_training_formats(booster))
        table = reader.read_table()
        reader.warn_unseen_categories()
    if len(table) <= max_rows:
        return table
    return table.take(np.sort(np.random.default_rng(0).choice(len(table), max_rows, replace=False)))


def create_explanation_function(
    booster: Booster,
    n_reasons: int,
    write_shap_values: bool,
    output_name: str | None,
    **options: Any,
) -> OutputFunction:
    """Return the function that computes a batch's columns, with ``options`` for ``explain``."""
    output = _resolve_output(booster, output_name)
    if write_shap_values:
        return partial(_compute_shap_columns, output=output, **options)
    return partial(_compute_reason_columns, n_reasons=n_reasons, output=output, **options)
