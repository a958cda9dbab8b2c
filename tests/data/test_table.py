"""Equal data gives the same model and predictions in every container type."""

import enum

import numpy as np
import pytest
import scipy.sparse

from gpuboost import DMatrix, GPUBoostRegressor, train
from tests.datasets import get_saved_model_bytes, make_linear_data

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

# A single unregularized tree reproduces the training labels.
EXACT_FIT_PARAMS = {"n_estimators": 1, "learning_rate": 1.0, "reg_lambda": 0}
COLUMNS = {
    "wood": ["elm", "ash", None, "fír", "ash", "elm"] * 10,
    "rings": [3, None, 5, 8, 1, 2] * 10,
    "girth": np.linspace(0, 1, 60).tolist(),
    "felled": [True, False, False, None, True] * 12,
}
LABELS = np.arange(60) % 6 + np.linspace(0, 3, 60)
FRAME_FACTORIES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "arrow-backed": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda: pd.DataFrame(COLUMNS, index=range(60, 0, -1)).astype(
        {"wood": pd.CategoricalDtype(["oak", "fír", "elm", "ash"])}
    ),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars categorical": lambda: pl.DataFrame(COLUMNS).cast({"wood": pl.Categorical}),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow dictionary": lambda: pa.table(
        {**COLUMNS, "wood": pa.array(COLUMNS["wood"]).dictionary_encode()}
    ),
}


def fit_regressor(X, y=LABELS, **params):
    return GPUBoostRegressor(**{"n_estimators": 5, **params}).fit(X, y)


@pytest.mark.parametrize("container", FRAME_FACTORIES)
def test_containers_give_identical_models(container):
    reference = fit_regressor(FRAME_FACTORIES["pandas"]())
    frame = FRAME_FACTORIES[container]()
    assert get_saved_model_bytes(fit_regressor(frame)) == get_saved_model_bytes(reference)
    rows = [list(row) for row in zip(*COLUMNS.values(), strict=True)]
    np.testing.assert_array_equal(reference.predict(frame), fit_regressor(rows).predict(rows))
    assert reference.predict(frame[:0]).shape == (0,)


def test_model_is_independent_of_memory_layout():
    X, y = make_linear_data()
    read_only = X.copy()
    read_only.flags.writeable = False
    views = [
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f4"),
    ]
    reference = fit_regressor(X, y)
    for view in [*views, read_only, np.ma.masked_array(X)]:
        assert get_saved_model_bytes(fit_regressor(view, y)) == get_saved_model_bytes(reference)
        np.testing.assert_array_equal(reference.predict(view), reference.predict(X))


def test_missing_sentinel_equals_nan_and_input_is_not_modified(tmp_path):
    X, y = make_linear_data()
    X[::3, 0] = -999.9
    original_X = X.copy()
    with_nan = np.where(X < -900, np.nan, X)
    fit_regressor(X, y, missing=-999.9).save_model(tmp_path / "m.json")
    loaded = GPUBoostRegressor().load_model(tmp_path / "m.json")
    expected = fit_regressor(with_nan, y).predict(with_nan)
    for equivalent_X in (
        X,
        with_nan,
        np.ma.masked_less(X, -900),
        np.where(X < -900, -999.9, X.tolist()),
    ):
        np.testing.assert_array_equal(loaded.predict(equivalent_X), expected)
    np.testing.assert_array_equal(X, original_X)


def test_columns_are_matched_by_name():
    frame = FRAME_FACTORIES["pandas"]()
    model = fit_regressor(frame)
    reordered_frame = frame[frame.columns[::-1]].assign(when=pd.Timestamp("2020-01-01"))
    np.testing.assert_array_equal(model.predict(reordered_frame), model.predict(frame))
    with pytest.raises(ValueError, match="girth"):
        model.predict(frame.drop(columns="girth"))
    with pytest.raises(ValueError, match=r"3 features.*4"):
        model.predict(np.zeros((2, 3)))


def test_unseen_category_is_missing():
    model = fit_regressor(
        pd.DataFrame({"wood": ["ash", "elm", None]}), [1, 2, 7], **EXACT_FIT_PARAMS
    )
    assert model.predict(pd.DataFrame({"wood": ["oak", "elm"]})) == pytest.approx([7, 2])
    assert model.predict(pd.DataFrame({"wood": [None]})) == pytest.approx([7])
    assert model.predict(pd.DataFrame({"wood": [np.nan]})) == pytest.approx([7])


