"""Share a long sum among workers, each of which writes a partial sum of its own."""

from __future__ import annotations

from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE, Axis, fold, ordered_for, volume
from layoutbridge.planning.product import OUT, Product
from layoutbridge.problem.epilogue import NO_EPILOGUE

_PARTIALS_BYTES = 16 << 20


class Shares(NamedTuple):
    """k is cut into ``number`` runs of ``length``, whose sums land ``stride`` elements apart."""

    number: int
    length: int
    stride: int = 0


def share_out(product: Product, wanted: int, shortest: int, multiple: int) -> Shares:
    """Cut k into at most ``wanted`` runs, as the room for their partial sums allows."""
    k, results = volume(product.k), product.elements(OUT)
    room = _PARTIALS_BYTES // (results * product.work.accumulator.itemsize)
    length = round_up(ceil_div(k, max(min(wanted, room, k // shortest), 1)), multiple)
    return Shares(ceil_div(k, length), length, results) if length < k else Shares(1, length)


def into_partials(
    builder: PlanBuilder, product: Product, shares: Shares
) -> tuple[Product, Product | None]:
    """A product that writes one compact partial sum for each share, and their summation.

    The summation reads only its ``a``, and applies alpha, ``c`` and the epilogue. With one share
    there is none.
    """
    if shares.number == 1:
        return product, None
    wide = product.work.accumulator
    partials = builder.reserve("partial sums", wide, shares.number * shares.stride)
    compact, stride = {}, 1
    for axis in reversed(ordered_for(product.kept, OUT)):
        compact[axis] = stride
        stride *= axis.extent
    batch, m, n, k = (
        tuple(Axis(axis.extent, (*axis.strides[:OUT], compact.get(axis, 0))) for axis in axes)
        for axes in (product.batch, product.m, product.n, product.k)
    )
    first = product._replace(out=partials, c=None, batch=batch, m=m, n=n, k=k)
    first = first._replace(alpha=ONE, beta=ONE, epilogue=NO_EPILOGUE)
    kept = fold((Axis(x.extent, (compact[x], 0, *x.strides[OUT:])) for x in compact), OUT)
    summed = Axis(shares.number, (shares.stride,) + (0,) * (len(product.strided) - 1))
    return first, product._replace(a=partials, b=partials, batch=(), m=kept, n=(), k=(summed,))
