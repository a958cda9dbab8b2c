"""The errors of importers, and of an exporter whose format cannot represent a column."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpuboost.data.schema import Schema

# The errors, other than KeyError, that reading a malformed document can raise.
_PARSE_ERRORS = (ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError)


@contextmanager
def report_load_errors(description: str, source: str) -> Iterator[None]:
    """Convert the errors of reading a malformed file to a ``ValueError`` that names ``source``."""
    prefix = f"Cannot load {description} from {source}"
    try:
        with np.errstate(all="ignore"):  # validation rejects non-finite values
            yield
    except KeyError as error:
        raise ValueError(f"{prefix}: the key {error} is missing") from None
    except _PARSE_ERRORS as error:
        raise ValueError(f"{prefix}: {error}") from None


def make_column_export_error(
    schema: Schema, column_index: int, format: str, reason: str
) -> ValueError:
    """Return the error. ``reason`` is a verb phrase that follows the column's name."""
    column_name = schema.display_names[column_index]
    return ValueError(f"Cannot export to {format}: column {column_name!r} {reason}")
