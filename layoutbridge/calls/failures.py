"""A library's failure as one of our errors."""

from __future__ import annotations

from typing import NoReturn

from layoutbridge.errors import BackendError, LayoutBridgeError, OutOfMemoryError


def reraise(error: Exception) -> NoReturn:
    if isinstance(error, LayoutBridgeError | Warning | FloatingPointError):
        raise error
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or any(
        sign in text.lower() for sign in ("out of memory", "outofmemory", "allocate memory")
    ):
        raise OutOfMemoryError(f"Memory for this call ran out. {text}") from error
    raise BackendError(f"A library failed during this call. {text}") from error
