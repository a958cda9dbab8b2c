"""Dropout of trees (DART: Rashmi and Gilad-Bachrach, 2015), with XGBoost's normalization.

A round computes its gradients without a random set of the earlier trees. It then scales down those
trees and its own, which all approximate the same residual. The scales are applied to the node
values, so the result is an ordinary model.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuboost.formulas.random import derive_seed, hash_counter
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.margins import MarginEditor
from gpuboost.utils.arrays import concatenate_ranges

_DROPOUT_SEED_STREAM = 0xDA27


class _Dropout(NamedTuple):
    """The dropped trees of one round, and the scales that follow from their number."""

    round_index: int
    tree_indices: np.ndarray
    dropped_tree_factor: float
    new_tree_weight: float


def _select_dropped_trees(
    params: ModelParams, round_index: int, tree_weights: np.ndarray
) -> np.ndarray:
    """Return the ascending indices of the trees that the round drops."""
    n_trees = len(tree_weights)
    seed = derive_seed(params.random_state, _DROPOUT_SEED_STREAM, round_index)
    draws = (hash_counter(seed + np.arange(n_trees + 2, dtype=np.uint64)) >> 11) * 2.0**-53
    skip_draw, fallback_draw = draws[:2]
    if not n_trees or skip_draw < params.skip_drop:
        return np.empty(0, np.intp)
    weights = tree_weights if params.sample_type == "weighted" else np.ones(n_trees)
    cumulative_weights = np.cumsum(weights)  # unlike `sum`, it adds in a defined order
    total_weight = cumulative_weights[-1]
    tree_indices = np.flatnonzero(draws[2:] < params.rate_drop * n_trees * weights / total_weight)
    if params.one_drop and not len(tree_indices):
        return np.searchsorted(cumulative_weights, [fallback_draw * total_weight])
    return tree_indices


def _scale_trees(forest: Forest, dropout: _Dropout, values: np.ndarray) -> None:
    """Apply ``dropout`` to ``values``, which has an entry for each node of ``forest``."""
    trees = dropout.tree_indices
    node_indices = concatenate_ranges(forest.tree_offsets[trees], forest.tree_sizes[trees])
    values[node_indices] *= dropout.dropped_tree_factor


class TreeDropout:
    """The dropout of one fit.

    Its methods take the *unscaled* model, whose trees have the values that they were added with.
    """

    def __init__(
        self, params: ModelParams, initial_model: Model | None, editors: list[MarginEditor]
    ) -> None:
        """``editors`` has the training set first, and then the eval sets with other rows."""
        self._params = params
        self._editors = editors
        self._history: list[_Dropout] = []
        self._values: np.ndarray | None = None  # of the first nodes, after all of `_history`
        self._tree_weights = np.empty(0)
        if initial_model is not None:
            self._restore_tree_weights(initial_model)

    def _restore_tree_weights(self, model: Model) -> None:
        """A model does not store its tree weights, so repeat the draws of its parameters."""
        params = model.params
        for round_index in range(model.n_rounds):
            self._draw_dropout(params, round_index, params.learning_rate, model.trees_per_round)

    def _draw_dropout(
        self, params: ModelParams, round_index: int, learning_rate: float, n_new_trees: int
    ) -> _Dropout:
        """Select the round's dropped trees, and update the weights of the old and new trees."""
        tree_indices = _select_dropped_trees(params, round_index, self._tree_weights)
        n_dropped = len(tree_indices)
        if not n_dropped:
            dropped_tree_factor = new_tree_weight = 1.0
        elif params.normalize_type == "forest":
            dropped_tree_factor = new_tree_weight = 1 / (1 + learning_rate)
        else:
            dropped_tree_factor = n_dropped / (n_dropped + learning_rate)
            new_tree_weight = 1 / (n_dropped + learning_rate)
        self._tree_weights[tree_indices] *= dropped_tree_factor
        self._tree_weights = np.append(self._tree_weights, [new_tree_weight] * n_new_trees)
        return _Dropout(round_index, tree_indices, dropped_tree_factor, new_tree_weight)

    def _get_current_values(self, forest: Forest) -> np.ndarray:
        """Return a new array with the scaled value of each node of the unscaled ``forest``."""
        values = forest.value.copy()
        if self._values is not None:
            values[: len(self._values)] = self._values
        return values

    def drop_trees(
        self, model: Model, learning_rate: float, compute_gradients: Callable[[], None]
    ) -> float:
        """Start the round that follows ``model``, and return the learning rate of its trees.

        ``compute_gradients`` is called while the training margins lack the dropped trees.
        Afterwards, all margins include them at their new scale.
        """
        dropout = self._draw_dropout(
            self._params, model.n_rounds, learning_rate, model.trees_per_round
        )
        if not len(dropout.tree_indices):
            compute_gradients()
            return learning_rate
        values = self._get_current_values(model.forest)
        dropped_trees = replace(model.forest, value=values).select_trees(dropout.tree_indices)
        training_editor, *eval_editors = self._editors
        dropped_values = training_editor.predict_trees(model, dropped_trees)
        training_editor.add_values(dropped_values, -1.0)
        compute_gradients()
        training_editor.add_values(dropped_values, dropout.dropped_tree_factor)
        for editor in eval_editors:
            dropped_values = editor.predict_trees(model, dropped_trees)
            editor.add_values(dropped_values, dropout.dropped_tree_factor - 1)
        _scale_trees(model.forest, dropout, values)
        self._values = values
        self._history.append(dropout)
        return learning_rate * dropout.new_tree_weight

    def scale_model(self, model: Model) -> Model:
        """Return the model as it was after its last round. The fit may have continued since."""
        forest = model.forest
        history = [dropout for dropout in self._history if dropout.round_index < model.n_rounds]
        if len(history) == len(self._history):
            values = self._get_current_values(forest)
        else:
            values = forest.value.copy()
            for dropout in history:
                _scale_trees(forest, dropout, values)
        return replace(model, forest=replace(forest, value=values))
