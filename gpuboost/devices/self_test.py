"""Compare a GPU's results with the NumPy backend's before the GPU trains a user's model.

A pass is cached in a file, keyed by the GPU, the driver, CuPy, NVRTC and gpuboost's source.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.cuda import CudaBackend
from gpuboost.backends.cuda.program_builder import get_kernel_directory
from gpuboost.backends.numpy import NumpyBackend
from gpuboost.backends.protocol import Backend
from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.formulas.random import hash_counter
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.objectives.scan_sort import launch_exact_sums
from gpuboost.parameters.model_params import ModelParams
from gpuboost.serialization import json_format
from gpuboost.training.state import BoostingConfig, TrainingState
from gpuboost.utils.device_errors import DeviceUnavailableError
from gpuboost.utils.disk_cache import get_user_cache_directory
from gpuboost.utils.source_hash import compute_source_hash

_N_ROWS = 5000  # enough for several thread blocks in each kernel
_N_ROUNDS = 3  # enough to record a CUDA graph and to replay it twice


class _TestCase(NamedTuple):
    """A fit on numeric columns and two categorical ones, of ``n_categories`` and 3 categories."""

    dtype: type
    n_numeric_columns: int
    n_categories: int
    metric: str
    params: dict[str, Any]


# Together, these cover both precisions, bin types and tile widths, and each kind of split and of
# tree growth.
_TEST_CASES = (
    _TestCase(
        dtype=np.float32,
        n_numeric_columns=33,
        n_categories=30,
        metric="logloss",
        params={"objective": "binary:logistic", "colsample_bytree": 0.8},
    ),
    _TestCase(
        dtype=np.float32,
        n_numeric_columns=12,
        n_categories=30,
        metric="mlogloss",
        params={"objective": "multi:softprob", "subsample": 0.8},
    ),
    _TestCase(
        dtype=np.float64,
        n_numeric_columns=2,
        n_categories=300,
        metric="rmse",
        params={"max_leaves": 18, "max_depth": 0, "monotone_constraints": [1]},
    ),
)
_CLASS_THRESHOLDS = {"binary:logistic": [0], "multi:softprob": [0, 1]}


def _make_dataset(test_case: _TestCase, objective: str) -> Dataset:
    """Return a fixed, weighted dataset in which a tenth of the values are missing."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(_N_ROWS, test_case.n_numeric_columns))
    codes = rng.integers((test_case.n_categories, 3), size=(_N_ROWS, 2))
    labels: np.ndarray = values[:, 0] - values[:, -1] + codes[:, 0] % 3 - codes[:, 1]
    if objective in _CLASS_THRESHOLDS:
        labels = np.digitize(labels, _CLASS_THRESHOLDS[objective])
    matrix: np.ndarray = np.column_stack([values, codes]).astype(test_case.dtype)
    matrix[rng.random(matrix.shape) < 0.1] = np.nan
    feature_types = ["q"] * test_case.n_numeric_columns + ["c", "c"]
    dataset = Dataset(Table(matrix, feature_types=feature_types), None)
    dataset.set_label(labels)
    # The large weights make some histogram sums overflow 32 bits.
    dataset.set_weight(np.where(np.arange(_N_ROWS) % 1000 == 0, 300.0, 1.0))
    return dataset


def _run_test_case(backend: Backend, test_case: _TestCase) -> list[Any]:
    """Return each round's scores, the serialized model and the bytes of its predictions."""
    params = ModelParams.from_mapping({"max_depth": 4, "max_cat_to_onehot": 4, **test_case.params})
    dataset = _make_dataset(test_case, params.objective)
    results: list[Any] = []
    with backend.activate_context():
        config = BoostingConfig(params, [test_case.metric])
        state = TrainingState(backend, config, dataset, {"train": dataset})
        for _ in range(_N_ROUNDS):
            state.run_round(is_evaluated=True)
            results.append(state.pop_scores())
        model = state.get_model()
        matrix = dataset.build_matrix(model.schema, backend.name)
        base_margins = dataset.get_initial_margins(model.base_margins)
        packed_forest = model.get_packed_forest(matrix.dtype)
        link = OBJECTIVES[params.objective].link
        predictions = backend.predict(matrix, packed_forest, base_margins, link)
        results.append(json_format.dumps(model))
        results.append(predictions.tobytes())
    return results


def _compute_test_results(backend: Backend) -> list[Any]:
    """Return a list that must be equal on all backends."""
    with backend.activate_context():  # ranking and the AUC metrics depend on sorting
        keys = backend.upload_array(hash_counter(np.arange(_N_ROWS, dtype=np.uint64)))
        backend.sort(keys)
        results: list[Any] = [backend.download_array(keys).tobytes()]
    for test_case in _TEST_CASES:
        results.extend(_run_test_case(backend, test_case))
    return results


def _probe_device(backend: CudaBackend) -> None:
    """Allocate, compile, launch and copy. This fails on a GPU that is busy or out of memory."""
    with backend.activate_context():
        backend.download_array(launch_exact_sums(backend, [backend.upload_array(np.ones(1))]))


def _get_self_test_cache_path(backend: CudaBackend) -> Path:
    """Return the path of the file that records a pass of this GPU and software."""
    versions = (
        f"{backend.device_description} {backend.get_compiler_version()} {compute_source_hash()}"
    )
    digest = hashlib.sha256(versions.encode())
    for kernel_path in sorted(get_kernel_directory().glob("*.cu*")):
        digest.update(kernel_path.read_bytes())
    return get_user_cache_directory() / f"checked-{digest.hexdigest()[:24]}"


def run_self_test(backend: CudaBackend) -> None:
    """Raise ``DeviceUnavailableError`` unless ``backend`` runs and gives NumPy's results."""
    description = backend.device_description
    try:
        _probe_device(backend)
        cache_path = _get_self_test_cache_path(backend)
        if os.path.exists(cache_path):
            return
        results = _compute_test_results(backend)
    except Exception as error:  # such as a missing NVRTC, a compile error or a kernel fault
        hint = " (a V100 needs cupy-cuda12x)" if "sm_70" in description else ""
        raise DeviceUnavailableError(
            f"the self-test failed on {description}{hint}: {error}", has_gpu=True
        ) from error
    if results != _compute_test_results(NumpyBackend()):
        raise DeviceUnavailableError(
            f"the self-test result on {description} differs from NumPy's", has_gpu=True
        )
    with contextlib.suppress(OSError):  # without a writable cache, each process repeats the test
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(description)
