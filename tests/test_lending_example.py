"""Run ``examples/lending.py``, and check its model, reasons, ONNX predictions and plots."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/lending.py"


def test_lending_example_end_to_end(tmp_path, monkeypatch, capsys):
    pd = pytest.importorskip("pandas")
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib.image import imread

    output_directory = tmp_path / "output"
    monkeypatch.setattr(sys, "argv", ["lending.py", str(output_directory)])
    example_globals = runpy.run_path(str(EXAMPLE_PATH))
    model = example_globals["model"]
    X = example_globals["X_test"]
    y = example_globals["y_test"]

    assert X[["credit grade", "income ($)", "job", "applied"]].isna().any().all()
    assert 20 < model.best_iteration < 400
    majority_class_accuracy = y.value_counts(normalize=True).max()
    assert model.score(X, y) > majority_class_accuracy + 0.1

    # The monotone constraint: a better grade never increases the probability of "declined".
    decline_probabilities = []
    for grade in example_globals["GRADES"]:
        X_with_grade = X.copy()
        X_with_grade["credit grade"] = pd.Series(grade, X.index, X["credit grade"].dtype)
        decline_probabilities.append(model.predict_proba(X_with_grade)[:, 1])
    assert (np.diff(decline_probabilities, axis=0) <= 0).all()
    assert np.mean(decline_probabilities[0] - decline_probabilities[-1]) > 0.4

    predictions = model.predict(X)
    assert predictions[example_globals["row_index"]] == "declined"
    assert "because:\n  job = no job (+" in capsys.readouterr().out

    assert example_globals["onnx_labels"].tolist() == predictions.tolist()
    assert np.abs(example_globals["onnx_probabilities"] - model.predict_proba(X)).max() < 1e-12

    images = {path.stem: imread(path) for path in output_directory.glob("*.png")}
    assert set(images) == {"tree", "importance", "learning-curve", "summary", "waterfall"}
    assert all(image[..., :3].std() > 0.05 for image in images.values())  # no image is blank
