"""``DMatrix``: its accessors, slices and cached bins."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpuboost import DMatrix, QuantileDMatrix, train
from gpuboost.backends.numba import NumbaBackend
from tests.datasets import make_linear_data

X, Y = make_linear_data(400, noise=1.0)


def test_dmatrix_copies_input_and_caches_bins(monkeypatch):
    bin_matrix = NumbaBackend.bin_matrix
    n_binning_calls = 0

    def count_binning_call(*arguments):
        nonlocal n_binning_calls
        n_binning_calls += 1
        return bin_matrix(*arguments)

    monkeypatch.setattr(NumbaBackend, "bin_matrix", count_binning_call)
    mutable_X = X.copy()
    training_set = QuantileDMatrix(mutable_X, Y)
    mutable_X[:] = 0
    evals = [(DMatrix(X[:50], Y[:50]), "valid")]

    def train_to_bytes(**params):
        return train({"device": "cpu", **params}, training_set, 2, evals).save_raw()

    first_model = train_to_bytes()
    train_to_bytes(max_depth=2)
    training_set.set_label(-Y)
    assert train_to_bytes() != first_model
    assert n_binning_calls == 2  # once per DMatrix
    train_to_bytes(max_bin=8)
    assert n_binning_calls == 4

    training_set.set_info(label=Y, weight=np.arange(400) < 100)
    assert train_to_bytes() == train({}, DMatrix(X[:100], Y[:100]), 2).save_raw()
    assert first_model == train({}, DMatrix(X, Y), 2).save_raw()


def test_slice_keeps_features_labels_and_weights():
    data = DMatrix(X, Y, weight=np.arange(400), feature_names=list("abc"), missing=-1)
    subset = data.slice([5, 7, 9]).slice([0, 2])
    assert subset.num_row() == 2
    assert subset.num_col() == 3
    assert subset.feature_names == ["a", "b", "c"]
    assert subset.get_label().tolist() == Y[[5, 9]].tolist()
    assert subset.get_weight().tolist() == [5, 9]
    assert subset.get_base_margin().size == 0
    booster = train({}, data, 2)
    np.testing.assert_array_equal(booster.predict(subset), booster.predict(X[[5, 9]]))


def test_columns_are_matched_by_feature_name():
    data = DMatrix(X, Y, feature_names=list("abc"))
    reordered = DMatrix(X[:, ::-1], feature_names=list("cba"))
    booster = train({}, data, 2)
    np.testing.assert_array_equal(booster.predict(reordered), booster.predict(data))


def test_accessors_describe_frame():
    frame = pd.DataFrame(
        {"a": [0, -1, 2], "b": [0.5, None, 1.5], "c": [True, False, True], "d": ["y", None, "x"]}
    )
    dmatrix = DMatrix(frame, missing=-1)
    assert dmatrix.feature_types == ["int", "float", "i", "c"]
    assert dmatrix.num_nonmissing() == 9
    csr = dmatrix.slice([2, 1]).get_data()
    assert (csr.data.tolist(), csr.indices.tolist()) == ([2, 1.5, 1, 0, 0], [0, 1, 2, 3, 2])
    dmatrix.feature_names = list("wxyz")
    categories = dmatrix.get_categories(export_to_arrow=True)
    assert dict(categories.to_arrow())["z"].to_pylist() == ["x", "y"]
    assert DMatrix(np.eye(4), feature_types=categories).feature_types == [*["float"] * 3, "c"]


def test_get_data_of_batches_keeps_row_order():
    dmatrix = DMatrix([(X[:100], Y[:100]), (X[100:], Y[100:])]).slice([300, 5, 200])
    np.testing.assert_array_equal(dmatrix.get_data().toarray(), X[[300, 5, 200]])
    assert dmatrix.num_nonmissing() == 9


def test_quantile_cut_is_that_of_last_fit():
    dmatrix = DMatrix(np.arange(12)[:, None], Y[:12], max_bin=3)
    assert dmatrix.get_quantile_cut()[1].tolist() == [-np.inf, 6, np.inf]
    train({"max_bin": 4, "device": "numpy"}, dmatrix, 1)
    offsets, values = dmatrix.get_quantile_cut()
    assert (offsets.tolist(), values.tolist()) == ([0, 4], [-np.inf, 4, 8, np.inf])


def test_training_uses_bin_edges_of_ref(on_device):
    reference = DMatrix(np.float64([[0], [10], [20]]))
    values = np.arange(20.0)[:, None]
    dmatrix = DMatrix(values, values > 12, ref=reference)
    forest = train(on_device, dmatrix, 1).model.forest
    assert forest.threshold[forest.feature >= 0].tolist() == [10]
    assert dmatrix.get_quantile_cut()[1].tolist() == [-np.inf, 10, 20, np.inf]


def test_training_rejects_ref_with_other_columns():
    reference = DMatrix(X, feature_names=list("abc"))
    with pytest.raises(ValueError, match="columns of its ref"):
        train({}, DMatrix(X, Y, feature_names=list("cba"), ref=reference))
    with pytest.raises(ValueError, match="'a' as categorical, but it is numeric in ref"):
        train({}, DMatrix(X, Y, feature_types=list("cqq"), ref=reference))


def test_sparse_batches_train_model_of_their_concatenation():
    dense = np.where(X > 0.5, X, 0)
    batches = [(scipy.sparse.csc_array(dense[:150]), Y[:150]), (dense[150:], Y[150:])]
    params = {"device": "numpy"}
    expected = train(params, DMatrix(scipy.sparse.csr_array(dense), Y), 2)
    assert train(params, DMatrix(batches), 2).save_raw() == expected.save_raw()


@pytest.mark.parametrize("name", [None, "size"])
def test_series_is_table_of_one_column(name):
    params = {"device": "numpy"}
    booster = train(params, DMatrix(pd.Series(X[:, 0], name=name), Y), 2)
    expected = train(params, DMatrix(X[:, :1], Y, feature_names=name and [name]), 2)
    assert booster.save_raw() == expected.save_raw()
    np.testing.assert_array_equal(
        booster.predict(pd.Series(X[:, 0], name=name)), expected.predict(X[:, :1])
    )


def test_external_memory_options_do_not_change_bins():
    batches = [(np.array([[1.0], [2.0]]), np.zeros(2)), (np.array([[3.0]]), np.ones(1))]
    dmatrix = DMatrix(batches, cache_host_ratio=0.5, max_quantile_batches=1)
    assert dmatrix.get_quantile_cut()[1].tolist() == [-np.inf, 2, 3, np.inf]
