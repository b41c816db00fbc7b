"""Routes through our product kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product as combinations
from typing import NamedTuple

from layoutbridge.core.dtypes import FLOAT64, DType
from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.access import threads_for
from layoutbridge.engines.cpu.simd.products import (
    Task,
    product_like,
    share_tasks,
    tiled_product,
)
from layoutbridge.engines.cpu.simd.steps import TiledProduct, lane_type, readable, widens
from layoutbridge.engines.cpu.simd.tiles import Shape, shapes_of
from layoutbridge.engines.cpu.tensors import add_strided, is_ones
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axis
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import OUT, Product
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.split_k import Shares, into_partials, share_out

# The fewest terms in a share of k.
_SHARE_DEPTH = 128
# One task takes up to so many matrices whose elements alternate in memory.
_ALTERNATING = 1024
# A result with this many rows or columns for each thread needs no split.
_ROWS_PER_THREAD = 1024
# Choosing blocks is the slow part of planning, so only this many ways to vectorise get it, of those
# with a repack and of those without, and only if they are this close to the best.
_WEIGHED = 2
_CLOSE = 1.5
# With fewer multiplications, a second way could not save what it takes to weigh.
_BRIEF_PRODUCTS = 1 << 24
# The ways to vectorise a product, best first.
_Shapes = Callable[[Product], list[Shape]]


class _Way(NamedTuple):
    """``rank`` counts among the ways to vectorise that are alike in the rest."""

    split: bool = False
    repack: bool = False
    rank: int = 0


def obstacle(work: Contraction, machine: Machine) -> str | None:
    for dtype in (work.work, work.a.buffer.dtype, work.b.buffer.dtype):
        if not readable(dtype, machine):
            return f"the CPU kernels have no {dtype} product"
    for term in work.epilogue.tensors:
        buffer = term.buffer
        if buffer.irregularity or not widens(buffer.dtype, work.work.accumulator, machine):
            return f"the CPU kernels cannot read {buffer.name} as {work.work.accumulator}"
    return None


def kernel_routes(
    builder: PlanBuilder, work: Contraction, machine: Machine, sums: bool = False
) -> Iterator[Route]:
    """The likeliest ways to vectorise, with and without a repack. ``sums`` leaves ``b`` out.

    Other sizes of this work are fitted to the steps found here, which spares them the search.
    """
    if reason := obstacle(work, machine):
        yield refusal("simd", reason)
        return
    brief = builder.volume(work.a.strides | work.b.strides) < _BRIEF_PRODUCTS
    weighed = 1 if brief and not builder.settings.reused else _WEIGHED
    shapes = cache(partial(_shapes, machine=machine))
    for split, repack in combinations((False, True), repeat=2):
        name = f"simd{' on packed blocks' * repack}{' with k split' * split}"
        for rank in range(weighed):
            add = partial(_add, machine=machine, sums=sums, way=_Way(split, repack, rank))
            try:
                trial = builder.attempt(Route(name, partial(add, shapes=shapes)), work)
            except NotApplicable as error:
                if not (rank or split or repack):
                    yield refusal(name, str(error))
                break
            patterns = [step for step in trial.steps if isinstance(step, TiledProduct)]
            yield Route(name, partial(add, patterns=patterns), trial)


def _writable(work: Contraction, machine: Machine) -> DType:
    out = work.out.buffer.dtype
    # Few processors round float64 to a half type in one step.
    halved = lane_type(work.work).component == FLOAT64 and out.itemsize == 2
    alike = out.kind == work.work.kind or (out.kind in "iu" and work.work.kind in "iu")
    return out if readable(out, machine) and alike and not halved else work.work


def _add(
    builder: PlanBuilder,
    work: Contraction,
    machine: Machine,
    sums: bool,
    way: _Way,
    patterns: Sequence[TiledProduct] = (),
    shapes: _Shapes | None = None,
) -> None:
    shapes = shapes or partial(_shapes, machine=machine)

    def regular(term: Term) -> Term:
        reason = term.buffer.irregularity
        return builder.pack(term, term.buffer.dtype, reason, term.modes) if reason else term

    def add(product: Product) -> None:
        shares = _shares(product, machine) if way.split else Shares(1, product.sizes.k)
        first, summation = into_partials(builder, product, shares)
        task = Task(first, machine, shares, sums, on_torch)
        builder.steps.append(step := _step(task, patterns[:1], way, shapes))
        if summation is not None:
            summation = summation._replace(k=(Axis(step.shares, summation.k[0].strides),))
            task = Task(summation, machine, Shares(1, step.shares), True, on_torch)
            builder.steps.append(_step(task, patterns[1:], _Way(), shapes))

    a, on_torch = regular(work.a), builder.settings.rules == "torch"
    ones = Term(a.buffer, work.b.strides if is_ones(work.b) else {})
    work = work._replace(a=a, b=ones if sums else regular(work.b))
    add_strided(builder, work, _writable(work, machine), add)


def _shares(product: Product, machine: Machine) -> Shares:
    """Split k where the result is too small to keep the cores busy."""
    count, m, n, _ = product.sizes
    # Threads that shared out such matrices would each read all of their memory.
    adjacent = [x.extent for x in product.batch if 1 in x.strides[:OUT]]
    count = ceil_div(count, min(max(adjacent, default=1), _ALTERNATING))
    threads = threads_for(product.flops / machine.vector_bytes, product.nbytes, machine)
    # A share must be long enough to outweigh the writing and reading of its partial sums.
    shortest = min(max(16 * min(m, n), _SHARE_DEPTH), 4 * _SHARE_DEPTH)
    most = min(ceil_div(share_tasks(threads, count), count), product.sizes.k // shortest)
    wanted = most - most % threads or power_of_two(most + 1) // 2
    if threads > 1 and count * max(m, n) < _ROWS_PER_THREAD * threads:
        shares = share_out(product, wanted, 1, 1)
        if shares.number > 1:
            return shares
    raise NotApplicable("there is nothing to gain from a split")


def _shapes(product: Product, machine: Machine) -> list[Shape]:
    return sorted(shapes_of(product, machine), key=lambda shape: shape.hope)


def _step(task: Task, patterns: Sequence[TiledProduct], way: _Way, shapes: _Shapes) -> TiledProduct:
    if patterns and (step := product_like(task, patterns[0])):
        return step
    alike = [shape for shape in shapes(task.product) if any(shape.packs) == way.repack]
    rank = 0 if patterns else way.rank
    if len(alike) <= rank or alike[rank].hope > _CLOSE * alike[0].hope:
        raise NotApplicable("there is nothing to gain from a repack")
    return tiled_product(task, alike[rank])
