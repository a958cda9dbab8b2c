"""Compare gradients with finite differences of independently written loss functions."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from gpuboost import DMatrix
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.state import BoostingConfig, TrainingState

N_ROWS = 12
_rng = np.random.default_rng(0)
MARGINS = _rng.normal(size=N_ROWS)
POSITIVE_LABELS = np.exp(_rng.normal(size=N_ROWS))
WEIGHTS = _rng.uniform(0.5, 2, N_ROWS)
BINARY_LABELS = _rng.integers(2, size=N_ROWS)
PROBABILITY_LABELS = POSITIVE_LABELS / (1 + POSITIVE_LABELS)

# The absolute and quantile losses are smoothed in proportion to this.
RESIDUAL_SCALE = np.average(np.sqrt(np.abs(MARGINS - POSITIVE_LABELS)), weights=WEIGHTS) ** 2
AFT_DISTRIBUTIONS = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}


def compute_gradients(params, margins, **dmatrix_kwargs):
    """The NumPy backend's unscaled (grads, hessians), each with the shape of ``margins``."""
    backend = NumpyBackend()
    config = BoostingConfig(ModelParams.from_mapping(params))
    with backend.activate_context():
        data = DMatrix(np.zeros((len(margins), 1)), base_margin=margins, **dmatrix_kwargs)
        state = TrainingState(backend, config, data, {})
        state.gradients.compute_gradients(state.workspace)
    scaled_grads, scaled_hessians = state.workspace.gradients.astype(np.float64).transpose(1, 2, 0)
    grads = scaled_grads * state.gradients.grad_factors
    hessians = scaled_hessians * state.gradients.hess_factor
    return grads.reshape(margins.shape), hessians.reshape(margins.shape)


def compute_finite_differences(compute_loss, margins, step=1e-4):
    """First and second central differences of a scalar loss with respect to each margin."""
    offsets = step * np.eye(margins.size).reshape(-1, *margins.shape)
    forward_losses = np.array([compute_loss(margins + offset) for offset in offsets])
    backward_losses = np.array([compute_loss(margins - offset) for offset in offsets])
    grads = (forward_losses - backward_losses) / (2 * step)
    hessians = (forward_losses + backward_losses - 2 * compute_loss(margins)) / step**2
    return grads.reshape(margins.shape), hessians.reshape(margins.shape)


def assert_gradients_close(actual, expected, is_hessian_exact=True):
    """A hessian that is not the loss's second derivative only has to be non-negative."""
    grads, hessians = actual
    expected_grads, expected_hessians = expected
    np.testing.assert_allclose(grads, expected_grads, rtol=1e-4, atol=1e-6)
    if is_hessian_exact:
        np.testing.assert_allclose(hessians, expected_hessians, rtol=1e-3, atol=1e-4)
    assert (hessians >= 0).all()


def compute_log_loss(margins, y):
    return np.logaddexp(0, margins) - y * margins


def compute_smooth_pinball_loss(margins, y, alpha):
    width = 0.04 * RESIDUAL_SCALE
    residuals = margins - y
    smooth_abs = width * np.logaddexp(residuals / width, -residuals / width)
    return RESIDUAL_SCALE / 2 * (smooth_abs - (2 * alpha - 1) * residuals)


