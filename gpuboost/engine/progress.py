"""A progress bar for long fits, shown on a terminal or in a notebook but not in a log."""

import time
from collections.abc import Callable
from typing import Any

from gpuboost.callback import format_latest_scores
from gpuboost.training.loop import EvalHistory

_DISPLAY_DELAY_SECONDS = 2.0
_ESTIMATED_FINAL_ROUNDS = 1000  # until the search has selected them

# Takes the number of completed rounds, the number of all rounds, and a status text.
ProgressCallback = Callable[[int, int, str], Any]


class ProgressBar:
    """Appears once a fit has run for ``_DISPLAY_DELAY_SECONDS``."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._start_time = time.monotonic()

    def update_progress(self, completed: int, total: int, status: str) -> None:
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(completed - self._bar.n)
        elif time.monotonic() - self._start_time >= _DISPLAY_DELAY_SECONDS:
            from tqdm import tqdm

            self._bar = tqdm(
                desc="gpuboost", total=total, initial=completed, unit="round", postfix=status
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class ProgressTracker:
    """Counts the rounds of the parameter search, if there is one, and then those of the fit."""

    def __init__(self, callback: ProgressCallback | None) -> None:
        self._callback = callback
        self._search_rounds = 0

    def report_search_progress(self, completed: int, total: int, status: str) -> None:
        self._search_rounds = total
        if self._callback:
            self._callback(completed, total + _ESTIMATED_FINAL_ROUNDS, status)

    def report_boosting_progress(self, completed: int, total: int, history: EvalHistory) -> None:
        if self._callback:
            status = " ".join(format_latest_scores(history, show_stdv=False)[-2:])
            self._callback(self._search_rounds + completed, self._search_rounds + total, status)
