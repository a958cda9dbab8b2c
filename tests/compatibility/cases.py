"""Training cases whose results are recorded for a release. They use only the public API.

Data comes from ``RandomState``, whose stream is frozen, and from correctly rounded arithmetic, so
it is identical on every platform.
"""

import hashlib
import json

import numpy as np
import pandas as pd
import scipy.sparse

import gpuboost
from gpuboost.callback import (
    EarlyStopping,
    EvaluationMonitor,
    LearningRateScheduler,
    TrainingCheckPoint,
)

ROW_COUNT = 600
QUERY_IDS = np.arange(ROW_COUNT) // 20


def make_features():
    random = np.random.RandomState(0)
    X = random.randint(-2000, 2000, (ROW_COUNT, 6)) / 1000
    signal = X[:, 0] + X[:, 1] * X[:, 2] + random.randint(-500, 500, ROW_COUNT) / 1000
    X[random.randint(0, 10, X.shape) == 0] = np.nan
    return X, signal


X, SIGNAL = make_features()
BINARY = (SIGNAL > 0).astype(int)
GRADES = np.digitize(SIGNAL, [-1, 0, 1])
POSITIVE = np.abs(SIGNAL) + 0.125
WEIGHTS = 0.25 + np.arange(ROW_COUNT) % 7 / 4
FRAME = pd.DataFrame(
    {
        "float32": X[:, 0].astype(np.float32),
        "float64": X[:, 1],
        "integer": 20240101 + np.arange(ROW_COUNT) % 28,
        "text": [f"store {index % 5 + 5 * grade}" for index, grade in enumerate(GRADES)],
        "ordered": pd.Categorical.from_codes(GRADES % 3, ["low", "medium", "high"], ordered=True),
    }
)
SPARSE = scipy.sparse.csr_matrix(np.where(X > 0.5, X, 0))
REGRESSION = {"data": X, "label": SIGNAL}
RANKING = {"data": X, "label": GRADES, "qid": QUERY_IDS}
INTERVALS = {
    "data": X,
    "label_lower_bound": POSITIVE,
    "label_upper_bound": np.where(BINARY, np.inf, 2 * POSITIVE),
}

# name: (DMatrix arguments, training parameters)
TRAINING_CASES = {
    "defaults": (REGRESSION, {}),
    "weights": ({**REGRESSION, "weight": WEIGHTS}, {"eval_metric": ["mae", "mape", "mphe"]}),
    "base_margin": ({**REGRESSION, "base_margin": WEIGHTS}, {"base_score": 0.25}),
    "multi_output": ({"data": X, "label": np.c_[SIGNAL, POSITIVE]}, {}),
    "regularization": (
        REGRESSION,
        {"alpha": 2, "lambda": 5, "gamma": 1, "min_child_weight": 9, "max_delta_step": 0.75},
    ),
    "sampling": (
        REGRESSION,
        {
            "subsample": 0.7,
            "colsample_bytree": 0.9,
            "colsample_bylevel": 0.8,
            "colsample_bynode": 0.7,
            "seed": 3,
        },
    ),
    "random_forest": (REGRESSION, {"num_parallel_tree": 3, "subsample": 0.5}),
    "constraints": (
        REGRESSION,
        {"monotone_constraints": (1, 0, -1, 0, 0, 0), "interaction_constraints": [[0], [1, 2]]},
    ),
    "lossguide": (REGRESSION, {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 25}),
    "leaf_limit": (REGRESSION, {"max_leaves": 11}),
    "unlimited_depth": (REGRESSION, {"max_depth": 0}),
    "few_bins": (REGRESSION, {"max_bin": 8}),
    "many_bins": (REGRESSION, {"max_bin": 500}),
    "one_hot": ({"data": FRAME, "label": SIGNAL}, {}),
    "category_partition": ({"data": FRAME, "label": SIGNAL}, {"max_cat_to_onehot": 4}),
    "sparse": ({"data": SPARSE, "label": SIGNAL}, {}),
    "sparse_missing": ({"data": SPARSE, "label": SIGNAL, "missing": 0}, {}),
    "absolute_error": (REGRESSION, {"objective": "reg:absoluteerror"}),
    "huber": (REGRESSION, {"objective": "reg:pseudohubererror", "huber_slope": 0.5}),
    "quantiles": (REGRESSION, {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}),
    "squared_log": ({"data": X, "label": POSITIVE}, {"objective": "reg:squaredlogerror"}),
    "squared_log1p": ({"data": X, "label": POSITIVE}, {"objective": "reg:squaredlog1perror"}),
    "poisson": ({"data": X, "label": GRADES}, {"objective": "count:poisson"}),
    "gamma": ({"data": X, "label": POSITIVE}, {"objective": "reg:gamma", "base_score": 2}),
    "tweedie": (
        {"data": X, "label": GRADES},
        {"objective": "reg:tweedie", "tweedie_variance_power": 1.25},
    ),
    "logistic_regression": ({"data": X, "label": GRADES / 4}, {"objective": "reg:logistic"}),
    "logistic": (
        {"data": X, "label": BINARY, "weight": WEIGHTS},
        {
            "objective": "binary:logistic",
            "scale_pos_weight": 3,
            "eval_metric": ["auc", "aucpr", "error@0.6", "logloss"],
        },
    ),
    "hinge": ({"data": X, "label": BINARY}, {"objective": "binary:hinge"}),
    "softprob": (
        {"data": X, "label": GRADES},
        {"objective": "multi:softprob", "eval_metric": ["mlogloss", "merror", "auc"]},
    ),
    "softmax": ({"data": X, "label": GRADES}, {"num_class": 4, "colsample_bytree": 0.5}),
    "cox": (
        {"data": X, "label": np.where(GRADES, 1, -1) * POSITIVE},
        {"objective": "survival:cox"},
    ),
    **{
        f"aft_{distribution}": (
            INTERVALS,
            {
                "objective": "survival:aft",
                "aft_loss_distribution": distribution,
                "aft_loss_distribution_scale": 1.5,
            },
        )
        for distribution in ("normal", "logistic", "extreme")
    },
    "ndcg": (RANKING, {"objective": "rank:ndcg", "ndcg_exp_gain": False}),
    "pairwise": (
        RANKING,
        {
            "objective": "rank:pairwise",
            "lambdarank_pair_method": "mean",
            "lambdarank_num_pair_per_sample": 3,
            "lambdarank_normalization": False,
        },
    ),
    "map": (
        {**RANKING, "label": BINARY},
        {"objective": "rank:map", "eval_metric": ["map@5", "pre@3", "auc"]},
    ),
}


