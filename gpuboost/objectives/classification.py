"""Classification objectives.

They compute in float32, which is several times faster on vector units and consumer GPUs.
"""

import math
from abc import abstractmethod
from fractions import Fraction

import numpy as np

from gpuboost.codegen.tracer import F32, F64, Bool, LossParams
from gpuboost.collective.communicator import Communicator
from gpuboost.data import label_validation
from gpuboost.data.dataset import Dataset, LabelInfo
from gpuboost.data.reductions import (
    apply_elementwise,
    compute_exact_sum,
    compute_fraction_log,
    compute_weighted_mean,
    multiply_by_weight,
    sum_by_class,
)
from gpuboost.data.row_values import Vector
from gpuboost.formulas import links
from gpuboost.formulas.math import exp, maximum
from gpuboost.objectives import label_constraints
from gpuboost.objectives.base import MIN_HESSIAN, ObjectiveParameter
from gpuboost.objectives.elementwise import ElementwiseObjective
from gpuboost.objectives.intercept import MIN_MEAN, estimate_label_unit, logit
from gpuboost.parameters.validation import make_interval_validator

_MAX_INFERRED_CLASSES = 10_000


def compute_positive_weight(label: F64, unused: F64, positive_weight: F64) -> F64:
    return np.where(label == 1.0, positive_weight, 1.0)


class BinaryObjective(ElementwiseObjective):
    """One output per label column, with labels from 0 to 1."""

    is_classification = True
    scale_pos_weight = ObjectiveParameter(
        1.0,
        "float, default=1",
        "Weight multiplier of the rows labeled 1, for the logistic and hinge losses.",
        make_interval_validator("[0, 1e15]"),
    )

    def build_loss_params(self, n_outputs: int) -> np.ndarray:
        loss_params = super().build_loss_params(n_outputs)
        loss_params["positive_weight"] = self.scale_pos_weight
        return loss_params

    @abstractmethod
    def convert_mean_label(self, mean_label: Fraction) -> float:
        """The intercept for this weighted mean of the labels."""

    def compute_intercept(
        self, labels: Vector, weights: Vector | None, communicator: Communicator
    ) -> float:
        # If all labels are 1, scaling them changes nothing, and a scale of 0 would leave no weight.
        if self.scale_pos_weight != 1 and communicator.allreduce_any(
            labels.min(initial=1) < 1 or labels.max(initial=1) > 1
        ):
            factors = apply_elementwise(
                compute_positive_weight, labels, scalar=self.scale_pos_weight
            )
            if weights is not None:
                factors = apply_elementwise(multiply_by_weight, factors, weights)
            weights = factors
        return self.convert_mean_label(compute_weighted_mean(labels, weights, communicator))

    def get_validation_weight_factors(self, dataset: Dataset) -> np.ndarray | None:
        if self.scale_pos_weight == 1 or dataset.label.ndim > 1:
            return None
        return np.where(dataset.label == 1, self.scale_pos_weight or 1.0, 1.0)


class BinaryLogistic(BinaryObjective):
    """The log loss."""

    default_metric = "logloss"
    link = links.SIGMOID_LINK
    label_constraint = label_constraints.UNIT_INTERVAL

    @staticmethod
    def compute_gradient(
        margin: F64, label: F32, upper: F32, loss_params: LossParams
    ) -> tuple[F32, F32]:
        # Both probabilities are computed directly, since 1 - p loses a confident row's gradient.
        odds = exp(-np.abs(margin.astype(np.float32)))
        max_probability = 1.0 / (1.0 + odds)
        min_probability = odds * max_probability
        positive_probability = np.where(margin >= 0.0, max_probability, min_probability)
        negative_probability = np.where(margin >= 0.0, min_probability, max_probability)
        weight = np.where(label == 1.0, loss_params["positive_weight"], 1.0)
        grad = positive_probability * (1.0 - label) - negative_probability * label
        return grad * weight, maximum(max_probability * min_probability, MIN_HESSIAN) * weight

    @staticmethod
    def convert_base_score(base_score: float) -> float:
        return logit(base_score)

    def estimate_hessian_unit(self, label_info: LabelInfo, base_margins: np.ndarray) -> float:
        return estimate_label_unit(label_info)

    def estimate_imbalance_factor(self, base_margins: np.ndarray) -> float:
        """The odds of the rarer class."""
        return float(exp(np.float64(-np.abs(base_margins).max())))

    def convert_mean_label(self, mean_label: Fraction) -> float:
        return logit(min(max(mean_label, MIN_MEAN), 1 - MIN_MEAN))

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray:
        return 0.005 + 0.99 * labels


