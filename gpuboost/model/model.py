"""A trained model: all the state that prediction needs, independent of any device."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.model.forest import Forest
from gpuboost.model.packed_forest import PackedForest, pack_forest
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.validation import validate_integer


def convert_labels_to_list(labels: np.ndarray) -> list:
    """Return ``labels`` as a list of Python objects.

    Dates and durations in nanoseconds are cast to microseconds first, because ``tolist`` would
    convert them to integers.
    """
    if labels.dtype.kind in "Mm" and labels.dtype.str.endswith("[ns]"):
        labels = labels.astype(f"{labels.dtype.kind}8[us]")
    return labels.tolist()


@dataclass(frozen=True, eq=False)
class Model:
    """A forest, with the parameters, input schema and class labels that it was trained with.

    The trees are ordered by round and, within a round, by output unless they have vector leaves.
    """

    params: ModelParams
    schema: Schema
    classes: np.ndarray | None  # the sorted class labels, if the model stores them
    base_margins: np.ndarray  # float64, (n_outputs,)
    forest: Forest
    attributes: dict[str, str] = field(default_factory=dict)
    _packed_forest_cache: dict[np.dtype, PackedForest] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def has_vector_leaves(self) -> bool:
        return self.params.has_vector_leaves(len(self.base_margins))

    @property
    def trees_per_round(self) -> int:
        return self.params.count_trees_per_round(len(self.base_margins))

    @property
    def n_rounds(self) -> int:
        return len(self.forest.tree_sizes) // self.trees_per_round

    @property
    def class_labels(self) -> np.ndarray | None:
        """The class labels, or None unless the model predicts exactly one class per row.

        A classifier that stores no labels has the labels 0, 1, and so on.
        """
        objective_name = self.params.objective
        n_outputs = len(self.base_margins)
        if n_outputs > 1 and not objective_name.startswith("multi:"):
            return None
        if self.classes is None and objective_name.startswith(("binary:", "multi:")):
            return np.arange(max(n_outputs, 2))
        return self.classes

    @property
    def saved_params(self) -> ModelParams:
        """``params`` with ``n_estimators`` set to ``n_rounds``.

        Continued training then saves the same file as a single run of as many rounds.
        """
        return replace(self.params, n_estimators=self.n_rounds)

    def select_rounds(self, rounds: range) -> "Model":
        """Return a model that has only the trees of ``rounds``."""
        n_trees = len(self.forest.tree_sizes)
        tree_indices = np.arange(n_trees).reshape(-1, self.trees_per_round)[rounds]
        return replace(self, forest=self.forest.select_trees(tree_indices.ravel()))

    def separate_outputs(self) -> "Model":
        """Return a model with the same margins, in which each tree adds to one output."""
        if not self.has_vector_leaves:
            return self
        params = replace(
            self.params, multi_strategy="one_output_per_tree", multi_projection_ratio=None
        )
        if not self.n_rounds:
            return replace(self, params=params, forest=Forest.concatenate([]))
        shape = self.n_rounds, len(self.base_margins), self.trees_per_round
        round_indices, output_indices, parallel_indices = np.indices(shape).reshape(3, -1)
        tree_indices = round_indices * self.trees_per_round + parallel_indices
        forest = self.forest.select_outputs(tree_indices, output_indices)
        return replace(self, params=params, forest=forest)

    def parse_iteration_range(self, iteration_range: Any) -> range | None:
        """Validate XGBoost's ``(begin, end)`` and return it as a range of rounds.

        An ``end`` of 0 means ``n_rounds``. None means all rounds and is returned unchanged.
        """
        if iteration_range is None:
            return None
        if np.shape(iteration_range) != (2,):
            raise TypeError(f"iteration_range must be (begin, end), not {iteration_range!r}")
        end = validate_integer("iteration_range", iteration_range[1], 0, self.n_rounds)
        if end == 0:
            end = self.n_rounds
        begin = validate_integer("iteration_range", iteration_range[0], 0, end)
        return range(begin, end)

    def get_packed_forest(self, dtype: np.dtype, rounds: range | None = None) -> PackedForest:
        """Return the trees of ``rounds`` (default: all), packed for float32 or float64 input.

        The whole forest is packed once per ``dtype`` and cached.
        """
        if dtype not in self._packed_forest_cache:
            is_categorical = self.schema.column_kinds == "category"
            self._packed_forest_cache[dtype] = pack_forest(self.forest, is_categorical, dtype)
        packed_forest = self._packed_forest_cache[dtype]
        if rounds is None or len(rounds) == self.n_rounds:
            return packed_forest
        tree_begin = rounds.start * self.trees_per_round
        tree_end = rounds.stop * self.trees_per_round
        return replace(packed_forest, trees=packed_forest.trees[tree_begin:tree_end])
