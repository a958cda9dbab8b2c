"""The message encoding for integer sums."""

import numpy as np
import pytest

from gpuboost.collective.dask_communicator import IntegerSumCodec


@pytest.mark.parametrize(
    ("extreme_value", "expected_itemsize"),
    [(2**31 - 1, 4), (2**31, 8), (-(2**31), 4), (-(2**31) - 1, 8)],
)
def test_sums_are_encoded_as_int32_only_if_in_range(extreme_value, expected_itemsize):
    sums = np.array([[0, 1], [-1, extreme_value]])
    message = IntegerSumCodec().encode_message(sums, destination_rank=0)
    decoded = IntegerSumCodec().decode_message(message, sums)
    np.testing.assert_array_equal(decoded, sums)
    assert decoded.itemsize == expected_itemsize
    assert not np.shares_memory(decoded, sums)


def test_send_buffer_is_not_reused_by_next_message():
    codec = IntegerSumCodec()
    first_message = codec.encode_message(np.full(5, 1), destination_rank=0)
    second_message = codec.encode_message(np.full(5, 2), destination_rank=0)
    for _ in range(3):
        codec.encode_message(np.full(5, 3), destination_rank=1)
    assert np.frombuffer(first_message, "<i4").tolist() == [1] * 5
    assert np.frombuffer(second_message, "<i4").tolist() == [2] * 5
    third_message = codec.encode_message(np.full(3, 4), destination_rank=0)
    assert np.shares_memory(third_message, first_message)
