"""Time new processes that start with an empty cache, and with a full one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.markdown import ResultRow

_LIBRARIES = {"gpuboost": "GPUBoostClassifier", "xgboost": "XGBClassifier"}

# Each script may print the seconds to report. Otherwise, the whole process is timed.
_PREAMBLE = """
import time, numpy
from {library} import {estimator} as Classifier
def make_data(n_rows, n_columns):
    rng = numpy.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns)).astype("float32")
    return X, X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=n_rows) > 0
def time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time
"""
_SCRIPTS = {
    "whole script: default fit on breast cancer, 569 x 30": """
from sklearn.datasets import load_breast_cancer
X, y = load_breast_cancer(return_X_y=True)
Classifier().fit(X, y).predict(X)
""",
    "first fit on digits, 200 rounds of depth 4, as in the demo": """
from sklearn.datasets import load_digits
print(time_call(Classifier(n_estimators=200, max_depth=4).fit, *load_digits(return_X_y=True)))
""",
    "first fit of 1M x 28, 100 rounds": """
print(time_call(Classifier(n_estimators=100).fit, *make_data({n_rows}, 28)))
""",
    "`load_model` of 100 trees": """
print(time_call(Classifier().load_model, "model.ubj"))
""",
    "slowest of the first 1,000 predictions of 1 to 200 rows, after `load_model`": """
X, y = make_data(200, 28)
model = Classifier()
model.load_model("model.ubj")
print(max(time_call(model.predict, X[: 1 + index % 200]) for index in range(1000)))
""",
}
_SAVE_MODEL_SCRIPT = (
    'Classifier(n_estimators=100).fit(*make_data(5000, 28)).save_model("model.ubj")'
)


def _time_script(directory: str, library: str, cache_name: str, source: str) -> float:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONPYCACHEPREFIX": directory,
        "PYTHONDONTWRITEBYTECODE": "",
        "NUMBA_CACHE_DIR": str(Path(directory, cache_name)),
        "GPUBOOST_CACHE_DIR": str(Path(directory, cache_name)),
    }
    preamble = _PREAMBLE.format(library=library, estimator=_LIBRARIES[library])
    start_time = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", preamble + source], env=environment, cwd=directory
    )
    return float(output) if output else time.perf_counter() - start_time


def measure_startup(row_scale: float, n_jobs: int) -> Iterator[ResultRow]:
    """Every script uses all cores, whatever ``n_jobs`` is."""
    with tempfile.TemporaryDirectory() as directory:
        # These runs also compile Python's bytecode, as pip does at installation.
        _time_script(
            directory, "xgboost", "unused", "import sklearn.datasets;" + _SAVE_MODEL_SCRIPT
        )
        _time_script(directory, "gpuboost", "unused", "import gpuboost.backends.baseline, numba")
        compile_source = "import gpuboost; gpuboost.compile_kernels()"
        compile_seconds = _time_script(directory, "gpuboost", "full", compile_source)
        yield ResultRow("`gpuboost compile`", f"{compile_seconds:.0f} s", "")
        for index, (description, script) in enumerate(_SCRIPTS.items()):
            source = script.format(n_rows=int(1_000_000 * row_scale))
            cold_seconds = _time_script(directory, "gpuboost", f"empty{index}", source)
            warm_seconds = _time_script(directory, "gpuboost", "full", source)
            xgboost_seconds = _time_script(directory, "xgboost", "unused", source)
            yield ResultRow(
                description,
                f"{cold_seconds:.3g} s with an empty cache, {warm_seconds:.3g} s with a full one",
                f"XGBoost {xgboost_seconds:.3g} s",
            )
