"""Routes through our own GPU kernels, which read operands in place whatever their layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from layoutbridge import dtypes
from layoutbridge.dtypes import FLOAT32
from layoutbridge.errors import BackendError
from layoutbridge.planning.cuda_device import CudaDevice
from layoutbridge.planning.direct import add_direct, kernel_type
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.held import DEPTHS, add_held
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
        yield partial(_held_after_packing, job=job, device=device)
    if draft.settings.precision == "split" and job.work.component == FLOAT32:
        yield partial(add_split, job=job, device=device)


def _held_after_packing(
    draft: Draft, job: Job, device: CudaDevice, kernel: Kernel = add_held
) -> None:
    """Where the result dwarfs both operands, it pays to lay them out for the kernel."""
    groups, out, work = group(job.a, job.b, job.out.strides), job.out, kernel_type(job.work)
    if groups.batch or draft.volume(groups.k) > DEPTHS[-1]:
        raise BackendError("k is too long to be held in registers.")
    if out.fastest in groups.n:
        job, groups = job._replace(a=job.b, b=job.a), groups._replace(m=groups.n, n=groups.m)
    reason, vector = "the kernel for a short k reads it faster so", 16 // work.itemsize
    a = draft.pack(job.a, work, reason, groups.k, out.ordered(groups.m))
    b = draft.pack(job.b, work, reason, out.ordered(groups.n), groups.k, padded=[vector])
    through_kernel(draft, job._replace(a=a, b=b), device, kernel)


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
