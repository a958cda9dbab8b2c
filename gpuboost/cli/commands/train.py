"""``gpuboost train``: fit a model, evaluate it and save it."""

import time
from pathlib import Path
from typing import Any

from gpuboost.cli.commands.info import print_search_score, print_top_features
from gpuboost.cli.data_loading import load_evaluation_data
from gpuboost.cli.evaluation import compute_fold_scores, compute_scores, encode_labels, print_scores
from gpuboost.cli.io.writer import check_output_path
from gpuboost.cli.labeled_data import LabeledData
from gpuboost.cli.messages import format_count, print_field
from gpuboost.cli.model_metadata import resolve_column_roles, store_training_options
from gpuboost.cli.options import ColumnRoles, FileOptions
from gpuboost.cli.tasks import TrainingProblem, load_training_problem
from gpuboost.estimators.base import Estimator
from gpuboost.tuning.result import SearchResult

_DEFAULT_HOLDOUT_FRACTION = 0.2


def _fit_and_report(
    problem: TrainingProblem,
    train_data: LabeledData,
    early_stopping_data: LabeledData | None = None,
    **fit_options: Any,
) -> Estimator:
    """Fit an estimator, and print the row count, the elapsed time and the round count."""
    prefix = "on all" if train_data is problem.data else "on"
    print_field("training", f"{prefix} {format_count(len(train_data), 'row')}")
    start_time = time.perf_counter()
    estimator = problem.fit_estimator(train_data, early_stopping_data, **fit_options)
    elapsed_seconds = time.perf_counter() - start_time
    n_rounds = estimator.get_booster().num_boosted_rounds()
    print_field("time", f"{elapsed_seconds:.2f} s for {format_count(n_rounds, 'round')}")
    return estimator


def _load_eval_file(problem: TrainingProblem, path: Path, file_options: FileOptions) -> LabeledData:
    """Read and validate the ``--eval`` file.

    A model with zero rounds provides the schema and the classes, so an invalid file is rejected
    before the full training run.
    """
    empty_estimator = problem.fit_estimator(
        problem.data, n_estimators=0, early_stopping_rounds=None, cv=None, device="numpy"
    )
    booster = empty_estimator.get_booster()
    store_training_options(booster, problem.column_roles, file_options, problem.formats)
    column_roles = resolve_column_roles(booster, drop_unlabeled=problem.column_roles.drop_unlabeled)
    eval_data = load_evaluation_data(booster, path, file_options, column_roles)
    encode_labels(booster.model, eval_data)  # raises on a class that the training file lacks
    return eval_data


def _report_scores(
    problem: TrainingProblem, estimator: Estimator, eval_data: LabeledData, description: str
) -> None:
    scores = compute_scores(
        estimator.get_booster(), eval_data, problem.params.get("eval_metric", [])
    )
    print_field("scores", f"on {format_count(len(eval_data), 'row')} {description}")
    print_scores(scores)


def _train_with_eval_file(
    problem: TrainingProblem, path: Path, file_options: FileOptions
) -> Estimator:
    eval_data = _load_eval_file(problem, path, file_options)
    is_monitored = bool(problem.params.get("early_stopping_rounds"))
    estimator = _fit_and_report(problem, problem.data, eval_data if is_monitored else None)
    suffix = ", which also chose the rounds" if is_monitored else ""
    _report_scores(problem, estimator, eval_data, f"of {path}{suffix}")
    return estimator


def _train_with_holdout(problem: TrainingProblem, fraction: float, should_refit: bool) -> Estimator:
    train_data, eval_data = problem.split_holdout(fraction)
    estimator = _fit_and_report(problem, train_data)
    if eval_data is None:
        return estimator
    _report_scores(problem, estimator, eval_data, "held out")
    return _fit_and_report(problem, problem.data) if should_refit else estimator


def _train_with_search(problem: TrainingProblem, holdout_fraction: float | None) -> Estimator:
    """Run one search, on all rows. Its folds give the scores, unless a holdout set is requested."""
    results: list[SearchResult] = []
    estimator = _fit_and_report(problem, problem.data, search_callback=results.append)
    if not results:
        return estimator
    if holdout_fraction is None:
        fold_margins = results[0].fold_margins
        extra_metrics = problem.params.get("eval_metric", [])
        model = estimator.get_booster().model
        n_rows = sum(fold.validation_set.num_row() for fold in fold_margins)
        print_field("scores", f"on {format_count(n_rows, 'row')} held out by the search")
        print_scores(compute_fold_scores(model, problem.data, fold_margins, extra_metrics))
        return estimator
    train_data, eval_data = problem.split_holdout(holdout_fraction)
    if eval_data is not None:
        params = {"cv": None, **estimator.best_params_}
        holdout_estimator = _fit_and_report(problem, train_data, **params)
        _report_scores(problem, holdout_estimator, eval_data, "held out, which the search had seen")
    return estimator


def run_train(
    input_path: Path,
    file_options: FileOptions,
    column_roles: ColumnRoles,
    params: dict[str, Any],
    *,
    output_path: Path | None,
    eval_path: Path | None,
    holdout_fraction: float | None,
    refit: bool,
) -> None:
    """Train on ``input_path``, and evaluate on ``eval_path``, the search's folds or held-out rows.

    With ``refit``, the model saved to ``output_path`` is trained on all rows.
    """
    if output_path:
        check_output_path(output_path, [input_path, eval_path])
    problem = load_training_problem(input_path, file_options, column_roles, params)

    if eval_path is not None:
        estimator = _train_with_eval_file(problem, eval_path, file_options)
    elif params.get("n_estimators") is None and refit:
        estimator = _train_with_search(problem, holdout_fraction)
    else:
        fraction = _DEFAULT_HOLDOUT_FRACTION if holdout_fraction is None else holdout_fraction
        estimator = _train_with_holdout(problem, fraction, bool(output_path) and refit)

    print_search_score(estimator.get_booster().model)
    print_field("device", estimator.device_)
    best_params = getattr(estimator, "best_params_", None)
    if best_params:
        print_field("chosen", ", ".join(f"{name}={value}" for name, value in best_params.items()))
    print_top_features(estimator.get_booster(), params.get("importance_type") or "total_gain")
    if output_path:
        store_training_options(
            estimator.get_booster(), problem.column_roles, file_options, problem.formats
        )
        estimator.save_model(output_path)
    print_field("saved", output_path or "nothing; --output names the model file")
