"""Evaluate the candidates on the folds, combine them, and plan one fit on all rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.dataset import Dataset
from gpuboost.data.folds import count_independent_rows
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.ensemble import Member
from gpuboost.training.binned_dataset import get_encoded_table
from gpuboost.training.ensemble.support import find_unsupported_setting
from gpuboost.training.state import BoostingConfig
from gpuboost.tuning.candidates import CandidateGenerator, ValidationFolds, make_folds
from gpuboost.tuning.planner import Planner
from gpuboost.tuning.result import FoldMargins, SearchResult, TrialScore
from gpuboost.tuning.scoring import FoldScorer, MetricDirections
from gpuboost.tuning.trials import Trial, TrialRunner
from gpuboost.tuning.weights import combine_margins

TRIAL_LEARNING_RATE = 0.15
MAX_TRIAL_ROUNDS = 400
SEARCH_COST_FACTOR = 30  # the cost of a search and its final fit, in fits of 100 rounds
# The round limit at depth 6: on a million rows or more, and on a small dataset.
_MAX_FINAL_ROUNDS_RANGE = (800, 2000)
# A trial is useful to an ensemble if it is within this fraction of the best one's remaining loss.
_MEMBER_TOLERANCE = 0.03

# Takes the rounds that are completed or skipped, all rounds that may run, and a status text.
SearchProgressCallback = Callable[[int, int, str], None]


def _run_trials(
    runner: TrialRunner,
    generator: CandidateGenerator,
    is_ensemble_allowed: bool,
    report_progress: SearchProgressCallback,
) -> list[Trial]:
    """Run the initial candidates, and then those that their results call for."""
    initial_members = generator.list_initial_members()
    derive_variants = (generator.derive_deep_member, generator.derive_category_member)
    total_rounds = (len(initial_members) + len(derive_variants)) * MAX_TRIAL_ROUNDS
    trials: list[Trial] = []

    def report_rounds(n_rounds: int) -> None:
        completed_rounds = len(trials) * MAX_TRIAL_ROUNDS + n_rounds
        report_progress(completed_rounds, total_rounds, f"trial {len(trials) + 1}")

    def run_trial(member: Member) -> None:
        loss_to_beat = min((trial.loss for trial in trials), default=math.inf)
        if is_ensemble_allowed and loss_to_beat < math.inf:
            loss_to_beat += _MEMBER_TOLERANCE * runner.compute_remaining_loss(loss_to_beat)
        with runner.backend.share_launches():
            trials.append(runner.run_trial(member, loss_to_beat, report_rounds))

    for member in initial_members:
        run_trial(member)
    for derive_variant in derive_variants:
        ranked_trials = sorted(trials, key=lambda trial: trial.loss)
        variant = derive_variant([trial.member for trial in ranked_trials])
        if variant is not None:
            run_trial(variant)
    return trials if runner.base_trial is None else [*trials, runner.base_trial]


def _compute_max_final_rounds(n_rows: int) -> float:
    large_data_limit, small_data_limit = _MAX_FINAL_ROUNDS_RANGE
    return min(max(large_data_limit * 1e6 / n_rows, large_data_limit), small_data_limit)


def _score_plans(
    planner: Planner, scorer: FoldScorer, folds: ValidationFolds, all_weights: list[np.ndarray]
) -> SearchResult:
    """Score the fit of each of ``all_weights`` with ``scorer``, and select the best one."""
    trial_scores = []
    for weights in all_weights:
        fold_scores = scorer.compute_fold_scores(combine_margins(scorer, planner.trials, weights))
        score = scorer.average_scores(fold_scores)
        trial_scores.append(TrialScore(planner.plan_fit(weights), fold_scores, score))
    # A tie goes to the lowest loss of the objective's own metric.
    losses = [
        (scorer.convert_to_loss(trial_score.score), planner.compute_loss(weights))
        for trial_score, weights in zip(trial_scores, all_weights, strict=True)
    ]
    best_index = losses.index(min(losses))
    margins = combine_margins(scorer, planner.trials, all_weights[best_index])
    return SearchResult(
        trial_scores[best_index].params,
        scorer.metric_name,
        scorer.is_maximized,
        trial_scores,
        best_index,
        list(map(FoldMargins, folds.validation_sets, margins)),
        planner.full_to_train_ratio,
    )


def compute_round_limit(n_rounds: int, early_stopping_rounds: int | None) -> int:
    """``n_estimators`` for a fit that should stop early, after about ``n_rounds``."""
    return n_rounds + n_rounds // 4 + (early_stopping_rounds or 0)


def _release_fold_caches(folds: ValidationFolds, dataset: Dataset) -> None:
    for split in folds.splits:
        for fold_dataset in split:
            if fold_dataset is not dataset:
                fold_dataset.release_caches()


def search_hyperparameters(
    backend: Backend,
    config: BoostingConfig,
    fixed_params: Mapping[str, Any],
    dataset: Dataset,
    validation_set: Dataset | None,
    directions: MetricDirections,
    report_progress: SearchProgressCallback,
) -> SearchResult:
    """Select values for parameters that are not in ``fixed_params``."""
    objective = create_objective(config.params)
    n_outputs = objective.count_outputs(objective.build_label_info(dataset))
    # Checked before any split, so that errors give the user's row indices.
    objective.check_labels(dataset, n_outputs)
    if validation_set is not None:
        objective.check_labels(validation_set, n_outputs)

    dataset = dataset.sort_by_group(drop_zero_weights=True)
    schema = get_encoded_table(dataset, None, backend, is_training=True).schema
    user_learning_rate = fixed_params.get("learning_rate")
    is_ensemble_allowed = user_learning_rate is None and not find_unsupported_setting(config)
    generator = CandidateGenerator(
        dataset, schema, objective, n_outputs, fixed_params, is_ensemble_allowed
    )
    folds = make_folds(dataset, validation_set, objective, n_outputs)
    if not folds.splits:
        rounds = {"n_estimators": 1, "learning_rate": fixed_params.get("learning_rate", 0.005)}
        return SearchResult({**generator.list_initial_members()[0].params, **rounds})

    learning_rate = max(user_learning_rate or 0, TRIAL_LEARNING_RATE)
    config = replace(config, params=replace(config.params, learning_rate=learning_rate))
    runner = TrialRunner(backend, config, folds.splits, MAX_TRIAL_ROUNDS, directions)
    trials = _run_trials(runner, generator, is_ensemble_allowed, report_progress)
    n_rows = dataset.communicator.allreduce_sum(dataset.num_row())
    planner = Planner(
        runner,
        trials,
        config.params,
        user_learning_rate,
        full_to_train_ratio=folds.full_to_train_ratio,
        independent_fraction=count_independent_rows(dataset) / n_rows,
        n_features=len(schema.columns),
        max_rounds=_compute_max_final_rounds(n_rows),
    )
    all_weights = list(np.eye(len(trials)))
    if is_ensemble_allowed:
        weights = planner.select_weights()
        if "ensemble" in planner.plan_fit(weights):
            all_weights.append(weights)

    scorer = runner.scorer
    if config.metrics and config.metrics[-1] != scorer.metric_name and not config.custom_objective:
        scorer = FoldScorer(
            backend,
            config,
            config.metrics[-1],
            folds.validation_sets,
            scorer.initial_margins,
            directions,
        )
    result = _score_plans(planner, scorer, folds, all_weights)
    _release_fold_caches(folds, dataset)
    return result
