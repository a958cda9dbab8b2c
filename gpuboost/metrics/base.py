"""The interface of a built-in metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gpuboost.backends.links import apply_link
from gpuboost.backends.protocol import Array
from gpuboost.data.dataset import Dataset
from gpuboost.formulas.links import IDENTITY_LINK, Link
from gpuboost.objectives.base import Objective
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.label_constraints import LabelConstraint


class PendingScore(NamedTuple):
    """A metric whose sums a GPU may still be computing."""

    sums: list[Array]  # int64, in the backend's memory
    finalize_score: Callable[..., float]  # takes host copies of `sums`; retains no temporaries


class MetricInputs:
    """One dataset's margins in one round, with the predictions cached by link function."""

    def __init__(self, device_labels: DeviceLabels, margins: Array, objective: Objective) -> None:
        self.device_labels = device_labels
        self.margins = margins
        self.objective = objective
        self._predictions_by_link = {IDENTITY_LINK: margins}

    def get_predictions(self, link: Link | None = None) -> Array:
        """Return ``link`` applied to the margins. The default is the objective's link."""
        link = link or self.objective.link
        if link not in self._predictions_by_link:
            backend = self.device_labels.backend
            self._predictions_by_link[link] = apply_link(backend, link, self.margins)
        return self._predictions_by_link[link]


@dataclass(frozen=True, kw_only=True)
class Metric(ABC):
    """An entry of ``registry.METRICS``. ``resolve_metric`` copies it with the user's name."""

    maximize: bool = False
    label_constraint: LabelConstraint | None = None
    objective_class: type[Objective] | None = None  # the required objective type, if any
    supports_multiclass: bool = False

    name: str = ""  # including the "@" and "-" suffixes
    argument: float | None = None  # the number after "@"
    has_minus_suffix: bool = False

    def has_valid_suffix(self) -> bool:
        return self.argument is None and not self.has_minus_suffix

    def supports_objective(self, objective: Objective) -> bool:
        if objective.is_multiclass and not self.supports_multiclass:
            return False
        return self.objective_class is None or isinstance(objective, self.objective_class)

    def check_labels(self, dataset: Dataset, objective: Objective, n_outputs: int) -> None:
        if self.label_constraint is not None and not objective.is_multiclass:
            self.label_constraint.check_labels(dataset, f"eval_metric {self.name!r}")

    @abstractmethod
    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        """Compute the metric's sums without synchronizing."""
