"""The negative log-likelihoods of the survival objectives."""

import numpy as np

from gpuboost.codegen.tracer import I64, F64Array, I32Array
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.formulas.math import log
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.metrics.elementwise import launch_weighted_mean
from gpuboost.objectives.aft import AcceleratedFailureTime
from gpuboost.objectives.cox import CoxRiskSets, compute_hazard
from gpuboost.objectives.scan_sort import launch_exact_sums


class AftMetric(Metric):
    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        objective = inputs.objective
        assert isinstance(objective, AcceleratedFailureTime)
        loss_params = objective.build_loss_params(len(inputs.margins))
        return launch_weighted_mean(inputs, objective.compute_nloglik, loss_params, IDENTITY_LINK)


def _write_cox_nloglik_terms(
    rank: I64,
    row_order: I32Array,
    last_tie_indices: I32Array,
    margins: F64Array,
    event_weights: F64Array,
    risk_sums: F64Array,
    terms: F64Array,
) -> None:
    hazard = compute_hazard(margins[row_order[rank]])
    terms[rank] = event_weights[rank] * log(risk_sums[last_tie_indices[rank]] / hazard)


class CoxMetric(Metric):
    """The negative partial log-likelihood per event."""

    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        backend = inputs.device_labels.backend
        risk_sets = inputs.device_labels.get_derived_state(CoxRiskSets)
        margins = inputs.margins[0]
        terms = risk_sets.allocate_vector()
        backend.launch_elementwise(
            _write_cox_nloglik_terms,
            risk_sets.n_rows,
            risk_sets.row_order,
            risk_sets.last_tie_indices,
            margins,
            risk_sets.event_weights,
            risk_sets.compute_risk_sums(margins),
            terms,
            cost=5,
        )

        def finalize_score(host_buckets: np.ndarray) -> float:
            return round_exact_sums(host_buckets)[0] / (risk_sets.total_event_weight or np.nan)

        return PendingScore([launch_exact_sums(backend, [terms])], finalize_score)
