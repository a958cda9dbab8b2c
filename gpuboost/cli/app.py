"""Declare the commands and their options. ``gpuboost.cli.commands`` implements them.

The docstring of a command function is its ``--help`` text. Each function imports its
implementation, so that a command loads only the modules that it uses.
"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from gpuboost._version import __version__
from gpuboost.cli.options import (
    ColumnRoles,
    FileOptions,
    create_columns_option,
    expand_option_groups,
)

app = Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

# With this setting Typer passes undeclared options, the estimator parameters, through as
# positional arguments. `TrainingArguments` receives them together with the input path.
_ALLOW_ESTIMATOR_PARAMS = {"ignore_unknown_options": True}
TrainingArguments = Annotated[
    list[str], Argument(metavar="FILE", help="A CSV, TSV or Parquet file, or a Parquet directory.")
]

ModelArgument = Annotated[Path, Argument(metavar="MODEL")]
FileArgument = Annotated[Path, Argument(metavar="FILE")]
DeviceOption = Annotated[str, Option(help="auto, cuda, cuda:N, cpu or numpy.")]
ThreadCountOption = Annotated[
    int | None, Option("--n-jobs", "--n_jobs", help="Number of CPU threads.")
]
HoldoutOption = Annotated[
    float, Option(min=0, max=0.9, help="Fraction of rows held out for evaluation.")
]
OutputOption = Annotated[
    Path | None,
    Option("--output", "-o", help="A .csv, .tsv or .parquet file. Default: CSV on stdout."),
]
KeepOption = Annotated[
    list[str] | None, create_columns_option("Columns to copy to the output.", "--keep", "--id")
]
KeepAllOption = Annotated[bool, Option("--keep-all", help="Copy every column to the output.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpuboost {__version__}")
        raise Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Gradient-boosted trees for CSV, TSV and Parquet files."""


@app.command("train", context_settings=_ALLOW_ESTIMATOR_PARAMS)
@expand_option_groups
def handle_train(
    context: Context,
    arguments: TrainingArguments,
    *,
    column_roles: ColumnRoles,
    output_path: Annotated[
        Path | None, Option("--output", "-o", help="The model file to write.")
    ] = None,
    eval_path: Annotated[
        Path | None, Option("--eval", help="Evaluate on this file instead of held-out rows.")
    ] = None,
    holdout: Annotated[
        float | None,
        Option(
            min=0,
            max=0.9,
            help="Fraction of rows held out. Default: 0.2 with --n-estimators or --no-refit.",
        ),
    ] = None,
    refit: Annotated[
        bool, Option(help="Save a model of all rows, not the one that excludes the holdout set.")
    ] = True,
    file_options: FileOptions,
) -> None:
    """Train a model and evaluate it on rows that it was not trained on.

    Every estimator parameter is an option: --n-estimators 200 --max-depth 4 --device cpu.
    Write lists and dicts as JSON.
    """
    from gpuboost.cli.commands.train import run_train
    from gpuboost.cli.parameters import parse_training_arguments

    input_path, params = parse_training_arguments(arguments, context)
    if eval_path and holdout:
        raise ValueError("--holdout cannot be combined with --eval, which trains on all rows")
    run_train(
        input_path,
        file_options,
        column_roles,
        params,
        output_path=output_path,
        eval_path=eval_path,
        holdout_fraction=holdout,
        refit=refit,
    )


@app.command("predict")
@expand_option_groups
def handle_predict(
    model_path: ModelArgument,
    input_path: FileArgument,
    *,
    coverage: Annotated[
        float | None,
        Option("--interval", help="Add bounds with this coverage, such as 0.9, for regression."),
    ] = None,
    output_path: OutputOption = None,
    keep: KeepOption = None,
    keep_all: KeepAllOption = False,
    device: DeviceOption = "auto",
    n_jobs: ThreadCountOption = None,
    file_options: FileOptions,
) -> None:
    """Write a prediction for each row of a file."""
    from gpuboost.cli.commands.predict import (
        compute_interval_columns,
        compute_prediction_columns,
        write_row_outputs,
    )
    from gpuboost.cli.model_metadata import load_booster

    write_row_outputs(
        load_booster(model_path, device, n_jobs),
        compute_prediction_columns
        if coverage is None
        else partial(compute_interval_columns, coverage=coverage),
        model_path=model_path,
        input_path=input_path,
        file_options=file_options,
        output_path=output_path,
        keep=keep,
        keep_all=keep_all,
    )