@pytest.mark.parametrize(
    ("params", "labels", "compute_row_losses", "is_hessian_exact"),
    [
        (
            {"objective": "reg:squarederror"},
            POSITIVE_LABELS,
            lambda margins, y: (margins - y) ** 2 / 2,
            True,
        ),
        (
            {"objective": "reg:squaredlog1perror"},
            POSITIVE_LABELS,
            lambda margins, y: (margins - np.log1p(y)) ** 2 / 2,
            True,
        ),
        (
            {"objective": "reg:pseudohubererror", "huber_slope": 0.5},
            POSITIVE_LABELS,
            lambda margins, y: 0.25 * np.sqrt(1 + 4 * (margins - y) ** 2),
            False,
        ),
        (
            {"objective": "reg:absoluteerror"},
            POSITIVE_LABELS,
            lambda margins, y: RESIDUAL_SCALE * np.hypot(RESIDUAL_SCALE, margins - y),
            False,
        ),
        (
            {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
            POSITIVE_LABELS,
            lambda margins, y: compute_smooth_pinball_loss(margins, y, alpha=0.8),
            False,
        ),
        ({"objective": "binary:logistic"}, BINARY_LABELS, compute_log_loss, True),
        (
            {"objective": "binary:logistic", "scale_pos_weight": 3},
            BINARY_LABELS,
            lambda margins, y: np.where(y, 3, 1) * compute_log_loss(margins, y),
            True,
        ),
        ({"objective": "reg:logistic"}, PROBABILITY_LABELS, compute_log_loss, True),
        (
            {"objective": "binary:hinge"},
            BINARY_LABELS,
            lambda margins, y: np.maximum(0, 1 - margins * (2 * y - 1)),
            False,
        ),
        (
            {"objective": "count:poisson"},
            POSITIVE_LABELS,
            lambda margins, y: np.exp(margins) - y * margins,
            False,
        ),
        (
            {"objective": "reg:gamma"},
            POSITIVE_LABELS,
            lambda margins, y: y * np.exp(-margins) + margins,
            False,
        ),
        (
            {"objective": "reg:tweedie", "tweedie_variance_power": 1.2},
            POSITIVE_LABELS,
            lambda margins, y: y * np.exp(-0.2 * margins) / 0.2 + np.exp(0.8 * margins) / 0.8,
            False,
        ),
    ],
    ids=lambda value: value["objective"] if isinstance(value, dict) else None,
)
def test_elementwise_gradients(params, labels, compute_row_losses, is_hessian_exact):
    def compute_loss(margins):
        return WEIGHTS @ compute_row_losses(margins, labels)

    actual = compute_gradients(params, MARGINS, label=labels, weight=WEIGHTS)
    expected = compute_finite_differences(compute_loss, MARGINS)
    assert_gradients_close(actual, expected, is_hessian_exact)


def test_squared_log_error_gradients():
    def compute_loss(margins):
        return np.sum((np.log1p(margins) - np.log1p(POSITIVE_LABELS)) ** 2) / 2

    margins = POSITIVE_LABELS * np.random.default_rng(1).uniform(0.5, 1.5, N_ROWS)
    actual = compute_gradients({"objective": "reg:squaredlogerror"}, margins, label=POSITIVE_LABELS)
    assert_gradients_close(actual, compute_finite_differences(compute_loss, margins))


def test_softmax_gradients():
    labels = np.arange(N_ROWS) % 3

    def compute_loss(margins):
        return -WEIGHTS @ special.log_softmax(margins, axis=1)[range(N_ROWS), labels]

    margins = np.random.default_rng(1).normal(size=(N_ROWS, 3))
    params = {"objective": "multi:softprob"}
    actual = compute_gradients(params, margins, label=labels, weight=WEIGHTS)
    expected = compute_finite_differences(compute_loss, margins)
    assert_gradients_close(actual, expected, is_hessian_exact=False)


@pytest.mark.parametrize("distribution_name", AFT_DISTRIBUTIONS)
def test_accelerated_failure_time_gradients(distribution_name):
    distribution = AFT_DISTRIBUTIONS[distribution_name]
    scale = 1.5
    # Uncensored, then left-, interval- and right-censored.
    lower_bounds = POSITIVE_LABELS * np.tile([1, 0, 0.7, 0.7], 3)
    upper_bounds = POSITIVE_LABELS * np.tile([1, 1.5, 1.5, np.inf], 3)

    def compute_loss(margins):
        with np.errstate(divide="ignore"):
            z_lower = (np.log(lower_bounds) - margins) / scale
        z_upper = (np.log(upper_bounds) - margins) / scale
        interval_probabilities = distribution.cdf(z_upper) - distribution.cdf(z_lower)
        densities = distribution.pdf(z_upper.clip(max=9))
        likelihoods = np.where(lower_bounds == upper_bounds, densities, interval_probabilities)
        return -np.log(likelihoods).sum()

    params = {
        "objective": "survival:aft",
        "aft_loss_distribution": distribution_name,
        "aft_loss_distribution_scale": scale,
    }
    bounds = {"label_lower_bound": lower_bounds, "label_upper_bound": upper_bounds}
    actual = compute_gradients(params, MARGINS, **bounds)
    assert_gradients_close(actual, compute_finite_differences(compute_loss, MARGINS))

    # Far in either tail, the gradient keeps its sign and does not vanish.
    for offset, is_outside_interval in ((-500, lower_bounds > 0), (500, upper_bounds < np.inf)):
        grads, hessians = compute_gradients(params, MARGINS + offset, **bounds)
        assert (np.sign(offset) * grads[is_outside_interval] > 0.1).all()
        assert np.isfinite(hessians).all()


def test_cox_gradients_with_ties_and_weights():
    times = np.ceil(3 * POSITIVE_LABELS)
    has_event = BINARY_LABELS == 1
    is_at_risk = times[None] >= times[:, None]

    def compute_loss(margins):
        risk_sums = is_at_risk @ (WEIGHTS * np.exp(margins))
        return np.where(has_event, WEIGHTS, 0) @ (np.log(risk_sums) - margins)

    labels = np.where(has_event, times, -times)
    actual = compute_gradients({"objective": "survival:cox"}, MARGINS, label=labels, weight=WEIGHTS)
    assert_gradients_close(actual, compute_finite_differences(compute_loss, MARGINS))


def compute_dcg(ranked_labels):
    return (2.0**ranked_labels - 1) @ (1 / np.log2(np.arange(len(ranked_labels)) + 2))


def compute_ndcg(ranked_labels):
    return compute_dcg(ranked_labels) / compute_dcg(np.sort(ranked_labels)[::-1])


def compute_average_precision(ranked_labels):
    is_relevant = ranked_labels > 0
    precisions = np.cumsum(is_relevant) / np.arange(1, len(is_relevant) + 1)
    return np.mean(precisions[is_relevant])


@pytest.mark.parametrize(
    ("objective", "metric"),
    [("rank:ndcg", compute_ndcg), ("rank:map", compute_average_precision), ("rank:pairwise", None)],
)
def test_ranking_gradients_weight_pairs_by_metric_change_on_swap(objective, metric):
    labels = np.arange(N_ROWS) % 3
    ranking = np.argsort(-MARGINS)
    pair_weights = {}  # by (more relevant row, less relevant row)
    for high_row, low_row in itertools.permutations(range(N_ROWS), 2):
        if labels[high_row] > labels[low_row]:
            swapped_labels = labels.copy()
            swapped_labels[[high_row, low_row]] = labels[[low_row, high_row]]
            pair_weights[high_row, low_row] = (
                abs(metric(swapped_labels[ranking]) - metric(labels[ranking])) if metric else 1
            )

    def compute_loss(margins):
        return sum(
            weight * np.logaddexp(0, margins[low_row] - margins[high_row])
            for (high_row, low_row), weight in pair_weights.items()
        )

    params = {
        "objective": objective,
        "lambdarank_normalization": False,
        "lambdarank_score_normalization": False,
    }
    actual = compute_gradients(params, MARGINS, label=labels, group=[N_ROWS])
    grads, hessians = compute_finite_differences(compute_loss, MARGINS)
    assert_gradients_close(actual, (grads, 2 * hessians))


def test_mean_pair_method_averages_to_one_pair_per_row():
    labels = np.array([1] * 3 + [0] * 9)
    params = {
        "objective": "rank:pairwise",
        "lambdarank_pair_method": "mean",
        "lambdarank_num_pair_per_sample": 3000,
    }
    grads, _ = compute_gradients(params, np.zeros(N_ROWS), label=labels, group=[N_ROWS])
    # Each of the 12 pairs has a gradient of 0.5, and rows with equal labels get equal totals.
    np.testing.assert_allclose(grads, np.where(labels, -6 / 3, 6 / 9), rtol=0.1)
