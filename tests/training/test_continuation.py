"""Continued training learns new categories, and the existing trees keep their predictions."""

import numpy as np
import pytest
import scipy.sparse

from gpuboost import Booster, DMatrix, train

pd = pytest.importorskip("pandas")

# A single unregularized tree reproduces the training labels.
EXACT_FIT_PARAMS = {"eta": 1, "lambda": 0, "device": "numpy"}
GRADES = list("abcde")
LABELS = np.array([40.0, 0, -30, 10, 70, 1])  # of each grade, and of a missing value


def make_ordered_frame(values, categories=None):
    categories = categories or sorted(filter(None, set(values)))
    return pd.DataFrame({"grade": pd.Categorical(values, categories, ordered=True)})


def make_numeric_array(values, scale=1.0):
    return np.array([[np.nan if value is None else scale * ord(value)] for value in values])


TABLE_FACTORIES = {
    "text": lambda values: {"grade": values},
    "categorical": lambda values: pd.DataFrame({"grade": pd.Categorical(values)}),
    "ordered": make_ordered_frame,
    "codes": make_numeric_array,
    "sparse codes": lambda values: scipy.sparse.csr_array(make_numeric_array(values)),
    "negative floats": lambda values: make_numeric_array(values, -0.1),
    "large integers": lambda values: {"grade": [value and 2**60 + ord(value) for value in values]},
}


def assert_continued_model(initial, dtrain, labels, params=None):
    """Continue for one round, check the saved model on ``dtrain`` and return that model."""
    continued = train(params or {}, dtrain, 1, xgb_model=initial)
    loaded = Booster({"device": "numpy"}, model_file=continued.save_raw())
    assert loaded.predict(dtrain) == pytest.approx(labels, abs=1e-5)
    initial_rounds = (0, initial.num_boosted_rounds())
    for options in ({}, {"pred_leaf": True}, {"pred_contribs": True}):
        np.testing.assert_array_equal(
            loaded.predict(dtrain, iteration_range=initial_rounds, **options),
            initial.predict(dtrain, **options),
        )
    return loaded


@pytest.mark.parametrize("initial_labels", [[0, 10, 1], [0, 10, 9], [0, 0, 9]])
@pytest.mark.parametrize("table_name", TABLE_FACTORIES)
def test_new_categories_are_learned(table_name, initial_labels):
    make_table = TABLE_FACTORIES[table_name]
    initial_data = DMatrix(make_table(["b", "d", None]), initial_labels, feature_types=["c"])
    initial = train(EXACT_FIT_PARAMS | {"max_cat_to_onehot": 1}, initial_data, 1)
    initial_bytes = initial.save_raw()
    dtrain = DMatrix(make_table([*GRADES, None]), LABELS)
    assert_continued_model(initial, dtrain, LABELS, {"device": "numpy"})
    assert initial.save_raw() == initial_bytes


def test_backends_and_batches_give_the_same_continued_model(on_device):
    values = [*GRADES, None]
    frame = make_ordered_frame(values).assign(
        text=values[::-1], code=[5, 4, 9, 0, 2, 4], late=LABELS
    )
    options = {"feature_types": ["c", "c", "c", "q"]}
    initial_frame = make_ordered_frame(["b", "d"]).assign(text=["a", "e"], code=[4, 0], late=None)
    initial = train(EXACT_FIT_PARAMS, DMatrix(initial_frame, [0, 10], **options), 1)
    expected = assert_continued_model(initial, DMatrix(frame, LABELS), LABELS, {"device": "numpy"})
    assert expected.model.schema.columns[2].levels == (0, 4, 2, 5, 9)
    frame = frame[frame.columns[::-1]]
    for dtrain in (
        DMatrix(frame, LABELS),
        DMatrix([(frame[:2], LABELS[:2]), (frame[2:], LABELS[2:])]),
    ):
        assert train(on_device, dtrain, 1, xgb_model=initial).save_raw() == expected.save_raw()


