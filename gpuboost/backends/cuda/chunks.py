"""Process a dense matrix on the device in chunks of rows.

Chunks of a host matrix alternate between two streams. While one chunk's kernels run, the next is
being transferred, and host threads are copying the one after that into pinned memory.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.backends.cuda.arrays import DeviceArray
from gpuboost.backends.cuda.driver import CudaDriver
from gpuboost.backends.cuda.staging import copy_in_parallel
from gpuboost.data.strides import flatten_with_strides, is_column_major

CHUNK_BYTES = 32 << 20


def _get_matrix_arguments(
    values: DeviceArray, row_stride: int, column_stride: int
) -> dict[str, Any]:
    return {"values": values, "row_stride": row_stride, "column_stride": column_stride}


class StagingStream:
    """A copy stream, with the pinned buffers of the chunk that it is processing."""

    def __init__(self, driver: CudaDriver, stream: Any) -> None:
        self.driver = driver
        self.stream = stream
        self._upload_buffer: Any = None  # kept alive until the stream is synchronized
        self._pending_downloads: list[tuple[np.ndarray, np.ndarray]] = []  # buffer and target

    def finish_transfers(self) -> None:
        """Synchronize the stream, copy downloads to their targets, and release the buffers."""
        self.driver.synchronize(self.stream)
        for pinned_buffer, target in self._pending_downloads:
            copy_in_parallel(pinned_buffer, target, self.driver.n_threads)
        self._upload_buffer = None
        self._pending_downloads = []

    def start_upload(self, matrix: np.ndarray) -> dict[str, Any]:
        """Finish the previous chunk and enqueue ``matrix``. Return its kernel arguments."""
        self.finish_transfers()
        self._upload_buffer = self.driver.allocate_pinned((matrix.size,), matrix.dtype)
        pinned_matrix = self._upload_buffer.reshape(
            matrix.shape, order="F" if is_column_major(matrix) else "C"
        )
        copy_in_parallel(matrix, pinned_matrix, self.driver.n_threads)
        _, row_stride, column_stride = flatten_with_strides(pinned_matrix)
        with self.stream:
            values = self.driver.upload_async(self._upload_buffer)
        return _get_matrix_arguments(values, row_stride, column_stride)

    def start_download(self, results: DeviceArray, target: np.ndarray) -> None:
        """Enqueue a download on the current stream. ``finish_transfers`` writes ``target``."""
        pinned_buffer = self.driver.allocate_pinned(results.shape, results.dtype)
        self.driver.download_async(results, pinned_buffer)
        self._pending_downloads.append((pinned_buffer, target))


@dataclass
class MatrixChunk:
    """A range of rows in device memory."""

    rows: slice
    kernel_arguments: dict[str, Any]  # the values and their strides
    stream: AbstractContextManager  # launch the chunk's kernels inside this context
    staging_stream: StagingStream | None = None

    @property
    def n_rows(self) -> int:
        return self.rows.stop - self.rows.start

    def copy_results(self, driver: CudaDriver, results: DeviceArray, target: Any) -> None:
        """Copy ``results`` to ``target`` before the pipeline exits. Call inside ``stream``."""
        if self.staging_stream is not None:
            self.staging_stream.start_download(results, target)
        elif isinstance(target, np.ndarray):
            target[...] = driver.download_array(results)
        else:
            target[...] = driver.to_cupy(results)


class ChunkPipeline:
    """A context that iterates over the chunks of a host or device ``matrix``.

    ``row_bytes`` is the device memory that one row needs. Exiting synchronizes the chunks' streams.
    """

    def __init__(self, driver: CudaDriver, matrix: Any, row_bytes: int) -> None:
        self.driver = driver
        self.matrix = matrix
        self.rows_per_chunk = max(1, CHUNK_BYTES // row_bytes)
        is_on_host = isinstance(matrix, np.ndarray)
        if not is_on_host:  # nothing is transferred, so use enough rows to occupy the device
            self.rows_per_chunk = max(self.rows_per_chunk, CHUNK_BYTES >> 7)
        self.is_streamed = is_on_host and len(matrix) > self.rows_per_chunk
        streams = driver.get_copy_streams() if self.is_streamed else []
        self._staging_streams = [StagingStream(driver, stream) for stream in streams]

    def __enter__(self) -> "ChunkPipeline":
        if self.is_streamed:
            self.driver.synchronize()  # the copy streams do not synchronize with the current stream
        return self

    def __exit__(self, *exception_info: Any) -> None:
        for staging_stream in self._staging_streams:
            staging_stream.finish_transfers()

    def __iter__(self) -> Iterator[MatrixChunk]:
        n_rows = len(self.matrix)
        for chunk_index, first_row in enumerate(range(0, n_rows, self.rows_per_chunk)):
            rows = slice(first_row, min(first_row + self.rows_per_chunk, n_rows))
            if self.is_streamed:
                yield self._stage_chunk(chunk_index, rows)
            else:
                yield self._load_chunk(rows)

    def _stage_chunk(self, chunk_index: int, rows: slice) -> MatrixChunk:
        """Return a chunk that is uploaded and processed on a copy stream."""
        staging_stream = self._staging_streams[chunk_index % len(self._staging_streams)]
        arguments = staging_stream.start_upload(self.matrix[rows])
        return MatrixChunk(rows, arguments, staging_stream.stream, staging_stream)

    def _load_chunk(self, rows: slice) -> MatrixChunk:
        """Return a chunk that is processed on the current stream."""
        flat_values, row_stride, column_stride = flatten_with_strides(self.matrix[rows])
        if isinstance(flat_values, np.ndarray):
            values = self.driver.upload_array(flat_values)
        else:
            values = self.driver.from_cupy(flat_values)
        arguments = _get_matrix_arguments(values, row_stride, column_stride)
        return MatrixChunk(rows, arguments, nullcontext())
