"""Compare gpuboost on a GPU with other libraries and with the CPU, and profile its kernels."""

import itertools
import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench import baselines, gpu_diagnostics, gpu_thresholds
from bench.gpu_cases import CASES, Case
from bench.gpu_comparison import measure_case
from bench.gpu_libraries import LIBRARIES
from bench.gpu_table import format_table, format_value
from bench.worker import Worker, WorkerError

_SECTIONS = "compare", "profile", "counts", "compiled", "startup", "identity", "thresholds"
_COMPILE_TIMEOUT_SECONDS = 180  # for measurements that may compile Numba code or the self-test


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--libraries", nargs="+", choices=LIBRARIES, default=["gpuboost", "xgboost", "falcata"]
    )
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=_SECTIONS,
        default=["compare"],
        help="run in this order; identity and thresholds compile the Numba backend",
    )
    parser.add_argument("--output", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--minutes", type=float, default=6, help="time limit of the whole run")
    parser.add_argument("--timeout", type=float, default=40, help="seconds per measurement")
    parser.add_argument("--max-rows", type=int, default=10**9)
    parser.add_argument("--max-rounds", type=int, default=10**9)


class MeasurementRunner:
    """Runs each measurement in a worker process, and saves the results after every one."""

    def __init__(self, output_path: Path, minutes: float) -> None:
        self.output_path = output_path
        self.start_time = time.monotonic()
        self.deadline = self.start_time + 60 * minutes
        self.results: dict[str, Any] = {}
        self.failures: list[str] = []
        self.worker = Worker()

    def run_measurement(
        self, keys: list[str], function: Callable[[], dict[str, Any]], timeout_seconds: float
    ) -> None:
        """Store the result of ``function``, or its failure, under the nested ``keys``."""
        timeout_seconds = min(timeout_seconds, self.deadline - time.monotonic())
        result: dict[str, Any] = {"failed": "not started within --minutes"}
        if timeout_seconds > 0:
            try:
                result = self.worker.call(function, timeout_seconds)
            except WorkerError as error:
                result = {"failed": str(error)[:300]}
        if "failed" in result or result.get("identical") is False:
            self.failures.append(" ".join(keys))
        parent = self.results
        for key in keys[:-1]:
            parent = parent.setdefault(key, {})
        parent[keys[-1]] = result
        self.output_path.parent.mkdir(parents=True, exist_ok=True)
        self.output_path.write_text(json.dumps(self.results, indent=1))
        elapsed_seconds = time.monotonic() - self.start_time
        print(f"[{elapsed_seconds:.0f} s] {' '.join(keys)} {format_value(result)}", flush=True)


def _compare_libraries(
    runner: MeasurementRunner, cases: dict[str, Case], options: Namespace
) -> None:
    """Measure gpuboost and XGBoost first, so that a slow library cannot exhaust ``--minutes``."""
    primary_libraries = [
        library for library in options.libraries if library in ("gpuboost", "xgboost")
    ]
    secondary_libraries = [
        library for library in options.libraries if library not in primary_libraries
    ]
    for libraries in (primary_libraries, secondary_libraries):
        for name, library in itertools.product(cases, libraries):
            measure = partial(measure_case, cases[name], library)
            runner.run_measurement(["compare", name, library], measure, options.timeout)


def _run_section(runner: MeasurementRunner, section: str, options: Namespace) -> None:
    cases = {
        name: CASES[name].limit_size(options.max_rows, options.max_rounds) for name in options.cases
    }
    long_timeout = max(options.timeout, _COMPILE_TIMEOUT_SECONDS)
    if section == "compare":
        _compare_libraries(runner, cases, options)
    elif section == "compiled":
        runner.run_measurement([section], gpu_diagnostics.inspect_machine_code, options.timeout)
    elif section == "startup":
        runner.run_measurement([section], gpu_diagnostics.measure_startup, long_timeout)
    elif section == "thresholds":
        print("Each timing is: row count, cuda/cpu.")
        shapes = itertools.product(gpu_thresholds.COLUMN_COUNTS, gpu_thresholds.DEPTHS)
        for column_count, max_depth in shapes:
            measure = partial(
                gpu_thresholds.measure_thresholds,
                column_count,
                max_depth,
                options.max_rows,
                options.max_rounds,
            )
            keys = [section, f"{column_count} columns, depth {max_depth}"]
            runner.run_measurement(keys, measure, long_timeout)
    else:
        functions: dict[str, Callable[[Case], dict[str, Any]]] = {
            "profile": gpu_diagnostics.profile_case,
            "counts": gpu_diagnostics.count_round_operations,
            "identity": gpu_diagnostics.check_identity,
        }
        timeout = long_timeout if section == "identity" else options.timeout
        for name, case in cases.items():
            runner.run_measurement([section, name], partial(functions[section], case), timeout)


def run_benchmark(options: Namespace) -> None:
    """Run ``options.sections``, and exit with status 1 if a measurement failed."""
    if "compare" in options.sections:
        installed_libraries = [name for name in options.libraries if baselines.is_installed(name)]
        for library in options.libraries:
            if library not in installed_libraries:
                print(f"{library} is not installed and is skipped.")
        options.libraries = installed_libraries
    runner = MeasurementRunner(options.output, options.minutes)
    try:
        describe_hardware = gpu_diagnostics.describe_hardware
        runner.run_measurement(["machine"], describe_hardware, _COMPILE_TIMEOUT_SECONDS)
        if runner.failures:
            raise SystemExit(runner.results["machine"]["failed"])
        for section in options.sections:
            _run_section(runner, section, options)
    finally:
        runner.worker.close()
    if runner.failures:
        print(f"Failed: {', '.join(runner.failures)}")
    if "compare" in runner.results:
        print(f"\n{format_value(runner.results['machine'])[1:-1]}\n")
        print(format_table(runner.results["compare"], options.libraries))
    if runner.failures:
        raise SystemExit(1)