@pytest.mark.parametrize(
    ("new_order", "expected_kind", "expected_levels"),
    [
        ("bdef", "ordinal", "bdef"),
        ("dfe", "ordinal", "bdfe"),
        ("bcd", "ordinal", "bcd"),  # the threshold moves below "c"
        ("abd", "category", "abd"),  # "a" must go right, like a missing value
        ("be", "category", "bde"),  # the order of "d" and "e" is not declared
        ("dbe", "category", "bde"),
    ],
)
def test_ordered_column_stays_ordered_if_its_splits_allow(
    new_order, expected_kind, expected_levels
):
    initial = train(EXACT_FIT_PARAMS, DMatrix(make_ordered_frame(["b", "d"]), [0, 10]), 1)
    labels = LABELS[: len(new_order)]
    dtrain = DMatrix(make_ordered_frame(list(new_order), list(new_order)), labels)
    column = assert_continued_model(initial, dtrain, labels).model.schema.columns[0]
    assert (column.kind, "".join(column.levels)) == (expected_kind, expected_levels)


def test_monotone_constraint_is_kept_or_rejected():
    params = EXACT_FIT_PARAMS | {"monotone_constraints": {"grade": 1}}
    initial = train(params, DMatrix(make_ordered_frame(["b", "d"]), [0, 10]), 1)
    labels = [0, 10, 20]
    assert_continued_model(initial, DMatrix(make_ordered_frame(list("bde")), labels), labels)
    with pytest.raises(ValueError, match=r"monotone_constraints.*'grade'.*new categories"):
        train({}, DMatrix(make_ordered_frame(list("abd")), labels), 1, xgb_model=initial)


@pytest.mark.parametrize(
    ("values", "expected_kind"),
    [
        ([1.5, 2, 3], "float64"),
        (["x", "y", "z"], "category"),
        (pd.cut([1, 2, 3], 3), "ordinal"),
        (pd.date_range("2020", periods=3), "datetime"),
    ],
)
def test_column_that_was_all_missing_is_learned(values, expected_kind):
    initial = train(EXACT_FIT_PARAMS, DMatrix({"late": [None, None]}, [0, 1]), 1)
    dtrain = DMatrix(pd.DataFrame({"late": values}), LABELS[:3])
    continued = assert_continued_model(initial, dtrain, LABELS[:3])
    assert continued.model.schema.column_kinds.tolist() == [expected_kind]


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_array_column_that_was_all_missing_is_learned_in_the_model_precision(container):
    initial_data = DMatrix(container(np.float32([[1, 0, 0], [2, 0, 0]])), [0, 1], missing=0)
    initial = train(EXACT_FIT_PARAMS, initial_data, 1)
    dtrain = DMatrix(container(np.float64([[1, 1, 0], [1, 2, 0], [1, 3, 0]])), LABELS[:3])
    continued = assert_continued_model(initial, dtrain, LABELS[:3])
    assert continued.model.schema.column_kinds.tolist() == ["float32", "float32", "empty"]


def test_resumed_fit_ignores_categories_of_excluded_rows():
    X = np.array([[0], [1], [2], [-1], [1], [7]])
    dtrain = DMatrix(X, LABELS, weight=[1, 1, 1, 1, 2, 0], missing=-1, feature_types=["c"])
    params = {"device": "numpy"}
    resumed = train(params, dtrain, 1, xgb_model=train(params, dtrain, 1))
    assert resumed.save_raw() == train(params, dtrain, 2).save_raw()


def test_type_changes_are_rejected():
    frame = pd.DataFrame({"shop": ["a", "b"], "size": [1, 2]})
    initial = train(EXACT_FIT_PARAMS, DMatrix(frame, [0, 1]), 1)
    with pytest.raises(TypeError, match=r"'shop'.* holds numbers"):
        train({}, DMatrix(frame.assign(shop=[1, 2]), [0, 1]), 1, xgb_model=initial)
    with pytest.raises(ValueError, match=r"feature_types.*'size'.*numeric in xgb_model"):
        train({}, DMatrix(frame, [0, 1], feature_types=["c", "c"]), 1, xgb_model=initial)
