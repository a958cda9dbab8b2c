"""Pickles of a release still load, and training still gives the release's models."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from tests.compatibility import cases

RELEASE_DIRECTORY = Path(__file__).with_name("eba86c5")
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())

# Deliberate changes since that release, each with an entry in CHANGELOG.md.
CHANGED_DIGESTS = {
    # The file has the attribute `sparse_input`.
    "sparse": {"model": "989bd7151509afd6e146fc11"},
    # Ranking metrics average over the orders of tied rows.
    "ndcg": {"history": "fcceef76cd47a1e9e37cad59"},
    "pairwise": {"history": "b3b2cacac2138d7df4678818"},
    "map": {"history": "9ca422bb2f0906666b6725f1"},
}


def load_pickle(name):
    return pickle.loads((RELEASE_DIRECTORY / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_released_pickle_keeps_its_model_parameters_and_predictions(name):
    assert cases.describe_model(load_pickle(name)) == EXPECTED["pickles"][name]


@pytest.mark.parametrize("is_cloned", [False, True])
def test_released_classifier_refits_with_its_callbacks(is_cloned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load_pickle("classifier")
    model = clone(model) if is_cloned else model
    labels = np.array(["poor", "fair", "good", "excellent"])[cases.GRADES]
    model.fit(cases.FRAME, labels, eval_set=[(cases.FRAME[:100], labels[:100])])
    assert cases.describe_model(model) == EXPECTED["pickles"]["classifier"]


def test_released_explanation_keeps_its_values_and_reasons():
    explanation, reasons = load_pickle("explanation")
    expected = load_pickle("booster").explain(cases.FRAME[:2])
    np.testing.assert_array_equal(explanation.values, expected.values)
    np.testing.assert_array_equal(explanation.base_values, expected.base_values)
    assert repr(explanation.reasons(2)) == repr(reasons) == repr(expected.reasons(2))


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_training_gives_the_released_digests(name, device):
    expected = EXPECTED["cases"][name] | CHANGED_DIGESTS.get(name, {})
    assert cases.compute_case_digests(name, {"device": device}) == expected


def test_parameter_search_selects_the_released_model():
    assert cases.compute_search_digest({"device": "cpu"}) == EXPECTED["search"]
