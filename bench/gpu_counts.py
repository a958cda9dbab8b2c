"""Deterministic GPU cost measures: host operations per round, and machine code statistics."""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from bench import machine_code
from gpuboost.backends.cuda.program_builder import get_program
from gpuboost.objectives.classification import BinaryLogistic

_ROUND_COUNTS = 3, 27  # the first three rounds allocate, record and replay


def count_python_calls(function: Callable[[], Any], excluded_package: str = "") -> int:
    """Count the Python function calls that ``function`` makes.

    A call into ``excluded_package`` counts once, and the calls nested in it are not counted.
    """
    call_count = 0
    excluded_frames: list[FrameType] = []

    def record_event(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal call_count
        if excluded_frames:
            if event == "return" and frame is excluded_frames[0]:
                excluded_frames.clear()
        elif event == "call":
            if excluded_package and frame.f_globals.get("__package__") == excluded_package:
                excluded_frames.append(frame)
            call_count += 1

    sys.setprofile(record_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


def count_operations_per_round(
    backend: Any, fit: Callable[[int], Any], excluded_package: str = ""
) -> dict[str, float]:
    """Return the host operations per boosting round, by name.

    ``fit(round_count)`` must train on the CUDA ``backend``. The counts are the difference between
    two fits divided by the difference in rounds, which excludes the setup.
    """
    fit(_ROUND_COUNTS[0])  # compiles the kernels
    totals: list[Counter[str]] = []
    for round_count in _ROUND_COUNTS:
        initial_counts = backend.operation_counts.copy()
        call_count = count_python_calls(lambda: fit(round_count), excluded_package)  # noqa: B023
        fit_counts = backend.operation_counts - initial_counts
        fit_counts["python calls"] = call_count
        totals.append(fit_counts)
    extra_round_count = _ROUND_COUNTS[1] - _ROUND_COUNTS[0]
    names = "launches", "synchronizations", "python calls", "uploaded bytes", "downloaded bytes"
    return {name: (totals[1][name] - totals[0][name]) / extra_round_count for name in names}


def compute_machine_code_statistics(architecture: str) -> dict[str, Any]:
    """Return the registers and spills of each kernel of a dense binary classification fit.

    If nvdisasm is installed, the key "histogram loop" has that loop's instruction counts.
    """
    row_variants = {"Bin": np.dtype("u1"), "NodeId": np.dtype("u2")}
    histogram_program = get_program(
        "histograms", TileBin=np.dtype("u1"), FEATURES_PER_TILE=32, HAS_ROW_LISTS=True
    )
    programs = (
        histogram_program,
        get_program(
            "gradients",
            **row_variants,
            Label=np.dtype("f4"),
            IS_SOFTMAX=False,
            loss=BinaryLogistic.compute_gradient,
        ),
        get_program("quantize"),
        get_program("row_lists", NodeId=row_variants["NodeId"]),
        get_program("splits", IS_BOUNDED=False),
        get_program("partition", **row_variants),
    )
    statistics: dict[str, Any] = {}
    for program in programs:
        compiled_program = machine_code.compile_program(program.source, architecture)
        statistics |= machine_code.parse_resource_usage(compiled_program)
    if machine_code.find_disassembler():
        compiled_program = machine_code.compile_program(histogram_program.source, architecture)
        statistics["histogram loop"] = machine_code.analyze_histogram_loop(
            compiled_program, values_per_iteration=16
        )
    return statistics