@pytest.mark.parametrize("levels", [[10, 5, 7], [0.5, 0.25, 2.0], [True, False]])
def test_numeric_and_boolean_categories_are_supported(levels):
    y = np.arange(len(levels))
    model = fit_regressor(pd.DataFrame({"code": pd.Categorical(levels)}), y, **EXACT_FIT_PARAMS)
    assert model.predict(pd.DataFrame({"code": levels})) == pytest.approx(y, abs=1e-6)


def test_ordered_categories_split_in_their_order():
    grades = ["poor", "fair", "good", "great"]
    frames = [
        pd.DataFrame({"grade": pd.Categorical(grades, grades, ordered=True)}),
        pl.DataFrame({"grade": pl.Series(grades, dtype=pl.Enum(grades))}),
    ]
    models = [fit_regressor(frame, [0, 0, 1, 1], **EXACT_FIT_PARAMS) for frame in frames]
    assert get_saved_model_bytes(models[0]) == get_saved_model_bytes(models[1])
    assert models[0].get_booster().trees_to_dataframe()["Category"][0] == ["poor", "fair"]
    intervals = pd.DataFrame({"band": pd.cut([1, 5, 9], 3)})
    assert fit_regressor(intervals, [1, 2, 3], **EXACT_FIT_PARAMS).predict(
        intervals
    ) == pytest.approx([1, 2, 3])


def test_prediction_rounds_to_the_training_precision():
    values = [0.6, 0.7, 0.1, 0.05]
    model = fit_regressor(np.array(values, np.float32)[:, None], [1, 2, 3, 4], **EXACT_FIT_PARAMS)
    assert model.predict([[value] for value in values]) == pytest.approx([1, 2, 3, 4])
    integer_model = fit_regressor(np.array([[-1], [0]], np.int8), [1, 2], **EXACT_FIT_PARAMS)
    assert integer_model.predict([[-0.5]]) == pytest.approx([1])


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("girth", ["wide"] * 60, "'girth'.* holds text"),
        ("wood", range(60), "'wood'.* holds numbers"),
        ("girth", [1.5, "n/a"] * 30, "'girth'.* mixes numbers"),
        ("girth", pd.date_range("2020", periods=60), "'girth'.* holds dates"),
        ("girth", [[1]] * 60, "'girth'"),
    ],
)
def test_column_type_mismatch_error_names_column(column, values, message):
    frame = FRAME_FACTORIES["pandas"]()
    with pytest.raises(TypeError, match=message):
        fit_regressor(frame).predict(frame.assign(**{column: values}))


def test_duplicate_names_are_rejected():
    with pytest.raises(ValueError, match="more than one column named 'a'"):
        fit_regressor(pd.DataFrame(np.zeros((60, 2)), columns=["a", "a"]))


def test_float32_copy_of_float64_data_gives_same_predictions():
    values = np.arange(50)[:, None] / 10
    model = fit_regressor(values, np.sin(np.arange(50) ** 2), **EXACT_FIT_PARAMS, max_depth=0)
    np.testing.assert_array_equal(model.predict(values.astype("f4")), model.predict(values))


class Wood(enum.StrEnum):
    ASH = "ash"
    ELM = "elm"


