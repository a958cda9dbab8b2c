"""Format feature names, values and numbers as plot labels."""

import textwrap
from collections.abc import Sequence
from typing import Any

from gpuboost.explain.explanation import format_feature_value

# Text properties for any label that contains user-supplied text. Without them, Matplotlib would
# parse `$...$` as mathtext.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def truncate_middle(text: str, max_length: int) -> str:
    """Limit ``text`` to ``max_length`` characters by replacing its middle with an ellipsis.

    The prefix and the suffix are preserved, since long names often differ in only one of them.
    """
    if len(text) <= max_length:
        return text
    prefix_length = max_length // 2
    suffix_length = (max_length - 1) // 2
    return f"{text[:prefix_length]}…{text[-suffix_length:]}"


def wrap_text(text: str, line_width: int) -> str:
    """Truncate ``text`` to ``3 * line_width`` characters and wrap it, preserving its newlines."""
    lines = []
    for line in truncate_middle(text, 3 * line_width).split("\n"):
        if len(line) <= line_width:
            lines.append(line)
        else:
            lines.append(textwrap.fill(line, line_width, break_on_hyphens=False))
    return "\n".join(lines)


def format_value_list(values: Sequence[Any], max_values: int, line_width: int) -> str:
    """List the first ``max_values`` values, followed by a count of the remainder.

    Lines break only between values.
    """
    items = [
        truncate_middle(format_feature_value(value), line_width) for value in values[:max_values]
    ]
    if len(values) > max_values:
        items.append(f"… {len(values) - max_values:,} more")
    lines = items[:1]
    for item in items[1:]:
        extended_line = f"{lines[-1]}, {item}"
        if len(extended_line) <= line_width:
            lines[-1] = extended_line
        else:
            lines[-1] += ","
            lines.append(item)
    return "\n".join(lines)


def format_number(value: float, *, with_sign: bool = False) -> str:
    """Format to four significant digits, or from 1e3 to 1e9 as an integer with separators."""
    sign_spec = "+" if with_sign else ""
    precision_spec = ",.0f" if 1e3 <= abs(value) < 1e9 else ".4g"
    return format(value + 0.0, sign_spec + precision_spec)  # adding 0.0 converts -0.0 to 0.0


def format_count(count: int, singular: str, plural: str) -> str:
    noun = singular if count == 1 else plural
    return f"{count:,} {noun}"
