"""Compare test loss and fit time with XGBoost on real data sets, at equal parameters."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean, median

from bench import baselines
from bench.data import MIN_COMPARABLE_LOSS, TrainTestSplit, list_dataset_paths, load_splits
from bench.markdown import print_header, print_row
from bench.measure import describe_machine, measure_median_seconds

_PARAMS = {"n_estimators": 200, "learning_rate": 0.1, "max_depth": 6}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, required=True, help="directory of Parquet files with a `target` column"
    )
    parser.add_argument("--splits", type=int, default=5, help="train/test splits per data set")


def _measure_fit(name: str, split: TrainTestSplit) -> tuple[float, float]:
    """Return the fit time in seconds and the test loss of the estimator ``name``."""
    model = baselines.create_estimator(name, split.is_classification, **_PARAMS)
    seconds = measure_median_seconds(partial(model.fit, split.X, split.y))
    return seconds, split.compute_test_loss(model)


def _compare_on_dataset(path: Path, n_splits: int) -> tuple[float, float, float]:
    """Return gpuboost's mean test loss, XGBoost's mean test loss and the median fit speedup."""
    gpuboost_losses = []
    xgboost_losses = []
    speedups = []
    for split in load_splits(path, n_splits):
        gpuboost_seconds, gpuboost_loss = _measure_fit("gpuboost cpu", split)
        xgboost_seconds, xgboost_loss = _measure_fit("xgboost cpu", split)
        gpuboost_losses.append(gpuboost_loss)
        xgboost_losses.append(xgboost_loss)
        speedups.append(xgboost_seconds / gpuboost_seconds)
    return mean(gpuboost_losses), mean(xgboost_losses), median(speedups)


def run_benchmark(options: Namespace) -> None:
    print(describe_machine(), end="\n\n")
    print_header("data set", "gpuboost loss", "XGBoost loss", "loss ratio", "fit speedup")
    loss_ratios = []
    speedups = []
    for path in list_dataset_paths(options.data):
        gpuboost_loss, xgboost_loss, speedup = _compare_on_dataset(path, options.splits)
        speedups.append(speedup)
        ratio_text = "-"
        if xgboost_loss > MIN_COMPARABLE_LOSS:
            loss_ratios.append(gpuboost_loss / xgboost_loss)
            ratio_text = f"{loss_ratios[-1]:.4f}"
        print_row(
            path.stem, f"{gpuboost_loss:.5g}", f"{xgboost_loss:.5g}", ratio_text, f"{speedup:.1f}x"
        )
    mean_loss_ratio = geometric_mean(loss_ratios)
    mean_speedup = geometric_mean(speedups)
    print_row("geometric mean", "", "", f"{mean_loss_ratio:.4f}", f"{mean_speedup:.1f}x")
