"""Launch elementwise kernels that are generated from formulas, and the exact-sum kernels."""

from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import get_elementwise_program, get_program
from gpuboost.codegen.tracer import I64, F64Array, Formula, get_formula_arguments

_SUMMANDS_PER_THREAD = 8


def launch_elementwise(
    driver: CudaDriver, formula: Formula, n_items: int, *arguments: Any, cost: float = 1
) -> None:
    """See ``Backend.launch_elementwise``. Only CPU backends use ``cost``."""
    parameter_names = [parameter.name for parameter in get_formula_arguments(formula)[1:]]
    kernel_arguments = {"n_items": n_items} | dict(zip(parameter_names, arguments, strict=True))
    program = get_elementwise_program(formula)
    driver.launch_kernel(program, "run_elementwise", n_items, kernel_arguments)


def accumulate_exact_sum(driver: CudaDriver, values: DeviceArray, buckets: DeviceArray) -> None:
    arguments = {"values": values, "count": len(values), "buckets": buckets}
    n_threads = len(values) // _SUMMANDS_PER_THREAD
    driver.launch_kernel(get_program("exact_sum"), "accumulate_exact_sum", n_threads, arguments)


def write_residual_scales(
    driver: CudaDriver, buckets: DeviceArray, weight_total: float, loss_params: DeviceArray
) -> None:
    n_outputs = len(loss_params)
    arguments = {
        "buckets": buckets,
        "n_outputs": n_outputs,
        "weight_total": weight_total,
        "loss_params": loss_params,
    }
    driver.launch_kernel(get_program("exact_sum"), "write_residual_scales", n_outputs, arguments)


def _fill_margins(index: I64, base_margins: F64Array, n_rows: I64, margins: F64Array) -> None:
    margins[index] = base_margins[index // n_rows]


def broadcast_margins(driver: CudaDriver, base_margins: np.ndarray, n_rows: int) -> DeviceArray:
    if base_margins.shape[1] == n_rows:
        return driver.upload_array(base_margins)
    n_outputs = len(base_margins)
    margins = driver.empty((n_outputs, n_rows), np.float64)
    device_base_margins = driver.upload_array(base_margins)
    launch_elementwise(
        driver, _fill_margins, n_outputs * n_rows, device_base_margins, n_rows, margins
    )
    return margins
