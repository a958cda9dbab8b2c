"""Synthetic datasets and model comparisons that several test modules use."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.base import clone

from gpuboost import GPUBoostClassifier, GPUBoostRegressor

# Sizes around the boundaries of warps, blocks and tiles.
_ROW_COUNTS = [2, 3, 31, 32, 33, 127, 129, 255, 256, 257, 511, 513, 1025, 2047, 2049, 4097, 5000]
_COLUMN_COUNTS = [1, 2, 3, 8, 15, 16, 17, 31, 32, 33, 64, 65, 70]

_BASIC_PARAM_CHOICES = {
    "max_depth": [1, 3, 5, 6],
    "max_bin": [4, 64, 256, 256, 600],
    "reg_lambda": [0.0, 1.0],
    "reg_alpha": [0.0, 0.0, 0.3],
    "gamma": [0.0, 0.0, 0.5],
    "min_child_weight": [0.0, 0.0, 1.0],
    "max_cat_to_onehot": [1, 4, 1000],
    "max_cat_threshold": [3, 64],
}

_reference_models = {}


def make_linear_data(n_rows=300, n_columns=3, noise=0.1, seed=0):
    """Standard normal float32 ``X``, and ``y = 2 * X[:, 0] - X[:, 1]`` plus normal noise."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns)).astype(np.float32)
    return X, 2.0 * X[:, 0] - X[:, 1] + noise * rng.normal(size=n_rows)


def compute_r2_score(y, predictions):
    return 1 - np.mean((y - predictions) ** 2) / np.var(y)


def get_saved_model_bytes(model):
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save_model(path)
        return path.read_bytes()


def predict_outputs(model, X):
    """Class probabilities for a classifier, and otherwise the result of ``predict``."""
    return getattr(model, "predict_proba", model.predict)(X)


def assert_same_as_numpy(estimator, device_params, X, y, cache_key=None, **fit_kwargs):
    """Fit with ``device_params``, compare with ``device="numpy"``, and return the fitted model.

    The saved bytes and the evaluation history must be equal, and so must the predictions on
    training rows and on rows with each column permuted. Calls with the same ``cache_key`` reuse
    the NumPy model, which is the slowest to fit.
    """
    if cache_key is None or cache_key not in _reference_models:
        reference = clone(estimator).set_params(device="numpy")
        _reference_models[cache_key] = reference.fit(X, y, **fit_kwargs)
    expected = _reference_models[cache_key]
    actual = clone(estimator).set_params(**device_params).fit(X, y, **fit_kwargs)
    assert get_saved_model_bytes(actual) == get_saved_model_bytes(expected)
    assert actual.evals_result() == expected.evals_result()
    X_test = np.concatenate([X[:600], np.random.default_rng(0).permuted(X[:600], axis=0)])
    np.testing.assert_array_equal(
        predict_outputs(actual, X_test), predict_outputs(expected, X_test)
    )
    return actual


def _choose_item(rng, items):
    """Like ``rng.choice``, without converting ``items`` to an array."""
    return items[rng.integers(len(items))]


def _make_numeric_column(rng, n_rows):
    values = rng.normal(size=n_rows)
    match rng.integers(6):
        case 0:  # constant, or few distinct values
            values = np.rint(values * rng.choice([0, 1, 10]))
        case 1:  # mostly zero
            values *= rng.random(n_rows) < 0.05
        case 2:  # with special values
            values[rng.random(n_rows) < 0.02] = rng.choice([1e7, np.inf, -np.inf, -0.0])
        case 3:  # subnormal in float32
            values *= 1e-41
    return values


