"""Integer rounding for launch sizes and buffer sizes."""


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up_to_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least ``value``, which is positive."""
    return 1 << (value - 1).bit_length()
