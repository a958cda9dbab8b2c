"""Dates and durations are ordered features, independent of their unit and container."""

import datetime as dt

import numpy as np
import pytest

from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from tests.datasets import get_saved_model_bytes

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

# One unregularized tree, which reproduces the training labels.
EXACT_FIT_PARAMS = {"n_estimators": 1, "learning_rate": 1.0, "reg_lambda": 0}
TIMESTAMP = dt.datetime(2026, 3, 1, 12, 30)
DATETIMES = [
    dt.datetime(1969, 12, 31, 23, 59, 59, 1000),
    TIMESTAMP,
    None,
    TIMESTAMP.replace(microsecond=1000),
]
UTC_DATETIMES = [None if value is None else value.replace(tzinfo=dt.UTC) for value in DATETIMES]
DATES = [dt.date(1900, 1, 1), dt.date(2026, 3, 1), None, dt.date(2026, 3, 2)]
DURATIONS = [dt.timedelta(milliseconds=-1), dt.timedelta(0), None, dt.timedelta(400, 1)]
TIMES_OF_DAY = [dt.time(0, 0), dt.time(9, 30), None, dt.time(9, 30, 0, 1000)]
Y = [1.0, 2.0, 7.0, 4.0]


def iter_containers(values):
    """Yield a table with the column "time" in each supported container and unit."""
    columns = {"time": values}
    yield columns
    yield pd.DataFrame(columns)
    yield pd.DataFrame(columns, dtype=object)
    yield pl.DataFrame(columns)
    yield pa.table(columns)
    yield pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)
    yield [{"time": value} for value in values]
    series = pd.Series(values)
    if series.dtype.kind in "Mm":
        for unit in ("ms", "ns"):
            yield series.dt.as_unit(unit).to_frame("time")
        yield {"time": series.to_numpy()}
        yield {"time": list(series)}


def fit_regressor(values):
    return GPUBoostRegressor(**EXACT_FIT_PARAMS).fit({"time": values}, Y)


@pytest.mark.parametrize(
    "values",
    [DATETIMES, DATES, UTC_DATETIMES, DURATIONS, TIMES_OF_DAY],
    ids=["datetime", "date", "datetime_utc", "duration", "time of day"],
)
def test_model_is_independent_of_container_and_unit(values, on_device):
    reference = GPUBoostRegressor(**EXACT_FIT_PARAMS, device="numpy").fit({"time": values}, Y)
    expected_model_bytes = get_saved_model_bytes(reference)
    loaded_model = GPUBoostRegressor(**on_device).load_model(expected_model_bytes)
    for table in iter_containers(values):
        model = GPUBoostRegressor(**EXACT_FIT_PARAMS, **on_device).fit(table, Y)
        assert get_saved_model_bytes(model) == expected_model_bytes
        assert loaded_model.predict(table) == pytest.approx(Y)
    assert [loaded_model.predict({"time": value})[0] for value in values] == pytest.approx(Y)


def test_prediction_is_independent_of_time_zone():
    model = fit_regressor(UTC_DATETIMES)
    time_zone = dt.timezone(dt.timedelta(hours=1))
    local_datetimes = [
        None if value is None else value.astimezone(time_zone) for value in UTC_DATETIMES
    ]
    utc_frame = pl.DataFrame({"time": UTC_DATETIMES})
    tokyo_frame = utc_frame.select(pl.all().dt.convert_time_zone("Asia/Tokyo"))
    tables = list(iter_containers(local_datetimes))
    tables += [tokyo_frame, tokyo_frame.to_arrow(), tokyo_frame.to_pandas()]
    for table in tables:
        assert model.predict(table) == pytest.approx(Y)


def test_date_equals_midnight_and_future_dates_use_last_bin():
    model = fit_regressor(DATES)
    datetimes = np.array(["2026-03-01T23:59", "2026-03-02T00:00", "2300-01-01"], "M8[m]")
    assert model.predict({"time": datetimes}) == pytest.approx([2, 4, 4])
    assert model.predict({"time": pd.Series(pd.PeriodIndex(["2026-03"], freq="M"))}) == 2
    assert "[time<2026-03-02]" in model.get_booster().get_dump()[0]


