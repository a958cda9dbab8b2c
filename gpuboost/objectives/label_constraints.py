"""Conditions that objectives and metrics put on labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuboost.data import label_validation
from gpuboost.data.dataset import Dataset


class LabelConstraint(NamedTuple):
    """A condition on each label.

    If it holds for the minimum, the maximum and one non-integer label, it must hold for all: a GPU
    checks only those.
    """

    description: str
    is_satisfied: Callable[[np.ndarray], np.ndarray]

    def check_labels(self, dataset: Dataset, required_by: str) -> None:
        """Raise ``ValueError`` for the first row of positive weight that violates it."""
        if dataset.label_values is None:
            return
        device_vector = dataset.label_values.device_vector
        if device_vector is not None and self.is_satisfied(device_vector.summary_values).all():
            return
        is_invalid = ~self.is_satisfied(dataset.label)
        weights = dataset.get_host_row_weights()
        if weights is not None:
            is_invalid = (is_invalid.T & (weights > 0)).T
        requirement = f"must be {self.description} for {required_by}"
        label_validation.check_row_values(
            dataset.label_name, dataset.label, is_invalid, requirement
        )


ABOVE_MINUS_ONE = LabelConstraint("above -1", lambda labels: labels > -1)
NON_NEGATIVE = LabelConstraint("at least 0", lambda labels: labels >= 0)
POSITIVE = LabelConstraint("above 0", lambda labels: labels > 0)
UNIT_INTERVAL = LabelConstraint("from 0 to 1", lambda labels: (labels >= 0) & (labels <= 1))
BINARY = LabelConstraint("0 or 1", lambda labels: (labels == 0) | (labels == 1))
CLASS_INDEX = LabelConstraint(
    "a non-negative integer", lambda labels: (labels >= 0) & (labels == np.rint(labels))
)
