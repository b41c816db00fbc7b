"""The loop over a step's blocks, and the filling of the tables that describe them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from layoutbridge.engines.cpu.simd.kernels.words import Function, Word
from layoutbridge.engines.cpu.simd.records import (
    STAGE_JOB_WORDS,
    TENSORS,
    Chain,
    Frame,
    Grid,
    GridAxis,
    Job,
    Program,
    Stage,
    Table,
)
from layoutbridge.planning.product import OUT, A, B


def emit_run(module: Any) -> None:
    """``run(job, frame, first, end, fresh)`` does these tasks. A fresh frame has nothing packed."""
    f = Function(module, "run", 5)
    job, frame, first_task, end_task, fresh = f.arguments
    grid = job[Job.GRID]
    depth, shares = grid[Grid.DEPTH], grid[Grid.SHARES]
    with f.when(fresh.differs(0)):
        frame[Frame.JOB], frame[Frame.PARTIAL] = job, frame + grid[Grid.PARTIAL_ROOM]
        for position in (A, B):
            frame[Frame.HELD + 2 * position] = 0
    with f.range(first_task, end_task) as task:
        block, share = task // shares, task % shares
        first, end = share * depth // shares, (share + 1) * depth // shares
        with f.range(first, end) as step:
            axes, number = (grid[Grid.AXES], grid[Grid.AXES_END]), block * depth + step
            addresses, edges = _locate(f, job, axes, number)
            program = grid[Grid.PROGRAMS].at(edges * Program.WORDS)
            for position, later in enumerate(_locate(f, job, axes, number + 1)[0][: OUT + 1]):
                frame[Frame.NEXT + position] = later.equals(addresses[position]).choose(0, later)
            addresses[OUT] += share * grid[Grid.SHARE_BYTES]
            frame[Frame.FIRST] = step.equals(first).choose(1, 0)
            frame[Frame.LAST] = step.equals(end - 1).choose(1, 0)
            for position in (A, B):
                addresses[position] = _packed(f, frame, program, position, addresses[position])
            for position, address in enumerate(addresses):
                frame[Frame.ADDRESSES + position] = address
            program[Program.KERNEL](program[Program.HEADER], frame)
    f.give()
    _emit_chain(module)


def _emit_chain(module: Any) -> None:
    """``chain`` is like ``run``, for the tasks of a fused step."""
    f = Function(module, "chain", 5)
    whole, space, first_task, end_task, fresh = f.arguments
    chain, run = whole[Job.GRID], f.address_of("run")

    @contextmanager
    def stages() -> Iterator[tuple[Word, ...]]:
        """Each stage, with its job for the whole call, its job for one block, and its frame."""
        with f.range(1, chain[Chain.STAGES] + 1) as number:
            stage = (given := whole.at(number * Job.WORDS))[Job.GRID]
            job = space + stage[Stage.SPACE]
            yield stage, given, job, job.at(STAGE_JOB_WORDS)

    with f.when(fresh.differs(0)), stages() as (stage, given, job, frame):
        with f.range(0, Job.WORDS) as word:
            job[word] = given[word]
        job[Job.GRID] = stage[Stage.GRID]
        run(job, frame, 0, 0, 1)
    with f.range(first_task, end_task) as task, stages() as (stage, given, job, frame):
        kind = ((task + 1) % chain[Chain.PERIOD]).equals(0).choose(2, 1)
        with f.when((stage[Stage.WHEN] & kind).differs(0)):
            addresses, _ = _locate(f, given, (stage[Stage.AXES], stage[Stage.AXES_END]), task)
            for i, address in enumerate(addresses):
                job[Job.ADDRESSES + i] = address + (space & stage[Stage.OWN + i])
            for i in (A, B):
                # An intermediate has new values at the same address.
                with f.when(stage[Stage.OWN + i].differs(0)):
                    frame[Frame.HELD + 2 * i] = 0
            run(job, frame, 0, stage[Stage.GRID][Grid.TASKS], 0)
    f.give()


def _locate(
    f: Function, job: Word, axes: tuple[Word, Word], number: Word
) -> tuple[list[Word], Word]:
    """Where a block starts in each tensor, and its edges. The first of the axes counts fastest."""
    rest, edges = f.variable(number), f.variable(0)
    addresses = [f.variable(job[Job.ADDRESSES + i]) for i in range(TENSORS)]
    with f.range(*axes, 8 * GridAxis.WORDS) as axis:
        count = axis[GridAxis.COUNT]
        index = rest % count
        rest.set(rest // count)
        for i, address in enumerate(addresses):
            address.set(address + index * axis[GridAxis.STEPS + i])
        edges.set(edges | index.equals(count - 1).choose(axis[GridAxis.EDGE], 0))
    return [*addresses], edges


def _packed(f: Function, frame: Word, program: Word, position: int, source: Word) -> Word:
    """Where to read an operand's block, having packed it unless that was done for the last task."""
    pack, held = program.at(Program.PACKS + 2 * position), frame.at(Frame.HELD + 2 * position)
    kernel, header = pack[0], pack[1]
    room = frame + frame[Frame.JOB][Job.GRID][Grid.PACKED_ROOMS + position]
    with f.when(kernel.differs(0) & (held[0].differs(source) | held[1].differs(header))):
        held[0], held[1] = source, header
        frame[Frame.ADDRESSES + A], frame[Frame.ADDRESSES + OUT] = source, room
        kernel(header, frame)
        frame[Frame.TINY + position] = frame[Frame.FOUND_TINY]
    return kernel.differs(0).choose(room, source)


def emit_fill(module: Any) -> None:
    """``fill(table, recipe)`` writes a row for each step of some nested loops, fastest first."""
    f = Function(module, "fill", 2)
    table, recipe = f.arguments
    width = recipe[Table.WIDTH]
    with f.range(0, width) as i:
        table[i] = recipe[i + Table.START]
    size = f.variable(width)
    with f.range(0, recipe[Table.LOOPS]) as number:
        loop = recipe.at(number * (width + 1) + width + Table.START)
        with f.range(size, size * loop[0], width) as row, f.range(0, width) as i:
            table[row + i] = table[row + i - size] + loop[i + 1]
        size.set(size * loop[0])
    with f.range(0, size, width) as row:
        table[row] = table[row].at_most(recipe[Table.CEILING])
    with f.range(size, recipe[Table.ROWS] * width) as i:
        table[i] = table[i - width]
    f.give()
