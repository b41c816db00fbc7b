"""What the plans of the product kernels share: their route, and their leading arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from layoutbridge.core.dtypes import INT32, DType
from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton.call import (
    Indexing,
    Integer,
    formulas,
    kind_of,
    scale_arguments,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, volume
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import EPILOGUE, OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.split_k import Shares, share_out
from layoutbridge.planning.staging import rounding_obstacle, staged_out

_BAND = 8
AddProduct = Callable[[PlanBuilder, Product, CudaDevice], None]


class Kernel(NamedTuple):
    """``add`` appends the steps of a contraction, or raises ``NotApplicable``.

    With ``likes_tidy``, an operand that it reads many times may be worth repacking for it.
    ``precision`` is the one value of that option under which it is offered, if not all.
    """

    name: str
    add: Callable[[PlanBuilder, Contraction, CudaDevice], None]
    likes_tidy: bool = False
    precision: str | None = None


def kernel_type(work: DType) -> DType:
    """Narrow integers wrap alike whether they are summed in 32 bits or in their own."""
    return INT32 if work.is_exact and work.itemsize < 4 else work.accumulator


def in_place(add: AddProduct) -> Callable[[PlanBuilder, Contraction, CudaDevice], None]:
    """The route of a kernel that reads and writes any strides, and applies any epilogue."""

    def route(builder: PlanBuilder, work: Contraction, device: CudaDevice) -> None:
        exact, wide = work.out.buffer.dtype.is_exact, kernel_type(work.work)
        if exact and work.epilogue.activation:
            raise NotApplicable("integers must wrap round before their activation")
        with staged_out(builder, work, None if exact else rounding_obstacle(work), wide) as staged:
            add(builder, builder.product(staged._replace(work=wide)), device)

    return route


def require_plain(terms: Iterable[Term], work: DType) -> None:
    if work.is_exact or any(term.buffer.irregularity for term in terms):
        raise NotApplicable("it takes only aligned tensors, and sums in floating point")


def phased(p: Product) -> tuple[bool, ...]:
    """Whether a, b and the sum have imaginary parts."""
    return tuple(dtype.kind == "c" for dtype in (p.a.dtype, p.b.dtype, p.work))


def real_products(p: Product) -> int:
    """How many real multiplications one term takes."""
    return 2 ** sum(phased(p)[:OUT])


def share_for(product: Product, wanted: int, depth: int) -> Shares:
    """Cut k for a kernel that takes ``depth`` terms at a time."""
    return share_out(product, wanted, 4 * depth, max(depth, 16))


def banded(down: int, across: int) -> tuple[int, int, int]:
    """Visit tiles in bands of rows, which keep both operands in the cache.

    Gives a band's height, its width and the number of bands. The last may pass the edge.
    """
    bands = ceil_div(down, _BAND)
    return ceil_div(down, bands), across, bands


def indexing_of(p: Product, shares: Shares) -> Indexing:
    counts = p.elements(OUT) * shares.number * 2, volume(p.k) + shares.length
    return Indexing(p.strided, p.axes, counts)


def result_arguments(p: Product, down: Axes, across: Axes) -> tuple[Any, ...]:
    """What ``finish`` takes first. A tile's rows run along ``down``, and its columns ``across``."""
    scales, bias, activation = p.epilogue
    tensors = (*p.matrices, p.c, *p.epilogue.tensors)
    moves = tuple(
        tuple(any(axis.strides[i] for axis in side) for side in (down, across))
        for i in range(EPILOGUE, len(p.strided))
    )
    return (
        tensors,
        (scale_arguments(p.alpha, p.work), scale_arguments(p.beta, p.work)),
        tuple(None if x is None else kind_of(x) for x in tensors),
        (p.c is not None, len(scales), bias is not None, formulas(activation), moves),
    )


def share_arguments(p: Product, shares: Shares, indexing: Indexing) -> tuple[Any, ...]:
    """The length of a share of k, and the distance between partial sums."""
    parts = 2 if p.out.dtype.kind == "c" else 1
    return Integer(shares.length, indexing.wide), indexing.integer(shares.stride * parts)


def ways_of(
    p: Product, indexing: Indexing, m: Axes, run: Axes, sides: tuple[int, int, int, int]
) -> tuple[tuple[bool, int], ...]:
    """How tiles of a, b and out lie. ``sides`` are a tile's along m, ``run``, n and k."""
    rows, side, columns, depth = sides
    a_by_k, b_by_k, out_by_m = p.along_k(A), p.along_k(B), p.out_along_m
    out_rows = (run, side) if run else (m, rows)
    return (
        (a_by_k, indexing.vector(A, *((p.k, depth) if a_by_k else (m, rows, True)))),
        (not b_by_k, indexing.vector(B, *((p.k, depth) if b_by_k else (p.n, columns, True)))),
        (not out_by_m, indexing.result_vector(p, *(out_rows if out_by_m else (p.n, columns)))),
    )
