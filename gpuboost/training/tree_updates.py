"""Refresh or prune the trees of an existing model, round by round: ``process_type="update"``."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.collective.communicator import Communicator
from gpuboost.formulas import gain
from gpuboost.model.forest import Forest
from gpuboost.model.input_attributes import IMPORTED_FROM_ATTRIBUTE
from gpuboost.model.model import Model
from gpuboost.objectives.base import GradientComputer
from gpuboost.parameters.ensemble import ENSEMBLE_ATTRIBUTE
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.runtime_params import RuntimeParams
from gpuboost.parameters.updaters import check_updaters
from gpuboost.training.leaf_statistics import LeafFinder, LeafSums, sum_gradients_by_leaf
from gpuboost.training.margins import MarginEditor
from gpuboost.training.rounds import compute_round_gradients
from gpuboost.tree.constraints import normalize_constraints
from gpuboost.tree.tree_buffer import TreeStore


@dataclass(frozen=True)
class UpdateConfig:
    """What to do with each tree of ``BoostingConfig.initial_model``."""

    updaters: tuple[str, ...]
    refresh_leaf: bool

    @property
    def replaces_leaf_values(self) -> bool:
        return "refresh" in self.updaters and self.refresh_leaf

    def loses_intercept(self, model: Model) -> bool:
        """Whether the leaves that are replaced include the intercept, as LightGBM's do."""
        is_from_lightgbm = model.attributes.get(IMPORTED_FROM_ATTRIBUTE) == "LightGBM"
        return self.replaces_leaf_values and is_from_lightgbm and not model.base_margins.any()


def create_update_config(
    runtime_params: RuntimeParams, model: Model | None, params: ModelParams
) -> UpdateConfig | None:
    """Return None if the fit grows trees. Raises ``ValueError`` if it cannot update ``model``."""
    check_updaters(runtime_params.updater, runtime_params.process_type, params.subsample)
    if runtime_params.process_type != "update":
        return None
    config = UpdateConfig(runtime_params.updater, runtime_params.refresh_leaf)
    if model is None:
        raise ValueError('process_type="update" needs the model to update as xgb_model')
    if params.n_estimators > model.n_rounds:
        raise ValueError(
            f'process_type="update" cannot run {params.n_estimators} rounds: xgb_model has '
            f"only {model.n_rounds}"
        )
    if params.has_vector_leaves(len(model.base_margins)):
        raise ValueError(
            'process_type="update" does not support multi_strategy="multi_output_tree"'
        )
    changes_values = config.replaces_leaf_values or "prune" in config.updaters
    if changes_values and ENSEMBLE_ATTRIBUTE in model.attributes:
        raise ValueError(
            "xgb_model is an ensemble, whose trees have different weights and parameters, so only "
            'updater="refresh" with refresh_leaf=False applies to it. To prune or to refresh '
            "leaf values, train the model with n_estimators and without ensemble"
        )
    is_monotone = normalize_constraints(params, model.schema).monotone_constraints is not None
    if config.replaces_leaf_values and is_monotone:
        raise ValueError(
            'updater="refresh" could violate monotone_constraints: set refresh_leaf=False, '
            "or monotone_constraints=() to remove them"
        )
    if params.n_estimators < model.n_rounds:
        warnings.warn(
            f"`updater` runs for {params.n_estimators} rounds, so the result lacks the last "
            f"{model.n_rounds - params.n_estimators} rounds of xgb_model",
            stacklevel=2,
        )
    return config


def _list_splits_by_depth(tree: Forest) -> list[np.ndarray]:
    """Return the indices of the split nodes at each depth, from the root."""
    levels = []
    nodes = np.zeros(1, np.intp)
    while len(splits := nodes[tree.left[nodes] >= 0]):
        levels.append(splits)
        nodes = np.concatenate([tree.left[splits], tree.left[splits] + 1])
    return levels


