"""XGBoost's tree methods and updaters all run the histogram method."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostRegressor, train

X = np.arange(1000.0).reshape(-1, 1)
Y = (X[:, 0] >= 501).astype(float)  # the step is inside one of 255 quantile bins
STUMP = {"max_depth": 1, "eta": 1, "lambda": 0, "device": "numpy"}


@pytest.mark.parametrize(
    "params", [{"tree_method": "exact"}, {"updater": "grow_colmaker,prune", "tree_method": "hist"}]
)
def test_exact_method_can_split_between_any_two_values(params):
    np.testing.assert_allclose(train(STUMP | params, DMatrix(X, Y), 1).predict(X), Y, atol=1e-4)
    assert np.abs(train(STUMP, DMatrix(X, Y), 1).predict(X) - Y).max() > 0.9


@pytest.mark.parametrize(
    "params",
    [
        {"tree_method": "approx"},
        {"updater": "grow_histmaker"},
        {"updater": "grow_gpu_hist", "tree_method": "exact"},
        {"tree_method": "exact", "max_bin": 256},
    ],
)
def test_method_with_default_bin_limit_gives_hist_model(params):
    expected = train(STUMP, DMatrix(X, Y), 2).save_raw()
    assert train(STUMP | params, DMatrix(X, Y), 2).save_raw() == expected


def test_estimator_accepts_exact_method():
    model = GPUBoostRegressor(n_estimators=1, tree_method="exact", **STUMP).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), Y, atol=1e-4)
