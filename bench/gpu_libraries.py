"""One training and prediction interface over the libraries that the GPU benchmark compares.

Every fit starts from host data, so it includes binning. The baselines use their native APIs, which
skip the label checks of their scikit-learn wrappers. gpuboost uses its estimators.
"""

import importlib
import importlib.util
import json
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

import gpuboost
from bench.gpu_cases import Case
from bench.gpu_data import GeneratedData

Folds = list[tuple[np.ndarray, np.ndarray]]  # training and test row indices of each fold


class Library(ABC):
    """An adapter for the module ``name`` on ``device``. The defaults use XGBoost's API."""

    min_fit_count = 1  # above 1, a fit is repeated even if it exceeds the time budget

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.module: Any = importlib.import_module(name)
        self.device = device

    def get_skip_reason(self, case: Case) -> str | None:
        """Return the reason for skipping ``case``, or None if the library runs it."""
        return None

    def can_predict_on_gpu(self) -> bool:
        return True

    def check_device(self, booster: Any) -> None:  # noqa: B027
        """Raise if ``booster`` silently trained on a device other than ``self.device``."""

    @abstractmethod
    def fit(self, case: Case, data: GeneratedData) -> Any:
        """Train from host data and return the booster."""

    def cross_validate(self, case: Case, data: GeneratedData, folds: Folds) -> float:
        """Return the last round's mean test log loss. Rounds also score the training folds."""
        params = {"objective": case.objective, "device": self.device, **case.params}
        matrix = self.module.DMatrix(data.X, label=data.y)
        history = self.module.cv(
            params, matrix, case.round_count, nfold=len(folds), folds=folds, as_pandas=False
        )
        return float(history["test-logloss-mean"][-1])

    def count_rounds(self, booster: Any) -> int:
        return booster.num_boosted_rounds()

    def predict(self, booster: Any, X: Any) -> Any:
        return booster.inplace_predict(X)

    def compute_shap(self, booster: Any, X: Any) -> Any:
        return booster.predict(self.module.DMatrix(X), pred_contribs=True)


class GPUBoost(Library):
    """gpuboost, through its scikit-learn estimators."""

    min_fit_count = 2  # the first may compile a kernel variant that the warm-up did not need

    def fit(self, case: Case, data: GeneratedData) -> Any:
        estimator_class: Any = gpuboost.GPUBoostRegressor
        fit_options: dict[str, Any] = {}
        if case.spec.class_count:
            estimator_class = gpuboost.GPUBoostClassifier
        elif case.spec.kind == "ranking":
            estimator_class = gpuboost.GPUBoostRanker
            fit_options["group"] = data.query_sizes
        if case.eval_metric:
            fit_options["eval_set"] = [(data.X_test, data.y_test)]
        estimator = estimator_class(
            objective=case.objective,
            n_estimators=case.round_count,
            device=self.device,
            verbosity=0,
            feature_types=case.spec.feature_types,
            missing=0 if case.spec.kind == "sparse" else np.nan,  # as XGBoost reads sparse input
            eval_metric=case.eval_metric,
            early_stopping_rounds=case.early_stopping_rounds,
            **case.params,
        )
        return estimator.fit(data.X, data.y, **fit_options).get_booster()


class XGBoost(Library):
    """XGBoost, through ``train`` and ``QuantileDMatrix``."""

    _DEFAULT_ROUND_COUNT = 100  # of its estimators

    def check_device(self, booster: Any) -> None:
        device = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
        if not device.startswith(self.device):
            raise RuntimeError(f"XGBoost trained on {device}, not on {self.device}")

    def fit(self, case: Case, data: GeneratedData) -> Any:
        params = {"objective": case.objective, "device": self.device, **case.params}
        if case.spec.class_count > 2:
            params["num_class"] = case.spec.class_count
        matrix_options = {
            "max_bin": case.params.get("max_bin", 256),
            "feature_types": case.spec.feature_types,
            "enable_categorical": True,
        }
        matrix = self.module.QuantileDMatrix(data.X, data.y, **matrix_options)
        if data.query_sizes is not None:
            matrix.set_group(data.query_sizes)
        evals = []
        if case.eval_metric:
            params["eval_metric"] = case.eval_metric
            test_matrix = self.module.QuantileDMatrix(
                data.X_test, data.y_test, ref=matrix, **matrix_options
            )
            evals.append((test_matrix, "test"))
        return self.module.train(
            params,
            matrix,
            case.round_count or self._DEFAULT_ROUND_COUNT,
            evals=evals,
            early_stopping_rounds=case.early_stopping_rounds,
            verbose_eval=False,
        )


