"""Routes through our own GPU kernels, which read operands in place whatever their layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from layoutbridge.core.layout import PLAN_ALIGNMENT, alignment_of
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton.direct.plan import DIRECT, add_direct
from layoutbridge.engines.gpu.triton.matvec.plan import MATVEC
from layoutbridge.engines.gpu.triton.products import Kernel, in_place
from layoutbridge.engines.gpu.triton.short_k.plan import SHORT_K
from layoutbridge.engines.gpu.triton.split.plan import SPLIT
from layoutbridge.engines.gpu.triton.tiled.plan import TILED
from layoutbridge.engines.gpu.triton.tiny_batch.plan import TINY_BATCH
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.modes import Contraction, Groups, Term
from layoutbridge.planning.product import A, B
from layoutbridge.planning.routes import Route

# The registry of product kernels. The tests check the values of each that stands here.
KERNELS = [DIRECT, MATVEC, TILED, TINY_BATCH, SHORT_K, SPLIT]
_REUSE = 128


def _route(kernel: Kernel, device: CudaDevice) -> Route:
    return Route(
        f"the {kernel.name} kernel", lambda builder, work: kernel.add(builder, work, device)
    )


def kernel_routes(builder: PlanBuilder, work: Contraction, device: CudaDevice) -> Iterator[Route]:
    for kernel in KERNELS:
        if kernel.precision in (None, builder.settings.precision):
            yield _route(kernel, device)
    if builder.settings.copy:
        yield from _packing_routes(builder, work)


def _packing_routes(builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
    """An operand that is read many times may be worth laying out as the kernels like it."""
    groups = work.groups
    # Each element of one operand is used once for every line of the other.
    a, b = (
        builder.volume(lines) >= _REUSE and not _is_tidy(builder, work, groups, i)
        for i, lines in enumerate((groups.n, groups.m))
    )
    for positions in [(A,)] * a + [(B,)] * b + [(A, B)] * (a and b):
        yield Route("a kernel after repacking", partial(after_packing, positions=positions))


def _is_tidy(builder: PlanBuilder, contraction: Contraction, groups: Groups, position: int) -> bool:
    """Whether an operand lies in whole vectors along the axis that a copy of it would."""
    term, other = contraction.factors[position], contraction.factors[1 - position]
    free = contraction.out.ordered(groups.free(position))
    k = [other.fastest] if other.fastest in groups.k else groups.k
    if term.fastest is None or term.fastest not in (*free[-1:], *k):
        return False
    steps = {**term.strides, term.fastest: builder.extents[term.fastest]}.values()
    alignment = alignment_of(term.buffer.alignment, *(x * term.buffer.unit for x in steps))
    return term.strides[term.fastest] == 1 and alignment == PLAN_ALIGNMENT


def tidy_copy(
    builder: PlanBuilder, term: Term, batch: Sequence[int], free: Sequence[int], k: Sequence[int]
) -> Term:
    # Lines can be padded to whole vectors, but the spare terms of a sum would count.
    width = PLAN_ALIGNMENT // term.buffer.dtype.itemsize
    order = (k, free) if builder.volume(k) % width else (free, k)
    reason = "the kernel reads it faster aligned and in the result's order"
    return builder.pack(term, term.buffer.dtype, reason, batch, *order, padded=[width])


def after_packing(
    builder: PlanBuilder, contraction: Contraction, positions: tuple[int, ...]
) -> None:
    terms, out, groups = [*contraction.factors], contraction.out, contraction.groups
    k = terms[1 - positions[0]].ordered(groups.k)
    for i in positions:
        batch = out.ordered(mode for mode in groups.batch if terms[i].strides.get(mode))
        terms[i] = tidy_copy(builder, terms[i], batch, out.ordered(groups.free(i)), k)
    builder.choose_engine(_tidy_routes, contraction._replace(a=terms[A], b=terms[B]))


def _tidy_routes(builder: PlanBuilder, work: Contraction) -> list[Route]:
    return [_route(x, builder.model.device) for x in KERNELS if x.likes_tidy]  # type: ignore[attr-defined]


def sum_route(device: CudaDevice) -> Route:
    def add(builder: PlanBuilder, work: Contraction) -> None:
        unread = work.a._replace(strides={}, negated=False)
        in_place(partial(add_direct, summing=True))(builder, work._replace(b=unread), device)

    return Route("the direct kernel", add)