def _prune_tree(tree: Forest, gamma: float, max_depth: int) -> tuple[Forest, np.ndarray]:
    """Remove the splits beyond ``max_depth``, and from the leaves up those below ``gamma``.

    Also return, for each node of ``tree``, the new index of itself or of the leaf that replaces it.
    """
    levels = _list_splits_by_depth(tree)
    sides = np.array([[0], [1]])
    is_split = tree.left >= 0
    is_retained = np.ones(len(is_split), bool)
    for depth, splits in reversed(list(enumerate(levels))):
        children = tree.left[splits] + sides
        is_candidate = (tree.gain[splits] < gamma) | (0 < max_depth <= depth)
        is_pruned = is_candidate & ~is_split[children].any(axis=0)
        is_split[splits[is_pruned]] = False
        is_retained[children[:, is_pruned]] = False
    new_indices = np.cumsum(is_retained, dtype=np.int32) - 1
    for splits in levels:
        pruned_splits = splits[~is_split[splits]]
        new_indices[tree.left[pruned_splits] + sides] = new_indices[pruned_splits]
    pruned_tree = replace(
        tree,
        tree_sizes=np.array([is_retained.sum()], np.int32),
        left=np.where(is_split, new_indices[tree.left], -1),
        feature=np.where(is_split, tree.feature, -1),
        threshold=np.where(is_split, tree.threshold, np.nan),
        missing_left=is_split & tree.missing_left,
        gain=np.where(is_split, tree.gain, 0.0),
        n_categories=np.where(is_split, tree.n_categories, 0),
        categories=tree.categories[np.repeat(is_split, tree.n_categories)],
    )
    return pruned_tree.copy_nodes(np.flatnonzero(is_retained)), new_indices


class UpdateRunner:
    """Takes the role of ``RoundRunner``. A round updates the trees of that round of ``model``."""

    def __init__(
        self,
        config: UpdateConfig,
        model: Model,
        gradients: GradientComputer,
        tree_store: TreeStore,
        communicator: Communicator,
        editors: list[MarginEditor],
    ) -> None:
        """``editors`` has the training set first, and then the eval sets with other rows."""
        self._config = config
        self._model = model
        self._gradients = gradients
        self._tree_store = tree_store
        self._workspace = tree_store.workspace
        self._communicator = communicator
        self._leaf_finders = [LeafFinder(editor, model) for editor in editors]

    def run_round(self, round_index: int, learning_rate: float, is_evaluated: bool) -> None:
        params = self._model.params
        if "refresh" in self._config.updaters:
            compute_round_gradients(self._workspace, self._gradients, params, round_index)
        n_trees = self._model.trees_per_round
        for tree_index in range(round_index * n_trees, (round_index + 1) * n_trees):
            self._update_tree(tree_index, learning_rate / params.num_parallel_tree)

    def _update_tree(self, tree_index: int, learning_rate: float) -> None:
        params = self._model.params
        tree = self._model.forest.select_trees(np.array([tree_index]))
        node_indices = np.arange(len(tree.left))  # in `tree`, of each original node
        for updater in self._config.updaters:
            if updater == "prune":
                tree, new_indices = _prune_tree(tree, params.gamma, params.max_depth)
                node_indices = new_indices[node_indices]
            elif updater == "refresh":
                leaf_sums = sum_gradients_by_leaf(
                    self._workspace,
                    self._communicator,
                    int(tree.tree_outputs[0]),
                    self._leaf_finders[0].get_leaf_indices(tree_index),
                    len(node_indices),
                )
                tree = self._refresh_tree(tree, node_indices, leaf_sums, learning_rate)
        self._tree_store.add_forest(tree)
        for leaf_finder in self._leaf_finders:
            leaf_finder.add_tree(tree_index, tree.value[node_indices])

    def _refresh_tree(
        self, tree: Forest, node_indices: np.ndarray, leaf_sums: LeafSums, learning_rate: float
    ) -> Forest:
        """Return ``tree`` with the covers, gains and values that follow from ``leaf_sums``."""
        sums = np.zeros((len(tree.left), 2))
        np.add.at(sums, node_indices, leaf_sums.sums)
        for splits in reversed(_list_splits_by_depth(tree)):
            sums[splits] = sums[tree.left[splits]] + sums[tree.left[splits] + 1]
        grad, hess = sums.T
        workspace_config = self._workspace.config
        tree_params = workspace_config.tree_params.copy()[0]
        grad_factor = workspace_config.grad_factors[tree.tree_outputs[0]]
        tree_params["grad_unit"] = leaf_sums.grad_unit * grad_factor
        tree_params["hess_unit"] = leaf_sums.hess_unit * tree_params["hess_factor"]
        limit = tree_params["max_abs_weight"]
        with np.errstate(all="ignore"):
            weights, similarities = gain.compute_bounded_weight_and_similarity(
                grad, hess, -limit, limit, tree_params
            )
            gains = similarities[tree.left] + similarities[tree.left + 1] - similarities
        return replace(
            tree,
            value=learning_rate * weights if self._config.refresh_leaf else tree.value,
            gain=np.where(tree.left >= 0, gains, 0.0),
            cover=gain.compute_node_cover(hess, tree_params),
        )
