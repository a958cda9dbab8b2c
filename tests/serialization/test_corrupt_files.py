"""Fuzz tests of the native model file: a corrupt file is rejected or loads as the same model.

For a long run, use ``FUZZ_RUNS=100000 pytest tests/serialization/test_corrupt_files.py``.
"""

import json
import os
import random

import numpy as np
import pytest

from gpuboost import Booster
from tests.datasets import get_saved_model_bytes, make_random_case

N_FUZZ_RUNS = int(os.environ.get("FUZZ_RUNS", 250))
FUZZ_BYTES = b'0123456789-e.,:"[]{} \0\xff'
FUZZ_NUMBERS = [-1, 0, 1, 2, 2**31, 2**70, 0.5, 1e308]
FUZZ_VALUES = [None, True, *FUZZ_NUMBERS, "", "inf", "float32", [], [0], {}, [[]]]


@pytest.fixture(scope="module", params=[5, 9, 109])
def content_and_features(request):
    """The content of a model file, and rows that the model can predict."""
    seed = request.param
    model, X, y, weights = make_random_case(seed, has_advanced_params=seed > 100)
    model.set_params(device="numpy", max_depth=3).fit(X, y, weights)
    return get_saved_model_bytes(model), X[:40]


def test_corrupt_bytes_never_load_as_a_different_model(content_and_features):
    content, _ = content_and_features
    rng = random.Random(0)
    n_rejected = 0
    for _ in range(N_FUZZ_RUNS):
        offset = rng.randrange(len(content))
        n_removed = rng.choice([0, 1, 1, 1, 7, len(content)])
        patch = bytes(rng.choices(FUZZ_BYTES, k=rng.randrange(3)))
        try:
            loaded = Booster(model_file=content[:offset] + patch + content[offset + n_removed :])
        except ValueError:
            n_rejected += 1
        else:
            assert loaded.save_raw() == content
    assert n_rejected > N_FUZZ_RUNS * 0.8


def iter_json_entries(container):
    """Yield ``(container, key)`` for every value nested in a dict or a list."""
    if isinstance(container, dict | list):
        keys = container if isinstance(container, dict) else range(len(container))
        for key in keys:
            yield container, key
            yield from iter_json_entries(container[key])


def mutate_document(document, rng):
    """Delete or replace one random value of ``document``, in place."""
    section = rng.choice([*document, *["trees"] * 10])
    container, key = rng.choice([(document, section), *iter_json_entries(document[section])])
    if rng.random() < 0.1:
        del container[key]
    else:
        container[key] = rng.choice(FUZZ_VALUES)


def test_edited_model_that_loads_has_no_index_out_of_range(content_and_features):
    content, X = content_and_features
    rng = random.Random(1)
    n_accepted = 0
    for _ in range(N_FUZZ_RUNS):
        document = json.loads(content)
        del document["crc32"]
        mutate_document(document, rng)
        try:
            loaded = Booster({"device": "numpy"}, model_file=json.dumps(document).encode())
            expected = loaded.predict(X, output_margin=True)  # NumPy checks every index
        except (ValueError, TypeError) as error:
            assert "Cannot load" in str(error) or "X" in str(error)  # noqa: PT017
            continue
        loaded.set_param({"device": "cpu"})
        np.testing.assert_array_equal(loaded.predict(X, output_margin=True), expected)
        assert len(loaded.get_dump()) == len(document["trees"])
        n_accepted += 1
    assert 0 < n_accepted < N_FUZZ_RUNS / 2


def test_checksum_ignores_whitespace_and_detects_changed_value(content_and_features):
    content, _ = content_and_features
    document = json.loads(content)
    reformatted = b"\xef\xbb\xbf" + json.dumps(document, indent=2).replace("\n", "\r\n").encode()
    assert Booster(model_file=reformatted).save_raw() == content
    document["base_margins"][0] += 1
    with pytest.raises(ValueError, match="changed since it was saved"):
        Booster(model_file=json.dumps(document).encode())


def test_large_file_is_read_only_if_enclosed_in_braces(content_and_features, tmp_path):
    content, _ = content_and_features
    path = tmp_path / "huge.json"
    with open(path, "wb") as file:
        file.write(content)
        file.truncate(1 << 37)  # a sparse file, too large to read into memory
    with pytest.raises(ValueError, match=r"huge\.json.*truncated or is not a model file"):
        Booster(model_file=path)
    path.write_bytes(b"{" + b" " * (1 << 24) + content[1:])
    assert Booster(model_file=path).save_raw() == content
