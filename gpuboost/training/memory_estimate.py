"""Estimate the GPU memory of a fit, for the out-of-memory error message."""

from gpuboost.codegen.structs import TILE_BINS, TILE_WIDTH
from gpuboost.data.dataset import Dataset
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.state import BoostingConfig
from gpuboost.utils.device_errors import DeviceOutOfMemoryError


def estimate_training_bytes(
    params: ModelParams, training_set: Dataset, eval_sets: dict[str, Dataset]
) -> int:
    """The memory that grows with the rows. Histograms shrink to fit what is left."""
    n_columns = training_set.table.n_columns
    n_outputs = create_objective(params).estimate_output_count(training_set)
    # All sizes are per row.
    if params.max_bin > TILE_BINS:
        column_bytes = 2 * n_columns
        tile_bytes = 2 * n_columns
    else:
        column_bytes = n_columns
        tile_bytes = min(1 << (n_columns - 1).bit_length(), n_columns + -n_columns % TILE_WIDTH)
    if params.colsample_bytree < 1:
        tile_bytes = int(tile_bytes * (1 + params.colsample_bytree))
    margin_and_gradient_bytes = 16 * n_outputs
    label_and_node_id_bytes = 8 + 2
    row_list_bytes = 12 if params.subsample < 1 else 6  # without sampling, half the rows are listed
    training_row_bytes = (
        column_bytes
        + tile_bytes
        + margin_and_gradient_bytes
        + label_and_node_id_bytes
        + row_list_bytes
    )
    if params.has_vector_leaves(n_outputs):
        training_row_bytes += 8 + 4  # the leaf index, as a margin and as an integer
    eval_row_bytes = column_bytes + 16 * n_outputs + 24
    n_eval_rows = sum(dataset.num_row() for dataset in eval_sets.values())
    return training_set.num_row() * training_row_bytes + n_eval_rows * eval_row_bytes


def format_out_of_memory_error(
    error: DeviceOutOfMemoryError, tasks: list[tuple[BoostingConfig, Dataset, dict]]
) -> str:
    required_bytes = sum(
        estimate_training_bytes(config.params, training_set, eval_sets)
        for config, training_set, eval_sets in tasks
    )
    return (
        f"{error} This fit needs about {required_bytes / 1e9:.3g} GB. Free other GPU memory, "
        'or use fewer rows, columns or folds, a max_bin of at most 256, or device="cpu", which '
        "gives the same model."
    )
