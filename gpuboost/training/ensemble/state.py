"""The training state of a model whose rounds are those of an ensemble's members.

If a member has an additive base, the model starts with one round per feature. Each later round is
the next round of one member. A member boosts from its own margins, at ``learning_rate / weight``,
so multiplying its leaves by ``weight`` gives leaves at the model's ``learning_rate``.
"""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.data.dataset import Dataset
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.parameters.ensemble import Member
from gpuboost.training.ensemble.base_trees import build_base_round
from gpuboost.training.ensemble.derived_features import DerivedTable
from gpuboost.training.ensemble.members import MemberFactory
from gpuboost.training.ensemble.support import check_ensemble_is_supported
from gpuboost.training.state import BoostingConfig, TrainingState

_MIN_GAIN_RATE = 0.01


@dataclass(eq=False)
class _MemberState:
    member: Member
    state: TrainingState
    table: DerivedTable | None
    eval_margins: list[np.ndarray]  # of `state`, after its last round
    n_stored_rounds: int = 0  # that are in the ensemble's model

    def download_eval_margins(self) -> list[np.ndarray]:
        margins = [eval_set.margins for eval_set in self.state.eval_sets]
        return self.state.backend.download_arrays(margins) if margins else []

    def pop_new_trees(self) -> Forest:
        """Return the rounds since the last call, weighted and on the table's own features."""
        model = self.state.get_model()
        forest = model.select_rounds(range(self.n_stored_rounds, model.n_rounds)).forest
        self.n_stored_rounds = model.n_rounds
        if self.table is not None:
            forest = self.table.convert_forest(forest)
        return replace(forest, value=forest.value * self.member.weight)


class EnsembleState(TrainingState):
    """The inherited workspace grows no trees. It holds the margins that the members start from."""

    def __init__(
        self,
        backend: Backend,
        config: BoostingConfig,
        training_set: Dataset,
        eval_sets: dict[str, Dataset],
        members: list[Member],
    ) -> None:
        check_ensemble_is_supported(config, members)
        super().__init__(backend, config, training_set, eval_sets)
        self._metric_log = None
        self.has_deferred_metrics = False
        datasets = [
            training_set.sort_by_group(drop_zero_weights=True),
            *(dataset.sort_by_group(drop_zero_weights=False) for dataset in eval_sets.values()),
        ]
        margins = [self.workspace.margins, *(eval_set.margins for eval_set in self.eval_sets)]
        if self.n_rounds:
            datasets = list(map(self._copy_with_base_margin, datasets, margins))
        self._eval_margins = [backend.download_array(array) for array in margins[1:]]
        empty_model = self._model.select_rounds(range(0))
        member_config = replace(config, metrics=[], initial_model=empty_model)
        self._factory = MemberFactory(backend, member_config, datasets[0], datasets[1:])

        self._members = []
        for index, member in enumerate([item for item in members if item.n_estimators] or members):
            member_state = _MemberState(member, *self._factory.create_state(member, index), [])
            member_state.eval_margins = member_state.download_eval_margins()
            self._members.append(member_state)
        self._base_weight = math.fsum(member.weight for member in members if member.additive_base)
        self._base_features = self._factory.get_base().feature_order if self._base_weight else []
        if self._base_features:
            self.last_base_round = self._first_round + len(self._base_features) - 1
        self._new_rounds: list[_MemberState] = []  # whose trees are not yet in the model

    def _copy_with_base_margin(self, dataset: Dataset, margins: Array) -> Dataset:
        dataset = copy.copy(dataset)
        dataset.base_margin = self.backend.download_array(margins).T
        return dataset

    def _run_base_round(self, feature_index: int) -> list[np.ndarray]:
        """Add the trees of one feature, and return what they add to each eval set's margins."""
        base = self._factory.get_base()
        forest = build_base_round(base, feature_index, self.bin_edges, self._model.schema)
        # Boosting records the gain of an effect in about 1 / (2 * learning_rate) trees, so this
        # makes the feature importances of the base comparable to those of the members.
        gain_factor = self._base_weight / (2 * max(self.learning_rate, _MIN_GAIN_RATE))
        self._tree_store.forests.append(
            replace(forest, value=forest.value * self._base_weight, gain=forest.gain * gain_factor)
        )
        return [
            self._base_weight * base.predict_feature(bins, feature_index)
            for bins in self._factory.get_host_bins()[1:]
        ]

    def _run_member_round(self) -> list[np.ndarray]:
        """Advance the member that is furthest behind, and return the eval margins' increments."""
        member_state = min(
            self._members,
            key=lambda item: (item.state.n_rounds + 1) / max(item.member.n_estimators, 1),
        )
        weight = member_state.member.weight
        member_state.state.learning_rate = self.learning_rate / weight
        member_state.state.run_round()
        self._new_rounds.append(member_state)
        old_margins = member_state.eval_margins
        new_margins = member_state.eval_margins = member_state.download_eval_margins()
        return [weight * (new - old) for new, old in zip(new_margins, old_margins, strict=True)]

    def run_round(self, is_evaluated: bool = False) -> None:
        round_index = self.n_rounds - self._first_round
        if round_index < len(self._base_features):
            increments = self._run_base_round(self._base_features[round_index])
        else:
            increments = self._run_member_round()
        self.n_rounds += 1
        for eval_set, margins, increment in zip(
            self.eval_sets, self._eval_margins, increments, strict=True
        ):
            margins += increment
            self.backend.copy(self.backend.upload_array(margins), eval_set.margins)

    def get_model(self) -> Model:
        if self._new_rounds:
            member_indices = np.array(list(map(self._members.index, self._new_rounds)))
            forest = Forest.concatenate(
                [self._members[index].pop_new_trees() for index in np.unique(member_indices)]
            )
            tree_indices = np.arange(len(forest.tree_sizes)).reshape(len(member_indices), -1)
            round_order = np.argsort(np.argsort(member_indices, kind="stable"))
            self._tree_store.forests.append(forest.select_trees(tree_indices[round_order].ravel()))
            self._new_rounds = []
        return super().get_model()
