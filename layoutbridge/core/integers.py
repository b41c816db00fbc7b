"""Rounding of integers."""

from __future__ import annotations


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def size_class(number: int, bits: int) -> int:
    """Round up to a number with ``bits`` significant bits, so that few classes cover all sizes.

    >>> size_class(1100, 3)
    1280
    """
    return round_up(number, 1 << max(number.bit_length() - bits, 0))
