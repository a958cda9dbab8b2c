"""A saved model with vector leaves keeps its predictions and its bytes."""

import json
from pathlib import Path

from gpuboost import GPUBoostClassifier

MODEL_PATH = Path(__file__).with_name("version_2.json")


def test_version_2_file_loads_and_is_saved_unchanged():
    expected = json.loads(MODEL_PATH.with_name("version_2_predictions.json").read_text())
    model = GPUBoostClassifier(device="numpy").load_model(MODEL_PATH)
    assert model.multi_strategy == "multi_output_tree"
    assert model.predict_proba(expected["rows"]).tolist() == expected["probabilities"]
    assert model.get_booster().save_raw() == MODEL_PATH.read_bytes()
