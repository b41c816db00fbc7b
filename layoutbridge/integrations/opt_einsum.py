"""What ``opt_einsum`` asks of a backend besides ``einsum`` and ``tensordot``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layoutbridge.api import einsum


def transpose(x: Any, axes: Sequence[int]) -> Any:
    """``numpy.transpose``: a view where the framework of ``x`` has one, and otherwise a copy."""
    permute = getattr(x, "permute", None) or getattr(x, "transpose", None)
    if permute is not None:
        return permute(tuple(axes))
    return einsum(x, range(len(axes)), [axis % len(axes) for axis in axes])
