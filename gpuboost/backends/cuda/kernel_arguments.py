"""Groups of arguments that several tree kernels take, keyed by kernel parameter name."""

from typing import Any

from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.backends.protocol import HistogramBatch, SparseColumns


def get_batch_arguments(
    workspace: CudaWorkspace, histogram_batch: HistogramBatch
) -> dict[str, Any]:
    """Return the arguments from which a kernel counts the tasks of a batch."""
    return {
        "batch": histogram_batch.batch,
        "first_task": histogram_batch.first_task,
        "n_tasks": histogram_batch.n_tasks,
        "uses_subtraction": histogram_batch.uses_subtraction,
        "batch_offsets": workspace.batch_offsets,
    }


def get_routing_arguments(workspace: CudaWorkspace, columns: Any) -> dict[str, Any]:
    """Return the splits, and a ``Table`` (see tree.cuh) of ``columns`` to route through them."""
    arguments = {
        "splits": workspace.backend_state.splits.array,
        "category_bitsets": workspace.category_bitsets,
        "n_bitset_words": workspace.n_bitset_words,
    }
    if isinstance(columns, SparseColumns):
        return arguments | {
            "columns": columns.bin_indices,
            "row_offsets": columns.row_offsets,
            "sparse_features": columns.features,
        }
    # The last two are not read for dense columns, but they must have the declared types.
    return arguments | {
        "columns": columns,
        "row_offsets": workspace.node_row_counts,
        "sparse_features": workspace.features,
    }
