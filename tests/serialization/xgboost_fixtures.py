"""The input data of the XGBoost model files in saved/, and the script that generates them.

To add the models and predictions of the installed XGBoost release, run
``python -m tests.serialization.xgboost_fixtures``.
"""

import json
from pathlib import Path

import numpy as np

FIXTURE_DIRECTORY = Path(__file__).with_name("saved")
JOB_CATEGORIES = ["cook", "pilot", "éleveur"]


def make_fixture_array():
    """Return 40 rows of a numeric column and a column of category codes, both with NaN."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=40).round(1), rng.integers(3, size=40)]
    X[::7, 0] = np.nan
    X[3::9, 1] = np.nan
    return X


def make_fixture_frame():
    """Return the rows of ``make_fixture_array`` as a DataFrame with named categories."""
    import pandas as pd

    X = make_fixture_array()
    codes = np.nan_to_num(X[:, 1], nan=-1).astype(int)
    return pd.DataFrame({"x": X[:, 0], "job": pd.Categorical.from_codes(codes, JOB_CATEGORIES)})


def make_fixture_target():
    return np.nansum(make_fixture_array(), axis=1) ** 2


def main():
    import xgboost

    y = make_fixture_target()
    cases = {
        "classes.ubj": ({"objective": "multi:softprob", "num_class": 2}, y > 1),
        "dropout.json": ({"objective": "reg:gamma", "booster": "dart", "rate_drop": 0.9}, y + 1),
        "vectors.json": ({"multi_strategy": "multi_output_tree"}, np.c_[y, -2 * y]),
    }
    if xgboost.__version__ >= "3.5":
        cases["named.json"] = ({"objective": "reg:squaredlog1perror"}, y)
    predictions = {}
    for name, (params, labels) in cases.items():
        feature_types = None if name in ("vectors.json", "named.json") else ["q", "c"]
        X = make_fixture_frame() if name == "named.json" else make_fixture_array()
        dmatrix = xgboost.DMatrix(X, labels, feature_types=feature_types, enable_categorical=True)
        n_rounds = 1 if name == "classes.ubj" else 2
        booster = xgboost.train({"max_depth": 2, **params}, dmatrix, n_rounds)
        booster.save_model(FIXTURE_DIRECTORY / f"{xgboost.__version__}-{name}")
        predictions[name] = booster.predict(dmatrix).astype(float).round(7).tolist()
    predictions_path = FIXTURE_DIRECTORY / f"{xgboost.__version__}.expected"
    predictions_path.write_text(json.dumps(predictions) + "\n")


if __name__ == "__main__":
    main()
