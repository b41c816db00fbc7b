"""Append the pairwise steps of a contraction, fusing those that the device can run as a chain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.chains import Chain, Room, chains_of
from layoutbridge.planning.contraction import add_product, add_sum
from layoutbridge.planning.family import add_by_family
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.routes import Model, NotApplicable
from layoutbridge.planning.scratch import place
from layoutbridge.planning.step import Compound, Step


class Fuser(NamedTuple):
    """How a device runs a chain: ``worker`` plans each block on ``backend``.

    ``add`` appends the fused step with its engine and its estimate, or raises NotApplicable.
    """

    room: Room
    worker: Model
    backend: str
    add: Callable[[PlanBuilder, Fused], None]


class Block(NamedTuple):
    """The steps for one block, and the layout of the worker's memory that they use."""

    steps: tuple[Step, ...]
    offsets: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, slots=True)
class Fused(Compound):
    """Steps that run a block at a time, with their intermediates in the worker's own memory.

    There are ``counts`` blocks along each cut axis, and ``moves`` has the bytes between them for
    each slot. The second of ``blocks``, if there is one, is the shorter last block of the last
    axis. Slots from ``first_own_slot`` on are the worker's.
    """

    counts: tuple[int, ...]
    moves: tuple[tuple[int, tuple[int, ...]], ...]
    blocks: tuple[Block, ...]
    first_own_slot: int
    on_torch: bool
    threads: int = 1

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        used = (x for block in self.blocks for step in block.steps for x in step.buffers)
        return tuple(x for x in used if x.slot < self.first_own_slot)

    def __str__(self) -> str:
        block = self.blocks[0]
        return (
            f"fuse {len(block.steps)} steps over {prod(self.counts):,} blocks, whose intermediates "
            f"take {block.nbytes:,} bytes of cache"
            f"{f', on up to {self.threads} threads' * (self.threads > 1)}:"
            + "".join(f"\n   - {step}" for step in block.steps)
        )


def add_apart(builder: PlanBuilder, pairs: Iterable[Contraction]) -> None:
    for pair in pairs:
        add_by_family(builder, add_product, pair)


def add_chains(builder: PlanBuilder, pairs: Iterable[Contraction], fuser: Fuser) -> None:
    for chain in chains_of(list(pairs), builder.extents, fuser.room):
        if chain.blocks:
            try:
                _add_chain(trial := builder.branch(), chain, fuser)
            except NotApplicable as error:
                builder.notes.append(f"passed over fusing {len(chain.pairs)} steps: {error}")
            else:
                builder.adopt(trial)
                continue
        add_apart(builder, chain.pairs)


def _add_chain(builder: PlanBuilder, chain: Chain, fuser: Fuser) -> None:
    (*earlier, whole), lengths = chain
    counts = {mode: ceil_div(builder.extents[mode], n) for mode, n in lengths.items()}
    # Blocks along a summed mode each write sums of their own, so that no order is imposed on them.
    shares = {x: builder.new_mode(counts[x]) for x in lengths if x not in whole.out.strides}
    last, partials = whole, whole.out
    if shares:
        partials = builder.temporary(
            "partial sums", whole.work, [*shares.values()], whole.out.modes
        )
        strides = {mode: partials.strides[mode] for mode in whole.out.strides}
        last = Contraction(whole.a, whole.b, partials._replace(strides=strides), whole.work)
    terms = (*chain.outside, last.out, *filter(None, [last.c]), *last.epilogue.tensors)
    moves = {
        x.buffer.slot: [x.strides.get(mode, 0) * n * x.buffer.unit for mode, n in lengths.items()]
        for x in terms
    }
    for i, mode in enumerate(lengths):
        if mode in shares:
            moves[partials.buffer.slot][i] = partials.strides[shares[mode]] * partials.buffer.unit
    blocks = _blocks(builder, (*earlier, last), lengths, fuser)
    # One block in so many is the shorter one, if there is such.
    number, shorter = prod(counts.values()), (len(blocks) - 1) / [*counts.values()][-1]
    copies = [sum(step.copied_bytes for step in block.steps) for block in blocks]
    fused = Fused(
        tuple(counts.values()),
        tuple((slot, tuple(steps)) for slot, steps in moves.items()),
        blocks,
        builder.first_scratch_slot + len(builder.scratch),
        builder.settings.rules == "torch",
        copied_bytes=round(number * (copies[0] * (1 - shorter) + copies[-1] * shorter)),
        reason=next((x.reason for block in blocks for x in block.steps if x.copied_bytes), ""),
    )
    fuser.add(builder, fused)
    if shares:
        add_by_family(builder, add_sum, whole._replace(a=partials, b=partials))


def _blocks(
    builder: PlanBuilder, pairs: Sequence[Contraction], lengths: Mapping[int, int], fuser: Fuser
) -> tuple[Block, ...]:
    """The plan of a whole block, and of the shorter last one if there is that."""
    worker = PlanBuilder(
        fuser.worker,
        builder.settings._replace(backend=fuser.backend),
        builder.extents,
        builder.first_scratch_slot + len(builder.scratch),
        may_compile=True,
    )
    full, mode = worker.branch(), [*lengths][-1]
    add_apart(full, _cut(full, pairs, lengths))
    if not (rest := builder.extents[mode] % lengths[mode]):
        return (_block(full),)
    # The same routes spare a second search, and often a second set of kernels.
    short, lengths = worker.branch(), {**lengths, mode: rest}
    try:
        trial = replace(short.branch(), script=full.choices[::-1])
        for pair in _cut(trial, pairs, lengths):
            add_product(trial, pair)
        if not builder.settings.copy and trial.copied_bytes:
            raise NotApplicable("it copies")
        short = trial
    except NotApplicable:
        add_apart(short, _cut(short, pairs, lengths))
    return _block(full), _block(short)


def _block(worker: PlanBuilder) -> Block:
    return Block(tuple(worker.steps), *place(worker))


def _cut(
    worker: PlanBuilder, pairs: Sequence[Contraction], lengths: Mapping[int, int]
) -> list[Contraction]:
    """The pairs of a block with these lengths, whose intermediates are the worker's own."""
    worker.extents, own = {**worker.extents, **lengths}, dict[int, Term]()

    def within(term: Term) -> Term:
        strides = {mode: x for mode, x in term.strides.items() if lengths.get(mode) != 1}
        buffer = term.buffer._replace(streamed=any(map(term.strides.get, lengths)))
        return own.get(buffer.slot) or term._replace(buffer=buffer, strides=strides)

    for pair in pairs[:-1]:
        buffer = pair.out.buffer
        own[buffer.slot] = worker.temporary(buffer.name, buffer.dtype, within(pair.out).modes)
    return [pair.map(within) for pair in pairs]
