"""A headless Matplotlib backend, and the dataset and fitted models that the plot tests share."""

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor

_LONG_COLUMN_NAME = "a feature name that is too long for one line and must be wrapped"


@pytest.fixture(autouse=True)
def plt():
    """``matplotlib.pyplot`` on the Agg backend. All figures are closed after each test."""
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.fixture(scope="package")
def dataset():
    """``(X, y)``: 600 rows of numeric, categorical, ordinal and date columns, and a real target."""
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    n_rows = 600
    income = np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows).round(2))
    job = rng.choice(["cook", "pilot", "nurse"], n_rows)
    grade_codes = rng.integers(0, 3, n_rows)
    X = pd.DataFrame(
        {
            "income": income,
            "job": job,
            "grade": pd.Categorical.from_codes(grade_codes, list("CBA"), ordered=True),
            _LONG_COLUMN_NAME: rng.random(n_rows),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, n_rows), "D"),
        }
    )
    job_effect = X["job"].map({"cook": -1, "nurse": 0, "pilot": 2})
    signal = X["income"].fillna(1) + job_effect + grade_codes + X[_LONG_COLUMN_NAME]
    return X, signal + rng.normal(size=n_rows)


@pytest.fixture(scope="package")
def X(dataset):
    return dataset[0]


@pytest.fixture(scope="package")
def binary_classifier(dataset):
    """Fitted with early stopping, two metrics and two evaluation sets."""
    X, target = dataset
    y = np.where(target > 2, "yes", "no")
    model = GPUBoostClassifier(early_stopping_rounds=3, eval_metric=["auc", "logloss"])
    return model.fit(X[:400], y[:400], eval_set=[(X[:400], y[:400]), (X[400:], y[400:])])


@pytest.fixture(scope="package")
def multiclass_classifier(dataset):
    """Three classes and three rounds, so nine trees."""
    X, target = dataset
    y = np.array(["low", "mid", "top"])[np.digitize(target, [1, 3])]
    return GPUBoostClassifier(n_estimators=3, max_depth=2).fit(X, y)


@pytest.fixture(scope="package")
def large_tree_regressor(dataset):
    """One tree with 255 leaves, fitted without an evaluation set."""
    X, y = dataset
    model = GPUBoostRegressor(
        n_estimators=1, max_depth=0, max_leaves=255, grow_policy="lossguide", reg_lambda=0
    )
    return model.fit(X, y)
