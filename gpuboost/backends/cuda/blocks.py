"""Launch a kernel of binning.cu over columns of a ``RawMatrix``.

Device arrays are read in place. Host arrays are uploaded in blocks, through two pinned buffers:
while one block is transferred or processed, host threads fill the other buffer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuboost.backends.cuda import chunks
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.program_builder import WARP_SIZE, CudaProgram, get_program
from gpuboost.backends.cuda.rounding import divide_rounding_up
from gpuboost.data.raw_matrix import RAW_DTYPES, RawMatrix
from gpuboost.data.strides import is_column_major
from gpuboost.formulas.keys import get_key_formula
from gpuboost.utils.threads import run_in_threads

# The memory layout and the encoding of one column.
COLUMN_SOURCE = np.dtype(
    [
        ("offset", "i8"),  # of row 0, in bytes
        ("stride", "i8"),  # between rows, in bytes
        ("missing_key", "u8"),  # the key of the missing-value sentinel
        ("code_offset", "i8"),  # of the column's entries in a table that is indexed by code
        ("n_codes", "i8"),  # 0 unless the column holds category codes
        ("type", "i4"),  # index in RAW_DTYPES
        ("target", "i4"),  # index of the output column
    ]
)
FLAGS_PER_PAGE = 4096  # only the pages in which `mark_codes` set a flag are downloaded

_TYPE_CONSTANTS = {f"TYPE_{dtype.str[1:]}": index for index, dtype in enumerate(RAW_DTYPES)}
_COPY_BYTES_PER_THREAD = 2 << 20  # per host thread that fills a pinned buffer
_CACHE_LINE_BYTES = 64
_MIN_COLUMNS_PER_BLOCK = 16  # of 8 bytes each, unless the matrix has fewer
_ROW_ALIGNMENT = 8  # a block's row capacity is a multiple of this, so that any dtype is aligned

# Launches the kernel on a range of output rows, with the arguments that describe their source.
_BlockLauncher = Callable[[slice, dict[str, Any]], None]


def get_value_variants(dtype: np.dtype) -> dict[str, Any]:
    """Return the variants of a kernel that encodes floats of ``dtype`` as keys."""
    return {
        "Value": dtype,
        "Key": np.dtype(f"u{dtype.itemsize}"),
        "encode_key": get_key_formula(dtype),
    }


def get_binning_program(dtype: np.dtype, bin_dtype: Any = np.uint8) -> CudaProgram:
    variants = get_value_variants(dtype) | _TYPE_CONSTANTS | {"FLAGS_PER_PAGE": FLAGS_PER_PAGE}
    return get_program("binning", ColumnSource=COLUMN_SOURCE, Bin=np.dtype(bin_dtype), **variants)


def build_column_sources(
    matrix: RawMatrix, column_indices: np.ndarray, code_counts: dict[int, int]
) -> np.ndarray:
    """Return the ``COLUMN_SOURCE`` records of ``column_indices``, without their memory layout.

    ``code_counts`` maps a column index to its number of codes. A table that is indexed by code
    holds the columns in that order.
    """
    sources = np.zeros(matrix.shape[1], COLUMN_SOURCE)
    sentinels = matrix.missing_sentinels.astype(matrix.dtype)
    sources["missing_key"] = get_key_formula(matrix.dtype)(sentinels, np.False_)
    coded_columns = list(code_counts)
    counts = np.array(list(code_counts.values()), np.int64)
    sources["n_codes"][coded_columns] = counts
    sources["code_offset"][coded_columns] = np.cumsum(counts) - counts
    sources["target"] = np.arange(len(sources))
    return sources[column_indices]


@dataclass(frozen=True)
class _HostBlock:
    """The rows and columns of a host matrix that are uploaded together."""

    source_range: slice  # of the COLUMN_SOURCE records
    row_range: slice
    copies: list[tuple[np.ndarray, int]]  # each host array, and its byte offset in the buffer

    @property
    def n_rows(self) -> int:
        return self.row_range.stop - self.row_range.start

    @property
    def n_bytes(self) -> int:
        last_array, last_offset = self.copies[-1]
        return last_offset + self.n_rows * last_array[:1].nbytes


def _split_rows(n_rows: int, max_rows: int) -> Iterator[slice]:
    for first_row in range(0, n_rows, max_rows):
        yield slice(first_row, min(first_row + max_rows, n_rows))


def _plan_row_blocks(
    array: np.ndarray, column_indices: np.ndarray, sources: np.ndarray, n_rows: int
) -> list[_HostBlock]:
    """Split a row-major ``array`` into blocks of whole rows, and set the layout in ``sources``."""
    row_bytes = array.shape[1] * array.itemsize
    sources["offset"] = column_indices * array.itemsize
    sources["stride"] = row_bytes
    sources["type"] = RAW_DTYPES.index(array.dtype)
    rows_per_block = max(chunks.CHUNK_BYTES // row_bytes, 1)
    return [
        _HostBlock(slice(0, len(sources)), row_range, [(array, 0)])
        for row_range in _split_rows(n_rows, rows_per_block)
    ]


def _plan_column_blocks(
    arrays: list[np.ndarray], sources: np.ndarray, n_rows: int
) -> list[_HostBlock]:
    """Split 1-D column ``arrays`` into blocks, and set the layout in ``sources``.

    A wide matrix is split by columns as well as by rows, so that each copy stays long.
    """
    sources["stride"] = [array.itemsize for array in arrays]
    sources["type"] = [RAW_DTYPES.index(array.dtype) for array in arrays]
    row_bytes = min(int(sources["stride"].sum()), 8 * _MIN_COLUMNS_PER_BLOCK)
    max_row_groups = max(chunks.CHUNK_BYTES // row_bytes // _ROW_ALIGNMENT, 1)
    n_row_groups = min(max_row_groups, divide_rounding_up(n_rows, _ROW_ALIGNMENT))
    rows_per_block = n_row_groups * _ROW_ALIGNMENT

    column_groups: list[list[tuple[np.ndarray, int]]] = [[]]
    group_bytes = 0
    for array in arrays:
        column_bytes = rows_per_block * array.itemsize
        if group_bytes and group_bytes + column_bytes > chunks.CHUNK_BYTES:
            column_groups.append([])
            group_bytes = 0
        column_groups[-1].append((array, group_bytes))
        group_bytes += column_bytes
    sources["offset"] = [offset for copies in column_groups for _, offset in copies]

    blocks = []
    first_source = 0
    for copies in column_groups:
        source_range = slice(first_source, first_source + len(copies))
        for row_range in _split_rows(n_rows, rows_per_block):
            blocks.append(_HostBlock(source_range, row_range, copies))
        first_source = source_range.stop
    return blocks


def _copy_rows(array: np.ndarray, rows: slice | np.ndarray, target: np.ndarray) -> None:
    if isinstance(rows, np.ndarray) and array.flags.c_contiguous and array.flags.aligned:
        array.take(rows, axis=0, out=target, mode="wrap")  # the default mode buffers `out`
    else:
        target[...] = array[rows]


def _run_tasks(thread_index: int, n_threads: int, tasks: list[Callable[[], None]]) -> None:
    for task in tasks[thread_index::n_threads]:
        task()


def _fill_buffer(
    buffer: np.ndarray, block: _HostBlock, source_rows: np.ndarray | None, max_threads: int
) -> None:
    """Copy ``block`` to the uint8 ``buffer``. Its rows index ``source_rows``, if not None."""
    # A gather is bound by memory latency, so another thread helps at a smaller size.
    bytes_per_thread = (
        _COPY_BYTES_PER_THREAD if source_rows is None else _COPY_BYTES_PER_THREAD // 8
    )
    n_threads = min(max_threads, len(buffer) // bytes_per_thread + 1)
    first_row = block.row_range.start
    n_rows = block.n_rows
    tasks: list[Callable[[], None]] = []
    for array, byte_offset in block.copies:
        target = np.ndarray((n_rows, *array.shape[1:]), array.dtype, buffer, byte_offset)
        n_tasks = divide_rounding_up(n_threads * target.nbytes, len(buffer))
        for target_rows in _split_rows(n_rows, divide_rounding_up(n_rows, n_tasks)):
            row_range = slice(first_row + target_rows.start, first_row + target_rows.stop)
            rows = row_range if source_rows is None else source_rows[row_range]
            tasks.append(partial(_copy_rows, array, rows, target[target_rows]))
    run_in_threads(_run_tasks, n_threads, tasks)


def _launch_on_host_blocks(
    driver: CudaDriver,
    blocks: list[_HostBlock],
    sources: np.ndarray,
    source_rows: np.ndarray | None,
    launch_block: _BlockLauncher,
) -> None:
    """Upload and process ``blocks``, alternating between the copy streams, and synchronize."""
    streams = driver.get_copy_streams()[: len(blocks)]
    buffer_shape = (max(block.n_bytes for block in blocks),)
    host_buffers = [driver.allocate_pinned(buffer_shape, np.dtype(np.uint8)) for _ in streams]
    device_buffers = [driver.empty(buffer_shape, np.uint8) for _ in streams]
    device_sources = driver.upload_array(sources)
    no_row_indices = driver.empty((0,), np.int32)  # the host gathers the rows
    driver.synchronize()  # the copy streams do not synchronize with the current stream
    try:
        for block_index, block in enumerate(blocks):
            stream_index = block_index % len(streams)
            stream = streams[stream_index]
            host_buffer = host_buffers[stream_index][: block.n_bytes]
            device_buffer = device_buffers[stream_index]
            driver.synchronize(stream)
            _fill_buffer(host_buffer, block, source_rows, driver.n_threads)
            with stream:
                driver.upload_into_async(host_buffer, device_buffer[: block.n_bytes])
                block_arguments = {
                    "base": device_buffer.memory.data.ptr,
                    "sources": device_sources[block.source_range],
                    "row_indices": no_row_indices,
                    "has_row_indices": 0,
                }
                launch_block(block.row_range, block_arguments)
    finally:
        for stream in streams:
            driver.synchronize(stream)


def _set_device_addresses(
    driver: CudaDriver, matrix: RawMatrix, column_indices: np.ndarray, sources: np.ndarray
) -> list[Any]:
    """Set the layout in ``sources`` to device addresses. Return the arrays that they point into.

    Columns that are on the host are uploaded.
    """
    source = matrix.source
    if not isinstance(source, list):
        sources["offset"] = source.data.ptr + column_indices * source.strides[1]
        sources["stride"] = source.strides[0]
        sources["type"] = RAW_DTYPES.index(source.dtype)
        return [source]
    arrays = []
    for column_index in column_indices:
        array = matrix.get_column(column_index)
        if isinstance(array, np.ndarray):
            array = driver.to_cupy(driver.upload_array(array))
        arrays.append(array)
    sources["offset"] = [array.data.ptr for array in arrays]
    sources["stride"] = [array.strides[0] for array in arrays]
    sources["type"] = [RAW_DTYPES.index(array.dtype) for array in arrays]
    return arrays


def launch_on_columns(
    driver: CudaDriver,
    program: CudaProgram,
    kernel_name: str,
    matrix: RawMatrix,
    column_indices: np.ndarray,
    sources: np.ndarray,
    row_indices: np.ndarray | None,
    arguments: dict[str, Any],
) -> None:
    """Run a kernel on ``row_indices`` (None for all) of ``column_indices``, and synchronize.

    ``sources`` is from ``build_column_sources``, and its layout fields are overwritten.
    ``arguments`` are the kernel's arguments apart from those that describe a block.
    """
    n_rows = len(matrix if row_indices is None else row_indices)
    source_rows = matrix.get_source_row_indices(row_indices)
    if not n_rows or not len(column_indices):
        return

    def launch_block(row_range: slice, block_arguments: dict[str, Any]) -> None:
        n_sources = len(block_arguments["sources"])
        n_block_rows = row_range.stop - row_range.start
        sizes = {"n_sources": n_sources, "first_row": row_range.start, "n_block_rows": n_block_rows}
        n_threads = n_block_rows * divide_rounding_up(n_sources, WARP_SIZE)
        driver.launch_kernel(program, kernel_name, n_threads, arguments | block_arguments | sizes)

    source = matrix.source
    arrays = [source[index] for index in column_indices] if isinstance(source, list) else [source]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        device_arrays = _set_device_addresses(driver, matrix, column_indices, sources)
        row_list = np.asarray(() if source_rows is None else source_rows, np.int32)
        block_arguments = {
            "base": 0,
            "sources": driver.upload_array(sources),
            "row_indices": driver.upload_array(row_list),
            "has_row_indices": len(row_list),
        }
        launch_block(slice(0, n_rows), block_arguments)
        driver.synchronize()
        del device_arrays  # they must outlive the kernel
        return

    # Columns are also copied separately if they touch only part of a row's cache lines.
    if (
        isinstance(source, list)
        or is_column_major(source)
        or len(column_indices) * _CACHE_LINE_BYTES < source.shape[1] * source.itemsize
    ):
        host_columns = [matrix.get_column(column_index) for column_index in column_indices]
        blocks = _plan_column_blocks(host_columns, sources, n_rows)
    else:
        blocks = _plan_row_blocks(source, column_indices, sources, n_rows)
    _launch_on_host_blocks(driver, blocks, sources, source_rows, launch_block)
