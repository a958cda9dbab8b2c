"""The objectives, by XGBoost's names where it has them."""

from gpuboost.objectives import (
    aft,
    classification,
    cox,
    expectile,
    load_only,
    normal,
    ranking,
    regression,
)
from gpuboost.objectives.base import Objective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.peer_names import format_objective_advice
from gpuboost.parameters.validation import format_name_suggestion

OBJECTIVES: dict[str, type[Objective]] = {
    "reg:squarederror": regression.SquaredError,
    "reg:squaredlogerror": regression.SquaredLogError,
    "reg:squaredlog1perror": regression.SquaredLog1pError,
    "reg:absoluteerror": regression.AbsoluteError,
    "reg:pseudohubererror": regression.PseudoHuberError,
    "reg:quantileerror": regression.QuantileError,
    "reg:expectileerror": expectile.ExpectileError,
    "reg:normal": normal.NormalLikelihood,
    "reg:logistic": classification.LogisticRegression,
    "binary:logistic": classification.BinaryLogistic,
    "binary:logitraw": classification.RawLogistic,
    "binary:hinge": classification.Hinge,
    "multi:softprob": classification.Softprob,
    "multi:softmax": classification.Softmax,
    "count:poisson": regression.Poisson,
    "reg:gamma": regression.Gamma,
    "reg:tweedie": regression.Tweedie,
    "survival:cox": cox.CoxProportionalHazards,
    "survival:aft": aft.AcceleratedFailureTime,
    "rank:ndcg": ranking.NdcgRanking,
    "rank:pairwise": ranking.PairwiseRanking,
    "rank:map": ranking.MapRanking,
    "multi:ova": load_only.OneVersusAll,
    "reg:sqrt": load_only.SquareRootRegression,
    "reg:softplus": load_only.SoftplusRegression,
}


def get_objective_class(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        advice = format_objective_advice(name) or format_name_suggestion(name, OBJECTIVES)
        raise ValueError(f"Unknown objective {name!r}.{advice}")
    return OBJECTIVES[name]


def create_objective(params: ModelParams) -> Objective:
    return get_objective_class(params.objective)(params)
