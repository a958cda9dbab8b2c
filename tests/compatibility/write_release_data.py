"""Record a release's pickles and digests, for ``test_releases.py``.

Run it as a script, with the release's source first on the path::

    PYTHONPATH=<checkout> python tests/compatibility/write_release_data.py <output_directory>
"""

import contextlib
import json
import pickle
import sys
import tempfile
from pathlib import Path

import cases


def write_release_data(output_directory):
    output_directory.mkdir(parents=True)
    device_params = {"device": "numpy"}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        models = cases.fit_pickled_models()
    for name, model in models.items():
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
    explanation = models["booster"].explain(cases.FRAME[:2])
    payload = pickle.dumps((explanation, explanation.reasons(2)))
    (output_directory / "explanation.pickle").write_bytes(payload)
    expected = {
        "pickles": {name: cases.describe_model(model) for name, model in models.items()},
        "cases": {
            name: cases.compute_case_digests(name, device_params) for name in cases.TRAINING_CASES
        },
        "search": cases.compute_search_digest(device_params),
    }
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_release_data(Path(sys.argv[1]).resolve())
