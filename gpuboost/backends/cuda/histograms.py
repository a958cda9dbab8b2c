"""Launch the kernels that sample features, list the rows of tasks, and build histograms."""

from typing import Any

import numpy as np

from gpuboost.backends.cuda.driver import MAX_SHARED_BYTES, CudaDriver
from gpuboost.backends.cuda.kernel_arguments import get_batch_arguments
from gpuboost.backends.cuda.pages import (
    Page,
    has_partial_counts,
    is_streamed,
    iterate_pages,
    load_page,
)
from gpuboost.backends.cuda.program_builder import (
    DEFAULT_BLOCK_THREADS,
    HISTOGRAM_THREADS,
    PARTITION_THREADS,
    get_program,
)
from gpuboost.backends.cuda.state import CudaWorkspace, RowLists, TileSet
from gpuboost.backends.cuda.tiles import build_tile_sets, fill_tiles, get_narrow_tile_shape
from gpuboost.backends.protocol import HistogramBatch, SparseColumns, TreeGroup

# Sampled features are repacked into separate tiles if those are at most this fraction of all tiles.
_MAX_REPACKED_FRACTION = 0.7
_MAX_LIST_BYTES_PER_ROW = 22  # its node id, and its entries in the row lists
_MIN_BLOCK_COST = 2048  # as in histograms.cu


def _allocate_sampled_tiles(driver: CudaDriver, workspace: CudaWorkspace) -> TileSet | None:
    """Return narrow tiles for one tree's sampled features, or None if repacking does not help."""
    tile_sets = workspace.binned_matrix.tiles
    if not tile_sets or workspace.tree_group_size > 1 or tile_sets[0].tiles.dtype != np.uint8:
        return None
    n_tiles, width = get_narrow_tile_shape(workspace.n_sampled_features)
    n_full_tiles, _, full_width = tile_sets[0].tiles.shape
    if n_tiles * width > _MAX_REPACKED_FRACTION * n_full_tiles * full_width:
        return None
    # The row lists and node ids are not allocated yet, so their memory must remain available.
    if not driver.can_allocate(workspace.n_rows * (n_tiles * width + _MAX_LIST_BYTES_PER_ROW)):
        return None
    return TileSet(
        driver.zeros((n_tiles, workspace.n_rows, width), np.uint8),
        driver.zeros((n_tiles * width,), np.int32),
    )


def _get_sampled_tiles(driver: CudaDriver, workspace: CudaWorkspace) -> TileSet | None:
    state = workspace.backend_state
    if not state.is_repacking_decided:
        state.sampled_tiles = _allocate_sampled_tiles(driver, workspace)
        state.is_repacking_decided = True
    return state.sampled_tiles


def sample_features(driver: CudaDriver, workspace: CudaWorkspace, tree_group: TreeGroup) -> None:
    """See ``Backend.sample_features``. This also refills the sampled tiles, if there are any."""
    tile_set = _get_sampled_tiles(driver, workspace)
    arguments = {
        "first_tree": tree_group.first_tree,
        "n_trees": tree_group.n_trees,
        "round_state": workspace.round_state,
        "features": workspace.features,
        "n_features": workspace.n_features,
        "has_weights": len(workspace.feature_weights) > 0,
        "feature_weights": workspace.feature_weights,
        "sampled_features": workspace.sampled_features,
        "n_sampled_features": workspace.n_sampled_features,
        "tile_features": workspace.sampled_features if tile_set is None else tile_set.tile_features,
        "n_tile_features": 0 if tile_set is None else len(tile_set.tile_features),
    }
    n_threads = DEFAULT_BLOCK_THREADS * tree_group.n_trees
    driver.launch_kernel(get_program("sampling"), "sample_features", n_threads, arguments)
    if tile_set is not None:
        fill_tiles(driver, workspace.binned_matrix.columns, tile_set)


def _get_tile_sets(driver: CudaDriver, workspace: CudaWorkspace, rows: slice) -> list[TileSet]:
    """Return the tiles of the page ``rows``. Sampled tiles replace the narrow ones."""
    matrix = workspace.binned_matrix
    if is_streamed(matrix.columns):
        return build_tile_sets(driver, load_page(driver, matrix.columns, rows), matrix.bin_counts)
    sampled_tiles = _get_sampled_tiles(driver, workspace)
    if sampled_tiles is None:
        return matrix.tiles
    return [sampled_tiles, *matrix.tiles[1:]]


def _get_row_lists(
    workspace: CudaWorkspace, histogram_batch: HistogramBatch, has_root_lists: bool
) -> RowLists:
    """Return buffers for the rows of the batch's tasks, which are allocated on first use.

    If the row counts cover all rows, the smaller siblings hold at most half of them.
    """
    capacity = workspace.tree_group_size * workspace.n_rows
    may_list_all_rows = (
        has_root_lists
        or has_partial_counts(workspace)
        or (histogram_batch.batch > 0 and not histogram_batch.uses_subtraction)
    )
    if not may_list_all_rows:
        capacity //= 2
    row_lists = workspace.backend_state.row_lists
    if capacity not in row_lists:
        row_lists[capacity] = RowLists(
            workspace.backend.zeros((capacity,), np.int32),
            workspace.backend.zeros((capacity,), np.int64),
        )
    return row_lists[capacity]


