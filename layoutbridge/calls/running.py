"""What every runner shares: its signature, silence about NaN, and the wording of failures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from typing import Any, NoReturn

import numpy as np

from layoutbridge.errors import BackendError, LayoutBridgeError, OutOfMemoryError

# Takes the tensors, their addresses (a list that it extends), what keeps those valid, the
# scalars, and a stream or None. Returns the result.
Runner = Callable[[Sequence[Any], list[int], Any, tuple[complex, ...], int | None], Any]


def _quiet_context() -> Context:
    with np.errstate(all="ignore"):
        return copy_context()


# NaN and infinity are results like any other, on every backend. NumPy keeps its error state in
# a context variable, and entering a ready context costs a tenth of what ``errstate`` does.
quiet = Context().run(_quiet_context).copy


class _FromCallback(Exception):
    """Carries what a caller's own function raised, which is no failure of a library."""


def reporter(progress: Callable[[float], object]) -> Callable[[float], None]:
    """``progress`` as a launch calls it: in the caller's context, and free to raise."""
    context = copy_context()

    def report(share: float) -> None:
        try:
            context.copy().run(progress, share)
        except Exception as error:
            raise _FromCallback(error) from None

    return report


def reraise(error: Exception) -> NoReturn:
    """Raise a library's failure as one of our errors."""
    if isinstance(error, _FromCallback):
        raise error.args[0] from error.args[0].__cause__
    if isinstance(error, LayoutBridgeError | Warning | FloatingPointError):
        raise error
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or any(
        sign in text.lower() for sign in ("out of memory", "outofmemory", "allocate memory")
    ):
        raise OutOfMemoryError(f"Memory for this call ran out. {text}") from error
    raise BackendError(f"A library failed during this call. {text}") from error
