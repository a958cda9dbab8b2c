"""Create Dask collections whose partitions are on specific workers."""

from itertools import pairwise
from operator import itemgetter

import dask.array
import dask.dataframe
import numpy as np


def distribute_rows(client, values, split_indices, n_workers):
    """Split an array or a frame at ``split_indices``, round-robin over ``n_workers`` workers.

    The partitions are task results, so Dask can recompute them after a worker failure.
    """
    addresses = sorted(client.nthreads())[:n_workers]
    offsets = [0, *split_indices, len(values)]
    partitions = [values[start:stop] for start, stop in pairwise(offsets)]
    futures = [
        client.submit(
            itemgetter(0),
            (partition,),
            workers=addresses[index % n_workers],
            allow_other_workers=True,
            pure=False,
        )
        for index, partition in enumerate(partitions)
    ]
    if not isinstance(values, np.ndarray):
        return dask.dataframe.from_delayed(futures, meta=values[:0])
    chunks = [
        dask.array.from_delayed(future, partition.shape, partition.dtype)
        for future, partition in zip(futures, partitions, strict=True)
    ]
    return dask.array.concatenate(chunks)
