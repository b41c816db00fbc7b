"""Put a report's tallies into words: the costliest lines first, each with what would help."""

from __future__ import annotations

import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten
from typing import NamedTuple

from layoutbridge.calls.tracing import Site
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.integrations.accelerate import prices
from layoutbridge.integrations.accelerate.calls import Call, Function
from layoutbridge.integrations.accelerate.choice import Choice
from layoutbridge.integrations.accelerate.work import Copy, Work
from layoutbridge.problem.problem import operand_names

_MOST_LINES, _LEAST_SHARE = 10, 0.01
# A change is suggested only if it is predicted to make the call so many times faster.
_WORTH_A_CHANGE = 1.1
_FEWER_THREADS = "OMP_NUM_THREADS=1: these calls mostly wait, as when threads compete for cores"


class Place(NamedTuple):
    """The program's ``own`` line, and the one that made the call, which may be a library's."""

    own: Site | None
    caller: Site


@dataclass
class Tally:
    """The calls of one line on one set of layouts."""

    place: Place
    function: Function
    reasons: Counter[str]
    call: Call | None = None
    choice: Choice | None = None
    taken: int = 0
    our_seconds: float = 0.0
    their_seconds: float = 0.0

    @cached_property
    def work(self) -> Work | None:
        try:
            return self.call and Work(self.call)
        except Exception:
            return None

    @property
    def times(self) -> tuple[float, float, float]:
        """The seconds of the declined calls, of the taken ones, and of those in the framework."""
        declined, choice = self.reasons.total(), self.choice
        if self.call and not self.call.on_host and self.work:
            # The host's clock says nothing of a GPU's work.
            is_timed = choice and len(choice.samples) > 1
            each = choice.theirs if choice and is_timed else prices.seconds_of(self.call, self.work)
            ours = choice.last or choice.ours if choice else 0
            return declined * each, self.taken * ours, self.taken * each
        return self.their_seconds, self.our_seconds, self.taken * (choice.theirs if choice else 0)


def worded(tallies: Sequence[Tally], run_seconds: float, planning_seconds: float) -> str:
    tallies = [tally for tally in tallies if tally.taken or tally.reasons]
    if not tallies:
        return "layoutbridge: the program made no product with NumPy, torch or CuPy."
    by_line = defaultdict(list)
    for tally in tallies:
        by_line[tally.place, tally.function.name].append(tally)
    lines = sorted(by_line.values(), key=_without_us, reverse=True)
    least = _LEAST_SHARE * _without_us(tallies)
    shown = [line for line in lines[:_MOST_LINES] if _without_us(line) >= least] or lines[:1]
    declined, ours, theirs = _times(tallies)
    text = [
        f"layoutbridge: {_count(_calls(tallies), 'product')} took {_time(declined + ours)} "
        f"of this {_time(run_seconds)} run."
    ]
    if taken := sum(tally.taken for tally in tallies):
        text.append(
            f"It computed {taken:,} of them, which {_saving(theirs - ours)}. "
            f"Planning and compiling took {_time(planning_seconds)}."
        )
    else:
        text.append("It computed none of them.")
    if any(tally.call and not tally.call.on_host for tally in tallies):
        text.append("Times on a GPU are estimates.")
    for line in shown:
        text += ["", *_line(line)]
    if rest := [tally for line in lines[len(shown) :] for tally in line]:
        others = _count(len(lines) - len(shown), "other line")
        text += ["", f"{others}: {_count(_calls(rest), 'call')}, {_time(sum(_times(rest)[:2]))}."]
    return "\n".join(text)


def _times(tallies: Sequence[Tally]) -> list[float]:
    return [sum(column) for column in zip(*[tally.times for tally in tallies], strict=True)]


def _without_us(tallies: Sequence[Tally]) -> float:
    return sum(_times(tallies)[::2])


def _calls(tallies: Sequence[Tally]) -> int:
    return sum(tally.taken + tally.reasons.total() for tally in tallies)


