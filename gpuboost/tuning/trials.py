"""Train a candidate on every fold, until its validation loss stops falling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.dataset import Dataset
from gpuboost.formulas.links import EXP_LINK
from gpuboost.objectives.regression import LogLinkObjective
from gpuboost.parameters.ensemble import Member
from gpuboost.training.ensemble.members import MemberFactory
from gpuboost.training.state import BoostingConfig
from gpuboost.tuning.scoring import FoldScorer, MetricDirections

_STOPPING_ROUNDS = 20
# A trial has converged if its last rounds gained less than this fraction of the remaining loss,
# divided by the square root of the number of validation rows.
_CONVERGENCE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Trial:
    member: Member  # its `n_estimators` is the best number of rounds
    loss: float
    margins: list[np.ndarray]  # of each fold's validation set


class TrialRunner:
    """Runs trials at the learning rate of ``config``. The methods are collective operations."""

    def __init__(
        self,
        backend: Backend,
        config: BoostingConfig,
        splits: list[tuple[Dataset, Dataset]],
        max_rounds: int,
        directions: MetricDirections,
    ) -> None:
        self.backend = backend
        self.max_rounds = max_rounds
        self.base_trial: Trial | None = None  # the additive base alone, once a trial has fitted it
        self.validation_sets = [
            validation_set.sort_by_group(drop_zero_weights=False) for _, validation_set in splits
        ]
        member_config = replace(config, metrics=[])
        self._factories = [
            MemberFactory(backend, member_config, training_set, [validation_set])
            for (training_set, _), validation_set in zip(splits, self.validation_sets, strict=True)
        ]
        initial_margins = [
            dataset.get_initial_margins(factory.base_margins) + np.zeros(dataset.num_row())
            for factory, dataset in zip(self._factories, self.validation_sets, strict=True)
        ]
        initial_margins = list(map(np.ascontiguousarray, initial_margins))
        objective = self._factories[0].objective
        has_custom_objective = config.custom_objective is not None
        metric = config.metrics[-1] if has_custom_objective else objective.get_default_metric_name()
        directions = directions if has_custom_objective else {}
        self.scorer = FoldScorer(
            backend, config, metric, self.validation_sets, initial_margins, directions
        )
        self.initial_loss = self.scorer.compute_loss(initial_margins)

        # The initial loss minus the irreducible term of a negative log-likelihood.
        self.reducible_loss = abs(self.initial_loss)
        if isinstance(objective, LogLinkObjective) and not has_custom_objective:
            self.reducible_loss = self.initial_loss - self.scorer.compute_label_loss()
        elif objective.link is EXP_LINK and not has_custom_objective:
            self.reducible_loss = 1.0  # the predictions are not on the label's scale

    def compute_remaining_loss(self, loss: float) -> float:
        """Return the part of ``loss`` that a perfect model would remove."""
        return max(self.reducible_loss - (self.initial_loss - loss), 0.0)

    def _should_stop(self, losses: dict[int, float], n_rounds: int, loss_to_beat: float) -> bool:
        """Whether the loss has converged or, at its recent slope, stays above ``loss_to_beat``."""
        window = max(_STOPPING_ROUNDS, n_rounds // 4)
        if n_rounds < window:
            return False
        best_loss = min(losses.values())
        earlier_loss = min(loss for count, loss in losses.items() if count <= n_rounds - window)
        tolerance = _CONVERGENCE_TOLERANCE / math.sqrt(sum(self.scorer.row_counts))
        if earlier_loss - best_loss <= tolerance * self.compute_remaining_loss(best_loss):
            return True
        window_start = max(count for count in losses if count <= n_rounds - _STOPPING_ROUNDS)
        decrease_per_round = (losses[window_start] - losses[n_rounds]) / (n_rounds - window_start)
        horizon = min(self.max_rounds - n_rounds, 2 * n_rounds)
        return best_loss - decrease_per_round * horizon > loss_to_beat

    def run_trial(
        self, member: Member, loss_to_beat: float, report_rounds: Callable[[int], None]
    ) -> Trial:
        states = [factory.create_state(member)[0] for factory in self._factories]
        margins = [state.eval_sets[0].margins for state in states]
        best_margins = self.backend.download_arrays(margins)
        losses = {0: self.scorer.compute_loss(margins)}  # by round count
        if member.additive_base and self.base_trial is None:
            self.base_trial = Trial(
                replace(member, n_estimators=0, target_statistics=False), losses[0], best_margins
            )
        n_rounds = 0
        while n_rounds < self.max_rounds:
            step = min(max(n_rounds // 5, 3), 20, self.max_rounds - n_rounds)
            # A CPU keeps one fold in its cache, and a GPU runs a round of all folds at once.
            schedule = states * step
            for state in sorted(schedule, key=states.index) if self.backend.is_host else schedule:
                state.run_round()
            n_rounds += step
            report_rounds(n_rounds)
            loss = self.scorer.compute_loss(margins)
            if loss == math.inf:
                if min(losses.values()) == losses[0]:  # no earlier round is usable either
                    for state in states:
                        state.get_model()  # raises if a tree has diverged
                break
            if loss < min(losses.values()):
                best_margins = self.backend.download_arrays(margins)
            losses[n_rounds] = loss
            if self._should_stop(losses, n_rounds, loss_to_beat):
                break
        best_round_count = min(losses, key=losses.__getitem__)
        member = replace(member, n_estimators=best_round_count)
        return Trial(member, losses[best_round_count], best_margins)
