"""Sum exponent counts, row counts and histograms across ranks while a tree grows.

Only the smaller of two siblings is built from rows. By default, ranks first sum the row counts to
agree on which that is. A backend that supplies ``LocalHistograms`` avoids that collective.
"""

from gpuboost.backends.protocol import Array, HistogramBatch
from gpuboost.backends.workspace import Workspace
from gpuboost.collective.communicator import Communicator


class HistogramAllreducer:
    """The collective operations of tree growth. They do nothing on a single rank."""

    def __init__(self, workspace: Workspace, communicator: Communicator) -> None:
        self.workspace = workspace
        self.communicator = communicator
        self.local_histograms = None
        if workspace.is_distributed:
            self.local_histograms = workspace.backend.create_local_histograms(workspace)

    def _allreduce(self, sums: Array) -> None:
        self.communicator.allreduce_sum_in_place(self.workspace.backend, sums)

    def allreduce_exponent_counts(self) -> None:
        """Sum ``exponent_counts``, so that all ranks quantize gradients with the same scales."""
        self._allreduce(self.workspace.exponent_counts)

    def allreduce_row_counts(self, level_width: int) -> None:
        """Sum ``node_row_counts``, if the ranks must agree on the smaller sibling."""
        if self.local_histograms is None:
            self._allreduce(self.workspace.node_row_counts[:level_width])

    def clear_histograms(self, histogram_batch: HistogramBatch) -> None:
        """Prepare the batch's slots, before ``build_histograms``."""
        if self.local_histograms is not None:
            self.local_histograms.clear_slots(histogram_batch)

    def allreduce_histograms(self, histogram_batch: HistogramBatch) -> None:
        """Sum the histograms that ``build_histograms`` wrote."""
        if self.local_histograms is not None:
            self.local_histograms.allreduce_slots(histogram_batch, self._allreduce)
        elif self.workspace.is_distributed:
            histograms = self.workspace.backend.get_histogram_view(self.workspace)
            first_slot = histogram_batch.first_slot
            self._allreduce(histograms[first_slot : first_slot + histogram_batch.n_tasks])
