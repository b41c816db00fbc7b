"""Copies, casts and elementwise operations by our kernel."""

from __future__ import annotations

from dataclasses import fields
from functools import partial
from operator import attrgetter

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.engines.cpu.blocks import GROUPS, Cut, Limits, grow, resized
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd import SIMD
from layoutbridge.engines.cpu.simd.access import (
    kernel_seconds,
    lanes_for,
    pack_cycles,
    structure,
    threads_for,
    uses_and_across,
)
from layoutbridge.engines.cpu.simd.records import SOURCES
from layoutbridge.engines.cpu.simd.steps import (
    Access,
    Combiner,
    Pack,
    TiledCombine,
    Use,
    lane_type,
    readable,
    widens,
)
from layoutbridge.engines.cpu.simd.weaves import woven
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE, Axis, Buffer, forwards, volume
from layoutbridge.planning.product import OUT
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.step import Combine

_BLOCK_BYTES = 256 << 10
_BLOCK_OVERHEAD = 4096
_TASKS_PER_THREAD = 2
_POSITIONS = range(max(SOURCES) + 1)
_FIELDS = [field.name for field in fields(Combine)]


def pass_route(builder: PlanBuilder, work: Combine, machine: Machine) -> Route:
    """Other sizes of this work take their blocks from it, as choosing those is slow."""
    try:
        trial = builder.attempt(Route("", partial(_add, machine=machine, pattern=None)), work)
    except NotApplicable as error:
        return refusal("simd", str(error))
    return Route("simd", partial(_add, machine=machine, pattern=trial.steps[0]), trial)  # type: ignore[arg-type]


def _types(step: Combine, machine: Machine) -> tuple[tuple[Buffer, ...], DType]:
    """The buffers as the kernel sees them, and the type of its work."""
    buffers, work, out = step.buffers, step.work, step.out.dtype
    if reason := next(filter(None, [buffer.irregularity for buffer in buffers]), None):
        raise NotApplicable(reason)
    if step.scales == (ONE,) and step.activation is None:
        source = step.inputs[0]
        if source.dtype == out and out.itemsize <= 8 and source.conjugated == step.out.conjugated:
            # Bits that are only moved need no type.
            bits = dtypes.named(f"uint{8 * out.itemsize}")
            return tuple(x._replace(dtype=bits, conjugated=False) for x in buffers), bits
        work = dtypes.promote(source.dtype, out).accumulator
    # Rounding twice, or through a library call, would not give NumPy's bits.
    rounds_once = work.is_exact or out.itemsize > 2 or work.itemsize == 4
    alike = out.kind == work.kind or (out.kind in "iu" and work.kind in "iu")
    writes = alike and rounds_once and widens(out, work, machine) and readable(work, machine)
    if not (writes and all(widens(x.dtype, work, machine) for x in buffers[:-1])):
        raise NotApplicable("the CPU kernels have no such cast")
    return buffers, work


def _add(
    builder: PlanBuilder, step: Combine, machine: Machine, pattern: TiledCombine | None
) -> None:
    buffers, work = _types(step, machine)
    (*inputs, out), axes = forwards(buffers, step.axes)
    if len(inputs) > len(SOURCES):
        raise NotApplicable(f"the kernel takes up to {len(SOURCES)} tensors")
    if not axes or axes[-1].strides[-1] != 1:
        # Lanes of one element can be written anywhere.
        axes = (*axes, Axis(1, (1,) * len(buffers)))
    sources, cuts = dict(zip(SOURCES, inputs, strict=False)), []
    for extent, (*reading, writing) in axes:
        strides = {x: s * sources[x].unit for x, s in zip(sources, reading, strict=True)}
        strides[OUT] = writing * out.unit
        cuts.append(Cut("m", extent, tuple([strides.get(x, 0) for x in _POSITIONS])))
    pack = _pack(step, cuts, sources, out, work, machine)
    if pack.across is not None:
        cuts[pack.across] = cuts[pack.across]._replace(block=pack.kernel.rows or pack.kernel.lanes)
    cuts[pack.lane] = cuts[pack.lane]._replace(block=pack.kernel.lanes)
    cycles, nbytes = pack_cycles(cuts, OUT, pack), volume(axes) * sum(x.unit for x in buffers)
    threads = threads_for(cycles, nbytes, machine)
    placed = [sources.get(position, out) for position in _POSITIONS]
    if pattern and structure(cuts, placed) == structure(pattern.cuts, placed):
        blocks, traffic = resized(cuts, pattern.cuts), float(nbytes)
    else:
        # Blocks suit the source that is hardest to read.
        pairs = zip(sources, pack.kernel.sources, strict=True)
        position, hardest = max(pairs, key=lambda x: x[1].access)
        blocks, traffic = _blocks(cuts, position, hardest.dtype, out.dtype, threads)
        traffic += nbytes - volume(axes) * (out.unit + hardest.dtype.itemsize)
    kept = {name: getattr(step, name) for name in _FIELDS}
    kept |= {"engine": SIMD, "seconds": kernel_seconds([(cycles, traffic)], threads, machine)}
    kept |= {"inputs": tuple(inputs), "out": out}
    kept["on_torch"] = builder.settings.rules == "torch"
    builder.steps.append(TiledCombine(**kept, cuts=blocks, pack=pack, threads=threads))


def _pack(
    step: Combine,
    cuts: list[Cut],
    sources: dict[int, Buffer],
    out: Buffer,
    work: DType,
    machine: Machine,
) -> Pack:
    """The kernel, and the cuts of its lanes and rows."""
    lane = len(cuts) - 1
    lanes = lanes_for(cuts[lane].extent, lane_type(work), machine)
    uses, across = uses_and_across(cuts, sources, lane, lanes, machine)
    # LLVM narrows integer lanes to the widest tensor's type, so more of them fit in a register.
    widest = max([x.dtype for x in (*sources.values(), out)], key=attrgetter("itemsize"))
    filling = widest if work.is_exact else lane_type(work)
    if all(use.access in (Access.ADJACENT, Access.BROADCAST) for use in uses):
        lanes = lanes_for(cuts[lane].extent, filling, machine)
    target, scaled = (
        Use(out.dtype, Access.ADJACENT, out.conjugated),
        [x != ONE for x in step.scales],
    )
    kernel = Combiner(uses, target, work, lanes, tuple(scaled), step.op, step.activation)
    pack = Pack(kernel, lane, across)
    if not any(map(step.may_be_in_place, range(len(sources)))):
        # It narrows arithmetic between shuffles poorly.
        woven_type = filling if step.scales == (ONE,) else lane_type(work)
        pack = woven(cuts, sources, kernel, machine.vector_bytes // woven_type.itemsize) or pack
    return pack


def _blocks(
    cuts: list[Cut], position: int, source: DType, out: DType, threads: int
) -> tuple[tuple[Cut, ...], float]:
    most = _BLOCK_BYTES // max(source.itemsize, out.itemsize, 4)
    limits = Limits(
        itemsizes=(source.itemsize, 1, out.itemsize),
        elements=(most,) * 3,
        entries=dict.fromkeys(GROUPS, most),
        overhead=_BLOCK_OVERHEAD,
        tasks=1 if threads == 1 else _TASKS_PER_THREAD * threads,
    )
    pair = [cut._replace(strides=(cut.strides[position], 0, cut.strides[OUT])) for cut in cuts]
    grown, traffic = grow(pair, limits)
    return tuple(x._replace(block=y.block) for x, y in zip(cuts, grown, strict=True)), traffic
