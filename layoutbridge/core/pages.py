"""Huge pages for large results. Without them, page faults take longer than filling the result."""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

from layoutbridge.core.integers import round_up

ADVICE = getattr(mmap, "MADV_HUGEPAGE", 0)
_HUGE_BYTES = 4 << 20


@cache
def madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def advised_bytes(nbytes: int) -> int:
    """How much of a new block to ask them for, from its first whole page on."""
    return nbytes - 2 * mmap.PAGESIZE if ADVICE and nbytes >= _HUGE_BYTES else 0


def advise(address: int, advised: int) -> None:
    madvise()(round_up(address, mmap.PAGESIZE), advised, ADVICE)
