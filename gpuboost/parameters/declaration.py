"""Declare a parameter once: its default, its validator and its documentation."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

# Takes the parameter's name, as the user spelled it, and a value. Returns the normalized value.
Validator = Callable[[str, Any], Any]


@dataclass(eq=False)
class Parameter:
    """What validation, the estimators' signatures and the documentation are generated from."""

    default: Any
    type_description: str  # as numpydoc writes it, with the default
    description: str
    validator: Validator | None = None  # None if the code that uses the value validates it
    kernel_dtype: str | None = None  # if split search reads it: see `codegen.structs.TREE_PARAMS`
    is_always_saved: bool = True  # if false, model files omit the default value

    def validate_value(self, name: str, value: Any) -> Any:
        return value if self.validator is None else self.validator(name, value)


def declare_field(
    default: Any,
    type_description: str,
    description: str,
    validator: Validator | None = None,
    kernel_dtype: str | None = None,
    is_always_saved: bool = True,
) -> Any:
    """A dataclass field that is also a ``Parameter``."""
    parameter = Parameter(
        default, type_description, description, validator, kernel_dtype, is_always_saved
    )
    return field(default=default, metadata={"parameter": parameter})


def get_declared_fields(dataclass_type: type) -> dict[str, Parameter]:
    """The parameters among the fields of ``dataclass_type``, in declaration order."""
    return {
        dataclass_field.name: dataclass_field.metadata["parameter"]
        for dataclass_field in fields(dataclass_type)
        if "parameter" in dataclass_field.metadata
    }
