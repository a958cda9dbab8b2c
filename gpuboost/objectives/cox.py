"""Cox's proportional hazards, with Breslow's rule for ties. A negative label is a censored time.

A *rank* is a row's index in order of descending time, in which every risk set is a prefix.
"""

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import F64, I64, F32Array, F64Array, I32Array
from gpuboost.data.reductions import compute_exact_sum
from gpuboost.formulas.links import EXP_LINK
from gpuboost.formulas.math import clamp, exp, maximum
from gpuboost.objectives.base import MIN_HESSIAN, GradientComputer, Objective
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.intercept import compute_log_base_margin
from gpuboost.objectives.scan_sort import compute_prefix_sums


def compute_hazard(margin: F64) -> F64:
    return exp(clamp(margin, -150.0, 150.0))  # clamped so that the square of a sum stays finite


def _write_weighted_hazards(
    rank: I64, row_order: I32Array, margins: F64Array, weights: F64Array, hazards: F64Array
) -> None:
    hazards[rank] = weights[rank] * compute_hazard(margins[row_order[rank]])


def _write_event_ratios(
    rank: I64,
    n_rows: I64,
    last_tie_indices: I32Array,
    event_weights: F64Array,
    risk_sums: F64Array,
    ratios: F64Array,
    squared_ratios: F64Array,
) -> None:
    """Each event's weight over its risk sum, and over the square of that, by ascending time."""
    inverse = 1.0 / maximum(risk_sums[last_tie_indices[rank]], 1e-150)
    ratios[n_rows - 1 - rank] = event_weights[rank] * inverse
    squared_ratios[n_rows - 1 - rank] = event_weights[rank] * inverse * inverse


def _write_cox_gradients(
    rank: I64,
    n_rows: I64,
    row_order: I32Array,
    first_tie_indices: I32Array,
    margins: F64Array,
    weights: F64Array,
    event_weights: F64Array,
    ratio_sums: F64Array,
    squared_ratio_sums: F64Array,
    gradients: F32Array,
) -> None:
    row = row_order[rank].astype(np.int64)
    last_event = n_rows - 1 - first_tie_indices[rank].astype(np.int64)
    hazard = weights[rank] * compute_hazard(margins[row])
    expected_events = hazard * ratio_sums[last_event]
    hess = maximum(expected_events - hazard * hazard * squared_ratio_sums[last_event], MIN_HESSIAN)
    gradients[row] = (expected_events - event_weights[rank]).astype(np.float32)
    gradients[n_rows + row] = hess.astype(np.float32)


class CoxRiskSets:
    """A dataset's rows by rank, in the backend's memory. Every array is indexed by rank."""

    def __init__(self, device_labels: DeviceLabels) -> None:
        backend = self.backend = device_labels.backend
        labels = device_labels.label_info.labels[0].astype(np.float64)
        self.n_rows = len(labels)
        row_order = np.argsort(-np.abs(labels), kind="stable")
        negated_times = -np.abs(labels[row_order])
        weights = device_labels.host_weights[row_order]
        event_weights = weights * (labels[row_order] > 0)
        first_ties = np.searchsorted(negated_times, negated_times)
        last_ties = np.searchsorted(negated_times, negated_times, side="right") - 1

        self.total_event_weight = float(compute_exact_sum(event_weights))
        self.weights = backend.upload_array(weights)
        self.event_weights = backend.upload_array(event_weights)
        self.row_order = backend.upload_array(row_order.astype(np.int32))
        self.first_tie_indices = backend.upload_array(first_ties.astype(np.int32))
        self.last_tie_indices = backend.upload_array(last_ties.astype(np.int32))

    def allocate_vector(self) -> Array:
        return self.backend.empty((self.n_rows,), np.float64)

    def compute_risk_sums(self, margins: Array) -> Array:
        """Prefix sums of the weighted hazards."""
        risk_sums = self.allocate_vector()
        self.backend.launch_elementwise(
            _write_weighted_hazards,
            self.n_rows,
            self.row_order,
            margins,
            self.weights,
            risk_sums,
            cost=3,
        )
        compute_prefix_sums(self.backend, risk_sums)
        return risk_sums


class CoxGradients(GradientComputer):
    def __init__(self, risk_sets: CoxRiskSets) -> None:
        super().__init__(n_outputs=1)
        self._risk_sets = risk_sets

    def compute_gradients(self, workspace: Workspace) -> None:
        backend = workspace.backend
        risk_sets = self._risk_sets
        n_rows = risk_sets.n_rows
        margins = workspace.margins[0]
        ratios = risk_sets.allocate_vector()
        squared_ratios = risk_sets.allocate_vector()
        backend.launch_elementwise(
            _write_event_ratios,
            n_rows,
            n_rows,
            risk_sets.last_tie_indices,
            risk_sets.event_weights,
            risk_sets.compute_risk_sums(margins),
            ratios,
            squared_ratios,
        )
        compute_prefix_sums(backend, ratios)
        compute_prefix_sums(backend, squared_ratios)
        backend.launch_elementwise(
            _write_cox_gradients,
            n_rows,
            n_rows,
            risk_sets.row_order,
            risk_sets.first_tie_indices,
            margins,
            risk_sets.weights,
            risk_sets.event_weights,
            ratios,
            squared_ratios,
            workspace.gradients,
            cost=5,
        )


class CoxProportionalHazards(Objective):
    """The negative partial log-likelihood. It predicts the hazard ratio."""

    default_metric = "cox-nloglik"
    link = EXP_LINK
    is_survival = True

    def check_world_size(self, world_size: int) -> None:
        if world_size > 1:
            raise ValueError(
                f"{self.name} sorts all rows by time, so it cannot run on several workers"
            )

    @staticmethod
    def convert_base_score(base_score: float) -> float:
        return compute_log_base_margin(base_score)

    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer:
        gradients = CoxGradients(device_labels.get_derived_state(CoxRiskSets))
        gradients.scale_loss(self.compute_loss_scale(device_labels, base_margins))
        return gradients

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> None:
        """A censored time has no ideal prediction."""
