"""Fixtures that provide a local Dask cluster."""

import pytest

distributed = pytest.importorskip("distributed")


def create_local_cluster(n_workers, processes, protocol="tcp://"):
    """Return a cluster of single-threaded workers that listens only on the loopback interface."""
    return distributed.LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        processes=processes,
        memory_limit=None,
        host=None if protocol == "inproc://" else "127.0.0.1",
        protocol=protocol,
        dashboard_address="127.0.0.1:0",
    )


@pytest.fixture(scope="module")
def client():
    """A client of three in-process workers, so that the emulator and monkeypatches apply."""
    with create_local_cluster(3, processes=False) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def set_worker_count(client, monkeypatch):
    """A function that assigns partitions round-robin to ``n_workers`` workers, initially 3.

    The assignment does not depend on where the scheduler has stored the partitions.
    """

    def patch_assignment(n_workers):
        def assign_round_robin(self, allowed_addresses):
            addresses = allowed_addresses or sorted(client.nthreads())[:n_workers]
            n_groups = len(self.partition_groups)
            return [addresses[index % len(addresses)] for index in range(n_groups)]

        monkeypatch.setattr("gpuboost.distributed.DaskDMatrix.assign_workers", assign_round_robin)

    patch_assignment(3)
    return patch_assignment
