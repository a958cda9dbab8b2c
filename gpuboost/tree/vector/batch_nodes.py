"""Read the nodes of a histogram batch, and their histograms, in an elementwise kernel."""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.backends.protocol import HistogramBatch, HistogramFormat
from gpuboost.backends.workspace import Workspace
from gpuboost.codegen.tracer import I64, I32Array, I64Array, NodeArray
from gpuboost.formulas.quantize import unpack_gradient_pair


def count_batch_nodes(histogram_batch: HistogramBatch) -> int:
    """Return an upper bound on the number of nodes that ``histogram_batch`` searches."""
    return histogram_batch.n_tasks * (2 if histogram_batch.uses_subtraction else 1)


def list_batch_arguments(workspace: Workspace, histogram_batch: HistogramBatch) -> tuple[Any, ...]:
    """Return the kernel arguments ``nodes``, ``batch_range`` and ``node_offset``.

    The node at ``position`` is ``batch_range[0] + node_offset + position``, if that is below
    ``batch_range[1]``.
    """
    node_offset = histogram_batch.first_task * (2 if histogram_batch.uses_subtraction else 1)
    batch = histogram_batch.batch
    return workspace.nodes, workspace.batch_offsets[batch : batch + 2], node_offset


def locate_batch_node(batch_range: I32Array, node_offset: I64, position: I64) -> tuple[I64, Any]:
    """Return the node at ``position``, and whether it exists. See ``list_batch_arguments``."""
    node = batch_range[0].astype(np.int64) + node_offset + position
    return node, node < batch_range[1].astype(np.int64)


def list_reader_arguments(workspace: Workspace, histogram_batch: HistogramBatch) -> tuple[Any, ...]:
    """Return the kernel arguments that form a ``HistogramReader``."""
    return (
        workspace.histograms,
        workspace.n_slots,
        workspace.n_histogram_bins,
        int(workspace.backend.get_histogram_format(workspace)),
        histogram_batch.first_slot,
    )


class HistogramReader(NamedTuple):
    """The histograms of a batch, before ``score_vector_splits`` has derived the siblings'."""

    histograms: I64Array
    n_slots: I64
    n_histogram_bins: I64
    histogram_format: I64
    first_slot: I64

    def get_slots(self, nodes: NodeArray, node: I64) -> tuple[I64, I64]:
        """Return the node's slot, and the slot to subtract from it. They are equal if none is."""
        slot = nodes["slot"][node].astype(np.int64)
        sibling = node + 2 * (node % 2) - 1  # after the root, a left child's index is odd
        return slot, nodes["slot"][np.where(slot < self.first_slot, sibling, node)].astype(np.int64)

    def read_bin(
        self, slot: I64, built_slot: I64, component: I64, bin_index: I64
    ) -> tuple[I64, I64]:
        """Return a bin's gradient sum and hessian sum. The slots are those of ``get_slots``."""
        slot_words = 2 * self.n_histogram_bins
        is_interleaved = self.histogram_format == int(HistogramFormat.INTERLEAVED)
        is_packed = self.histogram_format == int(HistogramFormat.PACKED)
        bin_words = np.where(is_interleaved, 2, 1)
        grad_offset = component * self.n_slots * slot_words + bin_index * bin_words
        hess_distance = np.where(is_interleaved, 1, np.where(is_packed, 0, self.n_histogram_bins))

        def read_sum(offset: I64) -> I64:
            built_sum = self.histograms[built_slot * slot_words + offset]
            own_sum = self.histograms[slot * slot_words + offset]
            return own_sum - np.where(slot == built_slot, 0, built_sum)

        first_word = read_sum(grad_offset)
        packed_grad, packed_hess = unpack_gradient_pair(first_word)
        hess = np.where(is_packed, packed_hess, read_sum(grad_offset + hess_distance))
        return np.where(is_packed, packed_grad, first_word), hess