@pytest.mark.parametrize(
    ("training_values", "prediction_values"),
    [
        (pd.Series(list(Wood), dtype=object), ["ash", "elm"]),
        (pd.cut([0, 1], [-1, 0, 1]), pd.cut([0, 1], [-1.0, 0, 1])),
        (pd.Categorical(np.array([0.1, 0.7], "f4")), [0.1, 0.7]),
        (np.array([0.1, 0.7], "f2"), [0.1, 0.7]),
        (pd.Categorical([5, 3]), [5, 3]),
        (pd.Categorical([5, 3], [5, 3], ordered=True), [5, 3]),
        ([2**60, 2**61], [2**60, 2**61]),
    ],
)
def test_equal_values_match_across_types_and_containers(training_values, prediction_values):
    frame = pd.DataFrame({"x": training_values})
    model = fit_regressor(frame, [1, 2], **EXACT_FIT_PARAMS)
    assert model.predict(pd.DataFrame({"x": prediction_values})) == pytest.approx([1, 2])
    arrow = pa.Table.from_pandas(frame)
    assert model.predict(arrow) == pytest.approx([1, 2])
    assert get_saved_model_bytes(
        fit_regressor(arrow, [1, 2], **EXACT_FIT_PARAMS)
    ) == get_saved_model_bytes(model)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_column_that_was_all_missing_in_training_accepts_any_type(container):
    model = fit_regressor(
        container({"note": [None, None], "^x.*$": ["a", "b"]}), [1, 2], **EXACT_FIT_PARAMS
    )
    for notes in (["hi", None], [1.5, 2.0]):
        frame = container({"note": notes, "^x.*$": ["a", "b"]})
        assert model.predict(frame) == pytest.approx([1, 2])


def test_feature_types_mark_numbers_as_categories():
    X = np.array([[0.0], [1], [2], [np.nan]])
    model = fit_regressor(X, [0, 4, 0, 0], **EXACT_FIT_PARAMS, max_depth=1, feature_types=["c"])
    assert model.predict([[1], [2], [9]]) == pytest.approx([4, 0, 0], abs=1e-6)


def test_category_equal_to_missing_sentinel_is_not_missing_in_array():
    frame = pd.DataFrame({"code": pd.Categorical([0, 1, 2] * 50)})
    model = GPUBoostRegressor(n_estimators=30, missing=0).fit(frame, [10, 0, 0] * 50)
    assert model.predict(np.array([[0.0], [1.0]])) == pytest.approx([10, 0], abs=0.01)


@pytest.mark.parametrize("n_rows", [1, 100])
def test_missing_sentinel_set_after_training_applies_to_any_row_count(n_rows):
    X = np.array([[np.nan], [1.0], [2.0]] * 50)
    model = GPUBoostRegressor(n_estimators=30, device="cpu").fit(X, [10, 0, 0] * 50)
    predictions = model.set_params(missing=1.0).predict(np.ones((n_rows, 1)))
    assert predictions == pytest.approx(10, abs=0.01)


def test_categories_inexact_in_float64_are_matched_or_rejected():
    float32_frame = pd.DataFrame({"c": pd.Categorical(np.float32([0.1, 0.2]))})
    model = fit_regressor(float32_frame, [0, 1], **EXACT_FIT_PARAMS)
    assert [model.predict(row)[0] for row in float32_frame.to_dict("records")] == pytest.approx(
        [0, 1]
    )
    large_integer_frame = pd.DataFrame({"c": pd.Categorical([2**60, 2**60 + 1])})
    model = fit_regressor(large_integer_frame, [0, 1], **EXACT_FIT_PARAMS)
    assert model.predict(large_integer_frame) == pytest.approx([0, 1])
    assert model.predict(large_integer_frame.astype("i8")) == pytest.approx([0, 1])
    with pytest.raises(TypeError, match=r"'c'.*beyond 2\*\*53"):
        model.predict(large_integer_frame.astype("f8"))


LARGE_IDS = [2**60, 2**60 + 1, 7, 2**53 + 1, 2**53, -(2**60) - 1]
LARGE_ID_FACTORIES = {
    "array": lambda ids: np.array(ids)[:, None],
    "rows with floats": lambda ids: [[value, 0.5] for value in ids],
    "masked": lambda ids: np.ma.masked_equal(np.array(ids)[:, None], 7),
    "sparse": lambda ids: scipy.sparse.csr_array(np.array(ids)[:, None]),
    "dict": lambda ids: {"id": ids},
    "pandas": lambda ids: pd.DataFrame({"id": ids}),
    "nullable": lambda ids: pd.DataFrame({"id": ids}, dtype="Int64").replace(7, pd.NA),
    "polars": lambda ids: pl.DataFrame({"id": [None if value == 7 else value for value in ids]}),
    "arrow": lambda ids: pa.table({"id": ids}),
}


