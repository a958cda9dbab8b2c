"""A dict of columns is equivalent to the data frame of those columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpuboost import DMatrix, GPUBoostRegressor, train
from tests.datasets import get_saved_model_bytes

FRAME = pd.DataFrame(
    {
        "code": pd.Categorical([0, 1, 2] * 20),
        "grade": pd.Categorical(list("xyzy") * 15, list("zxy"), ordered=True),
        "size": np.float32([0.1, np.nan, 3, 4, 5] * 12),
    }
)
LABELS = np.sin(np.arange(60))
ARROW_TABLE = pa.table(FRAME)


@pytest.mark.parametrize(
    "columns",
    [
        dict(FRAME),
        {name: ARROW_TABLE[name] for name in FRAME},
        {name: ARROW_TABLE[name].combine_chunks() for name in FRAME},
        {**FRAME, "grade": pl.Series(list("xyzy") * 15, dtype=pl.Enum(list("zxy")))},
        {**FRAME, "size": np.ma.masked_equal(FRAME["size"].fillna(9).to_numpy(), 9)},
    ],
    ids=["pandas", "arrow chunked array", "arrow array", "polars enum", "masked array"],
)
def test_columns_preserve_categories_and_masks(columns):
    model = GPUBoostRegressor(n_estimators=3)
    expected_bytes = get_saved_model_bytes(model.fit(FRAME, LABELS))
    expected_predictions = model.predict(FRAME).tolist()
    assert get_saved_model_bytes(model.fit(columns, LABELS)) == expected_bytes
    assert model.predict(columns).tolist() == expected_predictions
    booster = train({}, DMatrix(columns, LABELS), 3)
    assert booster.predict(columns).tolist() == expected_predictions


def test_dict_of_lists_and_scalars_is_rejected():
    model = GPUBoostRegressor(n_estimators=1).fit({"a": [1, 2]}, [1, 2])
    with pytest.raises(ValueError, match="list for 'a' but a scalar for 'id'"):
        model.predict({"a": [1, 2], "id": "x"})
