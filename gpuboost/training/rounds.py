"""Run a boosting round. On a GPU, that is one write of its state and one graph launch."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpuboost.backends.protocol import RoundState, TreeGroup
from gpuboost.backends.workspace import Workspace
from gpuboost.collective.communicator import Communicator
from gpuboost.formulas.random import derive_seed
from gpuboost.objectives.base import GradientComputer
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.evaluation import EvalSet
from gpuboost.training.gradient_sampling import GradientSampler
from gpuboost.training.metric_log import MetricLog
from gpuboost.tree.grower import TreeGrower

_PAIR_SEED_STREAM = 0x9A125  # separates the draws of ranking pairs from those of the trees
_MAX_TREE_GROUPS_PER_GRAPH = 128  # a round with more takes several graphs


def _derive_pair_seed(params: ModelParams, round_index: int) -> np.uint64:
    return derive_seed(params.random_state, _PAIR_SEED_STREAM, round_index)


def compute_round_gradients(
    workspace: Workspace, gradients: GradientComputer, params: ModelParams, round_index: int
) -> None:
    """Compute a round's gradients at the current margins, apart from the growth of its trees."""
    state = RoundState(np.uint64(0), 0.0, _derive_pair_seed(params, round_index), 0, 0)
    workspace.backend.write_round_state(workspace, state)
    gradients.compute_gradients(workspace)


class _Stage(NamedTuple):
    """Consecutive tree groups of a round that run without the host."""

    first_tree: int  # in the round
    outputs: tuple[range, ...]  # of each tree group
    is_last: bool


class RoundRunner:
    """Runs one model's rounds, as replayed launches where the backend can record them.

    With dropout, the caller precedes each round by ``compute_round_gradients``.
    """

    def __init__(
        self,
        params: ModelParams,
        grower: TreeGrower,
        gradients: GradientComputer,
        eval_sets: list[EvalSet],
        metric_log: MetricLog | None,
        communicator: Communicator,
    ) -> None:
        self.params = params
        self.grower = grower
        self.gradients = gradients
        self.metric_log = metric_log
        self.workspace = grower.workspace
        self.backend = grower.backend
        self._eval_sets = [
            eval_set for eval_set in eval_sets if eval_set.binned_columns is not None
        ]
        self._n_trees = params.count_trees_per_round(self.workspace.n_outputs)
        self._first_counter = int(derive_seed(params.random_state))
        self._has_gradients = False
        self._next_gradient_inputs = None if params.has_dropout else gradients.next_gradient_inputs
        self._has_gradient_stage = (
            gradients.is_replayable and not self._next_gradient_inputs and not params.has_dropout
        )
        self._sampler = None
        if params.has_gradient_sampling:
            self._sampler = GradientSampler(self.workspace, params, communicator)
        self._is_recordable = grower.is_recordable and not any(
            self.backend.is_streamed(eval_set.binned_columns) for eval_set in self._eval_sets
        )
        self._stages = self._plan_stages()

    def _plan_stages(self) -> list[_Stage]:
        tree_group_size = self.workspace.tree_group_size
        outputs = []
        for first_tree in range(0, self._n_trees, tree_group_size):
            first_output = first_tree // self.params.num_parallel_tree
            n_trees = min(tree_group_size, self._n_trees - first_tree)
            outputs.append(range(first_output, first_output + n_trees))
        groups_per_stage = 1  # all of them must fit the tree buffer
        if self._is_recordable:
            buffer_capacity = self.grower.tree_store.get_max_nodes() // self.grower.max_stored_nodes
            groups_per_stage = min(max(buffer_capacity, 1), _MAX_TREE_GROUPS_PER_GRAPH)
        return [
            _Stage(
                start * tree_group_size,
                tuple(outputs[start : start + groups_per_stage]),
                start + groups_per_stage >= len(outputs),
            )
            for start in range(0, len(outputs), groups_per_stage)
        ]

    def run_round(self, round_index: int, learning_rate: float, is_evaluated: bool) -> None:
        """Add ``num_parallel_tree`` trees for each output."""
        gradients = self.gradients
        # Later rounds get these from the end of the previous round.
        needs_first_gradients = self._next_gradient_inputs and not self._has_gradients
        if needs_first_gradients or not (gradients.is_replayable or self.params.has_dropout):
            gradients.compute_gradients(self.workspace)
        self._has_gradients = True
        pair_seed = _derive_pair_seed(self.params, round_index)
        log_index = self.metric_log.reserve_row() if self.metric_log and is_evaluated else 0
        tree_learning_rate = learning_rate / self.params.num_parallel_tree
        for stage in self._stages:
            counter = self._first_counter + round_index * self._n_trees + stage.first_tree
            store_index = 0
            if self._is_recordable:
                max_nodes = len(stage.outputs) * self.grower.max_stored_nodes
                store_index = self.grower.tree_store.reserve_tree_groups(stage.outputs, max_nodes)
            state = RoundState(
                np.uint64(counter % 2**64), tree_learning_rate, pair_seed, store_index, log_index
            )
            self.backend.write_round_state(self.workspace, state)
            run_stage = partial(self._run_stage, stage, state, is_evaluated)
            if self._is_recordable:
                key = stage.first_tree == 0, stage.outputs, stage.is_last, is_evaluated
                self.backend.run_replayable(self.workspace, key, run_stage)
            else:
                run_stage()

    def _run_stage(self, stage: _Stage, state: RoundState, is_evaluated: bool) -> None:
        workspace = self.workspace
        if stage.first_tree == 0 and self._has_gradient_stage:
            self.gradients.compute_gradients(workspace)
        if stage.first_tree == 0 and self._sampler:
            self._sampler.start_round()
        for index, outputs in enumerate(stage.outputs):
            first_tree = index * workspace.tree_group_size
            counter = np.uint64((int(state.first_counter) + first_tree) % 2**64)
            tree_group = TreeGroup(
                outputs.start, len(outputs), counter, state.learning_rate, first_tree
            )
            is_last_group = stage.is_last and index + 1 == len(stage.outputs)
            next_inputs = self._next_gradient_inputs if is_last_group else None
            if self._sampler:
                self._sampler.sample_rows(tree_group)
            self.grower.grow_trees(tree_group, next_inputs, index if self._is_recordable else None)
            for eval_set in self._eval_sets:
                self.grower.add_trees(tree_group, eval_set.binned_columns, eval_set.margins)
        if self.metric_log and is_evaluated and stage.is_last:
            self.backend.run_replayable(workspace, "metrics", self.metric_log.write_row)
