"""Plots of models and explanations. Matplotlib is imported only when a plot function is called."""

from gpuboost.plotting.dot import to_graphviz
from gpuboost.plotting.importance import plot_importance
from gpuboost.plotting.learning_curve import plot_learning_curve
from gpuboost.plotting.summary import plot_shap_summary
from gpuboost.plotting.tree import plot_tree
from gpuboost.plotting.waterfall import plot_waterfall

__all__ = [
    "plot_importance",
    "plot_learning_curve",
    "plot_shap_summary",
    "plot_tree",
    "plot_waterfall",
    "to_graphviz",
]
