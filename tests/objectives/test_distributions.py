"""What ``reg:normal``, ``reg:expectileerror``, ``binary:logitraw`` and position bias estimate."""

import numpy as np
import pytest

from gpuboost import DMatrix, GPUBoostClassifier, GPUBoostRegressor, train
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.ensemble.support import has_smooth_row_loss

SMALL_PARAMS = {"max_depth": 1, "device": "numpy"}
GROUPS = np.repeat([[0.0], [1.0]], 200, axis=0)
NOISE = np.random.default_rng(0).normal(size=400)
LABELS = 5 * GROUPS[:, 0] + (1 + 2 * GROUPS[:, 0]) * NOISE


@pytest.mark.parametrize("scale", [1e-40, 1e-5, 1, 1e5, 1e40])
def test_normal_converges_to_group_moments_at_any_label_scale(scale):
    model = GPUBoostRegressor(objective="reg:normal", n_estimators=30, eval_metric="rmse")
    model.set_params(**SMALL_PARAMS).fit(
        GROUPS, LABELS * scale, eval_set=[(GROUPS, LABELS * scale)]
    )
    means, log_variances = model.predict(GROUPS[[0, -1]]).T
    by_group = LABELS.reshape(2, -1)
    assert means / scale == pytest.approx(by_group.mean(axis=1), abs=0.01)
    assert np.exp(log_variances / 2) / scale == pytest.approx(by_group.std(axis=1), rel=0.01)
    rmse = model.evals_result()["validation_0"]["rmse"][-1]
    assert rmse / scale == pytest.approx(np.sqrt(by_group.var(axis=1).mean()), rel=0.01)
    assert model.score(GROUPS, LABELS * scale) == pytest.approx(
        1 - (rmse / scale) ** 2 / LABELS.var()
    )


@pytest.mark.parametrize("alphas", [[0.9], [0.1, 0.5, 0.9]])
def test_expectiles_balance_weighted_residuals(alphas):
    model = GPUBoostRegressor(objective="reg:expectileerror", expectile_alpha=alphas)
    model.set_params(n_estimators=80, learning_rate=0.5, **SMALL_PARAMS).fit(GROUPS, LABELS)
    residuals = (LABELS[:, None] - model.predict(GROUPS).reshape(400, -1)).reshape(2, 200, -1)
    upper_fractions = np.maximum(-residuals, 0).sum(axis=1) / np.abs(residuals).sum(axis=1)
    np.testing.assert_allclose(upper_fractions, [alphas, alphas], atol=1e-3)
    empty_model = model.get_booster()[:0]
    np.testing.assert_allclose(model.intercept_, empty_model.predict(GROUPS[:1]).ravel())


def test_several_expectiles_get_no_additive_base():
    def is_supported(alphas):
        params = {"objective": "reg:expectileerror", "expectile_alpha": alphas}
        return has_smooth_row_loss(create_objective(ModelParams.from_mapping(params)))

    assert is_supported(0.9)
    assert not is_supported([0.1, 0.9])


def test_several_expectiles_reject_labels_below_minimum_gap():
    params = {"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.9], **SMALL_PARAMS}
    with pytest.raises(ValueError, match="Rescale y"):
        train(params, DMatrix(GROUPS, LABELS * 1e-6), 1)


def test_logitraw_predicts_margins_and_scores_probabilities():
    y = LABELS > 2
    logistic, raw = (
        GPUBoostClassifier(objective=objective, n_estimators=3, **SMALL_PARAMS).fit(
            GROUPS, y, eval_set=[(GROUPS, y)]
        )
        for objective in ("binary:logistic", "binary:logitraw")
    )
    margins = logistic.predict(GROUPS, output_margin=True)
    np.testing.assert_array_equal(raw.get_booster().predict(GROUPS), margins)
    np.testing.assert_array_equal(raw.predict_proba(GROUPS), logistic.predict_proba(GROUPS))
    assert raw.evals_result() == logistic.evals_result()


def test_unbiased_ranking_reduces_preference_for_first_positions():
    rng = np.random.default_rng(0)
    positions = np.tile(np.arange(6), 300)
    is_relevant = rng.random(len(positions)) < 0.5
    clicks = is_relevant & (rng.random(len(positions)) < 1 / (1 + positions))
    data = DMatrix(np.c_[is_relevant, positions], clicks, group=[6] * 300)

    def compute_position_effect(**params):
        booster = train({"objective": "rank:ndcg", "device": "numpy", **params}, data, 5)
        return -np.diff(booster.predict(np.array([[1, 0], [1, 5]])))[0]

    effect = compute_position_effect()
    regularized_effect = compute_position_effect(lambdarank_unbiased=True, lambdarank_bias_norm=4)
    assert compute_position_effect(lambdarank_unbiased=True) < regularized_effect < effect
    with pytest.warns(UserWarning, match="without lambdarank_unbiased"):
        assert compute_position_effect(lambdarank_bias_norm=4) == effect
