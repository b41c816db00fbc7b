"""Routes through our own GPU kernels, which read operands in place whatever their layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from layoutbridge import dtypes
from layoutbridge.dtypes import FLOAT32
from layoutbridge.layout import PLAN_ALIGNMENT, alignment_of
from layoutbridge.planning.cuda_device import CudaDevice
from layoutbridge.planning.direct import add_direct, kernel_type
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.held import add_held
from layoutbridge.planning.modes import Groups, group
from layoutbridge.planning.split import add_split
from layoutbridge.planning.steps import Product
from layoutbridge.planning.swept import add_swept
from layoutbridge.planning.tiled import add_tiled

Kernel = Callable[[Draft, Product, CudaDevice], None]
_REUSE = 128


def kernel_routes(draft: Draft, job: Job, device: CudaDevice) -> Iterator[Route]:
    yield partial(through_kernel, job=job, device=device, kernel=add_direct)
    if job.work.kind != "c":
        for kernel in (add_tiled, add_held, add_swept):
            yield partial(through_kernel, job=job, device=device, kernel=kernel)
        if draft.settings.copy:
            yield from _packing_routes(draft, job, device)
    if draft.settings.precision == "split" and job.work.component == FLOAT32:
        yield partial(add_split, job=job, device=device)


def _packing_routes(draft: Draft, job: Job, device: CudaDevice) -> Iterator[Route]:
    """An operand that is read many times may be worth laying out as the kernels like it."""
    groups = group(job.a, job.b, job.out.strides)
    # Each element of one operand is used once for every line of the other.
    a, b = (
        draft.volume(lines) >= _REUSE and not _is_tidy(draft, job, groups, i)
        for i, lines in enumerate((groups.n, groups.m))
    )
    for positions in [(0,)] * a + [(1,)] * b + [(0, 1)] * (a and b):
        yield partial(after_packing, job=job, groups=groups, device=device, positions=positions)


def _is_tidy(draft: Draft, job: Job, groups: Groups, position: int) -> bool:
    """Whether an operand lies in whole vectors along the axis that a copy of it would."""
    term, other = job[:2][position], job[:2][1 - position]
    free = job.out.ordered(groups.n if position else groups.m)
    k = [other.fastest] if other.fastest in groups.k else groups.k
    if term.fastest is None or term.fastest not in (*free[-1:], *k):
        return False
    steps = {**term.strides, term.fastest: draft.extents[term.fastest]}.values()
    alignment = alignment_of(term.buffer.alignment, *(x * term.buffer.unit for x in steps))
    return term.strides[term.fastest] == 1 and alignment == PLAN_ALIGNMENT


def after_packing(
    draft: Draft, job: Job, groups: Groups, device: CudaDevice, positions: tuple[int, ...]
) -> None:
    terms, out = [job.a, job.b], job.out
    k = terms[1 - positions[0]].ordered(groups.k)
    for i in positions:
        dtype, free = terms[i].buffer.dtype, out.ordered(groups.n if i else groups.m)
        batch = out.ordered(mode for mode in groups.batch if terms[i].strides.get(mode))
        # Lines can be padded to whole vectors, but the spare terms of a sum would count.
        width = PLAN_ALIGNMENT // dtype.itemsize
        order = (k, free) if draft.volume(k) % width else (free, k)
        reason = "the kernel reads it faster aligned and in the result's order"
        terms[i] = draft.pack(terms[i], dtype, reason, batch, *order, padded=[width])
    packed = job._replace(a=terms[0], b=terms[1])
    draft.choose_engine(
        partial(through_kernel, job=packed, device=device, kernel=kernel)
        for kernel in (add_tiled, add_swept)
    )


def sum_route(job: Job, device: CudaDevice) -> Route:
    unread = job.a._replace(strides={}, negated=False)
    kernel = partial(add_direct, summing=True)
    return partial(through_kernel, job=job._replace(b=unread), device=device, kernel=kernel)


def through_kernel(draft: Draft, job: Job, device: CudaDevice, kernel: Kernel) -> None:
    out, dtype, work = job.out, job.out.buffer.dtype, kernel_type(job.work)
    if (
        job.c is not None
        and dtypes.promote(job.c.buffer.dtype, dtype) != dtype
        and not dtype.is_exact
    ):
        out = draft.temporary("out'", work, out.ordered(out.strides))
    groups = group(job.a, job.b, out.strides)
    kernel(draft, draft.product(job._replace(out=out, work=work), groups), device)
    if out is not job.out:
        draft.unstage(out, job.out, f"c is wider than {dtype}, and the sum is rounded only once")
