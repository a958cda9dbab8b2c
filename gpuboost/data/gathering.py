"""Gather the row metadata of all ranks, for a function that must read every row."""

import copy

import numpy as np

from gpuboost.data.dataset import PER_ROW_ATTRIBUTES, Dataset


def gather_row_metadata(dataset: Dataset) -> Dataset:
    """Return a copy of ``dataset`` with the labels, weights and queries of all ranks.

    A collective operation. The rows are in rank order, and their features cannot be read.
    """
    local_fields = {name: getattr(dataset, name) for name in PER_ROW_ATTRIBUTES}
    local_fields["weight"] = dataset.get_host_row_weights()
    results = dataset.communicator.allgather((dataset.num_row(), local_fields))
    results = [(n_rows, fields) for n_rows, fields in results if n_rows]
    gathered_dataset = copy.copy(dataset)
    gathered_dataset.row_indices = np.arange(sum(n_rows for n_rows, _ in results))
    for name in local_fields:
        arrays = [fields[name] for _, fields in results]
        if all(array is None for array in arrays):
            setattr(gathered_dataset, name, None)
            continue
        if name == "weight":  # None if the rank's weights are all 1
            arrays = [
                np.ones(n_rows) if fields[name] is None else fields[name]
                for n_rows, fields in results
            ]
        elif name == "group_ids":  # each query is on one rank, which numbers its queries from 0
            offsets = np.cumsum([0, *(array.max() + 1 for array in arrays[:-1])])
            arrays = [array + offset for array, offset in zip(arrays, offsets, strict=True)]
        setattr(gathered_dataset, name, np.concatenate(arrays))
    return gathered_dataset


def gather_rows(dataset: Dataset, values: np.ndarray) -> np.ndarray:
    """Return the per-row ``values`` of all ranks, in the row order of the unpartitioned table.

    A collective operation, on a ``dataset`` that is sorted by group.
    """
    if dataset.communicator.world_size == 1:
        return values
    global_indices = dataset.compute_global_indices(np.arange(dataset.num_row()))
    results = dataset.communicator.allgather((global_indices, values))
    rank_ordered_values = np.concatenate([rank_values for _, rank_values in results])
    gathered_values = np.empty_like(rank_ordered_values)
    gathered_values[np.concatenate([indices for indices, _ in results])] = rank_ordered_values
    return gathered_values
