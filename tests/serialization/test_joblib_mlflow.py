"""An estimator is unchanged by a round trip through joblib or MLflow."""

import joblib
import numpy as np
import pytest

from tests.datasets import get_saved_model_bytes
from tests.serialization.samples import fit_small_estimator, make_loan_data

SKOPS_TRUSTED_TYPES = [
    "gpuboost.booster.Booster",
    "gpuboost.estimators.classifier.GPUBoostClassifier",
]


@pytest.fixture(scope="module")
def model_and_features():
    X, y = make_loan_data()
    X = X[["income", "job", "grade"]].astype({"job": object, "grade": object})
    return fit_small_estimator(X, np.where(y > 1, "good", "bad"), early_stopping_rounds=2), X


def test_joblib_round_trip(model_and_features, tmp_path):
    model, X = model_and_features
    joblib.dump(model, tmp_path / "model.joblib", compress=3)
    loaded = joblib.load(tmp_path / "model.joblib")
    assert get_saved_model_bytes(loaded) == get_saved_model_bytes(model)
    assert loaded.evals_result() == model.evals_result()
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize(
    "options",
    [{"skops_trusted_types": SKOPS_TRUSTED_TYPES}, {"serialization_format": "cloudpickle"}],
    ids=["skops", "cloudpickle"],
)
def test_mlflow_round_trip(options, model_and_features, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("skops")
    mlflow = pytest.importorskip("mlflow")
    model, X = model_and_features
    mlflow.sklearn.save_model(
        model,
        "model",
        signature=mlflow.models.infer_signature(X),
        pyfunc_predict_fn="predict_proba",
        pip_requirements=[],
        **options,
    )
    loaded = mlflow.sklearn.load_model("model")
    assert get_saved_model_bytes(loaded) == get_saved_model_bytes(model)
    assert repr(loaded) == repr(model)
    pyfunc_model = mlflow.pyfunc.load_model("model")
    np.testing.assert_array_equal(pyfunc_model.predict(X), model.predict_proba(X))