_LIGHTGBM_OBJECTIVES = {
    "binary:logistic": "binary",
    "multi:softprob": "multiclass",
    "reg:squarederror": "regression",
    "rank:ndcg": "lambdarank",
}


class LightGBM(Library):
    """LightGBM, with parameters that match XGBoost's."""

    def get_skip_reason(self, case: Case) -> str | None:
        if case.objective not in _LIGHTGBM_OBJECTIVES:
            return "fits one quantile per model"
        if "multi_strategy" in case.params:
            return "has no vector leaves"
        if case.round_count is None:
            return "defaults are compared with XGBoost's only"
        if case.has_shap_timing:
            return "computes SHAP values on the CPU only"
        return None

    def can_predict_on_gpu(self) -> bool:
        return False

    def translate_params(self, case: Case) -> dict[str, Any]:
        """Return LightGBM's equivalents of ``case.params`` and of XGBoost's defaults."""
        max_depth = case.params["max_depth"]
        subsample = case.params.get("subsample", 1.0)
        default_metric = "binary_logloss" if case.fold_count else "None"
        return {
            "device_type": self.device,
            "objective": _LIGHTGBM_OBJECTIVES[case.objective],
            "num_class": case.spec.class_count if case.spec.class_count > 2 else 1,
            "metric": case.eval_metric or default_metric,
            "learning_rate": case.params["learning_rate"],
            "max_depth": max_depth or -1,
            "num_leaves": case.params.get("max_leaves", 2**max_depth),
            "max_bin": case.params.get("max_bin", 256) - 1,  # 255 is its default
            "bagging_fraction": subsample,
            "bagging_freq": 1 if subsample < 1 else 0,
            "feature_fraction": case.params.get("colsample_bytree", 1.0),
            "lambda_l2": 1,
            "min_sum_hessian_in_leaf": 1,
            "min_data_in_leaf": 1,
            "max_cat_to_onehot": case.params.get("max_cat_to_onehot", 1 << 16),
            "max_cat_threshold": 64,
            "min_data_per_group": 1,
            "cat_l2": 0,
            "cat_smooth": 1,
            "lambdarank_truncation_level": 32,
            "zero_as_missing": case.spec.kind == "sparse",
            "verbosity": -1,
        }

    def fit(self, case: Case, data: GeneratedData) -> Any:
        params = self.translate_params(case)
        categorical_columns: Any = "auto"  # from a frame's dtypes
        if case.spec.feature_types:
            categorical_columns = [*range(case.spec.numeric_column_count, case.spec.column_count)]
        dataset = self.module.Dataset(
            data.X,
            data.y,
            group=data.query_sizes,
            categorical_feature=categorical_columns,
            params=params,
        )
        valid_sets = [dataset.create_valid(data.X_test, data.y_test)] if case.eval_metric else None
        callbacks = []
        if case.early_stopping_rounds:
            callbacks.append(self.module.early_stopping(case.early_stopping_rounds, verbose=False))
        return self.module.train(
            params, dataset, case.round_count, valid_sets=valid_sets, callbacks=callbacks
        )

    def cross_validate(self, case: Case, data: GeneratedData, folds: Folds) -> float:
        params = self.translate_params(case)
        dataset = self.module.Dataset(data.X, data.y, params=params)
        history = self.module.cv(
            params, dataset, case.round_count, folds=folds, eval_train_metric=True
        )
        return float(history["valid binary_logloss-mean"][-1])

    def count_rounds(self, booster: Any) -> int:
        return booster.current_iteration()

    def predict(self, booster: Any, X: Any) -> Any:
        return booster.predict(X)


class Falcata(LightGBM):
    """Falcata, which has LightGBM's API and predicts on the GPU through nvforest."""

    _MAX_QUANTIZED_BIN_COUNT = 256  # per feature; its quantized mode rejects more

    def can_predict_on_gpu(self) -> bool:
        return importlib.util.find_spec("nvforest") is not None

    def translate_params(self, case: Case) -> dict[str, Any]:
        """Select the near-lossless quantized mode where it applies, else float32 histograms."""
        bin_count = max([case.params.get("max_bin", 256), *case.spec.category_counts])
        if self.device == "cuda" and bin_count <= self._MAX_QUANTIZED_BIN_COUNT:
            return super().translate_params(case) | {"quant_mode": "fixedpoint"}
        return super().translate_params(case) | {"quant_mode": "none", "cuda_precision": "fp32"}


LIBRARIES: dict[str, type[Library]] = {
    "gpuboost": GPUBoost,
    "xgboost": XGBoost,
    "falcata": Falcata,
    "lightgbm": LightGBM,
}


def load_library(name: str, device: str = "cuda") -> Library:
    return LIBRARIES[name](name, device)