@pytest.mark.parametrize("container", LARGE_ID_FACTORIES)
def test_integer_categories_beyond_float64_precision_are_distinct(container):
    make_table = LARGE_ID_FACTORIES[container]
    feature_types = ["c", "q"] if container == "rows with floats" else ["c"]
    y = [1, 2, 3, 4, 5, 6]
    model = fit_regressor(make_table(LARGE_IDS), y, **EXACT_FIT_PARAMS, feature_types=feature_types)
    assert model.predict(make_table(LARGE_IDS)) == pytest.approx(y)
    assert {2**60 + 1, 2**53 + 1} < set(model.get_booster().model.schema.columns[0].levels)


def test_large_integer_categories_on_every_backend(on_device):
    frame = pd.DataFrame({"id": LARGE_IDS})
    params = {**EXACT_FIT_PARAMS, **on_device, "feature_types": ["c"], "missing": 7}
    model = GPUBoostRegressor(**params).fit(frame, np.arange(6), eval_set=[(frame[:2], [0, 1])])
    assert model.evals_result()["validation_0"]["rmse"] == pytest.approx([0], abs=1e-6)
    assert model.predict({"id": 2**60 + 1}) == pytest.approx([1])
    assert model.predict({"id": [2**60 + 2, None]}) == pytest.approx([2, 2])


def test_large_integer_matches_the_float_category_that_it_rounds_to():
    X = np.array([[2.0**60], [2.0**61], [np.nan]])
    model = fit_regressor(X, [1, 2, 3], **EXACT_FIT_PARAMS, feature_types=["c"])
    assert model.predict(np.array([[2**60 + 1], [2**61], [2**62]])) == pytest.approx([1, 2, 3])


@pytest.mark.parametrize("missing", [np.nan, 0])
def test_all_missing_column_gives_same_model_in_every_container(on_device, missing):
    X, y = make_linear_data(n_columns=4)
    X[:, 2:] = missing
    X[-1, 3] = 1  # the only value of its column
    names = list("abcd")

    def train_booster(data, label=y):
        return train(on_device, DMatrix(data, label, feature_names=names, missing=missing), 2)

    expected = train_booster(pd.DataFrame(X, columns=names))
    assert expected.model.schema.column_kinds.tolist() == ["float32", "float32", "empty", "float32"]
    assert train_booster(X).save_raw() == expected.save_raw()
    sparse_booster = train_booster(scipy.sparse.csr_array(X))
    sparse_booster.set_attr(sparse_input=None)  # only exports read it
    assert sparse_booster.save_raw() == expected.save_raw()
    batches = [(X[:100], y[:100]), (X[100:], y[100:])]
    assert train_booster(batches, None).save_raw() == expected.save_raw()
    X_filled = np.c_[X[:, :2], X[:, 0], X[:, 3]]
    np.testing.assert_array_equal(expected.predict(X_filled), expected.predict(X))


def test_polars_categorical_is_unordered(monkeypatch):
    # Narwhals gives this result before Polars 1.32.
    monkeypatch.setattr("narwhals.stable.v2.is_ordered_categorical", lambda series: True)
    frame = pl.DataFrame({"wood": ["elm", "ash"]}, {"wood": pl.Categorical})
    column = fit_regressor(frame, [0, 1]).get_booster().model.schema.columns[0]
    assert (column.kind, column.levels) == ("category", ("ash", "elm"))


@pytest.mark.parametrize("container", [pd.DataFrame, pa.table])
def test_float16_column_has_its_precision_in_a_frame(container):
    frame = container({"x": np.float16([0.1, 0.7, -999.9])})
    model = fit_regressor(frame, [1, 2, 3], **EXACT_FIT_PARAMS, missing=-999.9)
    assert model.predict({"x": [0.1, 0.7, None]}) == pytest.approx([1, 2, 3])
    assert model.get_booster().model.schema.column_kinds.tolist() == ["float16"]


def test_duplicate_dictionary_level_and_mixed_types_in_all_missing_column():
    levels = pa.DictionaryArray.from_arrays([0, 1, 2], ["a", "b", "a"], ordered=True)
    model = fit_regressor(
        pa.table({"c": levels, "empty": [None] * 3}), [0, 1, 0], **EXACT_FIT_PARAMS
    )
    loaded = GPUBoostRegressor().load_model(get_saved_model_bytes(model))
    assert loaded.predict({"c": ["a", "b"], "empty": [1, "a"]}) == pytest.approx([0, 1], abs=1e-6)
