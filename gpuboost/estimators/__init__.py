"""The scikit-learn estimators. They validate their arguments and delegate to the engine."""

from gpuboost.estimators.classifier import GPUBoostClassifier
from gpuboost.estimators.ranker import GPUBoostRanker
from gpuboost.estimators.regressor import GPUBoostRegressor

__all__ = ["GPUBoostClassifier", "GPUBoostRanker", "GPUBoostRegressor"]
