"""Columns with more categories than a column can have bins."""

import numpy as np
import pandas as pd
import pytest

from gpuboost import Booster, DMatrix, train
from gpuboost.data import category_pooling

PARAMS = {"device": "numpy", "max_depth": 3}
# "c" and "e" tie for the third level.
CITIES = list("aaabbcefgheccebbaaia")
Y = np.array([ord(city) % 5 for city in CITIES], float)
FRAME = pd.DataFrame({"city": CITIES})


@pytest.fixture
def _limit_levels_to_three(monkeypatch):
    monkeypatch.setattr(category_pooling, "MAX_LEVELS", 3)


def get_levels(booster):
    return "".join(booster.model.schema.columns[0].levels)


@pytest.mark.usefixtures("_limit_levels_to_three")
def test_rare_categories_equal_missing_values_on_every_backend(on_device):
    pooled_frame = FRAME.where(FRAME.isin(list("abc")))
    expected = train(PARAMS, DMatrix(pooled_frame, Y), 1)
    booster = train(PARAMS | on_device, DMatrix(FRAME, Y), 1)
    assert get_levels(booster) == "abc"
    assert booster.save_raw() == expected.save_raw()


@pytest.mark.usefixtures("_limit_levels_to_three")
def test_pooling_is_independent_of_batches_dtype_and_continuation():
    expected = train(PARAMS, DMatrix(FRAME, Y), 2).save_raw()
    batches = [(FRAME[:8], Y[:8]), (FRAME[8:12], Y[8:12]), (FRAME[12:], Y[12:])]
    ordered_frame = FRAME.astype(pd.CategoricalDtype(sorted(set(CITIES)), ordered=True))
    for dmatrix in DMatrix(batches), DMatrix(ordered_frame, Y):
        assert train(PARAMS, dmatrix, 2).save_raw() == expected
        continued = train(PARAMS, dmatrix, 1, xgb_model=train(PARAMS, dmatrix, 1))
        np.testing.assert_array_equal(
            continued.predict(FRAME), Booster(model_file=expected).predict(FRAME)
        )
    with pytest.raises(ValueError, match="monotone"):
        train(PARAMS | {"monotone_constraints": [1]}, DMatrix(ordered_frame, Y), 1)


@pytest.mark.usefixtures("_limit_levels_to_three")
def test_continued_training_keeps_levels_and_adds_most_frequent_ones():
    first = train(PARAMS, DMatrix({"city": ["z", "f"]}, [0, 1]), 1)
    weights = FRAME["city"] != "a"
    assert get_levels(train(PARAMS, DMatrix(FRAME, Y, weight=weights), 1, xgb_model=first)) == "fzb"


def test_integer_column_above_limit_keeps_repeated_categories():
    codes = np.append(np.arange(66_000), [70_000, 70_001, 65_999] * 20)[:, None]
    booster = train(PARAMS | {"eta": 1}, DMatrix(codes, codes == 70_000, feature_types=["c"]), 1)
    loaded = Booster(PARAMS, model_file=booster.save_raw())
    assert loaded.model.schema.columns[0].levels == (65_999, 70_000, 70_001)
    assert loaded.predict(np.array([[70_000], [70_001], [5]])).round().tolist() == [1, 0, 0]
