"""What cotengra and quimb ask of a backend, through autoray, besides products and ``transpose``.

None of it is a contraction, so each function passes on to the framework of its own argument.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layoutbridge.core.imports import load


def _frameworks_own(name: str) -> Callable[..., Any]:
    def function(*arguments: Any, **keywords: Any) -> Any:
        return load("autoray").do(name, *arguments, **keywords)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``{name}`` of the argument's own framework, for cotengra and quimb."
    return function


abs, log10, max, stack = map(_frameworks_own, ("abs", "log10", "max", "stack"))


def array(x: Any) -> Any:
    """A tensor that needs no contraction, in the form that this backend takes: as it is."""
    return x
