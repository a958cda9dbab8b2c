"""Format and print the commands' results (stdout) and diagnostics (stderr)."""

import sys
from collections.abc import Sequence


def _sanitize_text(text: str) -> str:
    """Replace line breaks and other non-printable characters with spaces.

    This keeps a message on one line, and keeps control sequences in an input file from reaching
    the terminal.
    """
    return "".join(character if character.isprintable() else " " for character in text)


def print_diagnostic(message: str) -> None:
    """Print a warning or an error to stderr as one line."""
    print(f"gpuboost: {_sanitize_text(message)}", file=sys.stderr)


def print_field(label: str, value: object) -> None:
    """Print ``label: value`` to stdout as one line."""
    print(_sanitize_text(f"{label}: {value}"), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print ``rows`` to stdout as an indented table with left-aligned columns."""
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded_values = [
            value.ljust(width) for value, width in zip(row, column_widths, strict=True)
        ]
        print(_sanitize_text("  " + "  ".join(padded_values)).rstrip(), flush=True)


def format_error(error: Exception) -> str:
    """Return the message to print for ``error``, or its type name if the message is empty."""
    if hasattr(error, "format_message"):  # a Typer usage error
        return error.format_message()
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def format_list(items: Sequence[object], max_items: int = 8) -> str:
    """Join the first ``max_items`` items with commas, followed by the count of the others."""
    text = ", ".join(map(str, items[:max_items]))
    if len(items) > max_items:
        text += f" and {len(items) - max_items:,} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return ``count`` with the singular or plural of ``noun``: "1 row", "2,000 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
