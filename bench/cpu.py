"""Compare CPU fits with the fastest baseline, then measure prediction, memory and startup."""

import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bench.cpu_fit import compare_fit_times
from bench.cpu_workloads import WORKLOADS
from bench.markdown import print_header, print_row
from bench.measure import describe_machine
from gpuboost.parameters.n_jobs import resolve_thread_count


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, help="also fit this directory's Parquet files, with a `target` column"
    )
    parser.add_argument(
        "--only", default="", help="run the fit cases and workloads whose name contains this"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplier of the row counts")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--plot", type=Path, help="save a chart of the fit speedups here (requires Matplotlib)"
    )


def _plot_speedups(speedups: dict[str, float], output_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.25 * len(speedups) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()))
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times as fast as the fastest other library")
    axes.margins(y=0.01, x=0.08)
    axes.invert_yaxis()
    figure.savefig(output_path, dpi=80)


def run_benchmark(options: Namespace) -> None:
    warnings.filterwarnings("ignore", module="xgboost|lightgbm|sklearn")
    n_jobs = resolve_thread_count(options.threads)
    print(describe_machine(n_jobs), end="\n\n")
    speedups = compare_fit_times(options.scale, options.data, options.only, n_jobs)
    if options.plot and speedups:
        _plot_speedups(speedups, options.plot)
    print()
    print_header("workload", "gpuboost", "comparison")
    for name, measure_workload in WORKLOADS.items():
        if options.only in name:
            for row in measure_workload(options.scale, n_jobs):
                print_row(*row)
