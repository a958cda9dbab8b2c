"""The data of the LightGBM and CatBoost files in ``peers/``.

``python -m tests.serialization.peer_fixtures`` writes the files again, and needs both libraries.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

PEER_DIRECTORY = Path(__file__).parent / "peers"
N_SHAP_ROWS = 3
_LIGHTGBM_PARAMS = {"num_leaves": 5, "min_data_in_leaf": 3, "min_data_per_group": 3, "verbose": -1}
_CATBOOST_PARAMS = {"iterations": 2, "depth": 3, "verbose": 0, "allow_writing_files": False}


def make_peer_array():
    """Return ``(X, y)``. Column 1 has missing values, and column 2 category codes."""
    index = np.arange(120)
    X = np.c_[(index * 7 % 11 - 5) * 2 / 10, index * 5 % 13 - 6, index % 4 * 20]
    X[::9, 1] = np.nan
    return X, 2 * np.abs(X[:, 0]) + np.nan_to_num(X[:, 1] / 4, nan=3) + 2 * (X[:, 2] % 40 == 0)


def make_peer_frame():
    X, y = make_peer_array()
    grades = ["poor", "fair", "good"]
    columns = {
        "constant": pd.Categorical(["a"] * len(X)),
        "is new": (X[:, 0] > 0).astype(int),
        "grade": pd.Categorical.from_codes(np.digitize(X[:, 1], [-2, 2]), grades, ordered=True),
        "home town": pd.Categorical.from_codes(X[:, 2].astype(int) // 20, ["Ys", "Köln", "B", "A"]),
    }
    return pd.DataFrame(columns), y


def make_probe_rows(thresholds):
    """Return rows with each ``[column, value]`` of ``thresholds``, its neighbors, 0 and NaN."""
    X, _ = make_peer_array()
    values = [*thresholds, *([column, value] for column in range(3) for value in (0, np.nan))]
    values += [[1, np.inf], [2, -1], [2, 7]]
    values += [[column, value * (1 + 2e-7)] for column, value in thresholds]
    rows = X[np.arange(len(values)) * 7 % len(X)]
    for row, (column, value) in zip(rows, values, strict=True):
        row[column] = value
    return rows


def _write_lightgbm_files():
    import lightgbm

    X, y = make_peer_array()
    classes = np.digitize(y, [1.5, 3])
    forest_params = {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7}
    cases = {
        "codes": (X, y, {"objective": "tweedie"}),
        "zero": (X, y, {"zero_as_missing": True, "boosting": "dart", "reg_sqrt": True}),
        "forest": (X, classes, {"objective": "multiclass", "num_class": 3, **forest_params}),
        "pandas": (make_peer_frame()[0], y > 2, {"objective": "binary"}),
    }
    for name, (data, labels, params) in cases.items():
        labels = np.abs(labels) if name == "codes" else labels
        categorical = [2] if data is X else "auto"
        dataset = lightgbm.Dataset(data, labels, categorical_feature=categorical)
        booster = lightgbm.train({**_LIGHTGBM_PARAMS, "n_jobs": 1, **params}, dataset, 2)
        booster.save_model(PEER_DIRECTORY / f"{name}.txt")
        splits = booster.trees_to_dataframe().query("decision_type == '<='")
        columns = map(booster.feature_name().index, splits["split_feature"])
        thresholds = sorted(set(zip(columns, splits["threshold"], strict=True)))
        rows = make_probe_rows(thresholds) if data is X else data[:24]
        shap_values = booster.predict(data[:N_SHAP_ROWS], pred_contrib=True, n_jobs=1)
        if name == "forest":  # LightGBM does not average them
            shap_values /= 2
        yield f"{name}.txt", thresholds, booster.predict(rows, n_jobs=1), shap_values


def _write_catboost_files():
    import catboost

    X, y = make_peer_array()
    labels = np.array(["b", "c", "a"])[np.digitize(y, [1.5, 3])]
    ova_params = {"loss_function": "MultiClassOneVsAll", "class_names": ["c", "a", "b"]}
    cases = {
        "oblivious": (catboost.CatBoostRegressor, y, {"nan_mode": "Max"}),
        "nested": (catboost.CatBoostClassifier, labels, {"grow_policy": "Lossguide", **ova_params}),
    }
    for name, (estimator_class, labels, params) in cases.items():
        model = estimator_class(**_CATBOOST_PARAMS, thread_count=1, **params).fit(X, labels)
        pool = catboost.Pool(X[:N_SHAP_ROWS], labels[:N_SHAP_ROWS])
        shap_values = model.get_feature_importance(pool, type="ShapValues", thread_count=1)
        path = PEER_DIRECTORY / f"{name}.json"
        model.save_model(str(path), format="json")
        document = json.loads(path.read_text())
        model_info = document["model_info"]
        document["model_info"] = {
            "class_params": model_info.get("class_params", {}),
            "params": {"loss_function": model_info["params"]["loss_function"]},
        }
        path.write_text(json.dumps(document))
        borders = model.get_borders().items()
        thresholds = [[column, border] for column, values in borders for border in values]
        predict = getattr(model, "predict_proba", model.predict)
        yield path.name, thresholds, predict(make_probe_rows(thresholds)), shap_values


if __name__ == "__main__":
    PEER_DIRECTORY.mkdir(exist_ok=True)
    expected = {
        name: {"thresholds": thresholds, "values": values.tolist(), "shap": shap_values.tolist()}
        for name, thresholds, values, shap_values in (
            *_write_lightgbm_files(),
            *_write_catboost_files(),
        )
    }
    (PEER_DIRECTORY / "expected").write_text(json.dumps(expected))