def _line(tallies: Sequence[Tally]) -> Iterator[str]:
    main = max(tallies, key=lambda tally: _without_us([tally]))
    (own, caller), (declined, ours, theirs) = main.place, _times(tallies)
    yield _located(own or caller)
    rows = [("through", _located(caller))] if own and own != caller else []
    shapes = f", on {len(tallies):,} shapes; the costliest:" * (len(tallies) > 1)
    calls = f"{_count(_calls(tallies), 'call')} of {main.function.name}"
    rows.append(("cost", f"{_time(declined + ours)} in {calls}{shapes}"))
    if call := main.call:
        rows += zip(_names(call), map(_layout, call.specs), strict=True)
        if main.work:
            rows.append((main.function.framework.title, _habit(call, main.work)))
    if taken := sum(tally.taken for tally in tallies):
        each = f"{_time(ours / taken)} each in place of {_time(theirs / taken)}"
        rows.append(("taken", f"{_count(taken, 'call')}, {each}: {_saving(theirs - ours)}"))
    reasons = sum((tally.reasons for tally in tallies), Counter[str]())
    rows += [("declined", f"{_count(n, 'call')}: {why}") for why, n in reasons.most_common(3)]
    if call and main.work:
        rows += [("try", advice) for advice in dict.fromkeys(_advice(call, main.work))]
        if _is_held_up(main, call, main.work):
            rows.append(("try", _FEWER_THREADS))
    yield from (f"    {label:<11}{value}" for label, value in rows)


def _is_held_up(tally: Tally, call: Call, work: Work) -> bool:
    count = tally.reasons.total()
    if count < 3 or work.loops or not (call.on_host and work.has_blas):
        return False
    return tally.their_seconds / count > 10 * prices.seconds_of(call, work) + 1e-3


def _located(site: Site) -> str:
    name = site.filename.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    source = shorten(linecache.getline(site.filename, site.lineno), 80, placeholder=" ...")
    return f"{name}:{site.lineno}  {source}".rstrip()


def _names(call: Call) -> tuple[str, ...]:
    is_pair = not call.function.name.endswith("einsum")
    return operand_names(None if is_pair else "", len(call.factors)) + call.function.keywords


def _layout(spec: TensorSpec) -> str:
    layout, head = spec.layout, f"{spec.dtype} {spec.shape}"
    head += f" on {spec.device}" * (spec.device != CPU)
    if layout.is_compact:
        return f"{head}, row-major"
    if layout.T.is_compact:
        return f"{head}, column-major"
    if any(stride == 0 for stride, _ in layout.steps):
        kind = "broadcast"
    else:
        kind = "permuted" if layout.is_contiguous else "with gaps"
    return f"{head}, {kind}: strides {spec.strides}"


def _habit(call: Call, work: Work) -> str:
    """What the framework does behind each call."""
    parts, names = [], _names(call)
    if work.copies:
        copied = [x.term.number for x in work.copies]
        what = dict.fromkeys("an intermediate" if i is None else names[i] for i in copied)
        parts.append(f"copies {' and '.join(what)} ({_bytes(work.copied_bytes)} a call)")
    if work.gemms:
        count, m, n, k = max(work.gemms, key=lambda x: x[0] * x[1] * x[2] * x[3])
        products = f"{count:,} pairs of " * (count > 1) + f"{m}×{k} by {k}×{n} matrices"
        without = f", without BLAS for {work.dtype}" * (call.on_host and not work.has_blas)
        parts.append(f"multiplies {products}{without}")
    if work.loops:
        parts.append(f"loops over {sum(x.terms for x in work.loops):,} terms without BLAS")
    return ", and ".join(parts) + ("" if work.copies else ", with no copy")


def _advice(call: Call, work: Work) -> Iterator[str]:
    names, seconds = _names(call), prices.seconds_of(call, work)
    for change, other in call.function.alternatives(call):
        if (gain := seconds / prices.seconds_of(other, Work(other))) >= 2:
            yield f"{change}: about {gain:,.0f} times as fast without layoutbridge"
    for copy in work.copies:
        if (number := copy.term.number) is not None:
            rest = Work(call)
            rest.copies.remove(copy)
            if seconds >= _WORTH_A_CHANGE * prices.seconds_of(call, rest):
                yield _remedy(copy, names[number], call.equation.inputs[number], work)
    if call.on_host and not work.has_blas and (work.gemms or not work.dtype.is_exact):
        yield "float32 or float64 operands, if they can hold the values: BLAS has only those"


def _remedy(copy: Copy, name: str, modes: Sequence[int], work: Work) -> str:
    if copy.is_cast:
        return f"convert {name} to {work.dtype} once, or keep both operands in one type"
    if copy.repeats:
        return f"move the axes along which {name} is broadcast into the other operand's matrices"
    order = tuple(modes.index(mode) for mode in copy.order)
    if list(order) == sorted(order):
        return f"keep {name} contiguous and row-major, so that it needs no copy"
    return f"store {name} with its axes in the order {order}, and pass a permuted view of that"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _saving(seconds: float) -> str:
    return f"saved about {_time(seconds)}" if seconds >= 0 else f"lost about {_time(-seconds)}"


def _time(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def _bytes(nbytes: int) -> str:
    return _scaled(nbytes, ("bytes", "kB", "MB", "GB"))


def _scaled(value: float, units: Sequence[str]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:,.{int(value < 9.95)}f} {units[0]}"
