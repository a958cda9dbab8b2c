"""The classes of the native API under the import path of ``xgboost.core``."""

from gpuboost.booster import Booster
from gpuboost.data.adapters.batches import DataIter
from gpuboost.dmatrix import DMatrix, ExtMemQuantileDMatrix, QuantileDMatrix
from gpuboost.utils.errors import XGBoostError

__all__ = [
    "Booster",
    "DMatrix",
    "DataIter",
    "ExtMemQuantileDMatrix",
    "QuantileDMatrix",
    "XGBoostError",
]
