"""Input validation and fitted attributes that the estimators have in common."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from tests.datasets import make_linear_data

X, Y = make_linear_data()


def replace_row_17(values, replacement):
    result = list(values)
    result[17] = replacement
    return result


@pytest.mark.parametrize(
    ("estimator_class", "fit_arguments", "message"),
    [
        (GPUBoostRegressor, (X, replace_row_17(Y, np.nan)), "^y.*row 17"),
        (GPUBoostRegressor, (X, replace_row_17(Y, None)), "^y.*row 17"),
        (GPUBoostRegressor, (X, replace_row_17(Y, 1e200)), "^y.*row 17"),
        (GPUBoostRegressor, (X, Y * 1e-200), "^y is below"),
        (GPUBoostRegressor, (X, ["a"] * 300), "^y must hold numbers"),
        (GPUBoostRegressor, (X, Y[1:]), "^y has shape"),
        (GPUBoostRegressor, (X, None), "y is None"),
        (GPUBoostClassifier, (X, replace_row_17(["a", "b"] * 150, np.nan)), "^y.*row 17"),
        (GPUBoostClassifier, (X, replace_row_17([0, 1] * 150, np.nan)), "^y.*row 17"),
        (GPUBoostClassifier, (X, replace_row_17(["a", "b"] * 150, 3)), "^y.*one type"),
        (GPUBoostClassifier, (X, np.ones(300)), "^y has only one class"),
        (GPUBoostClassifier, (X, Y), "y looks continuous"),
        (GPUBoostRegressor, (X, Y, replace_row_17(np.ones(300), np.nan)), "^sample_weight.*row 17"),
        (GPUBoostRegressor, (X, Y, replace_row_17(np.ones(300), np.inf)), "^sample_weight.*row 17"),
        (GPUBoostRegressor, (X, Y, replace_row_17(np.ones(300), -1)), "^sample_weight.*row 17"),
        (GPUBoostRegressor, (X, Y, np.zeros(300)), "^sample_weight.*zero"),
        (GPUBoostRegressor, (X, Y, np.ones(299)), "^sample_weight has shape"),
        (GPUBoostRegressor, (X[:, 0], Y), "^X must be a 2-D"),
        (GPUBoostRegressor, (X[:0], Y[:0]), "^X has 0 sample"),
        (GPUBoostRegressor, (X[:, :0], Y), "^X has 0 feature"),
        (GPUBoostRegressor, ([[1, 2], [3]], [1, 2]), "^X must have the same number"),
    ],
)
def test_invalid_data_raises_and_preserves_previous_model(estimator_class, fit_arguments, message):
    model = estimator_class(n_estimators=2).fit(X, Y > 0)
    expected = model.predict(X)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*fit_arguments)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_eval_set_error_names_index():
    eval_set = [(X[:1], ["no"]), (X[:1], ["maybe"])]
    with pytest.raises(ValueError, match=r"eval_set\[1\].*class maybe"):
        GPUBoostClassifier().fit(X[:2], ["no", "yes"], eval_set=eval_set)


def test_eval_set_must_be_list_of_pairs():
    with pytest.raises(TypeError, match="list of"):
        GPUBoostRegressor().fit(X, Y, eval_set=(X, Y))


def test_unfitted_estimator_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        GPUBoostClassifier().predict(X)
    assert not hasattr(GPUBoostClassifier(), "classes_")


def test_feature_importances_are_normalized_and_ordered_by_effect():
    importances = GPUBoostRegressor(n_estimators=20).fit(X, Y).feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert importances[0] > importances[1] > 10 * importances[2]


def test_get_xgb_params_reproduces_model_in_train():
    model = GPUBoostClassifier(n_estimators=2, use_label_encoder=False, eval_metric={"auc"})
    model.fit(X, Y > 1)
    booster = train(model.get_xgb_params(), DMatrix(X, Y > 1), model.get_num_boosting_rounds())
    assert booster.get_dump() == model.get_booster().get_dump()
