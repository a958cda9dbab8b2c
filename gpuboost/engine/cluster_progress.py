"""Send a distributed fit's log lines and progress from rank 0 to the client."""

import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gpuboost.engine.config import TrainingConfig
from gpuboost.engine.progress import ProgressBar

_REPORT_INTERVAL_SECONDS = 0.25  # every event passes through the scheduler

# The latest progress of each running fit. Dask never deletes a topic, so fits share one.
_progress_by_fit: dict[str, tuple[int, int, str] | None] = {}


def _handle_event(event: tuple[float, Any]) -> None:
    _, message = event
    if isinstance(message, str):
        print(message, end="")
    elif message[0] in _progress_by_fit:
        _progress_by_fit[message[0]] = message[1:]


def _discard_line(line: str) -> None:
    """The logger of every rank but 0."""


class ProgressReporter:
    """Created on the client and sent to the workers."""

    def __init__(self, client: Any, config: TrainingConfig) -> None:
        self.topic = f"gpuboost-{client.id}"
        self.fit_id = uuid.uuid4().hex
        self.has_progress_bar = config.should_show_progress_bar()
        self._next_report_time = 0.0

    def _report_progress(
        self, log_event: Callable, completed: int, total: int, status: str
    ) -> None:
        if completed == total or time.monotonic() >= self._next_report_time:
            log_event((self.fit_id, completed, total, status))
            self._next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS

    def redirect_output(self, config: TrainingConfig, worker: Any, rank: int) -> TrainingConfig:
        """A worker's ``config``, which writes to the client instead of its own terminal."""
        # A local worker shares the client's terminal, where it would draw a second bar.
        config = replace(config, runtime_params=replace(config.runtime_params, verbosity=0))
        if rank != 0:
            return replace(config, logger=_discard_line)
        log_event = partial(worker.log_event, self.topic)
        report_progress = partial(self._report_progress, log_event)
        return replace(
            config,
            logger=log_event,
            progress_callback=report_progress if self.has_progress_bar else None,
        )


class ProgressListener:
    """Receives a fit's events on the client."""

    def __init__(self, client: Any, config: TrainingConfig) -> None:
        self.reporter = ProgressReporter(client, config)
        self._progress_bar = ProgressBar()
        _progress_by_fit[self.reporter.fit_id] = None
        if config.verbose or self.reporter.has_progress_bar:
            client.subscribe_topic(self.reporter.topic, _handle_event)

    def update_progress_bar(self) -> None:
        progress = _progress_by_fit[self.reporter.fit_id]
        if progress:
            self._progress_bar.update_progress(*progress)

    def close(self) -> None:
        del _progress_by_fit[self.reporter.fit_id]
        self._progress_bar.close()
