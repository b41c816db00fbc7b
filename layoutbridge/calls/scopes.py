"""Defaults and traces that hold for a block of code, in one thread or task."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, TextIO

from layoutbridge.calls.options import PlacementOptions, read_options
from layoutbridge.core.imports import load
from layoutbridge.errors import OptionError

# Takes the form, the request and the prepared call of a call that has just run.
Observer = Callable[[Any, Any, Any], None]
_DEFAULTABLE = frozenset({*PlacementOptions.__annotations__, "precision"})

# The ids of all scopes alive. While there is none, a call need not even look for its own.
LIVE: set[int] = set()
# The same as one flag, on which torch.compile can guard.
PROCESS = SimpleNamespace(has_no_scope=True)
# The traces open in any thread, for the products that a framework runs on threads of its own.
OPEN_TRACES: list[Any] = []


class Scope:
    """It outlives its block if a task started there still holds it."""

    __slots__ = ("defaults", "observer", "traces")

    def __init__(self, defaults: Mapping[str, Any], traces: tuple[Any, ...]) -> None:
        self.defaults, self.traces = defaults, traces
        self.observer = _recorder(traces, None)
        LIVE.add(id(self))
        PROCESS.has_no_scope = False

    def __del__(self, live: set[int] = LIVE, process: Any = PROCESS) -> None:
        live.discard(id(self))
        process.has_no_scope = not live


_scope: ContextVar[Scope | None] = ContextVar("layoutbridge scope", default=None)


def current_defaults() -> Mapping[str, Any]:
    scope = _scope.get()
    return {} if scope is None else scope.defaults


def current_traces() -> tuple[Any, ...]:
    scope = _scope.get()
    return () if scope is None else scope.traces


def observer(site: Any = None, detached: bool = False) -> Observer | None:
    """What enters a call in the traces of this thread or task, if it has any.

    With ``detached``, this may be a framework's own thread, whose calls belong to every trace.
    """
    scope = _scope.get()
    if scope is not None and scope.traces:
        return scope.observer if site is None else _recorder(scope.traces, site)
    return _recorder(OPEN_TRACES, site) if detached else None


def _recorder(traces: Sequence[Any], site: Any) -> Observer | None:
    return partial(load("layoutbridge.calls.tracing").record, traces, site) if traces else None


def with_defaults(given: Mapping[str, Any], but: str = "") -> Mapping[str, Any]:
    if (scope := _scope.get()) is None or not scope.defaults:
        return given
    return {**{name: value for name, value in scope.defaults.items() if name != but}, **given}


@contextmanager
def _entered(defaults: Mapping[str, Any], traces: tuple[Any, ...]) -> Iterator[None]:
    request = read_options(defaults, has_out=False)
    with ExitStack() as stack:
        stack.callback(_scope.reset, _scope.set(Scope(defaults, traces)))
        if "jax" in sys.modules:
            key = load("layoutbridge.exchange.jax.adapter").JIT_KEY
            stack.enter_context(
                key((request.choices, request.stream, request.progress, bool(traces)))
            )
        yield


@contextmanager
def options(**defaults: Any) -> Iterator[None]:
    """Set defaults for the calls in a block. Blocks nest, and a call's own options win."""
    if unknown := defaults.keys() - _DEFAULTABLE:
        raise OptionError(
            f"lb.options cannot set {', '.join(sorted(unknown))}. "
            f"Choose from {', '.join(sorted(_DEFAULTABLE))}."
        )
    with _entered(with_defaults(defaults), current_traces()):
        yield


@contextmanager
def trace(*, file: TextIO | None = None, quiet: bool = False) -> Iterator[Any]:
    """Record the plan of each call in a block, then print a summary by call site to ``file``."""
    calls = load("layoutbridge.calls.tracing").Trace()
    OPEN_TRACES.append(calls)
    try:
        with _entered(current_defaults(), (*current_traces(), calls)):
            yield calls
    finally:
        OPEN_TRACES.remove(calls)
        if not quiet:
            print(calls, file=file)
