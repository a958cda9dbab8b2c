"""``gpuboost info``: print package versions and devices, or a summary of a model."""

import platform
from importlib import metadata

from gpuboost._version import __version__
from gpuboost.backends.protocol import Backend
from gpuboost.booster import Booster
from gpuboost.cli.messages import format_count, format_list, print_field, print_table
from gpuboost.devices.selection import NoGPUError, select_backend
from gpuboost.model.model import Model, convert_labels_to_list
from gpuboost.model.search_record import (
    INTERVALS_ATTRIBUTE,
    get_record_attribute,
    load_search_results,
    remove_search_record,
)
from gpuboost.parameters.model_params import MODEL_PARAMETERS

_REPORTED_PACKAGES = (
    "numpy",
    "numba",
    "scikit-learn",
    "duckdb",
    "pyarrow",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "xgboost",
    "xgboost-cpu",
)
_ALWAYS_PRINTED_PARAMS = ("objective", "n_estimators")
_TOP_FEATURE_COUNT = 10


def probe_backends() -> dict[str, Backend | str]:
    """Map each device, in order of preference, to its backend or to the reason it is unusable."""
    backends: dict[str, Backend | str] = {}
    for device in ("cuda", "cpu", "numpy"):
        try:
            backends[device] = select_backend(device, None)
        except (NoGPUError, ImportError) as error:
            backends[device] = str(error).removeprefix(f"device={device!r} cannot be used: ")
    return backends


def print_system_info() -> None:
    """Print the installed package versions and the status of each device."""
    print_field("gpuboost", __version__)
    print_field(
        "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    for package_name in _REPORTED_PACKAGES:
        distributions = list(metadata.distributions(name=package_name))
        if distributions:
            print_field(package_name, distributions[0].version)

    usable_devices = []
    for device, backend in probe_backends().items():
        if isinstance(backend, str):
            print_field(f"device {device}", f"not usable: {backend}")
            continue
        usable_devices.append(device)
        n_threads = 1 if device == "numpy" else backend.n_threads
        description = getattr(backend, "description", format_count(n_threads, "thread"))
        print_field(f"device {device}", f"usable: {description}")
    if usable_devices[0] == "cuda":
        print_field("device auto", "cuda, or the CPU for a tiny job")
    else:
        print_field("device auto", usable_devices[0])


def print_top_features(booster: Booster, importance_type: str = "total_gain") -> None:
    """Print the most important features, each with its fraction of the total importance."""
    importances = booster.get_score(importance_type=importance_type)
    total_importance = sum(importances.values()) or 1
    top_features = sorted(importances, key=lambda name: -importances[name])[:_TOP_FEATURE_COUNT]
    if top_features:
        print_field("top features", f"by share of {importance_type.replace('_', ' ')}")
    else:
        print_field("top features", "none: no tree splits")
    print_table([[name, f"{importances[name] / total_importance:6.1%}"] for name in top_features])


def print_search_score(model: Model) -> None:
    """Print the validation score of the search that selected ``model``, if there was one."""
    results = load_search_results(model)
    if results is None:
        return
    score = results["trials"][results["best_index"]]["score"]
    fold_rows = results["fold_rows"]
    print_field(
        "validation score",
        f"{results['metric']} {score:.5g} on {format_count(sum(fold_rows), 'row')} "
        f"in {format_count(len(fold_rows), 'fold')}",
    )
    print_field("training rows", f"{results['rows']:,}")


def print_model_info(booster: Booster) -> None:
    """Print the non-default parameters, attributes, score, classes, columns and top features."""
    model = booster.model
    for name, value in model.saved_params.to_dict().items():
        if name in _ALWAYS_PRINTED_PARAMS or value != MODEL_PARAMETERS[name].default:
            print_field(name, value)
    for name, value in remove_search_record(model.attributes).items():
        print_field(name, value)
    print_search_score(model)
    if get_record_attribute(model, INTERVALS_ATTRIBUTE):
        print_field("intervals", "available with predict --interval")
    if model.classes is not None:
        print_field("classes", format_list(convert_labels_to_list(model.classes), max_items=20))
    print_field("columns", len(model.schema.columns))
    named_columns = zip(model.schema.display_names, model.schema.columns, strict=True)
    print_table([[name, column.kind, format_list(column.levels)] for name, column in named_columns])
    print_top_features(booster)
