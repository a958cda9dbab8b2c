"""The objectives of imported models whose link function XGBoost lacks. They cannot be trained."""

import math
from fractions import Fraction

import numpy as np

from gpuboost.backends.workspace import Workspace
from gpuboost.data.dataset import LabelInfo
from gpuboost.data.reductions import compute_weighted_mean
from gpuboost.formulas import links
from gpuboost.objectives import label_constraints
from gpuboost.objectives.base import GradientComputer, Objective
from gpuboost.objectives.classification import Softprob
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.intercept import MIN_MEAN, logit


class _RejectedGradients(GradientComputer):
    """Raises in the first round, so that a fit of no rounds still gives a constant baseline."""

    is_replayable = False

    def __init__(self, objective_name: str, n_outputs: int) -> None:
        super().__init__(n_outputs)
        self._objective_name = objective_name

    def compute_gradients(self, workspace: Workspace) -> None:
        raise ValueError(
            f"objective {self._objective_name} cannot be trained: it only predicts with a model "
            "from LightGBM or CatBoost. Train a new model with another objective"
        )


class LoadOnlyObjective(Objective):
    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer:
        return _RejectedGradients(self.name, len(base_margins))


def _compute_mean_label(label_info: LabelInfo) -> float:
    (labels,) = label_info.get_label_vectors()
    weights = label_info.get_weight_vector()
    return float(compute_weighted_mean(labels, weights, label_info.communicator))


class OneVersusAll(LoadOnlyObjective, Softprob):
    """A sigmoid per class, so a row's probabilities need not sum to 1."""

    default_metric = "merror"
    link = links.SIGMOID_LINK


class SquareRootRegression(LoadOnlyObjective):
    """The margin is the signed square root of the prediction."""

    default_metric = "rmse"
    link = links.SIGNED_SQUARE_LINK

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        mean = _compute_mean_label(label_info)
        return np.array([math.copysign(math.sqrt(abs(mean)), mean)])


class SoftplusRegression(LoadOnlyObjective):
    """It predicts the rate of an event whose probability is the sigmoid of the margin."""

    default_metric = "logloss"
    link = links.SOFTPLUS_LINK
    label_constraint = label_constraints.UNIT_INTERVAL

    @classmethod
    def get_response_link(cls) -> links.Link:
        return links.SIGMOID_LINK

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        mean = Fraction(_compute_mean_label(label_info))
        return np.array([logit(min(max(mean, MIN_MEAN), 1 - MIN_MEAN))])
