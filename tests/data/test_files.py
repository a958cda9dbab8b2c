"""``DMatrix`` from LIBSVM and CSV files, and from the file of ``save_binary``."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpuboost import DMatrix, train

PARAMS = {"device": "numpy", "min_child_weight": 0}
LIBSVM_TEXT = "1 qid:7 1:1.5 3:2\n0 qid:7 2:-1\n2 qid:9 1:3 # comment\n"
LIBSVM_ROWS = [[0, 1.5, 0, 2], [0, 0, -1, 0], [0, 3, 0, 0]]


def train_to_bytes(dmatrix, **options):
    return train(PARAMS, dmatrix, 2, **options).save_raw()


@pytest.fixture
def read_text(tmp_path):
    def create_dmatrix(text, query, **options):
        (tmp_path / "data.txt").write_bytes(text.encode())
        return DMatrix(f"{tmp_path}/data.txt?{query}", **options)

    return create_dmatrix


def test_libsvm_file_has_features_labels_and_queries(read_text):
    dmatrix = read_text(LIBSVM_TEXT, "format=libsvm")
    assert dmatrix.get_data().toarray().tolist() == LIBSVM_ROWS
    assert dmatrix.get_label().tolist() == [1, 0, 2]
    assert dmatrix.get_group().tolist() == [2, 1]

    dmatrix = read_text(LIBSVM_TEXT, "indexing_mode=1&format=libsvm", label=[4, 5, 6], group=[3])
    assert dmatrix.get_data().toarray().tolist() == [row[1:] for row in LIBSVM_ROWS]
    assert (dmatrix.get_label().tolist(), dmatrix.get_group().tolist()) == ([4, 5, 6], [3])
    assert read_text(LIBSVM_TEXT, "format=libsvm", feature_names=list("abcde")).num_col() == 5


@pytest.mark.parametrize("feature_types", [None, ["q", "q", "q", "c"]])
def test_libsvm_file_may_lack_last_columns_of_model(read_text, feature_types):
    booster = train(PARAMS, read_text(LIBSVM_TEXT, "format=libsvm", feature_types=feature_types), 2)
    narrow = read_text("1 1:3\n0 2:-1\n", "format=libsvm")
    full = DMatrix(scipy.sparse.csr_array([[0, 3.0, 0, 0], [0, 0, -1, 0]]), [1, 0])
    for options in {}, {"pred_contribs": True}, {"pred_leaf": True}:
        expected = booster.predict(full, **options)
        np.testing.assert_array_equal(booster.predict(narrow, **options), expected)
    assert booster.eval(narrow) == booster.eval(full)
    assert train_to_bytes(narrow, xgb_model=booster) == train_to_bytes(full, xgb_model=booster)


def test_csv_file_has_missing_values_labels_and_weights(read_text):
    text = '\ufeff1;"2.5";;3\r\n0;4;5;1\r\n\r\n'
    dmatrix = read_text(text, "format=csv&delimiter=;&label_column=0&weight_column=3")
    assert train_to_bytes(dmatrix) == train_to_bytes(
        DMatrix([[2.5, np.nan], [4, 5]], [1, 0], weight=[3, 1])
    )
    assert dmatrix.num_nonmissing() == 3


@pytest.mark.parametrize(
    ("text", "query", "message"),
    [
        ("a,b\n1,2\n", "format=csv", r"data\.txt.*'a'.*without a header"),
        ("1,2\n3\n", "format=csv", "number of columns changed"),
        ("1,2\n", "format=csv&label_column=2", "label_column is 2"),
        ("1,2\n", "format=csv&label_colum=0", "Did you mean 'label_column'"),
        ("1,2\n", "format=tsv", "format must be one of"),
        ("", "format=csv", "no rows"),
        ("1:0.5 1:2\n", "format=libsvm", r"data\.txt.*1:0\.5"),
        ("1 qid:1 1:2\n0 1:3\n", "format=libsvm", "1 of its 2 rows have a qid"),
    ],
)
def test_invalid_text_file_raises_error_that_names_cause(read_text, text, query, message):
    with pytest.raises(ValueError, match=message):
        read_text(text, query)


def make_frame():
    return pd.DataFrame(
        {
            "half": np.float16([0.1, 0.2, np.nan, 0.4, 0.5, 0.6]),
            "count": [1, -1, 3, 2**40, 5, 6],
            "flag": [True, False] * 3,
            "city": ["b", None, "é", "b", "a", "a"],
            "grade": pd.Categorical(list("lhlhll"), list("lmh"), ordered=True),
            "time": pd.date_range("2020-01-01", periods=6, tz="UTC"),
            "code": [2**60 + 1, 2**60 + 2, 3] * 2,
        }
    )


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (make_frame(), {"missing": -1}),
        (make_frame(), {"feature_types": list("qqiccqc"), "qid": list("bbaacc")}),
        (np.arange(12, dtype=np.float32).reshape(6, 2), {"feature_names": ["x", "y"]}),
        (scipy.sparse.csr_array(np.eye(6)), {"weight": np.arange(6), "base_margin": np.ones(6)}),
        (np.arange(6)[:, None], {"max_bin": 3, "feature_types": ["c"]}),
    ],
)
def test_saved_dmatrix_trains_identical_model(tmp_path, data, options):
    dmatrix = DMatrix(data, [3, 1, 4, 1, 5, 9], **options).slice([5, 4, 0, 1, 2])
    dmatrix.save_binary(tmp_path / "data.buffer")
    loaded = DMatrix(tmp_path / "data.buffer")
    assert train_to_bytes(loaded) == train_to_bytes(dmatrix)
    assert loaded.feature_types == dmatrix.feature_types
    assert loaded.get_group().tolist() == dmatrix.get_group().tolist()
    assert loaded.num_nonmissing() == dmatrix.num_nonmissing()


def test_invalid_binary_file_raises_error_that_names_file(tmp_path):
    path = tmp_path / "data.buffer"
    DMatrix(make_frame(), weight=np.ones(6)).save_binary(path)
    content = path.read_bytes()
    arrays = dict(np.load(path))
    renamed_member = content.replace(b"weight.npy", b"weighs.npy")
    for invalid_content in content[:-30], renamed_member, b"\x01\xab\xff\xff", b"1 1:2\n", b"":
        path.write_bytes(invalid_content)
        with pytest.raises(ValueError, match=r"data\.buffer"):
            DMatrix(path)
    for matrix in arrays["matrix"].astype(object), arrays["matrix"] + 9:  # pickled; invalid codes
        np.savez(tmp_path / "edited.npz", **arrays | {"matrix": matrix})
        with pytest.raises(ValueError, match=r"edited\.npz' is corrupt"):
            DMatrix(tmp_path / "edited.npz")
