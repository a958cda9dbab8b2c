"""XGBoost's feature map file, which names the features in dumps, importances and plots."""

import os
from dataclasses import replace
from pathlib import Path

from gpuboost.model.model import Model
from gpuboost.utils.errors import convert_missing_file_error

FeatureMapPath = str | os.PathLike[str]


def apply_feature_map(model: Model, fmap: FeatureMapPath) -> Model:
    """Return ``model`` with the feature names in the file ``fmap``, unless that is ""."""
    if not fmap:
        return model
    with convert_missing_file_error():
        lines = Path(fmap).expanduser().read_text(encoding="utf-8").splitlines()
    names = model.schema.display_names
    for line_number, line in enumerate(lines, 1):
        fields = line.strip().split("\t" if "\t" in line else None)
        if not any(fields):
            continue
        if len(fields) != 3 or not fields[0].isdecimal():
            raise ValueError(
                f"Line {line_number} of fmap {os.fspath(fmap)!r} must have an index, a name and "
                f"a type, not {line!r}"
            )
        if int(fields[0]) < len(names):  # a sparse training set may lack the last features
            names[int(fields[0])] = fields[1]
    if len(set(names)) < len(names):
        raise ValueError(f"The feature names in fmap {os.fspath(fmap)!r} must be unique")
    return replace(model, schema=replace(model.schema, feature_names=tuple(names)))
