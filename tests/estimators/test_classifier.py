"""``GPUBoostClassifier``: label types, class weights and multi-label targets."""

import numpy as np
import pytest
from sklearn.base import clone

from gpuboost import GPUBoostClassifier
from tests.datasets import get_saved_model_bytes, make_linear_data

X, Y = make_linear_data()


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["poor", "fair", "güd"]),
        np.array(["no", "yes"], object),
        np.array([-1, 40, 7], np.int8),
        np.array([2**63 + 1, 2**63 + 2], np.uint64),
        np.array([True, False]),
        np.array([0.5, 1.5, 0.1], np.float32),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
    ],
    ids=lambda classes: classes.dtype.name,
)
def test_predict_returns_original_label_values(classes):
    thresholds = [-1, 1][: len(classes) - 1]
    y = classes[np.digitize(Y, thresholds)]
    fitted = GPUBoostClassifier(n_estimators=10).fit(X, y)
    loaded = GPUBoostClassifier().load_model(get_saved_model_bytes(fitted))
    for model in (fitted, loaded):
        assert model.classes_.tolist() == np.sort(classes).tolist()
        predictions = model.predict(X)
        assert np.mean(predictions == y) > 0.97
        probabilities = model.predict_proba(X)
        np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], predictions)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_negative_zero_label_is_normalized():
    model = GPUBoostClassifier(n_estimators=0).fit([[0], [1], [2]], [-0.0, 0.0, 1.0])
    assert not np.signbit(model.classes_).any()


def test_intercept_is_positive_class_fraction():
    model = GPUBoostClassifier(n_estimators=2).fit(X, Y > 1)
    assert model.intercept_ == pytest.approx([np.mean(Y > 1)])


def test_class_weight_is_equivalent_to_sample_weight():
    y = np.where(np.arange(300) < 75, "rare", "common")
    model = GPUBoostClassifier(n_estimators=3)
    expected = model.fit(X, y, np.where(y == "rare", 2, 2 / 3)).predict_proba(X)
    for class_weight in ("balanced", {"rare": 2, "common": 2 / 3}):
        model.set_params(class_weight=class_weight).fit(X, y)
        np.testing.assert_array_equal(model.predict_proba(X), expected)

        # The model file stores class_weight, and continued training inherits it.
        model_bytes = get_saved_model_bytes(model)
        assert GPUBoostClassifier().load_model(model_bytes).class_weight == class_weight
        initial = clone(model).set_params(n_estimators=1).fit(X, y)
        continued = GPUBoostClassifier(n_estimators=2).fit(X, y, xgb_model=initial)
        assert get_saved_model_bytes(continued) == model_bytes
    with pytest.raises(ValueError, match="class_weight names 'raer'"):
        model.set_params(class_weight={"raer": 2}).fit(X, y)


def test_multi_label_classification():
    labels = np.c_[Y > 0, X[:, 2] > 1, X[:, 0] < 0].astype(int)
    model = GPUBoostClassifier(n_estimators=20).fit(X, labels)
    assert model.predict_proba(X).shape == (300, 3)
    assert np.mean(model.predict(X) == labels) > 0.97