def compute_digest(*payloads):
    return hashlib.sha256(b"".join(payloads)).hexdigest()[:24]


def compute_case_digests(name, device_params):
    """Digests of a case's model file, evaluation history, predictions and SHAP values."""
    arguments, params = TRAINING_CASES[name]
    dtrain = gpuboost.DMatrix(**arguments)
    history = {}
    params = {"max_depth": 4, **params, **device_params}
    booster = gpuboost.train(params, dtrain, 3, [(dtrain, "train")], evals_result=history)
    return {
        "model": compute_digest(booster.save_raw()),
        "history": compute_digest(json.dumps(history).encode()),
        "predictions": compute_digest(booster.predict(dtrain).tobytes()),
        "shap": compute_digest(booster.predict(dtrain, pred_contribs=True).tobytes()),
    }


def compute_search_digest(device_params):
    """Digest of the model that a fit with no ``n_estimators`` selects."""
    model = gpuboost.GPUBoostClassifier(**device_params).fit(FRAME[:200], BINARY[:200])
    return compute_digest(model.get_booster().save_raw())


def fit_pickled_models():
    """The objects that are pickled, by file name. Each predicts ``FRAME``."""
    params = {"n_estimators": 6, "max_depth": 3, "device": "numpy"}
    callbacks = [
        EarlyStopping(2),
        LearningRateScheduler([0.5, 0.4, 0.3, 0.2, 0.1, 0.1]),
        EvaluationMonitor(period=3),
        TrainingCheckPoint("checkpoints", interval=1000),
    ]
    labels = np.array(["poor", "fair", "good", "excellent"])[GRADES]
    classifier = gpuboost.GPUBoostClassifier(**params, callbacks=callbacks, eval_metric="merror")
    regressor = gpuboost.GPUBoostRegressor(
        **params, objective="reg:pseudohubererror", huber_slope=2
    )
    ranker = gpuboost.GPUBoostRanker(**params, lambdarank_num_pair_per_sample=4)
    booster_params = {"objective": "binary:logistic", "max_depth": 3, "device": "numpy"}
    return {
        "classifier": classifier.fit(FRAME, labels, eval_set=[(FRAME[:100], labels[:100])]),
        "regressor": regressor.fit(FRAME, SIGNAL, sample_weight=WEIGHTS),
        "ranker": ranker.fit(FRAME, GRADES, qid=QUERY_IDS),
        "booster": gpuboost.train(booster_params, gpuboost.DMatrix(FRAME, BINARY), 6),
    }


def describe_model(model):
    """What a user can read from a fitted estimator or a ``Booster``, as JSON values."""
    booster = model if isinstance(model, gpuboost.Booster) else model.get_booster()
    description = {
        "model": compute_digest(booster.save_raw()),
        "predictions": model.predict(FRAME[:8]).tolist(),
        "margins": model.predict(FRAME[:8], output_margin=True).tolist(),
    }
    if model is not booster:
        params = model.get_params(deep=False).items()
        description["params"] = {
            name: repr(value) for name, value in params if value is not None and name != "callbacks"
        }
        description["history"] = getattr(model, "evals_result_", None)
        description["device"] = model.device_
    return description
