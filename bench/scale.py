"""Compare one Dask worker, two workers and xgboost.dask, then train out of core from Parquet."""

from argparse import ArgumentParser, Namespace

from bench.data import generate_dense_split
from bench.measure import describe_machine
from bench.scale_dask import compare_clusters
from bench.scale_parquet import measure_parquet_training

_PARAMS = {"max_depth": 6, "learning_rate": 0.1, "device": "cpu"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cluster-rows", type=int, default=4_000_000, help="0 skips the Dask benchmark"
    )
    parser.add_argument("--cluster-columns", type=int, default=28)
    parser.add_argument(
        "--parquet-rows", type=int, default=40_000_000, help="0 skips the Parquet benchmark"
    )
    parser.add_argument(
        "--repetitions", type=int, default=7, help="fits per configuration, each on a new cluster"
    )
    parser.add_argument(
        "--rounds", type=int, default=100, help="the Parquet benchmark trains a fifth of these"
    )


def run_benchmark(options: Namespace) -> None:
    print(describe_machine(), end="\n\n")
    if options.cluster_rows:
        split = generate_dense_split(options.cluster_rows, options.cluster_columns)
        params = _PARAMS | {"n_estimators": options.rounds}
        compare_clusters(split, params, options.repetitions)
    if options.parquet_rows:
        print()
        n_rounds = max(options.rounds // 5, 1)
        measure_parquet_training(options.parquet_rows, _PARAMS, n_rounds)