class LogisticRegression(BinaryLogistic):
    """The log loss, for labels that are probabilities."""

    default_metric = "rmse"


class RawLogistic(BinaryLogistic):
    """The log loss. Predictions and ``base_score`` are margins."""

    link = links.IDENTITY_LINK

    @classmethod
    def get_response_link(cls) -> links.Link:
        return links.SIGMOID_LINK

    @staticmethod
    def convert_base_score(base_score: float) -> float:
        return float(base_score)

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray:
        probabilities = super().make_ideal_predictions(labels, n_outputs)
        return np.log(probabilities / (1 - probabilities))


class Hinge(BinaryObjective):
    """max(0, 1 - margin * sign), where the sign of a label is -1 or 1."""

    default_metric = "error"
    link = links.STEP_LINK
    label_constraint = label_constraints.BINARY

    @staticmethod
    def compute_gradient(
        margin: F64, label: F32, upper: F32, loss_params: LossParams
    ) -> tuple[F32, F32]:
        sign = 2.0 * label - 1.0
        weight = np.where(label == 1.0, loss_params["positive_weight"], 1.0)
        hess = np.where(margin * sign.astype(np.float64) < 1.0, weight, 0.0)
        return -sign * hess, hess

    def convert_mean_label(self, mean_label: Fraction) -> float:
        return 1.0 if 2 * mean_label > 1 else -1.0


class Softprob(ElementwiseObjective):
    """The multiclass log loss. It predicts each class's probability."""

    default_metric = "mlogloss"
    link = links.SOFTMAX_LINK
    label_constraint = label_constraints.CLASS_INDEX
    is_classification = True
    is_multiclass = True
    has_output_per_label_column = False

    @staticmethod
    def compute_gradient(term: F32, total: F32, is_label: Bool) -> tuple[F32, F32]:
        """Takes a class's ``compute_softmax_term`` and the row's sum of them.

        The hessian is |p - y|, not the textbook p(1 - p).
        """
        grad = np.where(is_label, term - total, term) / total
        return grad, maximum(np.abs(grad), MIN_HESSIAN)

    def count_outputs(self, label_info: LabelInfo) -> int:
        num_class = self.params.num_class
        max_label = max(labels.max(initial=1) for labels in label_info.get_label_vectors())
        inferred_count = label_info.communicator.allreduce_max(int(max_label)) + 1
        if num_class == 1 or (not num_class and inferred_count > _MAX_INFERRED_CLASSES):
            raise ValueError(f"{self.name} needs num_class, of at least 2")
        return num_class or inferred_count

    def estimate_output_count(self, dataset: Dataset) -> int:
        max_label = 0
        if dataset.label_values is not None:
            max_label = int(dataset.label_values.get_values().max(initial=0))
        return max(self.params.num_class or 1, max_label + 1)

    def is_valid_output_count(self, n_outputs: int) -> bool:
        return n_outputs > 1

    def check_labels(self, dataset: Dataset, n_outputs: int) -> None:
        super().check_labels(dataset, n_outputs)
        (labels,) = self.build_label_info(dataset).get_label_vectors()
        if labels.max(initial=0) >= n_outputs:
            is_invalid = dataset.label >= n_outputs
            requirement = f"must be below {n_outputs}"
            label_validation.check_row_values(
                dataset.label_name, dataset.label, is_invalid, requirement
            )

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        """The logarithms of the class frequencies, centered."""
        communicator = label_info.communicator
        (labels,) = label_info.get_label_vectors()
        weights = label_info.get_weight_vector()
        if weights is None:
            total_weight = communicator.allreduce_sum(len(labels))
        else:
            total_weight = compute_exact_sum(weights, communicator)
        logs = [
            compute_fraction_log(class_weight / total_weight or MIN_MEAN)
            for class_weight in sum_by_class(labels, weights, n_outputs, communicator)
        ]
        return np.array(logs) - math.fsum(logs) / n_outputs

    def estimate_imbalance_factor(self, base_margins: np.ndarray) -> float:
        """The ratio of the lowest class frequency to the highest."""
        return float(exp(np.float64(-np.ptp(base_margins))))

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray:
        return 0.01 / n_outputs + 0.99 * (labels == np.arange(n_outputs)[:, None])


class Softmax(Softprob):
    """The multiclass log loss. It predicts the index of the most probable class."""

    has_class_index_predictions = True
