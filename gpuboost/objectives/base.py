"""The interface of an objective.

Shapes: margins are float64 (n_outputs, n_rows), and gradients float32 (n_outputs, 2, n_rows),
with the gradient before the hessian. A *margin* is a prediction before the link function.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from gpuboost.backends.protocol import LossInputs
from gpuboost.backends.workspace import Workspace
from gpuboost.data.dataset import Dataset, LabelInfo
from gpuboost.data.reductions import compute_power_of_two_bound
from gpuboost.formulas.links import IDENTITY_LINK, Link
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.label_constraints import LabelConstraint
from gpuboost.parameters.declaration import Parameter
from gpuboost.parameters.model_params import MODEL_PARAMETERS, ModelParams

MIN_HESSIAN = 1e-16  # as in XGBoost
_CUSTOM_OBJECTIVE_BASE_SCORE = 0.5  # as in XGBoost
# See `Objective.compute_loss_scale`.
_MIN_HESSIAN_UNIT = 1 / 16
_MIN_TOTAL_HESSIAN = 64


class ObjectiveParameter(Parameter):
    """A class attribute of an ``Objective`` that declares a training parameter of that name.

    Reading it from an instance returns the validated value.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        if MODEL_PARAMETERS.setdefault(name, self) is not self:
            raise ValueError(f"Parameter {name!r} is already declared")
        self.name = name

    def get_value(self, params: ModelParams) -> Any:
        return params.objective_params.get(self.name, self.default)

    def __get__(self, objective: Any, owner: type) -> Any:
        return self if objective is None else self.get_value(objective.params)


class GradientComputer(ABC):
    """Computes one training set's gradients in each round, and owns the buffers for that."""

    # Set if the backend may compute the next round's gradients while it adds the leaves.
    next_gradient_inputs: LossInputs | None = None
    # Whether `compute_gradients` is one call of `Backend.compute_gradients`.
    is_elementwise = False
    # Whether `compute_gradients` makes only backend calls, which a backend may record and replay.
    is_replayable = True

    def __init__(self, n_outputs: int) -> None:
        # Scale factors from the stored to the true gradients (per output) and hessians.
        self.grad_factors = [1.0] * n_outputs
        self.hess_factor = 1.0

    def scale_loss(self, factor: float) -> None:
        """Multiply the loss, and so every gradient and hessian, by ``factor``."""
        self.grad_factors = [grad_factor * factor for grad_factor in self.grad_factors]
        self.hess_factor *= factor

    @abstractmethod
    def compute_gradients(self, workspace: Workspace) -> None:
        """Write the weighted ``workspace.gradients`` for ``workspace.margins``."""