def _make_features(rng, n_rows, n_columns, has_text):
    """Returns ``X`` and a noisy function (n_rows,) of its values and its missing entries."""
    dtype = object if has_text else rng.choice(["f4", "f8"])
    X = np.empty((n_rows, n_columns), dtype)
    signal = rng.normal(size=n_rows)
    for column_index in range(n_columns):
        if has_text and rng.random() < max(0.1, 2 / n_columns):
            codes = rng.integers(rng.choice([2, 5, 40, 400]), size=n_rows)
            X[:, column_index] = [f"level {code}" for code in codes]
            signal += np.sin(codes)
        else:
            values = _make_numeric_column(rng, n_rows)
            X[:, column_index] = values
            signal += rng.normal() * np.sign(values)
        is_missing = rng.random(n_rows) < rng.choice([0, 0, 0.1, 0.9])
        X[is_missing, column_index] = np.nan
        signal += is_missing * rng.normal()
    if not has_text:
        X = np.array(X, order=rng.choice(["C", "F"]))
    return X, signal


def _make_weights(rng, n_rows):
    """None, integers that include zeros, or values over many orders of magnitude."""
    integer_weights = rng.integers(4, size=n_rows)
    lognormal_weights = np.exp(4 * rng.normal(size=n_rows))
    weights = _choose_item(rng, [None, integer_weights, lognormal_weights])
    if weights is not None:
        weights[0] = 1  # so that the sum is positive
    return weights


def _make_advanced_param_choices(rng, X, seed):
    """Candidate values for sampling, constraints and leaf limits."""
    n_rows, n_columns = X.shape
    n_groups = rng.choice([3, 70])
    interaction_groups = [rng.choice(n_columns, 5).tolist() for _ in range(n_groups)]
    monotone_signs = {
        column_index: int(rng.integers(-1, 2))
        for column_index in range(n_columns)
        if not any(isinstance(value, str) for value in X[:, column_index])
    }
    leaf_limits = [1, 2, 5, 24, 24]
    if n_rows < 600:
        leaf_limits += [0, 0, 0]  # unlimited
    return {
        "max_depth": [0, 4, 7],
        "max_leaves": leaf_limits,
        "grow_policy": ["depthwise", "lossguide", "lossguide"],
        "max_delta_step": [0, 0, 0.4],
        "subsample": [1, 0.6],
        "num_parallel_tree": [1, 1, 2],
        "scale_pos_weight": [1, 3.5],
        "random_state": [seed],
        "monotone_constraints": [None, monotone_signs],
        "interaction_constraints": [None, None, interaction_groups],
        "colsample_bytree": [1, 1, 0.6],
        "colsample_bylevel": [1, 1, 0.6],
        "colsample_bynode": [1, 1, 0.6],
    }


def make_random_case(seed, has_advanced_params=False):
    """Returns ``(estimator, X, y, weights)``, with edge cases that ``seed`` selects.

    Odd seeds give an object array with text columns. Multiples of 3 give a regressor.
    """
    rng = np.random.default_rng(seed)
    n_rows = _ROW_COUNTS[seed % len(_ROW_COUNTS)]
    n_columns = _COLUMN_COUNTS[seed % len(_COLUMN_COUNTS)]
    X, signal = _make_features(rng, n_rows, n_columns, has_text=seed % 2 == 1)

    if seed % 3 == 0:
        estimator_class = GPUBoostRegressor
        is_outlier = rng.random(n_rows) < rng.choice([0, 0.002])
        y = np.where(is_outlier, signal + 1e7, signal)
    else:
        estimator_class = GPUBoostClassifier
        class_quantiles = _choose_item(rng, [[0.5], [0.995], [0.3, 0.6, 0.98]])
        y = np.digitize(signal, np.quantile(signal, class_quantiles))
    weights = _make_weights(rng, n_rows)

    param_choices = dict(_BASIC_PARAM_CHOICES)
    if has_advanced_params:
        param_choices |= _make_advanced_param_choices(rng, X, seed)
    params = {name: _choose_item(rng, values) for name, values in param_choices.items()}
    if estimator_class is GPUBoostRegressor or y.max() > 1:
        params.pop("scale_pos_weight", None)  # only binary objectives accept it
    return estimator_class(n_estimators=3, **params), X, y, weights
