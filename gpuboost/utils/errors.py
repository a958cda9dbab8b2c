"""XGBoost's exception type."""

from collections.abc import Iterator
from contextlib import contextmanager

# gpuboost raises `ValueError` where XGBoost raises its subclass `XGBoostError`.
XGBoostError = ValueError


class MissingFileError(FileNotFoundError, ValueError):
    """An input file does not exist. ``except XGBoostError`` catches it too, as in XGBoost."""


@contextmanager
def convert_missing_file_error() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MissingFileError(error.errno, error.strerror, error.filename) from None