class Objective(ABC):
    """A loss function with its parameters. Most subclass ``elementwise.ElementwiseObjective``."""

    default_metric: ClassVar[str]
    link: ClassVar[Link] = IDENTITY_LINK
    label_constraint: ClassVar[LabelConstraint | None] = None

    is_classification: ClassVar[bool] = False
    is_multiclass: ClassVar[bool] = False  # one output per class, for one column of class indices
    is_ranking: ClassVar[bool] = False
    is_survival: ClassVar[bool] = False
    has_interval_labels: ClassVar[bool] = False  # each label is a lower and an upper bound
    has_output_per_label_column: ClassVar[bool] = False
    has_class_index_predictions: ClassVar[bool] = False  # `predict` returns the argmax

    def __init__(self, params: ModelParams) -> None:
        self.params = params

    @property
    def name(self) -> str:
        return self.params.objective

    @classmethod
    def get_response_link(cls) -> Link:
        """Return the link onto the labels' scale, which metrics and class probabilities use."""
        return cls.link

    def get_parameter_values(self) -> dict[str, Any]:
        """Return the values of the parameters that this class declares or inherits."""
        return {
            name: getattr(self, name)
            for name, parameter in MODEL_PARAMETERS.items()
            if getattr(type(self), name, None) is parameter
        }

    def get_default_metric_name(self) -> str:
        """Return ``default_metric``, with its ``@`` suffix if it has one."""
        return self.default_metric

    def check_world_size(self, world_size: int) -> None:  # noqa: B027 (an optional hook)
        """Raise ``ValueError`` if the rows cannot be split over ``world_size`` workers."""

    def build_label_info(self, dataset: Dataset) -> LabelInfo:
        return dataset.build_label_info(self.has_interval_labels)

    def count_outputs(self, label_info: LabelInfo) -> int:
        """Return the number of outputs of a new model."""
        if (self.params.num_class or 1) > 1:
            raise ValueError(f"num_class requires multi:softprob or multi:softmax, not {self.name}")
        return len(label_info.get_label_vectors()) if self.has_output_per_label_column else 1

    def estimate_output_count(self, dataset: Dataset) -> int:
        """Return the output count for time and memory estimates. ``dataset`` may be unvalidated."""
        if dataset.label_values is None:
            return 1
        labels = dataset.label_values.get_values()
        return 1 if labels.ndim == 1 else max(labels.shape[1], 1)

    def is_valid_output_count(self, n_outputs: int) -> bool:
        """Whether a loaded model may have ``n_outputs`` outputs."""
        return self.has_output_per_label_column or n_outputs == 1

    def count_label_predictions(self, n_outputs: int) -> int:
        """Return how many of the first outputs predict a label, and so are scored by a metric."""
        return n_outputs

    def get_output_names(self, n_outputs: int) -> list[str]:
        """Return a distinct name for each output."""
        return list(map(str, range(n_outputs)))

    def check_labels(self, dataset: Dataset, n_outputs: int) -> None:
        """Validate the labels before rows are dropped or sorted, so errors report input indices."""
        n_columns = len(self.build_label_info(dataset).get_label_vectors())
        expected_columns = n_outputs if self.has_output_per_label_column else 1
        if n_columns != expected_columns:
            raise ValueError(
                f"{dataset.label_name} has {n_columns} columns, "
                f"but {self.name} needs {expected_columns}"
            )
        if self.label_constraint is not None:
            self.label_constraint.check_labels(dataset, self.name)

    @staticmethod
    def convert_base_score(base_score: float) -> float:
        """Convert ``base_score`` to a margin by applying the inverse of ``link``."""
        return float(base_score)

    @classmethod
    def convert_base_scores(cls, base_scores: Sequence[float]) -> np.ndarray:
        """Convert one base score per output to margins."""
        return np.array([cls.convert_base_score(score) for score in base_scores])

    def compute_intercepts(self, label_info: LabelInfo, n_outputs: int) -> np.ndarray:
        """Return the constant margins (n_outputs,) that minimize the loss."""
        return np.zeros(n_outputs)

    def compute_base_margins(
        self, label_info: LabelInfo, n_outputs: int, has_custom_gradients: bool
    ) -> np.ndarray:
        """Return the initial margins (n_outputs,): from ``base_score``, or else the intercepts."""
        base_score = self.params.base_score
        if base_score is None:
            if not has_custom_gradients:
                return self.compute_intercepts(label_info, n_outputs)
            base_score = _CUSTOM_OBJECTIVE_BASE_SCORE
        scores = base_score if isinstance(base_score, list) else [base_score] * n_outputs
        if len(scores) != n_outputs:
            raise ValueError(f"base_score has {len(scores)} values for {n_outputs} outputs")
        return self.convert_base_scores(scores)

    def estimate_hessian_unit(self, label_info: LabelInfo, base_margins: np.ndarray) -> float:
        """A typical row's hessian before weighting, if the labels' scale can make it tiny."""
        return 1.0

    def estimate_imbalance_factor(self, base_margins: np.ndarray) -> float:
        """The factor, at most 1, by which a rare class or event reduces the total hessian."""
        return 1.0

    def compute_loss_scale(
        self, device_labels: DeviceLabels, base_margins: np.ndarray, unit: float | None = None
    ) -> float:
        """A power of two to multiply the loss by. It is 1 unless the trees could hardly split.

        ``min_child_weight`` and ``reg_lambda`` assume hessians of about 1 per row. If the unit of
        the weights or the labels makes all hessians together comparable to those two, the loss is
        scaled to meet that assumption. Its minimum stays the same. ``unit`` replaces the result
        of ``estimate_hessian_unit``.
        """
        label_info = device_labels.label_info
        if unit is None:
            unit = self.estimate_hessian_unit(label_info, base_margins)
        if unit >= _MIN_HESSIAN_UNIT and label_info.weight_values is None:
            return 1.0
        total_hessian = unit * device_labels.total_weight
        mean_hessian = total_hessian / label_info.communicator.allreduce_sum(device_labels.n_rows)
        # Larger values than the defaults are the user's choice, and do not cause scaling.
        regularization = min(max(self.params.min_child_weight, self.params.reg_lambda), 1.0)
        total_hessian *= self.estimate_imbalance_factor(base_margins)
        if (
            mean_hessian >= _MIN_HESSIAN_UNIT
            or total_hessian >= _MIN_TOTAL_HESSIAN * regularization
        ):
            return 1.0
        # The scaled mean is from 0.75 to 1.5, so that equal weights become 1 if they can.
        return 2 / compute_power_of_two_bound(np.array([mean_hessian * (4 / 3)]))

    @abstractmethod
    def create_gradient_computer(
        self, device_labels: DeviceLabels, base_margins: np.ndarray
    ) -> GradientComputer: ...

    def make_ideal_predictions(self, labels: np.ndarray, n_outputs: int) -> np.ndarray | None:
        """Return near-optimal predictions (n_outputs, n_rows), or None if the labels define none.

        ``metrics.direction`` probes a user's metric with them.
        """
        return np.broadcast_to(labels, (n_outputs, labels.shape[1]))

    def get_validation_weight_factors(self, dataset: Dataset) -> np.ndarray | None:
        """Return the loss's internal row weights, which also apply to validation, or None."""
        return None
