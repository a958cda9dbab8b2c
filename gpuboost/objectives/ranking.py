"""Ranking objectives. ``lambdamart`` has their kernels."""

import warnings
from typing import ClassVar

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import Formula, bind_formula
from gpuboost.objectives import label_constraints, lambdamart
from gpuboost.objectives.base import GradientComputer, Objective, ObjectiveParameter
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.position_bias import PositionBias
from gpuboost.objectives.query_groups import MAX_TOP_K, QueryGroups
from gpuboost.parameters.validation import (
    make_choice_validator,
    make_integer_validator,
    make_interval_validator,
    validate_boolean,
)

_SAMPLED_PAIR_POSITIONS = 32  # whose bias is estimated with random pairs, as in XGBoost


class PairwiseRanking(Objective):
    """LambdaMART in which every pair of unequal labels has the same weight."""

    default_metric = "ndcg"
    label_constraint = label_constraints.NON_NEGATIVE
    is_ranking = True
    # A formula for the change in the metric if two rows swap positions.
    compute_delta: ClassVar[Formula] = staticmethod(lambdamart.compute_pairwise_delta)

    lambdarank_pair_method = ObjectiveParameter(
        "topk",
        '{"topk", "mean"}, default="topk"',
        "The pairs of a ranking objective: all with a row in the top k, or k random ones per row.",
        make_choice_validator("topk", "mean"),
    )
    lambdarank_num_pair_per_sample = ObjectiveParameter(
        None,
        'int, default=32 for "topk" and 1 for "mean"',
        "The k of ``lambdarank_pair_method``.",
        make_integer_validator(1, MAX_TOP_K),
    )
    lambdarank_normalization = ObjectiveParameter(
        True,
        "bool, default=True",
        'Normalize a query\'s gradients by their sum ("topk") or by the pairs per row ("mean").',
        validate_boolean,
    )
    lambdarank_score_normalization = ObjectiveParameter(
        True,
        "bool, default=True",
        "Divide a pair's gradient by the difference between its scores.",
        validate_boolean,
    )
    lambdarank_unbiased = ObjectiveParameter(
        False,
        "bool, default=False",
        "Correct click labels for position bias. Each query's rows must be in display order.",
        validate_boolean,
        is_always_saved=False,
    )
    lambdarank_bias_norm = ObjectiveParameter(
        1.0,
        "float, default=1",
        "Regularization of ``lambdarank_unbiased``. Larger values correct less.",
        make_interval_validator("[0, inf)"),
        is_always_saved=False,
    )

    @property
    def is_pair_sampling(self) -> bool:
        return self.lambdarank_pair_method == "mean"

    @property
    def n_pairs_per_sample(self) -> int:
        return self.lambdarank_num_pair_per_sample or (1 if self.is_pair_sampling else 32)

    @property
    def has_exponential_gain(self) -> bool:
        return False

    def get_default_metric_name(self) -> str:
        if self.is_pair_sampling:
            return self.default_metric
        return f"{self.default_metric}@{self.n_pairs_per_sample}"

    def write_delta_terms(
        self, query_groups: QueryGroups, gains: Array, upper_terms: Array, lower_terms: Array
    ) -> None:
        """Write the terms, by rank, that ``compute_delta`` reads."""

    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer:
        has_bias_norm = self.lambdarank_bias_norm != PairwiseRanking.lambdarank_bias_norm.default
        if has_bias_norm and not self.lambdarank_unbiased:
            message = "lambdarank_bias_norm has no effect without lambdarank_unbiased=True"
            warnings.warn(message, stacklevel=2)
        return LambdaMartGradients(self, device_labels.get_derived_state(QueryGroups))


class NdcgRanking(PairwiseRanking):
    """LambdaMART for the normalized discounted cumulative gain."""

    compute_delta = staticmethod(lambdamart.compute_ndcg_delta)
    ndcg_exp_gain = ObjectiveParameter(
        True,
        "bool, default=True",
        "Whether the gain in ``rank:ndcg`` and ``ndcg`` is ``2**label - 1`` and not the label.",
        validate_boolean,
    )

    @property
    def has_exponential_gain(self) -> bool:
        return self.ndcg_exp_gain

    def write_delta_terms(
        self, query_groups: QueryGroups, gains: Array, upper_terms: Array, lower_terms: Array
    ) -> None:
        top_k = MAX_TOP_K if self.is_pair_sampling else self.n_pairs_per_sample
        query_groups.backend.launch_elementwise(
            lambdamart.write_ndcg_terms,
            query_groups.n_groups,
            query_groups.group_offsets,
            query_groups.discounts,
            query_groups.get_ideal_dcg(self.has_exponential_gain, top_k),
            upper_terms,
            cost=query_groups.mean_group_size,
        )


class MapRanking(PairwiseRanking):
    """LambdaMART for the mean average precision."""

    default_metric = "map"
    compute_delta = staticmethod(lambdamart.compute_map_delta)

    def write_delta_terms(
        self, query_groups: QueryGroups, gains: Array, upper_terms: Array, lower_terms: Array
    ) -> None:
        query_groups.backend.launch_elementwise(
            lambdamart.write_map_terms,
            query_groups.n_groups,
            query_groups.group_offsets,
            gains,
            upper_terms,
            lower_terms,
            cost=4 * query_groups.mean_group_size,
        )


