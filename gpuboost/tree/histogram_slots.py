"""Assign histogram slots to batches of nodes, and decide when histogram subtraction is possible."""

from collections.abc import Iterator

from gpuboost.backends.protocol import HistogramBatch


class SlotAllocator:
    """Allocates consecutive histogram slots, batch by batch.

    A batch builds its smaller children into free slots, and their siblings reuse the parents'
    slots. If too few are free, it restarts at slot 0 and builds every node from rows, in several
    passes if necessary. That overwrites the histograms of earlier batches, so only depthwise
    growth, whose parents are all in the previous batch, can resume subtraction afterwards.

    At the roots, ``n_used_slots`` must be ``n_slots``: they have no parent to subtract from.
    """

    def __init__(self, n_slots: int, n_used_slots: int, is_depthwise: bool) -> None:
        self.n_slots = n_slots
        self.n_used_slots = n_used_slots
        self.is_depthwise = is_depthwise

    def iter_histogram_batches(self, batch: int, width: int) -> Iterator[HistogramBatch]:
        """Yield the passes that cover the ``width`` nodes of ``batch``, and record their slots."""
        n_pairs = width // 2
        if n_pairs > 0 and self.n_used_slots + n_pairs <= self.n_slots:
            yield HistogramBatch(
                batch,
                first_task=0,
                n_tasks=n_pairs,
                first_slot=self.n_used_slots,
                uses_subtraction=True,
            )
            self.n_used_slots += n_pairs
            return
        for first_task in range(0, width, self.n_slots):
            n_tasks = min(self.n_slots, width - first_task)
            yield HistogramBatch(batch, first_task, n_tasks, first_slot=0, uses_subtraction=False)
        self.n_used_slots = width if self.is_depthwise or batch == 0 else self.n_slots
