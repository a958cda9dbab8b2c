"""The global configuration, with XGBoost's functions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.validation import (
    format_name_suggestion,
    make_choice_validator,
    make_integer_validator,
    validate_boolean,
)

_VALIDATORS = {
    "nthread": make_integer_validator(0, 1024),
    "verbosity": make_choice_validator(0, 1, 2, 3),
    "use_rmm": validate_boolean,
    "use_cuda_async_pool": validate_boolean,
}
# The settings of the main thread.
_global_settings = {"nthread": 0, "verbosity": 1, "use_rmm": False, "use_cuda_async_pool": False}
_thread_overrides = threading.local()


def _get_thread_settings() -> dict[str, Any]:
    """The settings that the current thread may change."""
    if threading.current_thread() is threading.main_thread():
        return _global_settings
    return vars(_thread_overrides)


def _validate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for name in settings:
        if name not in _VALIDATORS:
            suggestion = format_name_suggestion(name, _VALIDATORS)
            raise ValueError(f"Unknown parameter {name!r}.{suggestion}")
    return {
        name: _VALIDATORS[name](name, value)
        for name, value in settings.items()
        if value is not None
    }


def get_config() -> dict[str, Any]:
    """Return the global configuration.

    Returns
    -------
    dict
        A copy of the settings. The keys are the names that ``set_config`` accepts.

    Examples
    --------
    >>> import gpuboost
    >>> gpuboost.get_config()
    {'nthread': 0, 'verbosity': 1, 'use_rmm': False, 'use_cuda_async_pool': False}
    """
    return _global_settings | _get_thread_settings()


@fill_docstring
def set_config(**settings: Any) -> None:
    """Change the global configuration.

    A call in the main thread applies to all threads. One in another thread applies only to it.

    Parameters
    ----------
    **settings
        {settings}

    Raises
    ------
    ValueError
        If a setting is unknown or its value is invalid.

    Examples
    --------
    >>> import gpuboost
    >>> gpuboost.set_config(verbosity=0)
    >>> gpuboost.get_config()["verbosity"]
    0
    >>> gpuboost.set_config(verbosity=1)
    """
    _get_thread_settings().update(_validate_settings(settings))


@contextmanager
@fill_docstring
def config_context(**settings: Any) -> Iterator[None]:
    """Change the global configuration for the duration of a ``with`` block.

    Parameters
    ----------
    **settings
        {settings}

    Examples
    --------
    >>> import gpuboost
    >>> with gpuboost.config_context(verbosity=0):
    ...     gpuboost.get_config()["verbosity"]
    0
    >>> gpuboost.get_config()["verbosity"]
    1
    """
    thread_settings = _get_thread_settings()
    previous_settings = dict(thread_settings)
    set_config(**settings)
    try:
        yield
    finally:
        thread_settings.update(previous_settings)
        for name in thread_settings.keys() - previous_settings.keys():
            del thread_settings[name]
