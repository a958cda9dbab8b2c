"""The constructor parameters that an estimator takes from a model file."""

from collections.abc import Mapping
from typing import Any

from gpuboost.data.encoding import parse_missing_sentinel
from gpuboost.data.schema import Schema
from gpuboost.model.input_attributes import IMPORTED_FROM_ATTRIBUTE
from gpuboost.model.model import Model
from gpuboost.parameters.ensemble import get_saved_ensemble
from gpuboost.parameters.model_params import MODEL_PARAMETERS
from gpuboost.training.inherited_columns import convert_constraints_to_names
from gpuboost.training.inherited_params import FIXED_PARAM_NAMES


def _get_saved_feature_types(schema: Schema) -> list[str] | None:
    """The types that make numeric columns categorical again, or None if no column needs one."""
    unordered_columns = schema.unordered_columns.values()
    if all(
        isinstance(level, str | bool) for column in unordered_columns for level in column.levels
    ):
        return None
    return ["c" if column.levels else "float" for column in schema.columns]


def _get_saved_params(model: Model) -> dict[str, Any]:
    saved_params = model.saved_params.to_dict() | get_saved_ensemble(model.attributes)
    if model.schema.feature_names is not None:  # names stay valid if the columns are reordered
        constraints = convert_constraints_to_names(model.params, model.schema)
        saved_params |= {name: value for name, value in constraints.items() if value}
    return saved_params | {"feature_types": _get_saved_feature_types(model.schema)}


def _is_stored_in_file(model: Model, name: str, user_value: Any) -> bool:
    if name == "objective" and callable(user_value):
        return False
    if name == "feature_types":
        return False
    is_imported = model.schema.is_implicit_missing or IMPORTED_FROM_ATTRIBUTE in model.attributes
    if not is_imported or name in (*FIXED_PARAM_NAMES, "ensemble"):
        return True
    # The importers of other libraries' formats leave most parameters at their defaults.
    return model.params.to_dict()[name] != MODEL_PARAMETERS[name].default


def select_loaded_params(model: Model, user_params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values from ``model`` that replace those of ``user_params``.

    A value that the user set is kept if the file has none for that parameter.
    """
    loaded_params = {
        name: value
        for name, value in _get_saved_params(model).items()
        if value is not None
        and (user_params.get(name) is None or _is_stored_in_file(model, name, user_params[name]))
    }
    saved_missing = model.schema.missing
    if saved_missing is not None:
        user_missing = parse_missing_sentinel(user_params.get("missing"))
        if user_missing not in (None, saved_missing):
            raise ValueError(
                f"missing is {user_missing}, but the model file has {saved_missing}. "
                "To change it, call set_params after load_model"
            )
        loaded_params["missing"] = saved_missing
    return loaded_params
