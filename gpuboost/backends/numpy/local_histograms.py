"""Sum histograms across ranks that keep them in host memory.

Between CPUs, a collective operation costs more than a second set of histograms. So ranks do not sum
row counts: each builds the child that is smaller locally, and all send the left child's sums.
"""

from collections.abc import Callable

import numpy as np

from gpuboost.backends.protocol import HistogramBatch
from gpuboost.backends.workspace import Workspace


def _get_slot_range(histogram_batch: HistogramBatch) -> slice:
    return slice(histogram_batch.first_slot, histogram_batch.first_slot + histogram_batch.n_tasks)


class HostLocalHistograms:
    """For each slot, the histogram of this rank's rows alone. This doubles the histogram memory."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._local_words = np.zeros(workspace.histograms.size, np.int64)

    def clear_slots(self, histogram_batch: HistogramBatch) -> None:
        """Zero the slots. Unwritten bins would be summed repeatedly, and overflow 32 bits."""
        histograms = self.workspace.backend.get_histogram_view(self.workspace)
        histograms[_get_slot_range(histogram_batch)] = 0

    def _list_sibling_slots(self, histogram_batch: HistogramBatch) -> list[list[int]]:
        """Return the slots of the left and the right child, for each task."""
        batch_start = self.workspace.batch_offsets[histogram_batch.batch]
        start = batch_start + 2 * histogram_batch.first_task
        end = start + 2 * histogram_batch.n_tasks
        return self.workspace.nodes["slot"][start:end].reshape(-1, 2).tolist()

    def allreduce_slots(
        self, histogram_batch: HistogramBatch, allreduce: Callable[[np.ndarray], None]
    ) -> None:
        """Replace each built histogram by the same node's histogram over all ranks."""
        histograms = self.workspace.backend.get_histogram_view(self.workspace)
        local_sums = self._local_words[: histograms.size].reshape(histograms.shape)
        built_slots = _get_slot_range(histogram_batch)
        local_sums[built_slots] = histograms[built_slots]

        # The sibling that was not built has its parent's slot, and still its parent's sums.
        right_built_slots = []
        if histogram_batch.uses_subtraction:
            sibling_slots = self._list_sibling_slots(histogram_batch)
            for built_slot, (left_slot, right_slot) in enumerate(sibling_slots, built_slots.start):
                if built_slot == right_slot:
                    local_sums[left_slot] -= local_sums[right_slot]
                    histograms[right_slot] = local_sums[left_slot]
                    right_built_slots.append((left_slot, right_slot))
                else:
                    local_sums[right_slot] -= local_sums[left_slot]

        allreduce(histograms[built_slots])
        # Where this rank built the right child, its slot now has the left child's global sums.
        for parent_slot, right_slot in right_built_slots:
            np.subtract(histograms[parent_slot], histograms[right_slot], out=histograms[right_slot])
