"""Compare each objective, metric and growth option with XGBoost, on the CPU and on equal data."""

import time
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

import gpuboost
from bench.data import generate_dense_split
from bench.markdown import print_header, print_row
from bench.measure import describe_machine

DMatrixArguments = dict[str, Any]

_DEFAULT_PARAMS = {"eta": 0.1, "max_depth": 6, "device": "cpu"}
_BINARY_PARAMS = {"objective": "binary:logistic"}
_VECTOR_PARAMS = {"multi_strategy": "multi_output_tree"}
_MAXIMIZED_METRIC_PREFIXES = ("auc", "ndcg", "map")
_COLUMN_COUNT = 20
_QUERY_SIZE = 50
_RANKING_SPLITS_PER_SEED = 7  # a real data set has few queries, so its scores are noisy
_MAX_COX_ROUND_COUNT = 50  # on this data, XGBoost's Cox model becomes NaN after about 90 rounds


@dataclass(frozen=True)
class FeatureCase:
    """One training configuration and the metric that scores it."""

    label_type: str  # see `_generate_labels` and `_generate_dmatrix_arguments`
    metric: str
    params: dict[str, Any]  # override `_DEFAULT_PARAMS`
    has_eval_set: bool = False  # whether the timed fit evaluates `metric` in every round
    custom_objective: Any = None
    dmatrix_arguments: DMatrixArguments = field(default_factory=dict)  # apart from the rows
    # If set, the timed fit has these parameters too, and updates a model of half of the rows.
    update_params: dict[str, Any] = field(default_factory=dict)
    max_round_count: int | None = None

    @property
    def is_ranking(self) -> bool:
        return self.label_type in ("graded_relevance", "binary_relevance")


def _compute_squared_error_gradients(
    margins: np.ndarray, dmatrix: Any
) -> tuple[np.ndarray, np.ndarray]:
    return margins - dmatrix.get_label(), np.ones_like(margins)


def _make_binary_case(**params: Any) -> FeatureCase:
    return FeatureCase("binary", "logloss", _BINARY_PARAMS | params)


# Objective, label type and metric of the cases that set no other parameter.
_OBJECTIVE_CASES = (
    ("reg:squarederror", "real", "rmse"),
    ("reg:squaredlogerror", "positive", "rmsle"),
    ("reg:squaredlog1perror", "positive", "rmsle"),
    ("reg:absoluteerror", "real", "mae"),
    ("reg:pseudohubererror", "real", "mphe"),
    ("reg:logistic", "probability", "rmse"),
    ("binary:logistic", "binary", "logloss"),
    ("binary:logitraw", "binary", "auc"),
    ("reg:normal", "heteroscedastic", "normal-nloglik"),
    ("binary:hinge", "binary", "error"),
    ("count:poisson", "count", "poisson-nloglik"),
    ("reg:gamma", "positive", "gamma-deviance"),
    ("reg:tweedie", "count", "tweedie-nloglik@1.5"),
    ("survival:cox", "right_censored", "cox-nloglik"),
    ("survival:aft", "interval_censored", "aft-nloglik"),
    ("rank:ndcg", "graded_relevance", "ndcg@10"),
    ("rank:pairwise", "graded_relevance", "ndcg@10"),
    ("rank:map", "binary_relevance", "map"),
)

