"""Status output, which appears on a terminal or in a notebook but not in a log."""

import sys


def is_interactive_stderr() -> bool:
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal or type(sys.stderr).__module__.startswith("ipykernel")


def print_status(message: str) -> None:
    """Print ``message`` above any progress bar."""
    if is_interactive_stderr():
        from tqdm import tqdm

        tqdm.write(message, file=sys.stderr)
