"""The Numba backend's optimizations of tree growth, none of which may change a model."""

import numpy as np
import pytest
import scipy.sparse

from gpuboost import GPUBoostClassifier, GPUBoostRegressor, callback
from gpuboost.backends.numba import dense_histograms, gain_bounds, histograms
from gpuboost.backends.numba.gain_bounds import compute_gain_bound_terms
from gpuboost.backends.numba.runtime import thread_pool
from gpuboost.backends.numba.runtime.jit import (
    jit_inline_specialized,
    jit_nogil,
    unbound_placeholder,
)
from gpuboost.backends.numba.tiles import plan_feature_bundles
from gpuboost.codegen import structs
from gpuboost.formulas import gain
from tests.datasets import assert_same_as_numpy, make_linear_data

CPU_PARAMS = {"device": "cpu", "n_jobs": 3}

compute_prefix_sums = unbound_placeholder
compute_gain_upper_bound = unbound_placeholder


@pytest.fixture(autouse=True)
def all_threads(monkeypatch):
    """Use every thread, even on small inputs."""
    monkeypatch.setattr(thread_pool.ParallelExecutor, "min_nanoseconds_per_thread", 1.0)


def make_discrete_data(n_rows, cardinalities):
    """Return integer-valued features, every third with missing values, and labels."""
    rng = np.random.default_rng(0)
    columns = [rng.integers(cardinality, size=n_rows) for cardinality in cardinalities]
    X = np.stack(columns, axis=1).astype(np.float32)
    y = np.sin(X * rng.normal(size=len(cardinalities))).sum(axis=1)
    X[:, ::3][rng.random(X[:, ::3].shape) < 0.1] = np.nan
    return X, y


def test_features_are_bundled_while_their_bins_fit_one_byte():
    def plan_bundles(feature_bins, bin_counts):
        columns = np.stack([np.resize(bins, 10_000) for bins in feature_bins]).astype(np.uint8)
        records = plan_feature_bundles(columns, np.array(bin_counts), 1)
        return sorted(
            sorted(records["feature"][records["bundle"] == bundle_index])
            for bundle_index in np.unique(records["bundle"])
        )

    without_missing = np.arange(1, 17)
    with_missing = np.arange(17)
    assert plan_bundles([without_missing, without_missing], [17, 17]) == [[0, 1]]
    assert plan_bundles([without_missing, with_missing], [17, 17]) == [[0], [1]]
    assert plan_bundles([[1, 2]] * 9 + [[1]], [3] * 9 + [2]) == [[0], [1, 2, 3, 4, 5, 6, 7, 8, 9]]


@pytest.mark.parametrize("max_packed_rows", [0, 120_000])
@pytest.mark.parametrize("params", [{}, {"colsample_bytree": 0.3, "subsample": 0.7}])
@pytest.mark.parametrize(
    "cardinalities", [[1, 1, 2, 16, 16], [1, 2, 3, 5, 7, 16, 127, 300, 900] * 8]
)
def test_bundled_features_match_numpy(cardinalities, params, max_packed_rows, monkeypatch):
    monkeypatch.setattr(histograms, "_MAX_PACKED_ROWS", max_packed_rows)
    X, y = make_discrete_data(7000, cardinalities)
    model = GPUBoostRegressor(n_estimators=4, max_depth=4, max_bin=400, **params)
    assert_same_as_numpy(model, CPU_PARAMS, X, y)


def test_prefetched_blocks_whose_sums_overflow_int32_match_numpy():
    # The threshold is a compile-time constant, so the data must exceed it: 12 bytes per row.
    n_rows = dense_histograms._PREFETCH_THRESHOLD_BYTES // 12 + 1
    X, y = make_discrete_data(n_rows, [2, 3, 4])
    weights = np.where(np.arange(n_rows) < 40, 1e6, 1.0)
    model = GPUBoostRegressor(n_estimators=1, max_depth=2, base_score=-50.0)
    assert_same_as_numpy(model, CPU_PARAMS, X, y, sample_weight=weights)


def _compute_feature_bound(histogram, node_sums, excluded_sums, shifts, tree_params, prefix_sums):
    compute_prefix_sums(histogram, shifts, prefix_sums)
    bound_terms = compute_gain_bound_terms(node_sums[0], node_sums[1], shifts, tree_params[0])
    return compute_gain_upper_bound(prefix_sums, len(histogram[0]), excluded_sums, bound_terms)


def make_random_tree_params(rng, max_grad_sum, max_hess_sum):
    """Return TREE_PARAMS (1,) with extreme units, and regularization near a maximum bin sum."""
    tree_params = np.zeros(1, structs.TREE_PARAMS)
    tree_params["grad_unit"], tree_params["hess_unit"] = 2.0 ** rng.integers(-60, 60, 2)
    for name, unit_name, max_bin_sum in (
        ("reg_lambda", "hess_unit", max_hess_sum),
        ("min_hess", "hess_unit", max_hess_sum),
        ("reg_alpha", "grad_unit", max_grad_sum),
    ):
        factor = rng.choice([0, 0, 1e-9, 0.999, 1, 1e25])
        tree_params[name] = tree_params[unit_name] * max_bin_sum * factor
    return tree_params


