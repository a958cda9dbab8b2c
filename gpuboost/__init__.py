"""Gradient-boosted trees that give one identical model on NVIDIA GPUs and CPUs.

``GPUBoostClassifier``, ``GPUBoostRegressor`` and ``GPUBoostRanker`` are scikit-learn estimators.
``XGBClassifier`` and the other ``XGB`` classes are the same with XGBoost's defaults.
``train``, ``cv``, ``DMatrix``, ``Booster`` and ``gpuboost.callback`` follow XGBoost's native API,
and ``gpuboost.dask`` follows ``xgboost.dask``. The ``plot_*`` functions require Matplotlib.

Examples
--------
>>> import gpuboost
>>> X = {"credit": ["bad", "good"] * 10, "salary": [50, 60] * 10}
>>> model = gpuboost.GPUBoostClassifier(n_estimators=5, device="numpy")
>>> model.fit(X, ["declined", "approved"] * 10).predict({"credit": "good", "salary": 60}).tolist()
['approved']
"""

import importlib
from types import ModuleType

from gpuboost import callback
from gpuboost import core as core
from gpuboost._version import __version__ as __version__
from gpuboost.booster import Booster
from gpuboost.compilation import compile_kernels
from gpuboost.data.adapters.batches import DataIter
from gpuboost.dmatrix import DMatrix, ExtMemQuantileDMatrix, QuantileDMatrix
from gpuboost.engine.api import cv, train
from gpuboost.estimators import GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor
from gpuboost.parameters.config import config_context, get_config, set_config
from gpuboost.plotting import (
    plot_importance,
    plot_learning_curve,
    plot_shap_summary,
    plot_tree,
    plot_waterfall,
    to_graphviz,
)
from gpuboost.sklearn import (
    XGBClassifier,
    XGBModel,
    XGBRanker,
    XGBRegressor,
    XGBRFClassifier,
    XGBRFRegressor,
)
from gpuboost.utils.errors import XGBoostError as XGBoostError

__all__ = [
    "Booster",
    "DMatrix",
    "DataIter",
    "ExtMemQuantileDMatrix",
    "GPUBoostClassifier",
    "GPUBoostRanker",
    "GPUBoostRegressor",
    "QuantileDMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRFClassifier",
    "XGBRFRegressor",
    "XGBRanker",
    "XGBRegressor",
    "callback",
    "compile_kernels",
    "config_context",
    "cv",
    "get_config",
    "plot_importance",
    "plot_learning_curve",
    "plot_shap_summary",
    "plot_tree",
    "plot_waterfall",
    "set_config",
    "to_graphviz",
    "train",
]


def __getattr__(name: str) -> ModuleType:
    """Import ``gpuboost.dask`` on first use, because Dask is optional and slow to import."""
    if name == "dask":
        return importlib.import_module("gpuboost.dask")
    raise AttributeError(f"module 'gpuboost' has no attribute {name!r}")
