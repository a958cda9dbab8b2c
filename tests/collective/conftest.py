"""Makes the Dask cluster fixtures available to the transport tests."""

from tests.distributed.conftest import client, set_worker_count

__all__ = ["client", "set_worker_count"]
