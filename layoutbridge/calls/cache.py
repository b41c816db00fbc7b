"""Prepared calls by key, within a budget of bytes.

It takes no lock, so neither a signal handler nor a forked child can find one held.
"""

from __future__ import annotations

from random import Random
from typing import Any

BUDGET_BYTES = 48 << 20

# A hit is one look-up in this dictionary.
PREPARED: dict[Any, Any] = {}
# Tables that bound themselves, and are cleared along with it.
LESSER: list[dict[Any, Any]] = []
_entries: list[tuple[Any, int]] = []
_bytes = 0
_random = Random(0).random


def remember(key: Any, value: Any, nbytes: int) -> None:
    """Keep a value that holds about ``nbytes``.

    Random entries make room. Evicting the oldest would miss every time on a cycle of shapes that
    is only a little too long.
    """
    global _bytes
    while _bytes + nbytes > BUDGET_BYTES and _entries:
        try:
            old, freed = _entries.pop(int(_random() * len(_entries)))
        except IndexError:
            # Another thread shortened the list meanwhile.
            continue
        _bytes -= freed
        PREPARED.pop(old, None)
    _bytes += nbytes
    _entries.append((key, nbytes))
    PREPARED[key] = value


def clear() -> None:
    global _bytes
    PREPARED.clear()
    _entries.clear()
    for table in LESSER:
        table.clear()
    _bytes = 0
