"""The names of ``xgboost.dask``. ``gpuboost.distributed`` implements them."""

from gpuboost.distributed import DaskDMatrix, DaskQuantileDMatrix, inplace_predict, predict, train
from gpuboost.distributed.estimators import (
    DaskXGBClassifier,
    DaskXGBRanker,
    DaskXGBRegressor,
    DaskXGBRFClassifier,
    DaskXGBRFRegressor,
)

__all__ = [
    "DaskDMatrix",
    "DaskQuantileDMatrix",
    "DaskXGBClassifier",
    "DaskXGBRFClassifier",
    "DaskXGBRFRegressor",
    "DaskXGBRanker",
    "DaskXGBRegressor",
    "inplace_predict",
    "predict",
    "train",
]
