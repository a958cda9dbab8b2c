"""Train and predict with the command line on scikit-learn's digits (Alpaydin and Kaynak, UCI)."""

import contextlib
import sys
import tempfile

import numpy as np
from sklearn.datasets import load_digits

from gpuboost.cli import main

COMMANDS = (
    "train digits.csv --target digit --n-estimators 200 --max-depth 4 --output model.json",
    "predict model.json digits.csv --keep digit --output scored.csv",
)

print("The first fit's time includes compiling or loading the loops.")
digits = load_digits()
with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    table = np.column_stack([digits.data, digits.target])
    header = ",".join([*digits.feature_names, "digit"])
    np.savetxt("digits.csv", table, fmt="%d", delimiter=",", header=header, comments="")
    for command in COMMANDS:
        print(f"$ gpuboost {command}", flush=True)
        exit_code = main(command.split())
        if exit_code:
            sys.exit(exit_code)
    # Preview the first four fields of the header and of three rows.
    with open("scored.csv") as predictions_file:
        for _ in range(4):
            fields = predictions_file.readline().split(",")
            print(",".join(fields[:4]) + ",...")
