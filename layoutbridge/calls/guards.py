"""What an output must satisfy before anything is written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layoutbridge.core.layout import TensorSpec
from layoutbridge.core.overlap import overlap, self_overlap
from layoutbridge.errors import OverlapError, ReadOnlyError, TransposedOutputError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.modes import terms_of
from layoutbridge.problem.problem import Problem


class OutputGuard:
    """Works out once what layouts decide, so that each call only compares addresses."""

    __slots__ = ("_adapter", "_collides", "_inputs", "_out", "_transposed")

    def __init__(self, problem: Problem, adapter: Adapter) -> None:
        *inputs, (_, out) = problem.specs.items()
        *terms, out_term = terms_of(problem).values()
        self._adapter, self._out = adapter, out
        self._collides = self_overlap(out)
        self._transposed = (
            out.layout.runs_down_columns and not problem.settings.allow_transposed_out
        )
        self._inputs = []
        out_low, out_high = out.span
        for slot, ((name, spec), term) in enumerate(zip(inputs, terms, strict=True)):
            # Each element of such an input is read only to compute the one in its place.
            in_step = (
                term.buffer.may_be_out
                and term.strides == out_term.strides
                and _encoding(spec) == _encoding(out)
            )
            low, high = spec.span
            self._inputs.append((slot, out_low - high, out_high - low, name, spec, in_step))

    def check(self, out: Any, held: Any, addresses: Sequence[int]) -> None:
        """Runs on every call, as addresses change while the plan stays. ``out``'s comes last."""
        if (reason := self._adapter.why_unwritable(out, held)) is not None:
            raise ReadOnlyError(
                f"out (shape {self._out.shape}) cannot be written: {reason}. "
                "Omit out= to get a new tensor."
            )
        if self._collides is not False:
            raise OverlapError(
                f"out (shape {self._out.shape}, strides {self._out.strides}) "
                f"{_verdict(self._collides, 'itself')}. Pass an out whose elements are distinct."
            )
        start = addresses[-1]
        for slot, nearest, furthest, name, spec, in_step in self._inputs:
            distance = addresses[slot] - start
            if nearest < distance < furthest and not (in_step and distance == 0):
                shared = overlap(self._out, spec, distance)
                if shared is not False:
                    other = f"{name} (shape {spec.shape}, {distance:+,} bytes from out)"
                    raise OverlapError(
                        f"out (shape {self._out.shape}) {_verdict(shared, other)}, which would "
                        f"corrupt the result. Omit out= or pass a copy of {name}."
                    )
        if self._transposed:
            raise TransposedOutputError(
                f"out (shape {self._out.shape}, strides {self._out.strides}) is column-major or "
                "a transposed view. Pass a row-major out, or allow_transposed_out=True."
            )


def _encoding(spec: TensorSpec) -> tuple[object, ...]:
    return spec.dtype, spec.unit, spec.conjugated, spec.negated, spec.byte_swapped


def _verdict(shared: bool | None, other: str) -> str:
    if shared:
        return f"shares memory with {other}"
    return f"may share memory with {other}: the strides are too intricate to rule it out"
