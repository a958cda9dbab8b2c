"""The built-in metrics, by XGBoost's names."""

import math
import re
from dataclasses import replace

from gpuboost.formulas.links import ARGMAX_LINK
from gpuboost.metrics import elementwise, ranking
from gpuboost.metrics.ams import AmsMetric
from gpuboost.metrics.auc import AucMetric
from gpuboost.metrics.base import Metric
from gpuboost.metrics.elementwise import AsymmetricMetric, MeanMetric
from gpuboost.metrics.normal import NormalMetric
from gpuboost.metrics.ranking import RankingMetric
from gpuboost.metrics.survival import AftMetric, CoxMetric
from gpuboost.objectives.aft import AcceleratedFailureTime
from gpuboost.objectives.classification import Softprob
from gpuboost.objectives.cox import CoxProportionalHazards
from gpuboost.objectives.expectile import ExpectileError
from gpuboost.objectives.label_constraints import (
    ABOVE_MINUS_ONE,
    BINARY,
    NON_NEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
)
from gpuboost.objectives.normal import NormalLikelihood
from gpuboost.objectives.registry import create_objective
from gpuboost.objectives.regression import PseudoHuberError, QuantileError, Tweedie
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.peer_names import format_metric_advice
from gpuboost.parameters.validation import format_name_suggestion

METRICS: dict[str, Metric] = {
    "rmse": MeanMetric(elementwise.compute_squared_error, is_root=True),
    "rmsle": MeanMetric(
        elementwise.compute_squared_log_error, is_root=True, label_constraint=ABOVE_MINUS_ONE
    ),
    "mae": MeanMetric(elementwise.compute_absolute_error),
    "mape": MeanMetric(elementwise.compute_relative_error),
    "mphe": MeanMetric(
        elementwise.compute_pseudo_huber_loss, parameter=PseudoHuberError.huber_slope
    ),
    "quantile": AsymmetricMetric(
        elementwise.compute_pinball_loss, alpha_parameter=QuantileError.quantile_alpha
    ),
    "expectile": AsymmetricMetric(
        elementwise.compute_expectile_loss, alpha_parameter=ExpectileError.expectile_alpha
    ),
    "normal-nloglik": NormalMetric(objective_class=NormalLikelihood),
    "logloss": MeanMetric(elementwise.compute_log_loss, label_constraint=UNIT_INTERVAL),
    "error": MeanMetric(
        elementwise.compute_binary_error,
        parameter=0.5,
        argument_range=(-math.inf, math.inf),
        label_constraint=UNIT_INTERVAL,
    ),
    "mlogloss": MeanMetric(
        elementwise.compute_multiclass_log_loss, objective_class=Softprob, supports_multiclass=True
    ),
    "merror": MeanMetric(
        elementwise.compute_multiclass_error,
        link=ARGMAX_LINK,
        objective_class=Softprob,
        supports_multiclass=True,
    ),
    "auc": AucMetric(
        is_roc=True, maximize=True, label_constraint=UNIT_INTERVAL, supports_multiclass=True
    ),
    "aucpr": AucMetric(
        is_roc=False, maximize=True, label_constraint=UNIT_INTERVAL, supports_multiclass=True
    ),
    "ams": AmsMetric(maximize=True, label_constraint=BINARY),
    "poisson-nloglik": MeanMetric(
        elementwise.compute_poisson_nloglik, label_constraint=NON_NEGATIVE
    ),
    "gamma-nloglik": MeanMetric(elementwise.compute_gamma_nloglik, label_constraint=NON_NEGATIVE),
    "gamma-deviance": MeanMetric(elementwise.compute_gamma_deviance, label_constraint=POSITIVE),
    "tweedie-nloglik": MeanMetric(
        elementwise.compute_tweedie_nloglik,
        parameter=Tweedie.tweedie_variance_power,
        argument_range=(1, 2),
        label_constraint=NON_NEGATIVE,
    ),
    "cox-nloglik": CoxMetric(objective_class=CoxProportionalHazards),
    "aft-nloglik": AftMetric(objective_class=AcceleratedFailureTime),
    "interval-regression-accuracy": MeanMetric(
        elementwise.compute_interval_accuracy, maximize=True, objective_class=AcceleratedFailureTime
    ),
    "ndcg": RankingMetric(
        ranking.compute_ndcg_terms,
        has_exponential_gain=True,
        maximize=True,
        label_constraint=NON_NEGATIVE,
    ),
    "map": RankingMetric(
        ranking.compute_average_precision_terms, maximize=True, label_constraint=NON_NEGATIVE
    ),
    "pre": RankingMetric(
        ranking.compute_precision_terms, maximize=True, label_constraint=NON_NEGATIVE
    ),
}

_METRIC_NAME_PATTERN = re.compile(r"(.*?)(?:@(-?[0-9]*\.?[0-9]+))?(-?)", re.DOTALL)


def get_default_metric_name(params: ModelParams) -> str:
    return create_objective(params).get_default_metric_name()


def resolve_metric(name: str, params: ModelParams) -> Metric:
    """The metric called ``name``, which may have the suffixes "@number" and "-"."""
    match = _METRIC_NAME_PATTERN.fullmatch(name)
    assert match is not None
    base_name, argument, minus_suffix = match.groups()
    if base_name not in METRICS:
        advice = format_metric_advice(base_name) or format_name_suggestion(base_name, METRICS)
        raise ValueError(f"Unknown eval_metric {name!r}.{advice}")
    metric = replace(
        METRICS[base_name],
        name=name,
        argument=None if argument is None else float(argument),
        has_minus_suffix=bool(minus_suffix),
    )
    objective = create_objective(params)
    if not metric.supports_objective(objective):
        raise ValueError(
            f"eval_metric {name!r} is not defined for {objective.name}; "
            f"its default is {objective.get_default_metric_name()!r}"
        )
    if not metric.has_valid_suffix():
        raise ValueError(f"eval_metric {name!r} has a suffix that {base_name!r} does not take")
    return metric
