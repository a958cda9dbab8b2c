"""The negative log-likelihood of a predicted normal distribution."""

import numpy as np

from gpuboost.codegen.tracer import I64, F64Array
from gpuboost.formulas.math import HALF_LOG_TWO_PI, exp
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.metrics.elementwise import create_pending_mean
from gpuboost.objectives.scan_sort import launch_exact_sums


def _write_normal_terms(
    row: I64, margins: F64Array, n_rows: I64, labels: F64Array, weights: F64Array, terms: F64Array
) -> None:
    residual = margins[row] - labels[row]
    log_variance = margins[n_rows + row]
    term = HALF_LOG_TWO_PI + 0.5 * (log_variance + residual * residual * exp(-log_variance))
    terms[row] = np.where(weights[row] > 0.0, weights[row] * term, 0.0)


class NormalMetric(Metric):
    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        device_labels = inputs.device_labels
        backend = device_labels.backend
        n_rows = device_labels.n_rows
        labels, _ = device_labels.get_label_bounds()
        terms = backend.empty((n_rows,), np.float64)
        backend.launch_elementwise(
            _write_normal_terms,
            n_rows,
            inputs.margins,
            n_rows,
            labels,
            device_labels.weights,
            terms,
            cost=4,
        )
        return create_pending_mean(device_labels, launch_exact_sums(backend, [terms]))
