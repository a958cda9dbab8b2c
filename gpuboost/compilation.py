"""Fill the caches of compiled code ahead of time, by running small fits and predictions."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from gpuboost.backends import loop_cache
from gpuboost.booster import Booster
from gpuboost.devices.cpu_tiers import is_numba_usable
from gpuboost.devices.selection import get_available_device
from gpuboost.dmatrix import DMatrix
from gpuboost.engine.api import train
from gpuboost.estimators import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.formulas import links
from gpuboost.objectives.load_only import LoadOnlyObjective
from gpuboost.objectives.registry import OBJECTIVES

_N_ROWS = 8192  # enough to use two threads and SIMD prediction
_N_LARGE_ROWS = 1 << 17  # split search has other loops when histograms are not packed
_PARENT_POLL_SECONDS = 0.2


def _make_features(n_rows: int) -> np.ndarray:
    """Return columns of which the first holds category codes, and the second has missing values."""
    features = np.random.default_rng(0).uniform(size=(n_rows, 8))
    features[:, 0] = np.arange(n_rows) % 12
    features[::7, 1] = np.nan
    return features


def _train_booster(
    device: str, features: Any, objective: str, is_categorical: bool = False, **params: Any
) -> Booster:
    labels = np.random.default_rng(1).integers(2, size=features.shape[0]).astype(np.float64)
    fields: dict[str, Any] = {"label": labels}
    if objective.startswith("rank:"):
        fields["qid"] = np.arange(len(labels)) // 8
    elif objective == "survival:aft":
        fields = {"label_lower_bound": labels + 1, "label_upper_bound": labels + 2}
    elif objective in ("reg:gamma", "survival:cox"):
        fields["label"] = labels + 1
    for name in ("quantile", "expectile"):
        if name in objective:
            params[f"{name}_alpha"] = [0.25, 0.75]
    if is_categorical:
        fields["feature_types"] = ["c"] + ["q"] * (features.shape[1] - 1)
    params |= {"objective": objective, "device": device, "n_jobs": 2}
    evals = [(DMatrix(features[::-1], **fields), "validation")]
    return train(params, DMatrix(features, **fields), 4, evals=evals, verbose_eval=False)


def _predict_batches(booster: Booster, features: Any) -> None:
    for n_rows in (1, 40, _N_ROWS):
        booster.inplace_predict(features[:n_rows])
    booster.inplace_predict(features[:1], predict_type="margin")


def _predict_links(booster: Booster, features: np.ndarray) -> None:
    """Predict through the link function of every objective."""
    predictor = booster._create_predictor()
    for link in {link for link in vars(links).values() if isinstance(link, links.Link)}:
        for n_rows in (1, 40):
            predictor.predict_outputs(features[:n_rows], link)


def _run_workloads(device: str) -> None:
    """The most common workloads run first, because a child process may be stopped at any time."""
    features = _make_features(_N_ROWS)
    large_features = _make_features(_N_LARGE_ROWS)
    matrices = features, features.astype(np.float32)
    for matrix in matrices:
        for objective in ("binary:logistic", "reg:squarederror", "multi:softprob"):
            _predict_batches(_train_booster(device, matrix, objective), matrix)
    _train_booster(device, large_features, "binary:logistic")
    booster = _train_booster(device, features, "binary:logistic", subsample=0.5, max_depth=10)
    booster.predict(DMatrix(features[:8]), pred_contribs=True)
    settings: dict[str, Any] = {"device": device, "n_jobs": 2}
    GPUBoostRegressor(**settings).fit(features[:200], features[:200, 2])
    GPUBoostClassifier(**settings).fit(features[:200], features[:200, 2] > 0.5)
    booster.predict(DMatrix(features[:8]), pred_interactions=True)
    booster.explain(features[:8], background=features[8:16])
    booster.explain(features[:8], background=features[8:16], model_output="probability")
    variants: list[dict[str, Any]] = [
        {"is_categorical": True, "max_cat_to_onehot": 1, "colsample_bynode": 0.5},
        {"max_bin": 1024, "colsample_bytree": 0.5},
        {"max_delta_step": 1.0, "max_leaves": 8, "grow_policy": "lossguide"},
    ]
    for variant in variants:
        _train_booster(device, large_features, "binary:logistic", **variant)
    for matrix in matrices:
        for variant in variants:
            _predict_batches(_train_booster(device, matrix, "binary:logistic", **variant), matrix)
        sparse_matrix = sparse.csr_matrix(np.where(matrix > 0.9, matrix, 0))
        _predict_batches(_train_booster(device, sparse_matrix, "binary:logistic"), sparse_matrix)
    for matrix in matrices:
        vector_booster = _train_booster(
            device, matrix, "multi:softprob", multi_strategy="multi_output_tree"
        )
        _predict_batches(vector_booster, matrix)
        _predict_links(booster, matrix)
    for objective, objective_class in OBJECTIVES.items():
        if not issubclass(objective_class, LoadOnlyObjective):
            _train_booster(device, features, objective)


def compile_kernels() -> Path:
    """Compile the CPU loops, and the CUDA kernels if there is a GPU, into their disk caches.

    This covers training with every built-in objective, prediction and SHAP values. Later processes
    then start at full speed. The command ``gpuboost compile`` does the same.

    Returns
    -------
    pathlib.Path
        The directory that holds the CPU loops.

    Examples
    --------
    >>> gpuboost.compile_kernels()  # doctest: +SKIP
    """
    if not is_numba_usable():
        raise ImportError("compile_kernels needs Numba, with NUMBA_DISABLE_JIT unset")
    _run_workloads("cpu")
    if get_available_device("cuda") == "cuda":
        _run_workloads("cuda")
    return _mark_cache_complete()


def _mark_cache_complete() -> Path:
    directory = loop_cache.write_marker(loop_cache.COMPLETE_MARKER)
    if directory is None:
        raise PermissionError(
            f"Cannot write to {loop_cache.get_cache_directories()[0]}. "
            "Set GPUBOOST_CACHE_DIR to a writable directory"
        )
    return directory


def _exit_with_parent(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(0)


def run_child_process(parent_id: int, seconds: float | None) -> None:
    """The entry point of ``devices.compiler_process``. No loop is started after ``seconds``."""
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()
    with (
        contextlib.suppress(loop_cache.CompilationDeferred),
        loop_cache.limit_compilation(float("inf") if seconds is None else seconds),
    ):
        _run_workloads("cpu")
        _mark_cache_complete()
