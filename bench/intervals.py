"""Compare prediction intervals with MAPIE's split conformal intervals for the same model."""

from argparse import ArgumentParser, Namespace
from statistics import geometric_mean, mean

import numpy as np
from sklearn.linear_model import LinearRegression

from bench.data import TrainTestSplit
from bench.markdown import print_header, print_row
from bench.public_tables import load_public_splits
from gpuboost import GPUBoostRegressor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--coverage", type=float, default=0.9, help="the nominal coverage")


def measure_intervals(split: TrainTestSplit, coverage: float) -> tuple[float, float]:
    """Return the coverage of the test rows, and the mean width over MAPIE's.

    MAPIE is calibrated on the test rows themselves, so its coverage is the nominal one.
    """
    from mapie.regression import SplitConformalRegressor

    model = GPUBoostRegressor(device="cpu", verbosity=0).fit(split.X, split.y)
    lower, upper = model.predict_interval(split.X_test, coverage=coverage).T
    # MAPIE probes a model with a row of zeros, which a text column rejects. It therefore gets the
    # predictions as the only feature of an identity model.
    predictions = model.predict(split.X_test)[:, None]
    identity_model = LinearRegression().fit([[0], [1]], [0, 1])
    conformal_model = SplitConformalRegressor(identity_model, confidence_level=coverage)
    conformal_model.conformalize(predictions, split.y_test)
    _, conformal_bounds = conformal_model.predict_interval(predictions)
    is_covered = (lower <= split.y_test) & (split.y_test <= upper)
    return is_covered.mean(), np.mean(upper - lower) / np.diff(conformal_bounds, axis=1).mean()


def run_benchmark(options: Namespace) -> None:
    print_header("table", "test rows", "coverage", "width over MAPIE's")
    results = []
    for name, split in load_public_splits():
        if not split.is_classification:
            coverage, width_ratio = measure_intervals(split, options.coverage)
            print_row(name, f"{len(split.y_test):,}", f"{coverage:.1%}", f"{width_ratio:.2f}")
            results.append((coverage, width_ratio))
    coverages, width_ratios = zip(*results, strict=True)
    print_row("mean", "", f"{mean(coverages):.1%}", f"{geometric_mean(width_ratios):.2f}")