@pytest.mark.parametrize("shifts", [(0, 0), (1, 1), (9, 9), (16, 0), (1, 17)])
def test_gain_upper_bound_is_valid_and_tight(shifts):
    grad_shift, hess_shift = shifts
    is_packed = shifts == (0, 0)
    compute_feature_bound = jit_nogil(
        _compute_feature_bound,
        compute_prefix_sums=jit_inline_specialized(
            gain_bounds.compute_prefix_sums, IS_PACKED=is_packed
        ),
        compute_gain_upper_bound=jit_inline_specialized(
            gain_bounds.compute_gain_upper_bound, IS_PACKED=is_packed
        ),
    )
    rng = np.random.default_rng(shifts)
    prefix_sums = np.empty(512, np.int32)
    relative_errors = []
    for _ in range(3000):
        n_bins = rng.choice([2, 7, 8, 9, 40, 256])
        max_bin_sum = min(2 ** rng.choice([1, 10, 20, 30]), 2**30 // n_bins)
        max_grad_sum, max_hess_sum = max_bin_sum << grad_shift, max_bin_sum << hess_shift
        is_nonempty = rng.random(n_bins) < rng.choice([0.1, 1])
        hess_sums = rng.integers(1, max_hess_sum, n_bins) * is_nonempty
        min_grad_sum = rng.choice([-max_grad_sum, max_grad_sum - 2])
        grad_sums = rng.integers(min_grad_sum, max_grad_sum, n_bins) * is_nonempty
        tree_params = make_random_tree_params(rng, max_grad_sum, max_hess_sum)
        is_missing_right = rng.integers(2)
        grad, hess = grad_sums.sum(), hess_sums.sum()
        if hess == 0:
            continue

        excluded_grad, excluded_hess = (grad_sums[0], hess_sums[0]) if is_missing_right else (0, 0)
        left_grad = (grad_sums.cumsum() - excluded_grad).astype(float)
        left_hess = (hess_sums.cumsum() - excluded_hess).astype(float)
        with np.errstate(all="ignore"):
            exact_score = gain.compute_split_score(
                left_grad, left_hess, np.float64(grad), np.float64(hess), tree_params[0]
            ).max()

        packed_sums = (grad_sums << 32) + hess_sums
        histogram = (packed_sums, packed_sums) if is_packed else (grad_sums, hess_sums)
        excluded_sums = excluded_grad >> grad_shift, excluded_hess >> hess_shift
        upper_bound = compute_feature_bound(
            histogram, (grad, hess), excluded_sums, shifts, tree_params, prefix_sums
        )
        assert upper_bound >= exact_score
        if exact_score > 0 and max_bin_sum > 2**16:
            relative_errors.append(upper_bound / exact_score - 1)
    assert len(relative_errors) > 300
    assert np.median(relative_errors) < (1e-5 if is_packed else 1e-3)


def test_ties_across_threads_go_to_the_lowest_feature():
    X, y = make_discrete_data(3000, [2, 200, 3])
    model = assert_same_as_numpy(GPUBoostRegressor(n_estimators=4), CPU_PARAMS, np.tile(X, 15), y)
    assert set(model.get_booster().model.forest.feature) == {-1, 0, 1, 2}


@pytest.mark.parametrize("params", [{"colsample_bytree": 0.5}, {"num_parallel_tree": 3}])
def test_replay_uses_learning_rate_seed_and_features_of_current_round(params):
    X, y = make_linear_data(500, 6)
    scheduler = callback.LearningRateScheduler([0.5, 0.1, 0.3, 0.05, 0.4, 0.2])
    model = GPUBoostClassifier(n_estimators=6, subsample=0.6, callbacks=[scheduler], **params)
    assert_same_as_numpy(model, CPU_PARAMS, X, np.digitize(y, [-1, 1]))


def test_replay_supports_trees_with_and_without_category_bitsets():
    X, y = make_discrete_data(900, [40, 9, 40])
    model = GPUBoostRegressor(n_estimators=30, max_depth=1, feature_types=["q", "c", "q"])
    forest = assert_same_as_numpy(model, CPU_PARAMS, X, y).get_booster().model.forest
    root_features = forest.feature[forest.feature >= 0]
    is_replayed_root_categorical = root_features[2:] == 1
    assert 0 < is_replayed_root_categorical.sum() < 28


def test_dense_eval_set_with_sparse_training_data_matches_numpy():
    X, y = make_linear_data(400)
    X[X < 0] = 0

    def fit_eval_history(device_params):
        model = GPUBoostRegressor(n_estimators=5, **device_params)
        return model.fit(scipy.sparse.csr_array(X), y, eval_set=[(X, y)]).evals_result()

    assert fit_eval_history(CPU_PARAMS) == fit_eval_history({"device": "numpy"})


def test_classes_beyond_recorded_sequence_limit_match_numpy(monkeypatch):
    monkeypatch.setattr(thread_pool, "_MAX_RECORDED_SEQUENCES", 2)
    X, y = make_linear_data(300, 4)
    model = GPUBoostClassifier(n_estimators=4, colsample_bytree=0.5)
    assert_same_as_numpy(model, CPU_PARAMS, X, np.digitize(y, [-1, 0, 1]))
