"""Compare every available backend with XGBoost on one synthetic data set."""

from argparse import ArgumentParser, Namespace
from functools import partial

from bench import baselines
from bench.data import generate_dense_split
from bench.markdown import print_header, print_row
from bench.measure import Measurement, describe_machine, measure_estimator
from gpuboost.parameters.n_jobs import resolve_thread_count


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--classes", type=int, default=2, help="0 for regression")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip", nargs="*", default=[], help="libraries or devices, such as numpy")


def _print_measurement(name: str, measurement: Measurement, baseline: Measurement | None) -> None:
    fit_speedup = "-"
    predict_speedup = "-"
    if baseline is not None:
        fit_speedup = f"{baseline.fit_seconds / measurement.fit_seconds:.2f}x"
        predict_speedup = f"{baseline.predict_seconds / measurement.predict_seconds:.2f}x"
    print_row(
        name,
        f"{measurement.fit_seconds:.3f}",
        fit_speedup,
        f"{measurement.predict_seconds:.3f}",
        predict_speedup,
        f"{measurement.test_loss:.5f}",
        f"{measurement.peak_megabytes:.0f}",
        f"{measurement.warm_up_seconds:.2f}",
    )


def run_benchmark(options: Namespace) -> None:
    load_split = partial(generate_dense_split, options.rows, options.columns, options.classes)
    n_jobs = resolve_thread_count(options.threads)
    params = {"n_estimators": options.rounds, "max_depth": options.depth, "n_jobs": n_jobs}
    print(describe_machine(n_jobs))
    print(f"{options.rows} x {options.columns}, {options.rounds} rounds, depth {options.depth}")
    print("Speedups are relative to XGBoost on the same device type.\n")
    print_header(
        "", "fit s", "speedup", "predict s", "speedup", "test loss", "peak host MB", "warm-up s"
    )
    measurements: dict[str, Measurement] = {}
    for name in baselines.list_available_estimators():
        library, device = name.split()
        if library in options.skip or device in options.skip:
            continue
        measurements[name] = measure_estimator(name, load_split, params, options.repeats)
        baseline_name = "xgboost cuda" if device == "cuda" else "xgboost cpu"
        _print_measurement(name, measurements[name], measurements.get(baseline_name))
