"""An objective with a parameter of its own takes one class and one registry line."""

import pickle
from unittest import mock

import numpy as np
import pytest
from sklearn.base import clone

from gpuboost import Booster, DMatrix, GPUBoostRegressor, train
from gpuboost.codegen.tracer import F32, F64, LossParams
from gpuboost.objectives.base import ObjectiveParameter
from gpuboost.objectives.elementwise import ElementwiseObjective, to_gradient_pair
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.model_params import MODEL_PARAMETERS
from gpuboost.parameters.validation import make_interval_validator

X = np.arange(40.0)[:, None] % 2
Y = np.arange(40.0) // 2 % 2 + 10 * X[:, 0]  # {0, 1} or {10, 11}, equally often
PARAMS = {"objective": "reg:asymmetric", "learning_rate": 1, "reg_lambda": 0, "max_depth": 1}


@pytest.fixture(autouse=True, scope="module")
def _register_objective():
    with mock.patch.dict(MODEL_PARAMETERS), mock.patch.dict(OBJECTIVES):

        class AsymmetricError(ElementwiseObjective):
            default_metric = "rmse"
            underestimate_weight = ObjectiveParameter(
                1.0,
                "float, default=1",
                "Weight of the squared error where the prediction is below the label.",
                make_interval_validator("(0, inf)"),
            )

            def get_loss_parameter(self) -> float:
                return self.underestimate_weight

            @staticmethod
            def compute_gradient(
                margin: F64, label: F64, upper: F64, loss_params: LossParams
            ) -> tuple[F32, F32]:
                weight = np.where(margin < label, loss_params["parameter"], 1.0)
                return to_gradient_pair(weight * (margin - label), weight)

        OBJECTIVES["reg:asymmetric"] = AsymmetricError
        yield


def test_parameter_reaches_the_gradient_on_every_backend(on_device):
    params = {**PARAMS, "underestimate_weight": 3, "huber_slope": 7, "eval_metric": "mphe"}
    booster = train(params | on_device, DMatrix(X, Y), 4)
    # With weight 3 on underestimates, the optimum between two labels is 3/4 of the way up.
    np.testing.assert_allclose(booster.predict(X[:2]), [0.75, 10.75], atol=1e-6)
    assert booster.save_raw() == train(params | {"device": "numpy"}, DMatrix(X, Y), 4).save_raw()


def test_estimators_accept_validate_clone_and_save_the_parameter():
    model = GPUBoostRegressor(**PARAMS, n_estimators=4, device="numpy", underestimate_weight=3)
    assert clone(model).get_params()["underestimate_weight"] == 3
    expected = model.fit(X, Y).predict(X)
    loaded = GPUBoostRegressor(device="numpy").load_model(model.get_booster().save_raw())
    for restored in (loaded, pickle.loads(pickle.dumps(model))):
        assert restored.underestimate_weight == 3
        np.testing.assert_array_equal(restored.predict(X), expected)
    with pytest.raises(ValueError, match=r"underestimate_weight must be in \(0, inf\), not -1"):
        model.set_params(underestimate_weight=-1).fit(X, Y)


def test_default_is_saved_for_this_objective_only():
    dtrain = DMatrix(X, Y)
    saved_model = train(PARAMS | {"device": "numpy"}, dtrain, 1).save_raw()
    assert Booster(model_file=saved_model).model.params.to_dict()["underestimate_weight"] == 1
    assert b"underestimate_weight" not in train({"device": "numpy"}, dtrain, 1).save_raw()


def test_parameter_name_cannot_be_declared_twice():
    with pytest.raises((ValueError, RuntimeError), match="huber_slope"):  # 3.11 wraps the error

        class Duplicate(ElementwiseObjective):
            huber_slope = ObjectiveParameter(1.0, "float", "A second declaration.")
