"""Routes through our own GPU kernels, which read operands in place whatever their layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from layoutbridge import dtypes
from layoutbridge.dtypes import FLOAT32
from layoutbridge.errors import BackendError
from layoutbridge.layout import PLAN_ALIGNMENT
from layoutbridge.planning.cuda_device import CudaDevice
from layoutbridge.planning.direct import add_direct, kernel_type
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.held import add_held
from layoutbridge.planning.modes import group
from layoutbridge.planning.split import add_split
from layoutbridge.planning.steps import Product
from layoutbridge.planning.tiled import add_tiled

Kernel = Callable[[Draft, Product, CudaDevice], None]


def kernel_routes(draft: Draft, job: Job, device: CudaDevice) -> Iterator[Route]:
    yield partial(through_kernel, job=job, device=device, kernel=add_direct)
    if job.work.kind != "c":
        yield partial(through_kernel, job=job, device=device, kernel=add_tiled)
        yield partial(through_kernel, job=job, device=device, kernel=add_held)
        yield partial(_tiled_after_packing, job=job, device=device)
    if draft.settings.precision == "split" and job.work.component == FLOAT32:
        yield partial(add_split, job=job, device=device)


def _tiled_after_packing(draft: Draft, job: Job, device: CudaDevice) -> None:
    """Where the result dwarfs both operands, it pays to lay them out as the result runs."""
    groups, out = group(job.a, job.b, job.out.strides), job.out
    if 16 * max(draft.volume(term.strides) for term in job[:2]) > draft.volume(out.strides):
        raise BackendError("The operands are too large to be worth laying out afresh.")
    a, b = (
        draft.pack(
            term,
            term.buffer.dtype,
            "the kernel reads it faster in the result's order",
            *(out.ordered(mode for mode in groups.batch if term.strides.get(mode)), groups.k),
            out.ordered(free),
            padded=[PLAN_ALIGNMENT // term.buffer.dtype.itemsize],
        )
        for term, free in ((job.a, groups.m), (job.b, groups.n))
    )
    through_kernel(draft, job._replace(a=a, b=b), device, add_tiled)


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
