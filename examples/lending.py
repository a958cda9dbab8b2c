"""Train on mixed-type loan data, explain a decision, save plots, and predict with onnxruntime.

    python examples/lending.py [output_directory]

Requires pandas, matplotlib, onnx and onnxruntime. The data is synthetic.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import pandas as pd

import gpuboost

GRADES = ["poor", "fair", "good", "very good", "excellent"]
# The effect of each category on the log-odds of approval.
JOB_EFFECTS = {
    "salaried": 0.5,
    "retired": 0.2,
    "self-employed": -0.2,
    "student": -0.7,
    "no job": -1.6,
}
PURPOSE_EFFECTS = {"car": 0.3, "home repair": 0.4, "tuition": 0.0, "debt": -0.6, "holiday": -0.4}


def generate_applications(n_rows: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return a table with strings, missing values, dates and an ordered grade, and its labels."""
    rng = np.random.default_rng(0)
    grade_codes = rng.choice(len(GRADES), n_rows, p=[0.12, 0.23, 0.3, 0.23, 0.12])
    income = rng.lognormal(10.8, 0.45, n_rows).round(-2)
    day_offsets = pd.to_timedelta(rng.integers(0, 730, n_rows), unit="D")
    table = pd.DataFrame(
        {
            "credit grade": pd.Categorical.from_codes(grade_codes, GRADES, ordered=True),
            "income ($)": np.where(rng.random(n_rows) < 0.1, np.nan, income),
            "amount ($)": rng.lognormal(9.4, 0.6, n_rows).round(-2),
            "job": rng.choice(list(JOB_EFFECTS), n_rows, p=[0.5, 0.12, 0.2, 0.1, 0.08]),
            "purpose": rng.choice(list(PURPOSE_EFFECTS), n_rows),
            "applied": pd.Timestamp("2023-01-01") + day_offsets,
        }
    )
    approval_log_odds = (
        1.1 * (grade_codes - 1)
        - 1.4 * np.log(4 * table["amount ($)"] / income)
        - np.where(table["income ($)"].isna(), 1.2, 0)
        + table["job"].map(JOB_EFFECTS)
        + table["purpose"].map(PURPOSE_EFFECTS)
        - np.where(table["applied"] >= "2024-03-01", 0.9, 0)  # a stricter lending policy
    )
    for name in ("credit grade", "job", "applied"):
        table[name] = table[name].mask(rng.random(n_rows) < 0.03)
    is_approved = approval_log_odds + rng.logistic(size=n_rows) > 0
    return table, is_approved.map({True: "approved", False: "declined"})


def build_onnx_inputs(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Convert numbers to float64, dates to seconds since the epoch, and missing strings to ""."""
    table = table.assign(applied=(table["applied"] - pd.Timestamp(0)).dt.total_seconds())
    inputs = {}
    for name, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            inputs[name] = column.to_numpy(float)
        else:
            inputs[name] = column.astype(object).fillna("").to_numpy(object)
    return inputs


output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "build/lending")
output_directory.mkdir(parents=True, exist_ok=True)
X, y = generate_applications(6000)
print(X.head().to_string(), end="\n\n")
X_train, y_train = X[:4000], y[:4000]
X_valid, y_valid = X[4000:5000], y[4000:5000]
X_test, y_test = X[5000:], y[5000:]

# The margin is the log-odds of the second class, "declined", so the constraint -1 means that a
# better grade can only decrease it.
model = gpuboost.GPUBoostClassifier(
    n_estimators=500,
    learning_rate=0.1,
    max_depth=3,
    monotone_constraints={"credit grade": -1},
    early_stopping_rounds=20,
).fit(X_train, y_train, eval_set=[(X_train, y_train), (X_valid, y_valid)])
print(f"Best round {model.best_iteration}, test accuracy {model.score(X_test, y_test):.3f}")

probabilities = model.predict_proba(X_test)
explanation = model.explain(X_test)
row_index = int(np.flatnonzero(probabilities[:, 1] > 0.8)[0])
decline_probability = probabilities[row_index, 1]
print(f"\nApplication {X_test.index[row_index]} is declined ({decline_probability:.0%}) because:")
for reason in explanation[row_index].reasons(3, output="declined")[0]:
    print(f"  {reason}")

plots = {
    "tree": gpuboost.plot_tree(model),
    "importance": gpuboost.plot_importance(model, importance_type="total_gain"),
    "learning-curve": gpuboost.plot_learning_curve(model),
    "summary": gpuboost.plot_shap_summary(explanation),
    "waterfall": gpuboost.plot_waterfall(explanation, row=row_index),
}
for name, ax in plots.items():
    ax.figure.savefig(output_directory / f"{name}.png")
    plt.close(ax.figure)

onnx_path = output_directory / "lending.onnx"
model.save_model(onnx_path, format="onnx")
session = onnxruntime.InferenceSession(onnx_path)
onnx_labels, onnx_probabilities = session.run(["label", "probabilities"], build_onnx_inputs(X_test))
max_difference = np.abs(onnx_probabilities - probabilities).max()
print(f"\nonnxruntime's probabilities differ by at most {max_difference:.1e}")
print(f"The plots and the model are in {output_directory}")
