"""Objectives and metrics that the user passes as functions."""

import numpy as np
import pytest

from gpuboost import Booster, DMatrix, GPUBoostRegressor, train
from tests.datasets import get_saved_model_bytes, make_linear_data
from tests.emulator import fake_cupy

X, Y = make_linear_data(600, noise=2.0)


def compute_squared_error_gradients(y, margins):
    return margins - y, margins * 0 + 1  # the hessian has the array type of `margins`


@pytest.mark.parametrize("y", [Y, np.c_[Y, X[:, 2]]], ids=["one target", "two targets"])
@pytest.mark.parametrize("weights", [None, np.arange(600.0) % 3], ids=["unweighted", "weighted"])
def test_custom_objective_matches_built_in_objective(on_device, y, weights):
    params = {"n_estimators": 3, "max_depth": 3, "base_score": 0.5, **on_device}
    built_in = GPUBoostRegressor(**params)
    custom = GPUBoostRegressor(objective=compute_squared_error_gradients, **params)
    expected = built_in.fit(X, y, weights).get_booster().get_dump(with_stats=True)
    assert custom.fit(X, y, weights).get_booster().get_dump(with_stats=True) == expected
    with pytest.raises(ValueError, match="custom objective"):
        built_in.fit(X, y, xgb_model=custom)


def compute_two_output_gradients(margins, data):
    return margins - data.get_label().reshape(len(margins), -1)[:, :1] * [1, 2], margins * 0 + 1


def test_num_target_fits_several_outputs_to_one_label_column(on_device):
    params = {"num_target": 2, "max_depth": 2, **on_device}
    data = DMatrix(X, Y)
    expected = train(params, DMatrix(X, np.c_[Y, Y]), 2, obj=compute_two_output_gradients)
    initial = train(params, data, 1, obj=compute_two_output_gradients)
    continued = train(params, data, 1, obj=compute_two_output_gradients, xgb_model=initial)
    updated = Booster(params, [data])
    for iteration in range(2):
        updated.update(data, iteration, compute_two_output_gradients)
    assert continued.save_raw() == expected.save_raw()
    np.testing.assert_array_equal(updated.predict(X), expected.predict(X))


def test_several_outputs_for_one_label_column_need_custom_metric_and_maximize():
    def compute_error(margins, data):
        return "error", np.abs(margins[:, 1] - 2 * data.get_label()).mean()

    data = DMatrix(X, Y)
    params = {"num_target": 2, "max_depth": 2, "device": "numpy"}
    options = {"obj": compute_two_output_gradients, "custom_metric": compute_error}
    options |= {"evals": [(data, "train")], "early_stopping_rounds": 1}
    with pytest.raises(ValueError, match="cannot score 2 outputs against one label column"):
        train(params, data, 2, **options)
    params["disable_default_eval_metric"] = True
    with pytest.raises(ValueError, match="Set maximize"):
        train(params, data, 2, **options)
    booster = train(params, data, 2, maximize=False, **options)
    assert booster.best_score == pytest.approx(compute_error(booster.predict(X), data)[1])


def test_custom_functions_receive_all_rows_in_input_order(on_device):
    # Training sorts the rows by query and drops query 0, whose weight is zero.
    qid = np.arange(600) % 7
    data = DMatrix(X, Y, qid=qid, weight=[0] + [1] * 6)

    def compute_rmse(predictions, data):
        return "error", np.sqrt(np.average((predictions - Y) ** 2, weights=qid > 0))

    history = {}
    train(
        {"max_depth": 3, **on_device},
        data,
        5,
        [(data, "all")],
        evals_result=history,
        obj=lambda margins, data: compute_squared_error_gradients(Y, margins),
        custom_metric=compute_rmse,
    )
    assert history["all"]["error"] == pytest.approx(history["all"]["rmse"])
    assert history["all"]["rmse"][-1] < 0.8 * Y.std()


def test_custom_objective_receives_cupy_arrays_for_cupy_labels(cuda_backend):
    cupy = cuda_backend._cupy
    argument_types = set()

    def record_argument_types(y, margins):
        argument_types.update([type(y), type(margins)])
        return compute_squared_error_gradients(y, margins)

    model = GPUBoostRegressor(
        objective=record_argument_types, n_estimators=4, max_depth=1, device="cuda"
    )
    device_labels = cupy.array(Y)
    fake_cupy.call_counts.clear()
    expected = get_saved_model_bytes(model.fit(X, device_labels))
    assert argument_types == {cupy.ndarray}
    assert fake_cupy.call_counts["download bytes"] < 2 * Y.nbytes  # the labels once, and the trees

    argument_types.clear()
    assert get_saved_model_bytes(model.fit(X, Y)) == expected
    assert argument_types == {np.ndarray}


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda y, margins: (margins * np.nan, margins), "custom objective returned NaN"),
        (lambda y, margins: (margins, margins * np.nan), "custom objective returned NaN"),
        (lambda y, margins: (margins[1:], margins), "grad has shape"),
        (lambda y, margins: margins, r"\(grad, hess\)"),
    ],
)
def test_invalid_custom_objective_result_raises(on_device, objective, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GPUBoostRegressor(objective=objective, **on_device).fit(X, Y)


def test_train_passes_margins_and_dmatrix_to_custom_functions():
    def compute_logistic_gradients(margins, data):
        probabilities = 1 / (1 + np.exp(-margins))
        return probabilities - data.get_label(), probabilities * (1 - probabilities)

    def compute_accuracy(margins, data):
        return "accuracy", np.mean((margins > 0) == data.get_label())

    training_set = DMatrix(X[:400], Y[:400] > 0)
    validation_set = DMatrix(X[400:], Y[400:] > 0)
    params = {"objective": "binary:logistic", "base_score": 0.5, "max_depth": 1}
    history = {}
    booster = train(
        params,
        training_set,
        50,
        [(validation_set, "valid")],
        early_stopping_rounds=5,
        obj=compute_logistic_gradients,
        custom_metric=compute_accuracy,
        evals_result=history,
    )
    assert list(history["valid"]) == ["logloss", "accuracy"]
    assert booster.best_score == max(history["valid"]["accuracy"])
    expected = train(params, training_set, booster.best_iteration + 1).predict(validation_set)
    np.testing.assert_allclose(booster.predict(validation_set), expected, atol=1e-5)


def test_duplicate_custom_metric_names_raise():
    metrics = [lambda y, predictions: 0, lambda y, predictions: 1]
    with pytest.raises(ValueError, match="two are called '<lambda>'"):
        GPUBoostRegressor(n_estimators=1, eval_metric=metrics).fit(X, Y, eval_set=[(X, Y)])
