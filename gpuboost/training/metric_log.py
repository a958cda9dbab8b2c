"""Keep each round's metric sums in device memory, and read many rounds in one transfer."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import I64, I64Array, RoundStateArray
from gpuboost.training.evaluation import EvalSet, MetricEvaluator

MAX_LOGGED_ROUNDS = 32


def _write_metric_sums(
    index: I64,
    sums: I64Array,
    round_state: RoundStateArray,
    row_size: I64,
    offset: I64,
    log: I64Array,
) -> None:
    log[round_state["log_index"][0] * row_size + offset + index] = sums[index]


class _MetricLayout(NamedTuple):
    data_name: str
    metric_name: str
    finalize_score: Callable[..., float]
    fields: list[tuple[slice, tuple[int, ...]]]  # each array's columns in the log, and its shape


class MetricLog:
    """A queue of rounds. All of the evaluator's metrics must be built in."""

    def __init__(
        self, workspace: Workspace, evaluator: MetricEvaluator, eval_sets: list[EvalSet]
    ) -> None:
        self.workspace = workspace
        self.evaluator = evaluator
        self.eval_sets = eval_sets
        self._log: Array = None  # (MAX_LOGGED_ROUNDS, row size), allocated by the first round
        self._layouts: list[_MetricLayout] = []
        self._n_device_rows = 0
        self._host_rows = deque[np.ndarray]()

    def reserve_row(self) -> int:
        """The next round's ``log_index``."""
        if self._n_device_rows == MAX_LOGGED_ROUNDS:
            self._download_rows()
        self._n_device_rows += 1
        return self._n_device_rows - 1

    def write_row(self) -> None:
        """Compute the sums for the current margins, into the round state's row."""
        backend = self.workspace.backend
        row_size = 0
        arrays: list[tuple[Array, int]] = []
        self._layouts = []
        for eval_set in self.eval_sets:
            for name, pending_score in self.evaluator.launch_metrics(eval_set).items():
                fields = []
                for sums in pending_score.sums:
                    arrays.append((sums, row_size))
                    fields.append((slice(row_size, row_size + math.prod(sums.shape)), sums.shape))
                    row_size = fields[-1][0].stop
                self._layouts.append(
                    _MetricLayout(eval_set.name, name, pending_score.finalize_score, fields)
                )
        if self._log is None:
            self._log = backend.empty((MAX_LOGGED_ROUNDS, row_size), np.int64)
        for sums, offset in arrays:
            count = math.prod(sums.shape)
            backend.launch_elementwise(
                _write_metric_sums,
                count,
                sums,
                self.workspace.round_state,
                row_size,
                offset,
                self._log,
            )

    def _download_rows(self) -> None:
        self._host_rows.extend(
            self.workspace.backend.download_array(self._log[: self._n_device_rows])
        )
        self._n_device_rows = 0

    def pop_scores(self) -> dict[str, dict[str, float]]:
        """Each eval set's metrics after the oldest round that has not been read."""
        if not self._host_rows:
            self._download_rows()
        row = self._host_rows.popleft()
        scores: dict[str, dict[str, float]] = {eval_set.name: {} for eval_set in self.eval_sets}
        for data_name, metric_name, finalize_score, fields in self._layouts:
            arrays = []
            for columns, shape in fields:
                arrays.append(row[columns].reshape(shape))
            scores[data_name][metric_name] = finalize_score(*arrays)
        return scores