@app.command("explain")
@expand_option_groups
def handle_explain(
    model_path: ModelArgument,
    input_path: Annotated[Path | None, Argument(metavar="[FILE]")] = None,
    *,
    n_reasons: Annotated[int, Option("--reasons", min=1, help="Number of reasons per row.")] = 3,
    output_name: Annotated[
        str | None, Option("--for", help="The class to explain. Default: the predicted class.")
    ] = None,
    write_shap_values: Annotated[
        bool, Option("--values", help="Write all SHAP values instead of reasons.")
    ] = False,
    background_path: Annotated[
        Path | None, Option("--background", help="Reference rows, for interventional SHAP values.")
    ] = None,
    max_background_rows: Annotated[
        int, Option("--background-rows", min=1, help="Sample size for a larger background file.")
    ] = 100,
    is_probability: Annotated[
        bool, Option("--probability", help="Explain probabilities. Requires --background.")
    ] = False,
    output_path: OutputOption = None,
    keep: KeepOption = None,
    keep_all: KeepAllOption = False,
    device: DeviceOption = "auto",
    n_jobs: ThreadCountOption = None,
    file_options: FileOptions,
) -> None:
    """Write the reasons for each row's prediction. Without FILE, print feature importances."""
    from gpuboost.cli.commands.explain import (
        create_explanation_function,
        print_importances,
        read_background,
    )
    from gpuboost.cli.commands.predict import write_row_outputs
    from gpuboost.cli.io.writer import check_output_path
    from gpuboost.cli.model_metadata import load_booster

    if is_probability and not background_path:
        raise ValueError("--probability requires --background, such as the training file")
    booster = load_booster(model_path, device, n_jobs)
    if input_path is None:
        if output_path or background_path:
            option = "--output" if output_path else "--background"
            raise ValueError(f"{option} requires a FILE of rows to explain")
        print_importances(booster)
        return
    background = None
    if background_path:
        if output_path:
            check_output_path(output_path, [background_path])
        background = read_background(
            booster, background_path, file_options, max_background_rows, keep
        )
    write_row_outputs(
        booster,
        create_explanation_function(
            booster,
            n_reasons,
            write_shap_values,
            output_name,
            background=background,
            model_output="probability" if is_probability else "raw",
        ),
        model_path=model_path,
        input_path=input_path,
        file_options=file_options,
        output_path=output_path,
        keep=keep,
        keep_all=keep_all,
    )


@app.command("evaluate")
@expand_option_groups
def handle_evaluate(
    model_path: ModelArgument,
    input_path: FileArgument,
    *,
    target: Annotated[
        str | None, Option("--target", "-t", help="The target column. Default: as in training.")
    ] = None,
    weight: Annotated[
        str | None, Option(help="The column of row weights. Default: as in training.")
    ] = None,
    query: Annotated[
        str | None, Option(help="The column of query IDs. Default: as in training.")
    ] = None,
    metrics: Annotated[
        list[str] | None,
        Option("--metric", "--eval-metric", help="An additional metric. Repeatable."),
    ] = None,
    drop_unlabeled: Annotated[
        bool, Option("--drop-unlabelled", help="Exclude rows whose target is missing.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    device: DeviceOption = "auto",
    n_jobs: ThreadCountOption = None,
    file_options: FileOptions,
) -> None:
    """Evaluate a model on a labeled file."""
    from gpuboost.cli.commands.evaluate import run_evaluate
    from gpuboost.cli.model_metadata import load_booster, resolve_column_roles

    booster = load_booster(model_path, device, n_jobs)
    column_roles = resolve_column_roles(
        booster, target=target, weight=weight, query=query, drop_unlabeled=drop_unlabeled
    )
    run_evaluate(
        booster, input_path, file_options, column_roles, metrics=metrics or [], as_json=as_json
    )


@app.command("compile")
def handle_compile() -> None:
    """Compile the CPU loops, and the CUDA kernels if there is a GPU, into their caches."""
    from gpuboost.compilation import compile_kernels

    print(f"The compiled loops are in {compile_kernels()}")


@app.command("info")
def handle_info(model_path: Annotated[Path | None, Argument(metavar="[MODEL]")] = None) -> None:
    """Print versions and devices, or describe a model."""
    from gpuboost.cli.commands.info import print_model_info, print_system_info
    from gpuboost.cli.model_metadata import load_booster

    if model_path is None:
        print_system_info()
    else:
        print_model_info(load_booster(model_path))


@app.command("export")
def handle_export(
    model_path: ModelArgument,
    output_argument: Annotated[Path | None, Argument(metavar="OUTPUT")] = None,
    output_option: Annotated[
        Path | None, Option("--output", "-o", help="The file to write, instead of OUTPUT.")
    ] = None,
    format: Annotated[
        str | None, Option(help="gpuboost, xgboost, treelite or onnx. Default: by the suffix.")
    ] = None,
) -> None:
    """Convert a model file. The suffix .onnx selects ONNX, .ubj XGBoost, and any other gpuboost."""
    from gpuboost.cli.model_metadata import load_booster

    output_path = output_argument or output_option
    if output_path is None or (output_argument and output_option):
        raise ValueError("Pass exactly one file to write: gpuboost export MODEL OUTPUT")
    load_booster(model_path).save_model(output_path, format)


@app.command("compare", context_settings=_ALLOW_ESTIMATOR_PARAMS)
@expand_option_groups
def handle_compare(
    context: Context,
    arguments: TrainingArguments,
    *,
    column_roles: ColumnRoles,
    devices: Annotated[
        str | None,
        Option("--devices", "--device", help="A list such as cuda,cpu. Default: all devices."),
    ] = None,
    holdout: HoldoutOption = 0.2,
    file_options: FileOptions,
) -> None:
    """Time each backend and XGBoost on a file, and check that the backends' models are identical.

    Accepts the same estimator parameters as train.
    """
    from gpuboost.cli.commands.compare import run_compare
    from gpuboost.cli.parameters import parse_training_arguments

    input_path, params = parse_training_arguments(arguments, context)
    run_compare(
        input_path,
        file_options,
        column_roles,
        params,
        requested_devices=devices,
        holdout_fraction=holdout,
    )