CASES = {
    objective: FeatureCase(label_type, metric, {"objective": objective})
    for objective, label_type, metric in _OBJECTIVE_CASES
}
CASES |= {
    "random pairs": FeatureCase(
        "graded_relevance", "ndcg@10", {"objective": "rank:ndcg", "lambdarank_pair_method": "mean"}
    ),
    "three quantiles": FeatureCase(
        "real", "quantile", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.5, 0.9]}
    ),
    "reg:expectileerror": FeatureCase(
        "real", "expectile", {"objective": "reg:expectileerror", "expectile_alpha": 0.8}
    ),
    "three expectiles": FeatureCase(
        "real", "expectile", {"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.5, 0.9]}
    ),
    "position bias": FeatureCase(
        "clicks", "ndcg@10", {"objective": "rank:ndcg", "lambdarank_unbiased": True}
    ),
    "multi:softprob": FeatureCase(
        "multiclass", "mlogloss", {"objective": "multi:softprob", "num_class": 4}
    ),
    "multi:softmax": FeatureCase(
        "multiclass", "merror", {"objective": "multi:softmax", "num_class": 4}
    ),
    "two targets": FeatureCase("multioutput", "rmse", {}),
    "two labels": FeatureCase("multilabel", "logloss", _BINARY_PARAMS),
    "vector leaves, 3 targets": FeatureCase("3 targets", "rmse", _VECTOR_PARAMS),
    "vector leaves, 100 targets": FeatureCase(
        "100 targets", "rmse", _VECTOR_PARAMS | {"eta": 0.3}, max_round_count=20
    ),
    "vector leaves, 4 classes": FeatureCase(
        "multiclass", "mlogloss", _VECTOR_PARAMS | {"objective": "multi:softprob", "num_class": 4}
    ),
    "custom objective": FeatureCase(
        "real", "rmse", {}, custom_objective=_compute_squared_error_gradients
    ),
    "lossguide, 63 leaves": _make_binary_case(grow_policy="lossguide", max_depth=0, max_leaves=63),
    "max_leaves 20": _make_binary_case(max_leaves=20),
    "no depth limit": _make_binary_case(max_depth=0, min_child_weight=10),
    "max_delta_step": _make_binary_case(max_delta_step=0.5),
    "subsample": _make_binary_case(subsample=0.5),
    "gradient-based sampling": _make_binary_case(subsample=0.2, sampling_method="gradient_based"),
    "dart": _make_binary_case(booster="dart", eta=0.3, rate_drop=0.1),
    "dart, weighted": _make_binary_case(
        booster="dart",
        rate_drop=0.1,
        skip_drop=0.5,
        sample_type="weighted",
        normalize_type="forest",
    ),
    "tree_method approx": _make_binary_case(tree_method="approx"),
    "tree_method exact": _make_binary_case(tree_method="exact"),
    "refresh": FeatureCase(
        "binary",
        "logloss",
        _BINARY_PARAMS,
        update_params={"process_type": "update", "updater": "refresh"},
    ),
    "refresh and prune": FeatureCase(
        "binary",
        "logloss",
        _BINARY_PARAMS,
        update_params={"process_type": "update", "updater": "refresh,prune", "gamma": 2},
    ),
    "feature_weights": FeatureCase(
        "binary",
        "logloss",
        _BINARY_PARAMS | {"colsample_bytree": 0.8, "colsample_bynode": 0.5},
        dmatrix_arguments={"feature_weights": np.arange(_COLUMN_COUNT, 0, -1)},
    ),
    "colsample_bytree": _make_binary_case(colsample_bytree=0.5),
    "colsample_bylevel": _make_binary_case(colsample_bylevel=0.5),
    "colsample_bynode": _make_binary_case(colsample_bynode=0.5),
    "num_parallel_tree": _make_binary_case(num_parallel_tree=3, subsample=0.6),
    "max_bin 1024": _make_binary_case(max_bin=1024),
    "monotone": _make_binary_case(monotone_constraints=(0, 0, 1, -1)),
    "interaction": _make_binary_case(interaction_constraints="[[0, 1, 2], [2, 3, 4, 5]]"),
    "scale_pos_weight": _make_binary_case(scale_pos_weight=3),
    "weights and base_margin": FeatureCase("weighted_binary", "logloss", _BINARY_PARAMS),
    "eval set, logloss": FeatureCase("binary", "logloss", _BINARY_PARAMS, has_eval_set=True),
    "eval set, auc": FeatureCase("binary", "auc", _BINARY_PARAMS, has_eval_set=True),
    "eval set, aucpr": FeatureCase("binary", "aucpr", _BINARY_PARAMS, has_eval_set=True),
    "eval set, ndcg": FeatureCase(
        "graded_relevance", "ndcg", {"objective": "rank:ndcg"}, has_eval_set=True
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ranking", type=Path, help="Parquet file with `qid` and `target` columns")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")


def _generate_labels(
    label_type: str, X: np.ndarray, target: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Derive labels of ``label_type`` from the continuous ``target``."""
    if label_type.endswith(" targets"):
        output_count = int(label_type.split()[0])
        slopes = np.cos(np.outer(np.arange(1, 5), np.arange(output_count)))
        return target[:, None] + 2 * np.sin(X[:, 2:6]) @ slopes
    positive_target = np.exp(target / 3)
    two_targets = np.column_stack([target, target + 2 * X[:, 2]])
    counts = rng.poisson(positive_target)
    is_censored = rng.random(len(X)) < 0.3
    labels_by_type = {
        "real": target,
        "multioutput": two_targets,
        "positive": positive_target,
        "probability": positive_target / (1 + positive_target),
        "binary": target > 0,
        "weighted_binary": target > 0,
        "multilabel": two_targets > 0,
        "multiclass": np.digitize(target, [-1.5, 0, 1.5]),
        "count": counts,
        "right_censored": positive_target * np.where(is_censored, -1, 1),
        "graded_relevance": np.digitize(target, [0, 1.5, 3]),
        "binary_relevance": target > 1.5,
        "heteroscedastic": target + np.exp(X[:, 3] / 2) * rng.normal(size=len(X)),
    }
    if label_type == "clicks":  # a relevant row is clicked if the user examines its position
        is_examined = rng.random(len(X)) < (1 + np.arange(len(X)) % _QUERY_SIZE) ** -0.5
        return labels_by_type["binary_relevance"] & is_examined
    return labels_by_type[label_type]


def _generate_dmatrix_arguments(
    case: FeatureCase, X: np.ndarray, target: np.ndarray, seed: int
) -> DMatrixArguments:
    """Return ``X`` with the labels, query IDs, weights and base margins that ``case`` uses."""
    n_rows = len(X)
    if case.label_type == "interval_censored":
        # Rows cycle through uncensored, left-censored, interval-censored and right-censored.
        censoring_indices = np.arange(n_rows) % 4
        times = np.exp(target / 3)
        return {
            "data": X,
            "label_lower_bound": times * np.array([1, 0, 0.7, 0.7])[censoring_indices],
            "label_upper_bound": times * np.array([1, 1.5, 1.5, np.inf])[censoring_indices],
        }
    rng = np.random.default_rng(seed)
    arguments = {"data": X, "label": _generate_labels(case.label_type, X, target, rng)}
    if case.is_ranking or case.label_type == "clicks":
        arguments["qid"] = np.arange(n_rows) // _QUERY_SIZE
    if case.label_type == "weighted_binary":
        arguments["weight"] = rng.uniform(0.5, 2, n_rows)
        arguments["base_margin"] = X[:, 2] / 4
    return arguments


def _generate_split(
    case: FeatureCase, n_rows: int, seed: int
) -> tuple[DMatrixArguments, DMatrixArguments]:
    """Return synthetic training and test data for ``case``."""
    split = generate_dense_split(n_rows, _COLUMN_COUNT, n_classes=0, seed=seed)
    return (
        _generate_dmatrix_arguments(case, split.X, split.y, seed),
        _generate_dmatrix_arguments(case, split.X_test, split.y_test, seed),
    )


def _load_ranking_split(
    case: FeatureCase, path: Path, seed: int
) -> tuple[DMatrixArguments, DMatrixArguments]:
    """Return training and test data from ``path``. A random quarter of the queries is test data."""
    import pandas as pd

    frame = pd.read_parquet(path)
    query_ids = frame.pop("qid").to_numpy()
    labels = frame.pop("target").to_numpy()
    if case.label_type == "binary_relevance":
        labels = labels > 1
    X = frame.to_numpy(np.float32)
    permutation = np.random.default_rng(seed).permutation(query_ids.max() + 1)
    is_test_row = permutation[query_ids] % 4 == 0

    def select_rows(mask: np.ndarray) -> DMatrixArguments:
        return {"data": X[mask], "label": labels[mask], "qid": query_ids[mask]}

    return select_rows(~is_test_row), select_rows(is_test_row)


def _measure_fit(
    library: Any,
    case: FeatureCase,
    split: tuple[DMatrixArguments, DMatrixArguments],
    n_rounds: int,
    seed: int,
) -> tuple[float, float]:
    """Return the seconds to build the matrices and train, and the test score.

    ``library`` is the module ``gpuboost`` or ``xgboost``. It computes the score itself.
    """
    train_arguments, test_arguments = split
    params = _DEFAULT_PARAMS | case.params | {"eval_metric": case.metric, "seed": seed}
    train_options = {"obj": case.custom_objective, "verbose_eval": False}
    initial_model = None
    if case.update_params:
        half_arguments = {name: values[::2] for name, values in train_arguments.items()}
        initial_model = library.train(params, library.DMatrix(**half_arguments), n_rounds)
    start_time = time.perf_counter()
    train_matrix = library.DMatrix(**train_arguments, **case.dmatrix_arguments)
    evals = [(library.DMatrix(**test_arguments), "test")]
    booster = library.train(
        params | case.update_params,
        train_matrix,
        n_rounds,
        evals=evals if case.has_eval_set else [],
        xgb_model=initial_model,
        **train_options,
    )
    seconds = time.perf_counter() - start_time

    # One more round with eta=0 evaluates the metric without changing the predictions.
    history: dict[str, Any] = {}
    library.train(
        params | {"eta": 0},
        train_matrix,
        1,
        evals=evals,
        evals_result=history,
        xgb_model=booster.save_raw() if case.update_params else booster,  # without its `updater`
        **train_options,
    )
    return seconds, history["test"][case.metric][-1]


def _compare_on_case(case: FeatureCase, options: Namespace) -> tuple[float, float, float]:
    """Return gpuboost's mean score, XGBoost's mean score and the median fit speedup."""
    import xgboost

    has_real_queries = case.is_ranking and options.ranking is not None
    n_splits = options.seeds
    if has_real_queries:
        n_splits *= _RANKING_SPLITS_PER_SEED
    n_rounds = min(options.rounds, case.max_round_count or options.rounds)
    if case.label_type == "right_censored":
        n_rounds = min(n_rounds, _MAX_COX_ROUND_COUNT)

    gpuboost_scores = []
    xgboost_scores = []
    speedups = []
    for seed in range(n_splits):
        if has_real_queries:
            split = _load_ranking_split(case, options.ranking, seed)
        else:
            split = _generate_split(case, options.rows, seed)
        if seed == 0:  # a warm-up fit excludes JIT compilation from the times
            _measure_fit(gpuboost, case, split, n_rounds=1, seed=seed)
        gpuboost_seconds, gpuboost_score = _measure_fit(gpuboost, case, split, n_rounds, seed)
        xgboost_seconds, xgboost_score = _measure_fit(xgboost, case, split, n_rounds, seed)
        gpuboost_scores.append(gpuboost_score)
        xgboost_scores.append(xgboost_score)
        speedups.append(xgboost_seconds / gpuboost_seconds)
    return mean(gpuboost_scores), mean(xgboost_scores), median(speedups)


def run_benchmark(options: Namespace) -> None:
    warnings.filterwarnings("ignore", module="xgboost")
    print(describe_machine(), end="\n\n")
    print_header("case", "metric", "gpuboost", "XGBoost", "worse by", "fit speedup")
    for name, case in CASES.items():
        if options.only not in name:
            continue
        gpuboost_score, xgboost_score, speedup = _compare_on_case(case, options)
        relative_degradation = gpuboost_score / xgboost_score - 1
        if case.metric.startswith(_MAXIMIZED_METRIC_PREFIXES):
            relative_degradation = -relative_degradation
        print_row(
            name,
            case.metric,
            f"{gpuboost_score:.4f}",
            f"{xgboost_score:.4f}",
            f"{relative_degradation:+.1%}",
            f"{speedup:.1f}x",
        )
