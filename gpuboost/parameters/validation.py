"""Validators for parameter values. Each error message names the parameter."""

import ast
import difflib
import numbers
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from gpuboost.parameters.declaration import Validator

MAX_UINT32 = 2**32 - 1


def format_name_suggestion(name: Any, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of ``known_names``, or "" if none is close."""
    matches = difflib.get_close_matches(str(name), list(known_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _is_number(value: Any, number_type: type = numbers.Real) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def validate_integer(name: str, value: Any, minimum: int, maximum: int = MAX_UINT32) -> int:
    if not _is_number(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}")
    return int(value)


def validate_real_number(name: str, value: Any, interval: str = "(-inf, inf)") -> float:
    """Return ``value`` as a float. ``interval`` is in mathematical notation, such as "(0, 1]"."""
    if not _is_number(value):
        raise TypeError(f"{name} must be a number, not {value!r}")
    lower, upper = map(float, interval[1:-1].split(","))
    is_closed_lower_end = value == lower and interval[0] == "["
    is_closed_upper_end = value == upper and interval[-1] == "]"
    if not (lower < value < upper or is_closed_lower_end or is_closed_upper_end):
        raise ValueError(f"{name} must be in {interval}, not {value}")
    return float(value)


def validate_real_numbers(name: str, value: Any, interval: str) -> list[float]:
    """Return a number or a non-empty sequence of numbers as a list of floats in ``interval``."""
    values = np.ravel(value) if isinstance(value, np.ndarray) else value
    if not isinstance(values, list | tuple | np.ndarray):
        values = [values]
    if not len(values):
        raise ValueError(f"{name} must not be empty")
    return [validate_real_number(name, element, interval) for element in values]


def validate_choice(name: str, value: Any, *choices: Any) -> Any:
    if not isinstance(value, str | int | np.integer | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return choices[choices.index(value)]


def validate_boolean(name: str, value: Any) -> bool:
    return validate_choice(name, value, False, True)


def validate_string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def validate_seed(name: str, value: Any) -> int:
    """Return an integer seed. If ``value`` is a NumPy generator, draw the seed from it."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return int.from_bytes(value.bytes(4), "little")
    return validate_integer(name, value, -(2**63), 2**64 - 1)


def parse_literal(name: str, value: Any) -> Any:
    """Evaluate ``value`` as a Python literal if it is a string."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        raise ValueError(f"{name} is not a valid Python literal: {value!r}") from None


def parse_numeric_string(value: Any) -> Any:
    """Convert a string that spells a number, a boolean or a list of numbers. Keep other values."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        literal = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError):
        return value
    elements = literal if isinstance(literal, list | tuple) else [literal]
    return literal if all(map(_is_number, elements)) else value


def make_integer_validator(minimum: int, maximum: int = MAX_UINT32) -> Validator:
    return partial(validate_integer, minimum=minimum, maximum=maximum)


def make_interval_validator(interval: str) -> Validator:
    return partial(validate_real_number, interval=interval)


def make_choice_validator(*choices: Any) -> Validator:
    return lambda name, value: validate_choice(name, value, *choices)
