"""The boosting loop. ``train`` and the estimators run one state in it, and ``cv`` one per fold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.dataset import Dataset
from gpuboost.training.inherited_params import override_params
from gpuboost.training.metric_log import MAX_LOGGED_ROUNDS
from gpuboost.training.state import TrainingState

# Per eval set and metric, a value per round. In `cv`, a value is (mean, standard deviation).
EvalHistory = dict[str, dict[str, list[Any]]]
# Takes the number of completed rounds, the number of all rounds, and the history.
RoundCallback = Callable[[int, int, EvalHistory], None]


class BoostingLoop:
    """Adds rounds to ``states`` in lockstep, and calls the user's callbacks."""

    def __init__(
        self,
        states: list[TrainingState],
        is_cv: bool = False,
        datasets: tuple[Dataset, dict[str, Dataset]] | None = None,
    ) -> None:
        """``set_params`` restarts with ``datasets``: the training set and the eval sets."""
        self.datasets = datasets
        self.states = states
        self.is_cv = is_cv
        self.history: EvalHistory = {}
        self.first_round = states[0].n_rounds
        self.end_round = self.first_round + states[0].params.n_estimators
        # The rounds that all callbacks have completed, and the model's attributes after them.
        self.completed_rounds = self.first_round
        self.completed_attributes = dict(states[0].attributes)

    def set_params(self, user_params: Mapping[str, Any]) -> None:
        """Change the parameters of the remaining rounds."""
        names = sorted(user_params.keys() - {"learning_rate"})
        if names:
            self._restart_training({name: user_params[name] for name in names})
        for state in self.states:
            state.learning_rate = user_params.get("learning_rate", state.learning_rate)

    def _restart_training(self, user_params: Mapping[str, Any]) -> None:
        """Continue from the current trees, as ``xgb_model`` does, unless nothing changes."""
        state = self.states[0]
        model = state.get_model()
        params = override_params(model, user_params, "the model").params
        params = replace(params, n_estimators=model.params.n_estimators)
        if params == model.params and "n_estimators" not in user_params:
            return
        is_restartable = (
            type(state) is TrainingState
            and state.communicator.world_size == 1
            and not (self.is_cv or state.config.update)
            and not (params.has_dropout or model.params.has_dropout)
        )
        if self.datasets is None or not is_restartable or "n_estimators" in user_params:
            raise ValueError(f"{', '.join(user_params)} cannot be changed during this fit")
        config = replace(state.config, params=params, initial_model=model, attributes={})
        self.states[0] = TrainingState(state.backend, config, *self.datasets)
        self.states[0].learning_rate = state.learning_rate

    def evaluate_metrics(self, n_rounds: int | None = None) -> dict[str, dict[str, Any]]:
        return self._combine_folds([state.evaluate_metrics(n_rounds) for state in self.states])

    def _combine_folds(
        self, fold_scores: list[dict[str, dict[str, float]]]
    ) -> dict[str, dict[str, Any]]:
        if not self.is_cv:
            return fold_scores[0]

        def summarize_folds(data_name: str, metric_name: str) -> tuple[float, float]:
            values = [scores[data_name][metric_name] for scores in fold_scores]
            return float(np.mean(values)), float(np.std(values))

        return {
            data_name: {name: summarize_folds(data_name, name) for name in scores}
            for data_name, scores in fold_scores[0].items()
        }

    def is_maximized(self, data_name: str, metric_name: str) -> bool:
        state = self.states[0]
        eval_set = next(eval_set for eval_set in state.eval_sets if eval_set.name == data_name)
        return state.evaluator.is_maximized(metric_name, eval_set)

    def _should_stop(self, stop_requests: list[Any]) -> bool:
        """Whether any callback on any worker asks to stop."""
        return bool(stop_requests) and self.states[0].communicator.allreduce_any(any(stop_requests))

    def _count_batch_rounds(self, callbacks: Sequence[Any], epoch: int) -> int:
        """How many rounds to run from ``epoch`` before their scores are read.

        A user's callback, even a subclass of a built-in one, must see the model after every round.
        """
        count = 1
        if all(state.has_deferred_metrics for state in self.states):
            count = min(MAX_LOGGED_ROUNDS, self.end_round - epoch)
        for callback in callbacks:
            limit_rounds = vars(type(callback)).get("_limit_batch_rounds")
            count = limit_rounds(callback, epoch, count) if limit_rounds else 1
        return count

    def _run_batch(
        self, epochs: range, booster: Any, callbacks: Sequence[Any], report_progress: RoundCallback
    ) -> bool:
        """Returns whether a callback stopped training. Every callback is called in that round."""
        history = self.history
        for epoch in epochs:
            if self._should_stop(
                [callback.before_iteration(booster, epoch, history) for callback in callbacks]
            ):
                return True
            for state in self.states:
                state.run_round(is_evaluated=True)
        for epoch in epochs:
            round_scores = self._combine_folds([state.pop_scores() for state in self.states])
            for data_name, scores in round_scores.items():
                for metric_name, score in scores.items():
                    history.setdefault(data_name, {}).setdefault(metric_name, []).append(score)
            report_progress(epoch + 1, self.end_round, history)
            if self._should_stop(
                [callback.after_iteration(booster, epoch, history) for callback in callbacks]
            ):
                return True
            self.completed_rounds = epoch + 1
            self.completed_attributes = dict(self.states[0].attributes)
        return False

    def run_rounds(
        self, booster: Any, callbacks: Sequence[Any], report_progress: RoundCallback
    ) -> Any:
        """Run all rounds, or until a callback stops. Returns the booster of ``after_training``."""
        for callback in callbacks:
            booster = callback.before_training(booster)
        epoch = self.first_round
        while epoch < self.end_round:
            epochs = range(epoch, epoch + self._count_batch_rounds(callbacks, epoch))
            if self._run_batch(epochs, booster, callbacks, report_progress):
                break
            epoch = epochs.stop
        for state in self.states:
            state.discard_unevaluated_rounds()
        for callback in callbacks:
            booster = callback.after_training(booster)
        return booster
