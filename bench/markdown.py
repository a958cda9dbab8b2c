"""Format and print the Markdown tables that the benchmarks report."""

from typing import NamedTuple


class ResultRow(NamedTuple):
    """One formatted row of the workload table."""

    description: str
    gpuboost_result: str
    comparison: str


def format_row(values: list[str]) -> str:
    return "|" + "".join(f" {value} |" if value else " |" for value in values)


def format_header(titles: list[str]) -> str:
    """Return the title row and the delimiter row."""
    return format_row(titles) + "\n|" + "---|" * len(titles)


def print_header(*titles: str) -> None:
    print(format_header(list(titles)), flush=True)


def print_row(*values: str) -> None:
    """Print one row and flush it, so that a long run shows its progress through a pipe."""
    print(format_row(list(values)), flush=True)
