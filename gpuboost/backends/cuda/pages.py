"""Stream binned columns that do not fit in device memory from the host, in pages of rows.

All other per-row arrays stay on the device. Each page has separate node row counts, so the kernels
treat it as a complete matrix. All pages add to the same histograms and ``node_row_counts``.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.state import CudaWorkspace
from gpuboost.codegen.structs import TILE_WIDTH

PAGE_BYTES = 128 << 20
_STATE_BYTES_PER_ROW = 48  # of the per-row arrays other than the bins, with one output
_MAX_MEMORY_FRACTION = 0.7


def upload_if_fits(driver: CudaDriver, columns: np.ndarray) -> Any:
    """Upload ``columns`` if they fit together with their tiles and the per-row arrays."""
    n_features, n_rows = columns.shape
    tile_bytes_per_value = 1 if columns.itemsize == 1 else 4  # padding may double wide tiles
    row_bytes = n_features * tile_bytes_per_value + TILE_WIDTH + _STATE_BYTES_PER_ROW
    required_bytes = columns.nbytes + n_rows * row_bytes
    if driver.can_allocate(int(required_bytes / _MAX_MEMORY_FRACTION)):
        return driver.upload_array(columns)
    return columns


def is_streamed(columns: Any) -> bool:
    return isinstance(columns, np.ndarray)


def has_partial_counts(workspace: CudaWorkspace) -> bool:
    """Return whether ``node_row_counts`` is a sum over several pages or ranks."""
    return workspace.is_distributed or is_streamed(workspace.binned_matrix.columns)


def split_into_pages(columns: Any) -> list[slice]:
    """Return the row range of each page. Columns in device memory are one page."""
    n_rows = columns.shape[1]
    if not is_streamed(columns):
        return [slice(0, n_rows)]
    rows_per_page = PAGE_BYTES // (len(columns) * columns.itemsize) + 1
    return [
        slice(first_row, min(first_row + rows_per_page, n_rows))
        for first_row in range(0, n_rows, rows_per_page)
    ]


def load_page(driver: CudaDriver, columns: Any, rows: slice) -> Any:
    """Return the page ``rows`` of ``columns`` in device memory."""
    return driver.upload_array(columns[:, rows]) if is_streamed(columns) else columns


class Page(NamedTuple):
    """A range of training rows. Its per-row arrays start at the range's first row."""

    rows: slice
    n_rows: int
    row_counts: DeviceArray  # of each node of a batch, within this page
    node_ids: DeviceArray
    gradients: DeviceArray


def _get_page_row_counts(workspace: CudaWorkspace, first_row: int) -> DeviceArray:
    if not has_partial_counts(workspace):
        return workspace.node_row_counts
    tables = workspace.backend_state.page_row_counts
    if first_row not in tables:
        tables[first_row] = workspace.node_storage.create_table(np.int64)
    return tables[first_row].array


def iterate_pages(workspace: CudaWorkspace) -> Iterator[Page]:
    """Yield the pages of the training rows, without uploading their bins."""
    for rows in split_into_pages(workspace.binned_matrix.columns):
        node_ids = workspace.backend_state.node_ids
        gradients = workspace.gradients
        if rows.start:
            node_ids = node_ids[rows.start :]
            gradients = gradients.ravel()[rows.start :]
        row_counts = _get_page_row_counts(workspace, rows.start)
        yield Page(rows, rows.stop - rows.start, row_counts, node_ids, gradients)
