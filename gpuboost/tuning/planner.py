"""Convert weighted trials to the parameters of one fit on all rows.

A fit's *shrinkage* is its learning rate times its rounds. The final fit keeps that of the trials,
with a lower rate and more rounds.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.ensemble import Member
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tuning.trials import Trial, TrialRunner
from gpuboost.tuning.weights import combine_margins, select_scale, select_weights_greedily

_FINAL_LEARNING_RATE = 0.03
_ENSEMBLE_LEARNING_RATE = 0.02
_LEARNING_RATE_RANGE = (0.005, 0.3)
_MIN_FINAL_ROUNDS = 200
_MAX_ROUNDS_AT_USER_RATE = 20_000
_NOISE_EVIDENCE = 2.0  # what selecting the best of many trials finds in pure noise


def _round_to_digits(value: float, n_digits: int) -> float:
    return float(f"{value:.{n_digits}g}")


def _list_members(trials: list[Trial], weights: np.ndarray) -> list[Member]:
    """Return the members that have rounds by descending weight, and then one for a base alone."""
    members = [
        replace(trials[index].member, weight=float(weights[index]))
        for index in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    ]
    boosted_members = [member for member in members if member.n_estimators]
    base_weight = math.fsum(
        member.weight for member in members if member.additive_base and not member.n_estimators
    )
    params = (boosted_members or members)[0].params
    if base_weight:
        return [*boosted_members, Member(params, base_weight, n_estimators=0, additive_base=True)]
    return boosted_members or [Member(params, n_estimators=0)]


@dataclass(frozen=True)
class Planner:
    """``weights`` has one entry per trial. The methods are collective operations."""

    runner: TrialRunner
    trials: list[Trial]
    trial_params: ModelParams
    user_learning_rate: float | None
    full_to_train_ratio: float  # the dataset's row count over that of a fold's training set
    independent_fraction: float  # of the rows, if each group of rows counts as one
    n_features: int
    max_rounds: float  # at depth 6

    def compute_loss(self, weights: np.ndarray) -> float:
        scorer = self.runner.scorer
        return scorer.compute_loss(combine_margins(scorer, self.trials, weights))

    def _compute_confidence(self, weights: np.ndarray) -> float:
        """Return a factor that is below 1 if the improvement over a constant may be noise."""
        improvement = self.runner.initial_loss - self.compute_loss(weights)
        if not improvement > 0:
            return 0.0
        if improvement == math.inf:
            return 1.0
        # A group carries more evidence than one row, and less than as many independent rows.
        n_rows = sum(self.runner.scorer.row_counts) * math.sqrt(self.independent_fraction)
        evidence = n_rows * improvement / max(self.runner.reducible_loss, improvement)
        return max(1 - _NOISE_EVIDENCE / evidence, 0.0)

    def _compute_shrinkage(self, member: Member) -> float:
        """Return what ``member`` needs on all rows, times its weight."""
        is_unconverged = member.n_estimators >= 0.9 * self.runner.max_rounds
        extrapolation = 1.5 if is_unconverged else 1.0
        shrinkage = self.trial_params.learning_rate * member.n_estimators * extrapolation
        return member.weight * shrinkage * math.sqrt(self.full_to_train_ratio)

    def _plan_rounds(self, shrinkage: float, members: list[Member]) -> tuple[int, float]:
        """Return the number of rounds and the learning rate whose product is ``shrinkage``."""
        if self.user_learning_rate is not None:
            n_rounds = math.ceil(shrinkage / (self.user_learning_rate or 1))
            return min(max(n_rounds, 1), _MAX_ROUNDS_AT_USER_RATE), self.user_learning_rate
        max_depth = members[0].params.get("max_depth", self.trial_params.max_depth)
        max_rounds = int(self.max_rounds * 6 / max(max_depth or 12, 5))
        target_rate = _ENSEMBLE_LEARNING_RATE if len(members) > 1 else _FINAL_LEARNING_RATE
        n_rounds = min(max(math.ceil(shrinkage / target_rate), _MIN_FINAL_ROUNDS), max_rounds)
        learning_rate = _round_to_digits(np.clip(shrinkage / n_rounds, *_LEARNING_RATE_RANGE), 2)
        return min(max(round(shrinkage / learning_rate), 1), max_rounds), learning_rate

    def _select_member_params(self, member: Member, first_member: Member) -> dict[str, Any]:
        """Return the values of ``member`` that differ from the model's, which are the first's."""
        defaults = self.trial_params.to_dict()
        model_values = defaults | dict(first_member.params)
        values = defaults | dict(member.params)
        return {name: value for name, value in values.items() if value != model_values[name]}

    def plan_fit(self, weights: np.ndarray) -> dict[str, Any]:
        """Return the constructor parameters of the sum of the trials with ``weights``."""
        confidence = self._compute_confidence(weights)
        members = _list_members(self.trials, weights)
        shrinkages = list(map(self._compute_shrinkage, members))
        total_shrinkage = math.fsum(shrinkages)
        n_rounds, learning_rate = self._plan_rounds(confidence * total_shrinkage, members)
        params = {**members[0].params, "n_estimators": n_rounds, "learning_rate": learning_rate}
        if not confidence or (len(members) == 1 and members[0].is_plain):
            return params

        ensemble = [
            replace(
                member,
                params=self._select_member_params(member, members[0]),
                weight=_round_to_digits(confidence * member.weight, 3),
                n_estimators=math.ceil(n_rounds * (shrinkage / (total_shrinkage or 1))),
            )
            for member, shrinkage in zip(members, shrinkages, strict=True)
        ]
        n_rounds = sum(member.n_estimators for member in ensemble)
        if any(member.additive_base for member in ensemble):
            n_rounds += self.n_features
        return params | {"n_estimators": n_rounds, "ensemble": list(map(Member.to_dict, ensemble))}

    def select_weights(self) -> np.ndarray:
        """Return the calibrated weights of the largest ensemble that ``max_rounds`` allows."""
        scorer = self.runner.scorer
        loss_unit = self.runner.compute_remaining_loss(min(trial.loss for trial in self.trials))
        for weights in reversed(select_weights_greedily(scorer, self.trials, loss_unit)):
            # A member's learning rate is the model's over its weight.
            max_member_rate = self.plan_fit(weights)["learning_rate"] / weights[weights > 0].min()
            if max_member_rate <= self.trial_params.learning_rate:
                break
        # In regression, a scale fits noise. Quantiles have their own calibration.
        if not create_objective(self.trial_params).is_classification:
            return weights
        return weights * select_scale(scorer, self.trials, weights)
