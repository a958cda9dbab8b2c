"""The input and the output of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuboost.booster import Booster
from gpuboost.callback import LearningRateScheduler
from gpuboost.collective.communicator import CollectiveAborted
from gpuboost.engine.progress import ProgressCallback
from gpuboost.parameters.config import get_config
from gpuboost.training.loop import EvalHistory
from gpuboost.training.model_config import ModelConfig
from gpuboost.tuning.result import SearchResult
from gpuboost.utils.terminal import is_interactive_stderr


@dataclass(frozen=True)
class TrainingResult:
    booster: Booster
    history: EvalHistory
    device_name: str  # where it ran


@dataclass(frozen=True)
class Checkpoint:
    """The completed rounds of a distributed fit that was aborted."""

    booster: Booster
    history: EvalHistory
    remaining_rounds: int
    early_stopping_rounds: int | None


class TrainingAborted(CollectiveAborted):
    """A collective operation failed after boosting had begun."""

    def __init__(self, reason: str, checkpoint: Checkpoint) -> None:
        super().__init__(reason)
        self.checkpoint = checkpoint


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(ModelConfig):
    """All arguments of a fit, except the data."""

    callbacks: Sequence[Any] | None = None
    early_stopping_rounds: int | None = None
    maximize: bool | None = None
    is_tuning_enabled: bool = False  # whether to search for the parameters that are not set
    search_callback: Callable[[SearchResult], None] | None = None
    is_resumed_new_model: bool = False  # whether `initial_model` is a checkpoint of a new model
    n_folds: int | None = None  # an integer `cv`; the dataset holds the splits of any other

    class_weights: Any = None  # per class, from `class_weight`; eval sets use the same

    verbose: bool | int | None = None  # None shows a progress bar; True or a period prints lines
    show_stdv: bool = False
    logger: Callable[[str], Any] | None = None  # replaces stdout
    progress_callback: ProgressCallback | None = None  # replaces the local progress bar

    @property
    def is_new_model(self) -> bool:
        """Whether the user passed no ``xgb_model``."""
        return self.initial_model is None or self.is_resumed_new_model

    def count_custom_outputs(self) -> int | None:
        """The hyperparameter search needs a label column per output."""
        return None if self.is_tuning_enabled else super().count_custom_outputs()

    def should_show_progress_bar(self) -> bool:
        is_verbose = self.runtime_params.verbosity and get_config()["verbosity"]
        return self.verbose is None and bool(is_verbose) and is_interactive_stderr()

    def resume_from_checkpoint(self, checkpoint: Checkpoint) -> "TrainingConfig":
        """The configuration that trains the rounds which ``checkpoint`` lacks."""
        first_round = self.initial_model.n_rounds if self.initial_model else 0
        n_rounds = self.resolve_params().n_estimators
        callbacks = [
            callback.align_to_first_round(first_round, n_rounds)
            if isinstance(callback, LearningRateScheduler)
            else callback
            for callback in self.callbacks or ()
        ]
        user_params = {"n_estimators": checkpoint.remaining_rounds}
        return replace(
            self,
            runtime_params=replace(self.runtime_params, user_params=user_params),
            initial_model=checkpoint.booster.model,
            callbacks=callbacks,
            early_stopping_rounds=checkpoint.early_stopping_rounds,
            is_tuning_enabled=False,
            is_resumed_new_model=self.is_new_model,
        )
