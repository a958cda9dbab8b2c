"""The CUDA backend's sort gives the same result as NumPy's."""

import numpy as np
import pytest


def sort_on_device(backend, keys, max_group_size=None):
    with backend.activate_context():
        device_keys = backend.upload_array(keys)
        backend.sort(device_keys, max_group_size)
        return backend.download_array(device_keys)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
@pytest.mark.parametrize("shape", [(0,), (1,), (37,), (4097,), (20_001,), (3, 9001), (9, 5)])
def test_keys_are_sorted_along_the_last_axis(cuda_backend, dtype, shape):
    rng = np.random.default_rng(0)
    keys = rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    keys[rng.random(shape) < 0.2] = np.iinfo(dtype).max
    np.testing.assert_array_equal(sort_on_device(cuda_backend, keys), np.sort(keys))


@pytest.mark.parametrize("group_size", [100, 2047, 3000])
def test_keys_are_sorted_within_ordered_groups(cuda_backend, group_size):
    group_indices = np.arange(13_000, dtype=np.uint64) // group_size
    keys = group_indices << 32
    keys += np.random.default_rng(0).integers(2**32, size=len(keys), dtype=np.uint64)
    np.testing.assert_array_equal(sort_on_device(cuda_backend, keys, group_size), np.sort(keys))
