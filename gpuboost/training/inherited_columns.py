"""Match the columns of continued training, and the settings that index them, to the model's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import get_column_indices
from gpuboost.data.schema import ColumnSchema, Schema
from gpuboost.model.model import Model
from gpuboost.parameters.model_params import ModelParams
from gpuboost.tree.constraints import normalize_constraints

# The parameters that refer to columns.
CONSTRAINT_NAMES = ("monotone_constraints", "interaction_constraints", "feature_weights")


def convert_constraints_to_names(params: ModelParams, schema: Schema) -> dict[str, Any]:
    """Return each of ``CONSTRAINT_NAMES`` by feature name. Their indices refer to ``schema``."""
    params = normalize_constraints(params, schema)
    names = schema.display_names
    directions = enumerate(params.monotone_constraints or ())
    groups = params.interaction_constraints or ()
    return {
        "monotone_constraints": {
            names[index]: direction for index, direction in directions if direction
        },
        "interaction_constraints": [[names[index] for index in group] for group in groups],
        "feature_weights": dict(zip(names, params.feature_weights or (), strict=False)),
    }


def convert_constraints_to_indices(
    constraints: Mapping[str, Any], feature_names: list[str]
) -> dict[str, Any]:
    """Return ``constraints`` with indices into ``feature_names`` instead of names."""
    schema = Schema((ColumnSchema("float64"),) * len(feature_names), tuple(feature_names), None)
    params = normalize_constraints(ModelParams.from_validated(constraints), schema)
    return {name: getattr(params, name) for name in constraints}


def _check_columns(schema: Schema, dataset: Dataset, column_indices: list[int]) -> None:
    """Reject columns and feature types that the new trees could not use."""
    table = dataset.table
    if table.n_columns > len(column_indices):
        extra_names = sorted(set(table.feature_names or ()) - set(schema.display_names))
        raise ValueError(
            f"X has columns that xgb_model was not trained on: {extra_names}. "
            "Remove them, or train a new model"
        )
    if dataset.declared_feature_types is None:
        return
    for feature_index in schema.unordered_columns:  # `extend_schema` checks the numeric columns
        if column_indices[feature_index] not in table.categorical_indices:
            raise ValueError(
                f"feature_types marks {schema.display_names[feature_index]!r} as numeric, "
                "but it is categorical in xgb_model"
            )


def _reorder_constraints(
    model: Model, user_params: Mapping[str, Any], column_indices: list[int]
) -> dict[str, Any]:
    """Return the user's constraints by name. Their indices refer to the input's columns."""
    schema = model.schema
    order = sorted(range(len(column_indices)), key=column_indices.__getitem__)
    names = schema.display_names
    input_schema = replace(
        schema,
        columns=tuple(schema.columns[index] for index in order),
        feature_names=tuple(names[index] for index in order),
    )
    constraints = {name: user_params[name] for name in CONSTRAINT_NAMES if name in user_params}
    params = ModelParams.from_validated(constraints)
    named_constraints = convert_constraints_to_names(params, input_schema)
    reordered_params = normalize_constraints(ModelParams.from_validated(named_constraints), schema)
    # The same values, read as indices of the model's columns. Any numeric column accepts them.
    numeric_schema = replace(schema, columns=(ColumnSchema("float64"),) * len(names))
    literal_params = normalize_constraints(params, numeric_schema)
    for name in constraints:
        saved_value = getattr(model.params, name)
        if getattr(literal_params, name) == saved_value != getattr(reordered_params, name):
            raise ValueError(
                f"{name} is ambiguous: it has the column indices of xgb_model, but the columns of "
                "X are in another order. Use column names, or leave it unset to inherit it"
            )
    return {name: named_constraints[name] for name in constraints}


def align_user_params(
    model: Model, user_params: Mapping[str, Any], dataset: Dataset
) -> dict[str, Any]:
    """Check that ``dataset`` can continue ``model``. Return the parameters that must be rewritten.

    The user's column indices refer to ``dataset``, and those of the trees to ``model.schema``.
    """
    column_indices = get_column_indices(dataset.table, model.schema)  # type: ignore[arg-type]
    _check_columns(model.schema, dataset, column_indices)
    if column_indices == sorted(column_indices):
        return {}
    return _reorder_constraints(model, user_params, column_indices)