def _compute_sampling_weights(query_groups: QueryGroups) -> np.ndarray:
    """Row weights that make uniform partners equal, in expectation, partners of another label."""
    keys = query_groups.label_keys
    sorted_keys = query_groups.sorted_label_keys
    n_equal = np.searchsorted(sorted_keys, keys, "right") - np.searchsorted(sorted_keys, keys)
    sizes = query_groups.group_sizes[query_groups.host_row_group_ids]
    return (sizes - 1) / (2 * np.maximum(sizes - n_equal, 1))


class LambdaMartGradients(GradientComputer):
    def __init__(self, objective: PairwiseRanking, query_groups: QueryGroups) -> None:
        super().__init__(n_outputs=1)
        self._objective = objective
        self._query_groups = query_groups
        backend = query_groups.backend

        self._weight_scale = query_groups.global_group_count / query_groups.total_weight
        if objective.is_pair_sampling:
            select_pairs = lambdamart.select_random_pairs
            sampling_weights = _compute_sampling_weights(query_groups)
            if objective.lambdarank_normalization:
                self._weight_scale /= objective.n_pairs_per_sample
        else:
            select_pairs = lambdamart.select_top_k_pairs
            sampling_weights = np.zeros(1)
        self._sampling_weights = backend.upload_array(sampling_weights)
        self._relevant_positions = backend.zeros((query_groups.n_rows,), np.int32)
        self._relevant_counts = backend.zeros((query_groups.n_groups, 2), np.int32)
        self._position_bias = None
        compute_loss: Formula = lambdamart.ignore_position_bias
        if objective.lambdarank_unbiased:
            compute_loss = lambdamart.compute_position_loss
            is_sampled = objective.is_pair_sampling
            n_positions = _SAMPLED_PAIR_POSITIONS if is_sampled else objective.n_pairs_per_sample
            bias_norm = objective.lambdarank_bias_norm
            self._position_bias = PositionBias(query_groups, n_positions, bias_norm)
        self._pair_kernel = bind_formula(
            lambdamart.accumulate_pair_gradients,
            compute_delta=type(objective).compute_delta,
            select_pairs=select_pairs,
            compute_loss=compute_loss,
        )
        self._buffers = [backend.zeros((query_groups.n_rows,), np.float64) for _ in range(7)]

    def compute_gradients(self, workspace: Workspace) -> None:
        backend = workspace.backend
        objective = self._objective
        query_groups = self._query_groups
        margins = workspace.margins[0]
        scores, odds, upper_terms, lower_terms, grads, hessians, lambda_sums = self._buffers

        ranked_rows, gains, _ = query_groups.rank_rows(margins, objective.has_exponential_gain)
        backend.launch_elementwise(
            lambdamart.write_relative_scores,
            query_groups.n_rows,
            query_groups.row_group_ids,
            query_groups.group_offsets,
            ranked_rows,
            margins,
            scores,
            odds,
            cost=3,
        )
        objective.write_delta_terms(query_groups, gains, upper_terms, lower_terms)
        if not objective.is_pair_sampling:
            backend.launch_elementwise(
                lambdamart.write_relevant_positions,
                query_groups.n_groups,
                query_groups.group_offsets,
                gains,
                objective.n_pairs_per_sample,
                self._relevant_positions,
                self._relevant_counts,
                cost=query_groups.mean_group_size,
            )
        position_bias = self._position_bias
        bias_arrays = scores, scores  # without a position bias, the kernel does not access them
        if position_bias is not None:
            position_bias.write_rank_weights(ranked_rows)
            bias_arrays = position_bias.rank_weights, position_bias.row_losses
        backend.launch_elementwise(
            self._pair_kernel,
            query_groups.n_rows,
            query_groups.row_group_ids,
            query_groups.group_offsets,
            ranked_rows,
            gains,
            scores,
            odds,
            upper_terms,
            lower_terms,
            self._sampling_weights,
            objective.n_pairs_per_sample,
            workspace.round_state,
            query_groups.global_group_indices,
            int(objective.lambdarank_score_normalization),
            grads,
            hessians,
            lambda_sums,
            self._relevant_positions,
            self._relevant_counts,
            *bias_arrays,
            cost=5 * min(objective.n_pairs_per_sample, query_groups.mean_group_size),
        )
        if position_bias is not None:
            position_bias.update_propensities()
        backend.launch_elementwise(
            lambdamart.write_ranking_gradients,
            query_groups.n_groups,
            query_groups.group_offsets,
            ranked_rows,
            grads,
            hessians,
            lambda_sums,
            query_groups.weights,
            self._weight_scale,
            int(objective.lambdarank_normalization and not objective.is_pair_sampling),
            query_groups.n_rows,
            workspace.gradients,
            cost=3 * query_groups.mean_group_size,
        )
