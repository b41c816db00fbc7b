"""Routes through our own GPU kernels, which read operands in place whatever their layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT32
from layoutbridge.core.layout import PLAN_ALIGNMENT, alignment_of
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton.direct.plan import add_direct, kernel_type
from layoutbridge.engines.gpu.triton.short_k.plan import add_short_k
from layoutbridge.engines.gpu.triton.split.plan import add_split
from layoutbridge.engines.gpu.triton.tiled.plan import add_tiled
from layoutbridge.engines.gpu.triton.tiny_batch.plan import add_tiny_batch
from layoutbridge.planning.builder import Contraction, PlanBuilder, Route
from layoutbridge.planning.modes import Groups, group
from layoutbridge.planning.step import Product

Kernel = Callable[[PlanBuilder, Product, CudaDevice], None]
_REUSE = 128


def kernel_routes(
    builder: PlanBuilder, contraction: Contraction, device: CudaDevice
) -> Iterator[Route]:
    yield partial(through_kernel, contraction=contraction, device=device, kernel=add_direct)
    if contraction.work.kind != "c":
        for kernel in (add_tiled, add_tiny_batch, add_short_k):
            yield partial(through_kernel, contraction=contraction, device=device, kernel=kernel)
        if builder.settings.copy:
            yield from _packing_routes(builder, contraction, device)
    if builder.settings.precision == "split" and contraction.work.component == FLOAT32:
        yield partial(add_split, contraction=contraction, device=device)


def _packing_routes(
    builder: PlanBuilder, contraction: Contraction, device: CudaDevice
) -> Iterator[Route]:
    """An operand that is read many times may be worth laying out as the kernels like it."""
    groups = group(contraction.a, contraction.b, contraction.out.strides)
    # Each element of one operand is used once for every line of the other.
    a, b = (
        builder.volume(lines) >= _REUSE and not _is_tidy(builder, contraction, groups, i)
        for i, lines in enumerate((groups.n, groups.m))
    )
    for positions in [(0,)] * a + [(1,)] * b + [(0, 1)] * (a and b):
        yield partial(
            after_packing,
            contraction=contraction,
            groups=groups,
            device=device,
            positions=positions,
        )


def _is_tidy(builder: PlanBuilder, contraction: Contraction, groups: Groups, position: int) -> bool:
    """Whether an operand lies in whole vectors along the axis that a copy of it would."""
    term, other = contraction[:2][position], contraction[:2][1 - position]
    free = contraction.out.ordered(groups.n if position else groups.m)
    k = [other.fastest] if other.fastest in groups.k else groups.k
    if term.fastest is None or term.fastest not in (*free[-1:], *k):
        return False
    steps = {**term.strides, term.fastest: builder.extents[term.fastest]}.values()
    alignment = alignment_of(term.buffer.alignment, *(x * term.buffer.unit for x in steps))
    return term.strides[term.fastest] == 1 and alignment == PLAN_ALIGNMENT


def after_packing(
    builder: PlanBuilder,
    contraction: Contraction,
    groups: Groups,
    device: CudaDevice,
    positions: tuple[int, ...],
) -> None:
    terms, out = [contraction.a, contraction.b], contraction.out
    k = terms[1 - positions[0]].ordered(groups.k)
    for i in positions:
        dtype, free = terms[i].buffer.dtype, out.ordered(groups.n if i else groups.m)
        batch = out.ordered(mode for mode in groups.batch if terms[i].strides.get(mode))
        # Lines can be padded to whole vectors, but the spare terms of a sum would count.
        width = PLAN_ALIGNMENT // dtype.itemsize
        order = (k, free) if builder.volume(k) % width else (free, k)
        reason = "the kernel reads it faster aligned and in the result's order"
        terms[i] = builder.pack(terms[i], dtype, reason, batch, *order, padded=[width])
    packed = contraction._replace(a=terms[0], b=terms[1])
    builder.choose_engine(
        partial(through_kernel, contraction=packed, device=device, kernel=kernel)
        for kernel in (add_tiled, add_short_k)
    )


def sum_route(contraction: Contraction, device: CudaDevice) -> Route:
    unread = contraction.a._replace(strides={}, negated=False)
    kernel = partial(add_direct, summing=True)
    return partial(
        through_kernel, contraction=contraction._replace(b=unread), device=device, kernel=kernel
    )


def through_kernel(
    builder: PlanBuilder, contraction: Contraction, device: CudaDevice, kernel: Kernel
) -> None:
    out, dtype, work = contraction.out, contraction.out.buffer.dtype, kernel_type(contraction.work)
    if (
        contraction.c is not None
        and dtypes.promote(contraction.c.buffer.dtype, dtype) != dtype
        and not dtype.is_exact
    ):
        out = builder.temporary("out'", work, out.ordered(out.strides))
    groups = group(contraction.a, contraction.b, out.strides)
    kernel(builder, builder.product(contraction._replace(out=out, work=work), groups), device)
    if out is not contraction.out:
        builder.unstage(
            out, contraction.out, f"c is wider than {dtype}, and the sum is rounded only once"
        )