def _get_accumulation_arguments(
    workspace: CudaWorkspace, histogram_batch: HistogramBatch, row_lists: RowLists
) -> dict[str, Any]:
    """Return the arguments that the dense and the sparse histogram kernel share."""
    return get_batch_arguments(workspace, histogram_batch) | {
        "first_slot": histogram_batch.first_slot,
        "task_costs": workspace.backend_state.task_costs.array,
        "listed_rows": row_lists.rows,
        "listed_gradient_pairs": row_lists.gradient_pairs,
        "histograms": workspace.histograms,
        "n_histogram_bins": workspace.n_histogram_bins,
    }


def _accumulate_sparse_entries(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    histogram_batch: HistogramBatch,
    row_lists: RowLists,
) -> None:
    """Add the stored entries of the listed rows, and derive the implicit bins from the totals."""
    program = get_program("sparse")
    columns = workspace.binned_matrix.columns
    totals = workspace.backend_state.sparse_totals
    arguments = _get_accumulation_arguments(workspace, histogram_batch, row_lists)
    arguments |= {
        "columns": columns.bin_indices,
        "row_offsets": columns.row_offsets,
        "totals": totals,
    }
    n_threads = workspace.tree_group_size * workspace.n_rows
    driver.launch_kernel(program, "add_entries", n_threads, arguments)

    arguments = get_batch_arguments(workspace, histogram_batch) | {
        "first_slot": histogram_batch.first_slot,
        "sparse_features": columns.features,
        "totals": totals,
        "histograms": workspace.histograms,
        "n_histogram_bins": workspace.n_histogram_bins,
        "n_features": workspace.n_features,
    }
    n_threads = 8 * histogram_batch.n_tasks * workspace.n_features
    driver.launch_kernel(program, "add_implicit_entries", n_threads, arguments)

    arguments = {"n_tasks": histogram_batch.n_tasks, "totals": totals}
    driver.launch_kernel(program, "clear_totals", 2 * histogram_batch.n_tasks, arguments)


def _accumulate_tiles(
    driver: CudaDriver,
    workspace: CudaWorkspace,
    histogram_batch: HistogramBatch,
    page: Page,
    row_lists: RowLists,
    has_row_lists: bool,
) -> None:
    """Add the rows of a dense ``page``: the listed ones, or all without ``has_row_lists``."""
    for tile_set in _get_tile_sets(driver, workspace, page.rows):
        n_tiles, n_rows, width = tile_set.tiles.shape
        program = get_program(
            "histograms",
            TileBin=tile_set.tiles.dtype,
            FEATURES_PER_TILE=width,
            HAS_ROW_LISTS=has_row_lists,
        )
        max_listed_rows = workspace.tree_group_size * n_rows
        max_blocks_per_tile = max_listed_rows // _MIN_BLOCK_COST + histogram_batch.n_tasks
        n_threads = n_tiles * max_blocks_per_tile * HISTOGRAM_THREADS
        arguments = _get_accumulation_arguments(workspace, histogram_batch, row_lists) | {
            "tree_params": workspace.tree_params,
            "gradients": page.gradients,
            "row_stride": workspace.n_rows,
            "features": workspace.features,
            "tiles": tile_set.tiles,
            "tile_features": tile_set.tile_features,
            "n_tiles": n_tiles,
            "n_rows": page.n_rows,
        }
        driver.launch_kernel(program, "build_histograms", n_threads, arguments, MAX_SHARED_BYTES)


def build_histograms(
    driver: CudaDriver, workspace: CudaWorkspace, histogram_batch: HistogramBatch
) -> None:
    state = workspace.backend_state
    is_sparse = isinstance(workspace.binned_matrix.columns, SparseColumns)
    has_root_lists = is_sparse or workspace.is_subsampled
    has_row_lists = has_root_lists or histogram_batch.batch > 0
    program = get_program("row_lists", NodeId=state.node_id_dtype)
    row_lists = _get_row_lists(workspace, histogram_batch, has_root_lists)
    task_arguments = get_batch_arguments(workspace, histogram_batch) | {
        "tasks": state.tasks.array,
        "cursors": state.cursors.array,
    }
    for page in iterate_pages(workspace):
        # The first page clears the histograms, and later pages add to them.
        n_cleared_bins = workspace.n_histogram_bins if page.rows.start == 0 else 0
        arguments = task_arguments | {
            "first_slot": histogram_batch.first_slot,
            "node_row_counts": workspace.node_row_counts,
            "row_counts": page.row_counts,
            "nodes": workspace.nodes,
            "task_costs": state.task_costs.array,
            "histograms": workspace.histograms,
            "n_cleared_bins": n_cleared_bins,
        }
        n_threads = histogram_batch.n_tasks * n_cleared_bins // 4
        driver.launch_kernel(program, "plan_histograms", n_threads, arguments)
        if has_row_lists:
            arguments = task_arguments | {
                "tree_params": workspace.tree_params,
                "node_ids": page.node_ids,
                "gradients": page.gradients,
                "listed_rows": row_lists.rows,
                "listed_gradient_pairs": row_lists.gradient_pairs,
                "n_rows": page.n_rows,
                "row_stride": workspace.n_rows,
            }
            n_threads = workspace.tree_group_size * (page.n_rows // 8 + PARTITION_THREADS)
            driver.launch_kernel(program, "gather_rows", n_threads, arguments)
        if is_sparse:
            _accumulate_sparse_entries(driver, workspace, histogram_batch, row_lists)
        else:
            _accumulate_tiles(driver, workspace, histogram_batch, page, row_lists, has_row_lists)
