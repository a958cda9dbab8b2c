"""The result of the hyperparameter search."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuboost.data.dataset import Dataset


@dataclass(frozen=True)
class TrialScore:
    """One configuration that the search scored, by ``SearchResult.metric_name``."""

    params: dict[str, Any]  # the constructor parameters that it adds to those of the user
    fold_scores: list[float]
    score: float  # the mean of `fold_scores`, weighted by the folds' row counts


@dataclass(frozen=True)
class FoldMargins:
    """The margins of the selected configuration on rows that it was not trained on."""

    # This rank's rows, sorted by group. Its `row_indices` refer to its `table`, which is that of
    # the training data unless the search was scored on an eval set.
    validation_set: Dataset
    margins: np.ndarray  # float64 (n_outputs, n_rows), on the host, including any base margin


@dataclass(frozen=True)
class SearchResult:
    """The lists are empty if there are too few rows for a validation split."""

    params: dict[str, Any]  # of the final fit
    metric_name: str = ""  # of the user's last `eval_metric`, or else the objective's metric
    is_maximized: bool = False
    trials: list[TrialScore] = field(default_factory=list)
    best_index: int = 0  # the trial that `params` and `fold_margins` are derived from
    fold_margins: list[FoldMargins] = field(default_factory=list)
    full_to_train_ratio: float = 1.0  # the dataset's row count over that of a fold's training set
