"""What ``lb.trace`` records, and its summary."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from layoutbridge.calls.options import Request
from layoutbridge.calls.plans import Plan, plan_of
from layoutbridge.calls.preparing import Prepared
from layoutbridge.calls.scopes import OPEN_TRACES
from layoutbridge.problem.problem import Form

# Frames of these packages only pass a call on.
_GO_BETWEENS = (
    "layoutbridge", "numpy", "torch", "cupy", "jax", "dask", "opt_einsum", "autoray", "cotengra",
    "einops", "tensorly.backend", "concurrent", "threading",
)  # fmt: skip
_Note = tuple[Form, Request, Prepared, tuple[Any, ...]]


class Site(NamedTuple):
    """The line that made a call. With ``gradient``, the call computes that line's derivative."""

    filename: str
    lineno: int
    gradient: bool = False

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}{' (gradient)' * self.gradient}"


class Call(NamedTuple):
    plan: Plan
    site: Site

    @property
    def backend(self) -> str:
        return self.plan.backend

    @property
    def copied_bytes(self) -> int:
        return self.plan.copied_bytes


class Trace:
    """The calls made in a block, in order. It holds no tensor, and prints as a summary."""

    def __init__(self) -> None:
        # A call is only noted while the block runs, and becomes a Call when it is looked at.
        self.notes: list[_Note] = []
        self._read: list[Call] = []
        self._plans: dict[Any, Plan] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[Call]:
        return iter(self._calls)

    def __getitem__(self, index: Any) -> Any:
        return self._calls[index]

    @property
    def copied_bytes(self) -> int:
        return _copied(self._calls)

    @property
    def _calls(self) -> list[Call]:
        for form, request, prepared, site in self.notes[len(self._read) :]:
            # The notes keep it alive, and with it the meaning of its id.
            key = id(prepared), request.scalars, request.stream
            if (plan := self._plans.get(key)) is None:
                steps = prepared.schedule
                plan = self._plans[key] = plan_of(form, len(steps.problem.factors), request, steps)
            self._read.append(Call(plan, Site(*site)))
        return self._read

    def __str__(self) -> str:
        by_site = defaultdict(list)
        for call in self._calls:
            by_site[call.site].append(call)
        lines = [f"layoutbridge: {_tally(self._calls)}"]
        for site, calls in sorted(by_site.items(), key=lambda item: -_copied(item[1])):
            backends = ", ".join(sorted({call.backend for call in calls}))
            lines.append(f"{site}: {_tally(calls)}, on {backends}")
            steps = (s for call in calls for s in call.plan._schedule.steps if s.copied_bytes)
            lines += dict.fromkeys(f"    {step}" for step in steps)
        return "\n".join(lines)


def _copied(calls: Sequence[Call]) -> int:
    return sum(call.copied_bytes for call in calls)


def _tally(calls: Sequence[Call]) -> str:
    return f"{len(calls):,} call{'s' * (len(calls) != 1)}, {_copied(calls):,} bytes copied"


def call_site() -> Site:
    """The innermost line of the user's own code on this thread."""
    return Site(*users_line(sys._getframe(1)))


def users_line(frame: FrameType | None) -> tuple[str, int]:
    while frame is not None:
        if not _is_go_between(frame.f_globals.get("__name__")):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "<a framework's thread>", 0


@lru_cache(maxsize=1024)
def _is_go_between(module: str | None) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in _GO_BETWEENS))


def record(
    traces: Sequence[Trace], site: Site | None, form: Form, request: Request, prepared: Prepared
) -> None:
    """Add a call that has just run to those of ``traces`` whose block has not ended."""
    if request.extras:
        request = request._replace(extras=())
    # The two frames above are ours on every path, and a frame that is looked at must be built.
    note = form, request, prepared, site or users_line(sys._getframe(3))
    for trace in tuple(traces):
        if trace in OPEN_TRACES:
            trace.notes.append(note)
