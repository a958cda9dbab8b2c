"""A small training problem for each objective, with the metrics that apply to it."""

from typing import NamedTuple

import numpy as np

from gpuboost import DMatrix, train
from tests.datasets import make_linear_data

N_ROWS = 700
QUERY_GROUP_SIZES = [1, 2, 70, 27] + [20] * 30
REGRESSION_METRICS = ["rmse", "mae", "mape", "mphe", "quantile"]
BINARY_METRICS = ["logloss", "error", "error@0.3", "auc", "aucpr"]
MULTICLASS_METRICS = ["mlogloss", "merror", "auc", "aucpr"]
RANKING_METRICS = ["ndcg", "ndcg@5-", "map", "map@3-", "pre@4", "aucpr", "auc"]
AFT_METRICS = ["aft-nloglik", "interval-regression-accuracy"]

# The objectives that older releases of XGBoost lack, and that Treelite does not support.
FIRST_XGBOOST_VERSIONS = {
    "reg:squaredlog1perror": (3, 5),
    "reg:normal": (3, 5),
    "reg:expectileerror": (3, 3),
}


class ObjectiveCase(NamedTuple):
    label_kind: str  # selects the labels in `make_dmatrix_kwargs`
    metrics: list[str]
    params: dict

    @property
    def is_ranking(self):
        return self.params["objective"].startswith("rank:")


def _make_case(objective, label_kind, metrics, **params):
    return ObjectiveCase(label_kind, metrics, {"objective": objective, **params})


OBJECTIVE_CASES = {
    "squared": _make_case("reg:squarederror", "real", REGRESSION_METRICS),
    "several targets": _make_case("reg:squarederror", "multi-target", ["rmse"]),
    "squared log": _make_case("reg:squaredlogerror", "positive", ["rmsle"]),
    "squared log1p": _make_case("reg:squaredlog1perror", "positive", ["rmsle"]),
    "absolute": _make_case("reg:absoluteerror", "multi-target", ["mae"]),
    "huber": _make_case("reg:pseudohubererror", "real", ["mphe"], huber_slope=0.5),
    "quantiles": _make_case(
        "reg:quantileerror", "real", ["quantile"], quantile_alpha=[0.1, 0.5, 0.55]
    ),
    "expectile": _make_case("reg:expectileerror", "real", ["expectile"], expectile_alpha=[0.8]),
    "expectiles": _make_case(
        "reg:expectileerror", "real", ["expectile"], expectile_alpha=[0.1, 0.5, 0.55]
    ),
    "normal": _make_case("reg:normal", "real", ["normal-nloglik"]),
    "logitraw": _make_case("binary:logitraw", "binary", ["error@-0.5", "ams@0"]),
    "reg logistic": _make_case("reg:logistic", "probability", ["rmse", "logloss"]),
    "logistic": _make_case("binary:logistic", "binary", BINARY_METRICS, scale_pos_weight=1.5),
    "several labels": _make_case("binary:logistic", "multi-label", BINARY_METRICS),
    "hinge": _make_case("binary:hinge", "binary", ["error"]),
    "softprob": _make_case("multi:softprob", "class", MULTICLASS_METRICS),
    "softmax": _make_case("multi:softmax", "class", ["merror"], num_class=4),
    "poisson": _make_case("count:poisson", "count", ["poisson-nloglik"]),
    "gamma": _make_case("reg:gamma", "positive", ["gamma-deviance", "gamma-nloglik"]),
    "tweedie": _make_case(
        "reg:tweedie", "count", ["tweedie-nloglik@1.3"], tweedie_variance_power=1.3
    ),
    "cox": _make_case("survival:cox", "censored", ["cox-nloglik"]),
    **{
        f"aft {distribution}": _make_case(
            "survival:aft",
            "interval",
            AFT_METRICS,
            aft_loss_distribution=distribution,
            aft_loss_distribution_scale=0.8,
        )
        for distribution in ("normal", "logistic", "extreme")
    },
    **{
        f"{loss_name} {pair_method}": _make_case(
            f"rank:{loss_name}",
            "binary relevance" if loss_name == "map" else "graded relevance",
            RANKING_METRICS,
            lambdarank_pair_method=pair_method,
        )
        for loss_name in ("ndcg", "pairwise", "map")
        for pair_method in ("topk", "mean")
    },
    "unbiased": _make_case(
        "rank:ndcg",
        "binary relevance",
        ["ndcg"],
        lambdarank_unbiased=True,
        lambdarank_num_pair_per_sample=12,
        lambdarank_bias_norm=0.5,
    ),
}


def make_dmatrix_kwargs(case_name, seed=0, is_weighted=False):
    """Keyword arguments for the ``DMatrix`` of either gpuboost or XGBoost."""
    case = OBJECTIVE_CASES[case_name]
    X, y = make_linear_data(N_ROWS, 4, noise=0.7, seed=seed)
    X = X.round(1)
    signal = y / 2
    times = np.exp(signal)
    rng = np.random.default_rng(seed + 1)
    kwargs = {"data": X}
    if case.label_kind == "interval":
        censoring_types = rng.integers(4, size=N_ROWS)  # none, left, interval, right
        kwargs["label_lower_bound"] = times * np.array([1, 0, 0.7, 0.7])[censoring_types]
        kwargs["label_upper_bound"] = times * np.array([1, 1.5, 1.5, np.inf])[censoring_types]
    else:
        labels_by_kind = {
            "real": signal,
            "multi-target": np.c_[signal, 100 * X[:, 2] + signal],
            "positive": times,
            "probability": times / (1 + times),
            "binary": signal > 0.5,
            "multi-label": np.c_[signal > 0.5, signal + X[:, 2] > 0],
            "class": np.digitize(signal, [-1, 0, 1]),
            "count": rng.poisson(times),
            "censored": np.where(rng.random(N_ROWS) < 0.3, -times, times),
            "graded relevance": np.digitize(signal, [0.5, 1, 2]),
            "binary relevance": signal > 1,
        }
        kwargs["label"] = labels_by_kind[case.label_kind]
    if case.is_ranking:
        kwargs["group"] = QUERY_GROUP_SIZES
    if is_weighted:
        n_weights = len(QUERY_GROUP_SIZES) if case.is_ranking else N_ROWS
        kwargs["weight"] = rng.integers(1, 9, n_weights) / 4
    return kwargs


def make_case_dmatrix(case_name, seed=0, is_weighted=False):
    return DMatrix(**make_dmatrix_kwargs(case_name, seed, is_weighted))


def train_case(case_name, extra_params, n_rounds, is_weighted=False):
    """Returns the booster and its history on "train" (seed 0) and "test" (seed 1)."""
    case = OBJECTIVE_CASES[case_name]
    params = {**case.params, "eval_metric": case.metrics, "max_depth": 3, **extra_params}
    training_set = make_case_dmatrix(case_name, 0, is_weighted)
    test_set = make_case_dmatrix(case_name, 1, is_weighted)
    evals = [(training_set, "train"), (test_set, "test")]
    history = {}
    booster = train(params, training_set, n_rounds, evals, evals_result=history)
    return booster, history
