"""The state of a ``Booster``, which is empty, holds a model, or exposes one that is in training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpuboost.booster.session import TrainingSession, create_untrained_model
from gpuboost.data.dataset import Dataset
from gpuboost.inference.predictor import Predictor
from gpuboost.model.model import Model
from gpuboost.objectives.custom import CustomObjective
from gpuboost.parameters.runtime_params import RuntimeParams
from gpuboost.training.loop import BoostingLoop
from gpuboost.training.model_config import ModelConfig


def check_is_dmatrix(name: str, data: Any) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"{name} must be a gpuboost.DMatrix, not {type(data).__name__}")


class BoosterBase:
    def __init__(self, cache: Sequence[Dataset] | None) -> None:
        self.device: str | None = None
        self.n_jobs: int | None = None
        self._eval_metrics: list[str] = []
        self._is_default_metric_disabled = False
        self._is_unpickled = False  # if so, `device` may name a GPU of another machine
        self._declared_feature_types: list[str] | None = None  # in training; not saved
        # The sources of the model, in order of precedence.
        self._boosting_loop: BoostingLoop | None = None  # during a fit
        self._session: TrainingSession | None = None  # after `update`
        self._model: Model | None = None
        # These four are used only until there is a model.
        self._pending_num_target: int | None = None
        self._pending_params: dict[str, Any] = {}
        self._pending_attributes: dict[str, str] = {}
        self._cache = list(cache or ())
        for dataset in self._cache:
            check_is_dmatrix("Each element of cache", dataset)

    @property
    def model(self) -> Model:
        """The internal representation. It is not part of the public API."""
        if self._boosting_loop is not None:
            return self._boosting_loop.states[0].get_model()
        if self._session is not None:
            return self._session.get_model()
        if self._model is not None:
            return self._model
        if not self._cache:
            raise ValueError("This Booster is empty: get one from train, or call load_model")
        model = create_untrained_model(self._build_model_config(None), self._cache[0])
        return replace(model, attributes=self._pending_attributes)

    def _is_empty(self) -> bool:
        return self._model is None and self._session is None and self._boosting_loop is None

    def _replace_model(self, model: Model | None, session: TrainingSession | None = None) -> None:
        self._model = model
        self._session = session
        self._pending_num_target = None
        self._pending_params = {}
        self._pending_attributes = {}
        self._cache = []

    def _build_model_config(self, custom_objective: CustomObjective | None) -> ModelConfig:
        """The configuration with which training would continue."""
        return ModelConfig(
            runtime_params=RuntimeParams(
                self._pending_params,
                num_target=self._pending_num_target,
                device=self.device,
                n_jobs=self.n_jobs,
            ),
            initial_model=None if self._is_empty() else self.model,
            custom_objective=custom_objective,
            attributes=self._pending_attributes,
        )

    def _get_attributes(self) -> dict[str, str]:
        """The model's attributes. A GPU that is training it is not synchronized."""
        if self._boosting_loop is not None:
            return self._boosting_loop.states[0].attributes
        if self._session is not None:
            return self._session.state.attributes
        return self._pending_attributes if self._model is None else self._model.attributes

    def _get_boosting_loop(self) -> BoostingLoop:
        if self._boosting_loop is None:
            raise ValueError("This Booster is not being trained")
        return self._boosting_loop

    def _check_not_training(self, setting_name: str) -> None:
        if self._boosting_loop is not None:
            raise ValueError(f"{setting_name} cannot be changed during training")

    def _set_device_params(self, device: str | None, n_jobs: int | None) -> None:
        if device != self.device:
            self.device = device
            self._is_unpickled = False
        self.n_jobs = n_jobs

    def _create_predictor(self) -> Predictor:
        return Predictor(self.model, self.device, self.n_jobs, self._is_unpickled)
