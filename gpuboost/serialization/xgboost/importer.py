"""Import of XGBoost's tree models from JSON or UBJSON. docs/shipping.md lists what is preserved."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.encoding import parse_missing_sentinel
from gpuboost.data.schema import Schema
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.parameters.model_params import ModelParams
from gpuboost.serialization import json_format
from gpuboost.serialization.errors import report_load_errors
from gpuboost.serialization.validation import check_condition, validate_model
from gpuboost.serialization.xgboost import embedded_model, ubjson
from gpuboost.serialization.xgboost.columns import read_xgboost_columns
from gpuboost.serialization.xgboost.objectives import (
    convert_scores_to_margins,
    parse_float32_list,
    read_xgboost_objective,
)
from gpuboost.serialization.xgboost.tree_reader import read_xgboost_forest

# Attributes in which an export stores what XGBoost's format has no field for.
MISSING_ATTRIBUTE = "gpuboost_missing"
CLASSES_ATTRIBUTE = "gpuboost_classes"
CATEGORIES_ATTRIBUTE = "gpuboost_categories"

_MAX_OUTPUTS_WITHOUT_TREES = 2**12


def _read_output_count(learner_params: dict[str, str], n_bytes: int) -> int:
    """Return the output count. The file size ``n_bytes`` bounds it, to limit allocations."""
    n_outputs = max(int(learner_params["num_class"]), int(learner_params.get("num_target", 1)))
    max_outputs = max(n_bytes // 4, _MAX_OUTPUTS_WITHOUT_TREES)
    check_condition(
        0 < n_outputs <= max_outputs,
        f"it declares {n_outputs} outputs; expected 1 to {max_outputs}",
    )
    return n_outputs


def _read_base_margins(
    objective_name: str, base_score: str, n_outputs: int, version: list[int]
) -> np.ndarray:
    """Convert the string ``base_score`` to margins of shape (n_outputs,)."""
    scores = np.array(parse_float32_list(base_score), np.float32)
    check_condition(
        len(scores) in (1, n_outputs) and np.isfinite(scores).all(),
        "base_score must be one finite number, or one per output",
    )
    return convert_scores_to_margins(objective_name, np.resize(scores, n_outputs), version)


def _infer_classes(objective_name: str, sklearn_metadata: str, n_outputs: int) -> np.ndarray | None:
    """Return the labels 0, 1, ... if a scikit-learn classifier saved the file, and else None."""
    objective = OBJECTIVES[objective_name]
    if '"classifier"' not in sklearn_metadata or not objective.is_classification:
        return None
    return np.arange(n_outputs if objective.is_multiclass else 2, dtype=np.int64)


def _truncate_to_best_iteration(model: Model) -> Model:
    """Drop the rounds after ``best_iteration``, which XGBoost's estimators do not predict with."""
    if "best_iteration" not in model.attributes:
        return model
    best_iteration = int(model.attributes["best_iteration"])
    check_condition(
        0 <= best_iteration < model.n_rounds,
        f"best_iteration={best_iteration} is out of range for {model.n_rounds} rounds",
    )
    if best_iteration + 1 == model.n_rounds:
        return model
    return model.select_rounds(range(best_iteration + 1))


def _read_model(document: dict[str, Any], n_bytes: int) -> Model:
    """Convert and validate the parsed content of a file of ``n_bytes`` bytes."""
    learner = document["learner"]
    booster = learner["gradient_booster"]
    learner_params = learner["learner_model_param"]
    booster_name = booster["name"]
    check_condition(
        booster_name in ("gbtree", "dart"),
        f"it is a {booster_name} model, and gpuboost reads only gbtree and dart models",
    )
    gbtree_model = booster["gbtree"]["model"] if booster_name == "dart" else booster["model"]
    n_parallel_trees = int(gbtree_model["gbtree_model_param"]["num_parallel_tree"])
    params = ModelParams.from_mapping(
        {**read_xgboost_objective(learner["objective"]), "num_parallel_tree": n_parallel_trees}
    )
    n_outputs = _read_output_count(learner_params, n_bytes)
    n_columns = int(learner_params["num_feature"])
    tree_column_counts = {int(tree["tree_param"]["num_feature"]) for tree in gbtree_model["trees"]}
    check_condition(
        tree_column_counts <= {n_columns},
        f"it declares {n_columns} columns, but a tree has a different num_feature",
    )

    dropout_weights = booster.get("weight_drop", gbtree_model.get("weight_drop"))
    forest = read_xgboost_forest(gbtree_model, dropout_weights, n_outputs, n_parallel_trees)
    if forest.has_vector_leaves:
        params = replace(params, multi_strategy="multi_output_tree")
    version = [int(component) for component in document["version"]]
    attributes = dict(learner.get("attributes", {}))
    attributes.pop(CLASSES_ATTRIBUTE, None)
    attributes.pop(CATEGORIES_ATTRIBUTE, None)
    cats = gbtree_model.get("cats", {})
    schema = Schema(
        columns=read_xgboost_columns(learner, cats, version, n_columns, forest),
        feature_names=tuple(learner.get("feature_names", ())) or None,
        missing=parse_missing_sentinel(float(attributes.pop(MISSING_ATTRIBUTE, "nan"))),
        is_implicit_missing=True,
    )
    classes = _infer_classes(params.objective, attributes.pop("scikit_learn", ""), n_outputs)
    base_score = learner_params["base_score"]
    base_margins = _read_base_margins(params.objective, base_score, n_outputs, version)
    model = Model(params, schema, classes, base_margins, forest, attributes)
    validate_model(model)
    return _truncate_to_best_iteration(model)


def loads(content: bytes, source: str, is_binary: bool) -> Model:
    """Parse and validate an XGBoost model: UBJSON if ``is_binary``, and otherwise JSON.

    ``source`` names ``content`` in error messages.
    """
    with report_load_errors("an XGBoost model", source):
        document = ubjson.loads(content) if is_binary else json.loads(content)
        model_file = embedded_model.extract_model_file(document, content)
        if model_file is None:
            return _read_model(document, len(content))
    return json_format.loads(model_file, source)