@pytest.mark.parametrize(
    ("training_values", "test_values", "message"),
    [
        (DATETIMES, [1.0], "numbers, but it held dates"),
        (DATETIMES, ["2026-03-01"], "text.*held dates"),
        (DATETIMES, UTC_DATETIMES, "with a time zone.*without"),
        (DATETIMES, DURATIONS, "durations.*dates"),
        (Y, DATETIMES, "dates.*held numbers"),
        (list("abcd"), DURATIONS, "durations.*held text"),
    ],
)
def test_column_kind_mismatch_raises(training_values, test_values, message):
    model = fit_regressor(training_values)
    for table in ({"time": test_values}, {"time": test_values[0]}):
        with pytest.raises(TypeError, match=f"'time'.*{message}"):
            model.predict(table)


@pytest.mark.parametrize(
    ("training_values", "test_values"),
    [(DATETIMES, [TIMESTAMP, 5]), (Y, [5, np.timedelta64(3, "s")])],
)
def test_mixed_temporal_and_numeric_values_raise(training_values, test_values):
    model = fit_regressor(training_values)
    with pytest.raises(TypeError, match=r"'time'.*mixes"):
        model.predict({"time": test_values})


def test_all_missing_column_is_compatible_with_any_kind():
    model = GPUBoostRegressor(**EXACT_FIT_PARAMS, missing=0)
    model.fit({"time": DURATIONS, "empty": [pd.NaT] * 4}, Y)
    assert model.predict({"time": [np.nan], "empty": [TIMESTAMP]}) == 7
    # The missing-value sentinel applies only to numbers.
    assert model.predict({"time": dt.timedelta(0), "empty": 1}) == 2


def test_predict_accepts_date64_masked_array_and_extreme_timestamps():
    model = fit_regressor(DATES)
    dates = np.array([DATES[0], DATES[1], DATES[1], DATES[3]], "M8[ns]")
    masked_dates = np.ma.masked_array(dates, mask=[0, 0, 1, 0])
    for table in (pa.table({"time": pa.array(DATES, pa.date64())}), masked_dates[:, None]):
        assert model.predict(table) == pytest.approx(Y)
    extreme_timestamps = pd.DataFrame({"time": [pd.Timestamp.min, pd.Timestamp.max]})
    assert model.predict(extreme_timestamps) == pytest.approx([1, 4])


def test_column_kinds_are_inferred_from_list_of_rows():
    rows = [[5, np.timedelta64(3, "D"), np.datetime64("2020")]] * 4
    schema = GPUBoostRegressor(**EXACT_FIT_PARAMS).fit(rows, Y).get_booster().model.schema
    assert schema.column_kinds.tolist() == ["float64", "duration", "datetime"]


def test_duration_in_months_raises():
    with pytest.raises(TypeError, match=r"'time'.*months"):
        fit_regressor(np.arange(4).astype("m8[M]"))


def test_date_categories_match_by_value():
    frame = pd.DataFrame({"time": pd.Categorical(DATES)})
    model = GPUBoostRegressor(**EXACT_FIT_PARAMS).fit(frame, Y)
    for table in (
        frame.astype("M8[s]").astype("category"),
        {"time": ["1900-01-01", "2026-03-01", None, "2026-03-02"]},
    ):
        assert model.predict(table) == pytest.approx(Y)


@pytest.mark.parametrize("to_labels", [list, lambda dates: np.array(dates, "M8[ns]")])
def test_classifier_accepts_date_labels(to_labels):
    y = to_labels([dt.date(2021, 1, 1), dt.date(2022, 1, 1)] * 20)
    model = GPUBoostClassifier(n_estimators=3).fit(np.arange(40)[:, None] % 2, y)
    assert (model.predict([[1]]) == np.datetime64("2022-01-01")).all()
    assert model.explain([[1]]).reasons(output=model.classes_[1])[0][0].effect > 0
