"""The route through our unrolled kernel, which is specialised on the short extents of a chain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product as grid
from math import prod
from typing import Any

from layoutbridge.core.dtypes import DType
from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import vector_width, warp_cost
from layoutbridge.engines.gpu.triton.call import Indexing, KernelCall, kind_of, scale_arguments
from layoutbridge.engines.gpu.triton.products import require_plain
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.chains import Chain
from layoutbridge.planning.loops import Axes, Axis, Buffer, Scale, spelled, volume
from layoutbridge.planning.modes import Contraction, Term, axes_of
from layoutbridge.planning.pairs import modes_of
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.staging import staged_out
from layoutbridge.planning.step import Compound

_THREADS = 128
# A mode of more elements is never unrolled, and fewer lanes do not repay a kernel of their own.
_LONGEST, _LONGEST_SUM, _FEWEST_LANES = 16, 32, 1024
# What one thread may do and hold: real multiplications, and bytes of one intermediate.
_MOST_PRODUCTS, _MOST_BYTES = 256, 640
# A thread adds so many terms one after another at most.
_LONGEST_LOOP = 256
# The most results of one thread that are written together.
_WIDEST = 64


@dataclass(frozen=True, slots=True)
class Unrolled(Compound):
    """Threads run along ``lanes``, and each visits the ``short`` axes of every tensor.

    They go round a ``loop`` of one summed mode. The last tensor is out.
    ``pairs`` are as the kernel takes them.
    """

    tensors: tuple[Buffer, ...]
    lanes: Axes
    loop: Axes
    short: tuple[Axes, ...]
    pairs: tuple[tuple[Any, ...], ...]
    alpha: Scale
    work: DType

    @property
    def widths(self) -> tuple[int, ...]:
        """How many elements of each tensor one load takes, along its first short axis."""
        outer = (*self.lanes, *self.loop)
        return tuple(
            vector_width(buffer, i, (*outer, *own), own[::-1], 4)
            for i, (buffer, own) in enumerate(zip(self.tensors, self.short, strict=True))
        )

    @property
    def side(self) -> int:
        """The columns of a tile that holds each thread's results, if those are adjacent."""
        own = self.short[-1]
        steps = [axis.strides[-1] for axis in own]
        adjacent = steps == [volume(own[:i]) for i in range(len(own))]
        return power_of_two(volume(own)) if adjacent and volume(own) <= _WIDEST else 1

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.tensors

    def call(self) -> KernelCall:
        axes = (*self.lanes, *self.loop, *{axis for own in self.short for axis in own})
        indexing = Indexing(self.tensors, axes, [volume(self.lanes)])
        arguments = (
            self.tensors,
            scale_arguments(self.alpha, self.work),
            indexing.group(self.lanes),
            indexing.group(self.loop),
            tuple(tuple(indexing.stride(i, x) for x in own) for i, own in enumerate(self.short)),
            tuple(tuple(axis.extent for axis in own) for own in self.short),
            tuple(map(kind_of, self.tensors)),
            *(self.pairs, self.work, self.work.kind == "c", self.widths, self.side),
            *(_THREADS, indexing.wide),
        )
        programs = ceil_div(volume(self.lanes), _THREADS)
        return KernelCall("unrolled.kernel:unrolled", arguments, programs, _THREADS // 32)

    def __str__(self) -> str:
        *values, out = [buffer.name for buffer in self.tensors]
        for a, b, *_ in self.pairs:
            values.append(f"({values[a]} @ {values[b]})")
        return f"fuse {out} = {values[-1][1:-1]}: in registers, on {spelled(self.lanes)} threads"


def add_unrolled(builder: PlanBuilder, pairs: Sequence[Contraction]) -> None:
    """Only the last pair's result is kept."""
    whole = pairs[-1]
    reason = (
        None if whole.c is None and not whole.epilogue else "c and the epilogue take a second pass"
    )
    with staged_out(builder, whole, reason, whole.work.accumulator, unfinished=True) as bare:
        _add_bare(builder, (*pairs[:-1], bare))


def _add_bare(builder: PlanBuilder, pairs: Sequence[Contraction]) -> None:
    device: CudaDevice = builder.model.device  # type: ignore[attr-defined]
    whole, terms = pairs[-1], [*Chain(tuple(pairs), {}).outside, pairs[-1].out]
    require_plain(terms, whole.work)
    modes = modes_of(terms)
    long = {mode for mode in modes if builder.extents[mode] > _LONGEST_SUM}
    kept = {mode for mode in whole.out.strides if builder.extents[mode] > _LONGEST}
    loops = [
        loop
        for loop in (set(), *({mode} for mode in sorted(modes - whole.out.strides.keys())))
        if long - kept <= loop and builder.volume(loop) <= _LONGEST_LOOP
    ]
    if not loops or builder.volume(kept) < _FEWEST_LANES:
        raise NotApplicable("these are no small contractions along a batch")
    # Spreading one more mode over the threads repeats the pairs that lack it.
    spreads = [kept, *(kept | {mode} for mode in whole.out.strides if mode not in kept)]
    tried = (_step(builder, pairs, terms, *way, device) for way in grid(spreads, loops))
    if not (steps := [*filter(None, tried)]):
        raise NotApplicable("they do not fit in a thread's registers")
    builder.steps.append(min(steps, key=lambda step: step.seconds))


def _step(
    builder: PlanBuilder,
    pairs: Sequence[Contraction],
    terms: Sequence[Term],
    spread: set[int],
    loop: set[int],
    device: CudaDevice,
) -> Unrolled | None:
    def short(*tensors: Term) -> list[int]:
        modes = dict.fromkeys(mode for term in tensors for mode in reversed(term.modes))
        return [mode for mode in modes if mode not in spread and mode not in loop]

    extents, work = builder.extents, pairs[-1].work.accumulator
    products = sum(builder.volume(short(*x.factors)) for x in pairs) * (
        4 if work.kind == "c" else 1
    )
    held = max(builder.volume(short(pair.out)) for pair in pairs) * work.itemsize
    if products > _MOST_PRODUCTS or held > _MOST_BYTES:
        return None
    slots, numbered = [x.buffer.slot for x in (*terms[:-1], *(pair.out for pair in pairs))], []
    for pair in pairs:
        own, kept = [short(term) for term in pair.factors], short(pair.out)
        places = (_places(x, own, extents) for x in (kept, {*short(*pair.factors)} - {*kept}))
        numbered.append((*(slots.index(term.buffer.slot) for term in pair.factors), *places))
    axes = {x: Axis(n, tuple(term.strides.get(x, 0) for term in terms)) for x, n in extents.items()}
    step = Unrolled(
        tuple(term.buffer for term in terms),
        axes_of(spread, terms, extents),
        axes_of(loop, terms, extents),
        tuple(tuple(axes[mode] for mode in short(term)) for term in terms),
        tuple(numbered),
        pairs[-1].alpha.negated(sum(term.negated for term in terms) % 2 == 1),
        work,
    )
    nbytes = sum(builder.volume(x.strides) * x.buffer.dtype.itemsize for x in terms)
    return replace(step, engine=TRITON, seconds=_seconds(step, products, nbytes, device))


def _places(
    modes: Sequence[int] | set[int], tensors: Sequence[list[int]], extents: Mapping[int, int]
) -> tuple[tuple[int, ...], ...]:
    """Where each value of some modes lies in tensors with these. The first mode is fastest."""
    strides = [{x: prod(extents[y] for y in own[:i]) for i, x in enumerate(own)} for own in tensors]
    order = [*modes][::-1]
    return tuple(
        tuple(sum(own.get(x, 0) * i for x, i in zip(order, index, strict=True)) for own in strides)
        for index in grid(*(range(extents[mode]) for mode in order))
    )


def _seconds(step: Unrolled, products: int, nbytes: int, device: CudaDevice) -> float:
    turns, accesses = volume(step.loop), 0.0
    for i, (buffer, own, width) in enumerate(
        zip(step.tensors, step.short, step.widths, strict=True)
    ):
        together = i == len(step.tensors) - 1 and step.side > 1
        cost = warp_cost((*step.lanes, *own[::-1]) if together else step.lanes, i, buffer)
        # What does not vary along the loop stays in registers.
        accesses += (
            volume(own) / width * cost * (turns if any(x.strides[i] for x in step.loop) else 1)
        )
    issuing = costs.TINY_BATCH_ISSUING * accesses / 32 / device.access_rate
    computing = 2 * products * turns / device.scalar_rate(step.work.component)
    working = volume(step.lanes) * max(issuing, computing)
    return costs.LAUNCH_SECONDS + overlapped(working, nbytes / device.bandwidth)
