"""The parameter ``ensemble``: the members of a model that is a weighted sum of boosted models."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpuboost.parameters.model_params import validate_model_param
from gpuboost.parameters.validation import (
    format_name_suggestion,
    make_integer_validator,
    make_interval_validator,
    parse_literal,
    validate_boolean,
)

ENSEMBLE_ATTRIBUTE = "ensemble"  # of a model; it holds the parameter as JSON
# The model parameters in which members may differ.
MEMBER_PARAM_NAMES = (
    "max_depth",
    "max_cat_to_onehot",
    "reg_lambda",
    "min_child_weight",
    "subsample",
    "colsample_bynode",
)
_FLAG_NAMES = ("additive_base", "target_statistics", "random_thresholds")
_FIELD_VALIDATORS = {
    "weight": make_interval_validator("(0, inf)"),
    "n_estimators": make_integer_validator(0),
    **dict.fromkeys(_FLAG_NAMES, validate_boolean),
}


@dataclass(frozen=True)
class Member:
    """One boosted model of an ensemble."""

    params: Mapping[str, Any]  # of `MEMBER_PARAM_NAMES`; they replace the model's
    weight: float = 1.0  # the factor of its leaf values and of its additive base
    n_estimators: int = 1  # the members' rounds are interleaved in proportion to this
    additive_base: bool = False
    target_statistics: bool = False
    random_thresholds: bool = False

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Member":
        """Build from one validated item of ``ensemble``."""
        params = {name: value for name, value in values.items() if name in MEMBER_PARAM_NAMES}
        return cls(params, **{name: values[name] for name in values if name not in params})

    @property
    def is_plain(self) -> bool:
        """Whether it is boosted as a model without ``ensemble`` is."""
        return not any(getattr(self, name) for name in _FLAG_NAMES)

    def to_dict(self) -> dict[str, Any]:
        """Return an item of ``ensemble``, without the flags that are false."""
        flags = {name: True for name in _FLAG_NAMES if getattr(self, name)}
        return {"weight": self.weight, "n_estimators": self.n_estimators, **flags, **self.params}


def get_saved_ensemble(attributes: Mapping[str, str]) -> dict[str, Any]:
    """Return the parameter that a model's ``attributes`` hold, in a dict that may be empty."""
    if ENSEMBLE_ATTRIBUTE not in attributes:
        return {}
    return {"ensemble": json.loads(attributes[ENSEMBLE_ATTRIBUTE])}


def _validate_member(name: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{name} must be a dict, not {values!r}")
    validated_values = {}
    for key, value in values.items():
        if key in _FIELD_VALIDATORS:
            validated_values[key] = _FIELD_VALIDATORS[key](f"{name}[{key!r}]", value)
        elif key in MEMBER_PARAM_NAMES:
            validated_values[key] = validate_model_param(key, value, f"{name}[{key!r}]")
        else:
            suggestion = format_name_suggestion(str(key), [*_FIELD_VALIDATORS, *MEMBER_PARAM_NAMES])
            raise ValueError(f"{name} has the unknown key {key!r}.{suggestion}")
    return Member.from_dict(validated_values).to_dict()


def validate_ensemble(name: str, value: Any) -> list[dict[str, Any]]:
    """Return the members of a list, or of its text, as normalized dicts."""
    members = parse_literal(name, value)
    if not isinstance(members, list | tuple) or not members:
        raise TypeError(f"{name} must be a list of at least one dict, not {value!r}")
    return [_validate_member(f"{name}[{index}]", member) for index, member in enumerate(members)]
