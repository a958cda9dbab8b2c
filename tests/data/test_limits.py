"""Tables of extreme size or scale give correct results or descriptive errors."""

import numpy as np
import pytest
import scipy.sparse

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import compute_r2_score, make_linear_data


@pytest.mark.parametrize(
    ("make_table", "message"),
    [
        (lambda: np.broadcast_to(np.float32(0), (2**31, 100)), "2147483648 rows; the limit"),
        (lambda: np.broadcast_to(np.float32(0), (10**5, 2**25)), "33554432 columns; the limit"),
        (lambda: scipy.sparse.coo_array((2**40, 3)), "rows; the limit"),
        (lambda: scipy.sparse.coo_array((3, 2**40)), "columns; the limit"),
    ],
)
def test_oversized_table_raises_before_copy(make_table, message):
    with pytest.raises(ValueError, match=message):
        DMatrix(make_table())
    with pytest.raises(ValueError, match=message):
        GPUBoostRegressor().fit(make_table(), [1, 2, 3])


def test_prediction_accepts_any_number_of_categories():
    identifiers = np.arange(70_000).astype(str)
    model = GPUBoostRegressor(n_estimators=1, learning_rate=1, reg_lambda=0, device="numpy")
    predictions = model.fit({"id": ["7", None]}, [5, 1]).predict({"id": identifiers})
    assert np.flatnonzero(predictions > 3).tolist() == [7]


def test_zero_rows_one_row_and_one_class(on_device):
    regressor = GPUBoostRegressor(n_estimators=3, **on_device)
    with pytest.raises(ValueError, match="0 sample"):
        regressor.fit(np.empty((0, 2)), [])
    assert regressor.fit([[1, 2]], [7.5]).predict([[0, 0], [9, np.nan]]).tolist() == [7.5, 7.5]
    assert regressor.predict(np.empty((0, 2))).shape == (0,)
    with pytest.raises(ValueError, match=r"only one class \(yes\)"):
        GPUBoostClassifier(**on_device).fit([[1], [2]], ["yes", "yes"])


def test_accuracy_is_invariant_to_feature_scale_and_label_offset(on_device):
    X, y = make_linear_data()
    X = np.c_[X, np.ones(len(y)), np.full(len(y), np.nan)]  # a constant and an empty column
    model = GPUBoostRegressor(n_estimators=15, max_depth=4, **on_device)
    expected_score = compute_r2_score(y, model.fit(X, y).predict(X))
    for feature_scale, label_offset in [(1e-50, 0), (1e300, 0), (1, 1e9)]:
        X_scaled = X * feature_scale
        predictions = model.fit(X_scaled, y + label_offset).predict(X_scaled) - label_offset
        assert compute_r2_score(y, predictions) == pytest.approx(expected_score, abs=1e-4)
        assert model.feature_importances_[3:].tolist() == [0, 0]
