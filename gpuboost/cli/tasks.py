"""Determine the learning task of a training file, and fit the corresponding estimator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpuboost.cli.data_loading import load_training_data
from gpuboost.cli.io.reader import is_text_type
from gpuboost.cli.io.value_parsers import TrainingFormats, nullify_missing_sentinels
from gpuboost.cli.labeled_data import LabeledData
from gpuboost.cli.messages import format_count, format_list, print_diagnostic, print_field
from gpuboost.cli.options import ColumnRoles, FileOptions, Task
from gpuboost.cli.splitting import make_time_folds, split_by_time
from gpuboost.estimators.base import Estimator
from gpuboost.estimators.classifier import GPUBoostClassifier
from gpuboost.estimators.cv_splits import parse_fold_count
from gpuboost.estimators.ranker import GPUBoostRanker
from gpuboost.estimators.regressor import GPUBoostRegressor
from gpuboost.objectives.registry import get_objective_class
from gpuboost.parameters.runtime_params import RuntimeParams, parse_params
from gpuboost.tuning.result import SearchResult

_ESTIMATOR_CLASSES = {
    Task.CLASSIFICATION: GPUBoostClassifier,
    Task.REGRESSION: GPUBoostRegressor,
    Task.RANKING: GPUBoostRanker,
}
# Limits on the class count of an inferred task: for an integer target, and for any target.
_MAX_INTEGER_CLASSES = 10
_MAX_INFERRED_CLASSES = 1000


@dataclass(frozen=True)
class TrainingProblem:
    """The training data, together with its task, the estimator parameters and its text formats."""

    data: LabeledData
    column_roles: ColumnRoles
    task: Task
    params: dict[str, Any]
    formats: TrainingFormats

    def split_holdout(self, holdout_fraction: float) -> tuple[LabeledData, LabeledData | None]:
        """Return the training rows and the held-out rows, stratified for classification."""
        seed = self.params.get("random_state") or 0
        stratify = self.task is Task.CLASSIFICATION
        return self.data.split_holdout(holdout_fraction, seed, stratify)

    def fit_estimator(
        self,
        train_data: LabeledData,
        eval_data: LabeledData | None = None,
        search_callback: Callable[[SearchResult], None] | None = None,
        **param_overrides: Any,
    ) -> Estimator:
        """Fit a new estimator on ``train_data``, with ``eval_data`` as its ``eval_set``."""
        fit_kwargs: dict[str, Any] = {
            "sample_weight": train_data.weights,
            "groups": train_data.group_ids,
        }
        if self.task is Task.RANKING:
            fit_kwargs["qid"] = train_data.query_ids
            fit_kwargs["eval_qid"] = None if eval_data is None else [eval_data.query_ids]
        if eval_data is not None:
            fit_kwargs["eval_set"] = [(eval_data.features, eval_data.y)]
            fit_kwargs["sample_weight_eval_set"] = [eval_data.weights]
        params = self.params | param_overrides
        if train_data.times is not None:
            params |= _select_time_splits(params, train_data.times, eval_data is not None)
        estimator = _ESTIMATOR_CLASSES[self.task](**params)
        estimator._search_callback = search_callback
        return estimator.fit(train_data.features, train_data.y, **fit_kwargs)


def _select_time_splits(
    params: dict[str, Any], times: np.ndarray, has_eval_set: bool
) -> dict[str, Any]:
    """Return the parameters with which an estimator validates on the latest rows, if it splits."""
    n_folds = parse_fold_count(params.get("cv"))
    if n_folds is None and params.get("cv") is not None:
        raise ValueError("With --time, --cv must be a number of folds")
    if params.get("early_stopping_rounds") and not has_eval_set and n_folds is None:
        fraction = params.get("validation_fraction") or RuntimeParams.validation_fraction
        return {"cv": split_by_time(times, fraction), "validation_fraction": None}
    if n_folds or (params.get("n_estimators") is None and not has_eval_set):
        return {"cv": make_time_folds(times, n_folds)}
    return {}


def _get_objective_task(objective: str) -> Task:
    if get_objective_class(objective).is_ranking:
        return Task.RANKING
    if objective.startswith(("binary:", "multi:")):
        return Task.CLASSIFICATION
    return Task.REGRESSION


def _get_explicit_task(column_roles: ColumnRoles, objective: str | None) -> Task | None:
    """Return the task that ``--task``, ``--query`` or ``--objective`` implies, in that order."""
    if column_roles.task:
        task = column_roles.task
    elif column_roles.query:
        task = Task.RANKING
    elif objective:
        task = _get_objective_task(objective)
    else:
        return None
    if (task is Task.RANKING) != bool(column_roles.query):
        raise ValueError("Ranking requires --query, and no other task accepts it")
    return task


def _is_integer_valued(values: np.ndarray) -> bool:
    """Return whether all ``values`` are integers in the range that float64 represents exactly."""
    return bool((values == np.rint(values)).all() and np.abs(values).max() <= 2**53)


def _infer_task(y: np.ndarray, target_name: str) -> Task:
    """Infer classification for non-numeric labels, two values, or a few repeated integers."""
    if y.dtype.kind in "Mm":
        raise ValueError(
            f"The target {target_name!r} contains dates or durations: convert them to numbers"
        )
    if y.dtype.kind not in "iuf":
        return Task.CLASSIFICATION
    unique_values = np.unique(y)
    if len(unique_values) == 2:
        return Task.CLASSIFICATION
    max_classes = min(_MAX_INTEGER_CLASSES, len(y) // 2)
    if len(unique_values) <= max_classes and _is_integer_valued(unique_values):
        return Task.CLASSIFICATION
    return Task.REGRESSION


def _validate_classes(y: np.ndarray, target_name: str, is_task_explicit: bool) -> dict[str, Any]:
    """Check the class count, and return the sorted class labels keyed by their string form."""
    class_labels = pa.array(y).unique().sort()
    class_names = class_labels.cast(pa.string())
    n_classes = len(class_labels)
    if n_classes == 1:
        raise ValueError(f"The target {target_name!r} is {class_names[0]} in every row")
    max_classes = max(_MAX_INTEGER_CLASSES, min(_MAX_INFERRED_CLASSES, len(y) / 2))
    if not is_task_explicit and n_classes > max_classes:
        raise ValueError(
            f"The target {target_name!r} has {n_classes:,} classes in {len(y):,} rows. "
            "If that is intended, pass --task classification."
        )
    is_sentinel = nullify_missing_sentinels(class_names).is_null()
    for class_name in class_names.filter(is_sentinel).to_pylist():
        print_diagnostic(
            f"{class_name!r} is a class of {target_name!r}; "
            "if it denotes a missing value, pass --na"
        )
    return dict(zip(class_names.to_pylist(), class_labels.to_pylist(), strict=True))


def _convert_class_weight_keys(
    params: dict[str, Any], labels_by_name: dict[str, Any]
) -> dict[str, Any]:
    """Return ``params`` with ``class_weight`` keyed by class label. JSON keys are strings."""
    class_weight = params.get("class_weight")
    if not isinstance(class_weight, dict):
        return params
    class_weight = {labels_by_name.get(name, name): weight for name, weight in class_weight.items()}
    return params | {"class_weight": class_weight}


def _format_feature_summary(X: pa.Table) -> str:
    """Return the column names grouped by type: "salary (numbers); region (categories)"."""
    names_by_kind: dict[str, list[str]] = {}
    for field in X.schema:
        if is_text_type(field.type):
            kind = "categories"
        elif pa.types.is_temporal(field.type):
            kind = "times"
        else:
            kind = "numbers"
        names_by_kind.setdefault(kind, []).append(field.name)
    return "; ".join(f"{format_list(names)} ({kind})" for kind, names in names_by_kind.items())


def load_training_problem(
    path: Path, file_options: FileOptions, column_roles: ColumnRoles, params: dict[str, Any]
) -> TrainingProblem:
    """Read the training file, determine its task, and print a summary of both."""
    # Validate the parameters first, because reading the file may be slow.
    parse_params(GPUBoostClassifier(**params).get_xgb_params())
    explicit_task = _get_explicit_task(column_roles, params.get("objective"))
    is_task_explicit = explicit_task is not None
    column_roles = replace(column_roles, task=explicit_task)
    data, column_roles, formats = load_training_data(path, file_options, column_roles)
    if data.y.dtype.kind == "O" and not isinstance(data.y[0], str):  # a Parquet decimal column
        data = replace(data, y=data.y.astype(np.float64))

    task = explicit_task or _infer_task(data.y, column_roles.target)
    task_summary = f"{task} of {column_roles.target}"
    if task is Task.CLASSIFICATION:
        has_numeric_labels = data.y.dtype.kind in "iuf"
        if has_numeric_labels and _is_integer_valued(data.y):
            data = replace(data, y=data.y.astype(np.int64))
        labels_by_name = _validate_classes(data.y, column_roles.target, is_task_explicit)
        params = _convert_class_weight_keys(params, labels_by_name)
        task_summary += f" into {format_list(list(labels_by_name), max_items=10)}"
        if has_numeric_labels and len(labels_by_name) > 2 and not is_task_explicit:
            task_summary += " (if these are amounts, pass --task regression)"

    n_features = data.X.num_columns
    print_field("data", f"{format_count(len(data), 'row')}, {format_count(n_features, 'feature')}")
    print_field("features", _format_feature_summary(data.X))
    print_field("task", task_summary)
    if data.group_ids is not None:
        n_groups = len(np.unique(data.group_ids))
        print_field("groups", f"{n_groups:,} by {column_roles.group}, kept together in validation")
    if data.times is not None:
        print_field("order", f"by {column_roles.time}, with validation on the latest rows")
    return TrainingProblem(data, column_roles, task, params, formats)
