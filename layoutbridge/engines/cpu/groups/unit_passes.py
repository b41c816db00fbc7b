"""Native passes over the bfloat16 matrices of a table, before and after the matrix units' work.

Each task takes its share of every pair's lines.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from layoutbridge.engines.cpu.groups.driver import Column, numbered, pointer
from layoutbridge.engines.cpu.groups.records import UNIT_LANES, Listing
from layoutbridge.engines.cpu.machine import LEAST_EXPONENT
from layoutbridge.engines.cpu.simd.kernels.words import Function, Word
from layoutbridge.engines.cpu.simd.records import Job
from layoutbridge.planning.groups import Pair

_HALF, _SIZE = ir.IntType(16), 2
_VECTOR = ir.VectorType(_HALF, UNIT_LANES)
# Doubling the bits of a number drops its sign, and taking two from those makes zero the largest.
_LEAST_KEY = ((127 + LEAST_EXPONENT) << 8) - 2


def emit(module: Any) -> None:
    for function in (_search, _mirror):
        function(module)


@contextmanager
def _each_pair(f: Function) -> Iterator[Column]:
    listing = f.arguments[0][Job.GRID]
    with f.range(0, listing[Listing.PAIRS]) as number:
        yield Column(listing, number)


def _share(f: Function, count: Word) -> tuple[Word, Word]:
    job, _, first, end, _ = f.arguments
    tasks = job[Job.GRID][Listing.TASKS]
    return count * first // tasks, count * end // tasks


def _search(module: Any) -> None:
    """Set the listing's ``FOUND`` if an a or a b has a tiny number. Their lines fill a vector."""
    f = Function(module, "search", 5)
    b, least = f.builder, f.room(_VECTOR)
    b.store(_VECTOR(-1), least)
    with _each_pair(f) as pair:
        m, n, k = pair[Pair.M], pair[Pair.N], pair[Pair.K]
        for start, rows, columns, down, across, numbers in (
            (pair[Pair.A], m, k, pair[Pair.A_M], pair[Pair.A_K], pair[Pair.NUMBERS]),
            (pair[Pair.B], k, n, pair[Pair.B_K], pair[Pair.B_N], m * 0),
        ):
            by_rows = across.equals(_SIZE)
            length, step = by_rows.choose(columns, rows), by_rows.choose(down, across)
            with f.range(*_share(f, by_rows.choose(rows, columns))) as i:
                line = start + numbered(f, numbers, i) * step
                with f.range(0, length, UNIT_LANES) as j:
                    at = line + j.at_most(length - UNIT_LANES) * _SIZE
                    bits = b.load(pointer(at, _VECTOR), align=_SIZE)
                    key, before = b.sub(b.add(bits, bits), _VECTOR(2)), b.load(least)
                    b.store(b.select(b.icmp_unsigned("<", key, before), key, before), least)
    tiny, flags = b.icmp_unsigned("<", b.load(least), _VECTOR(_LEAST_KEY)), ir.IntType(UNIT_LANES)
    with b.if_then(b.icmp_unsigned("!=", b.bitcast(tiny, flags), flags(0))):
        f.arguments[0][Job.GRID].swap(Listing.FOUND, 1)
    f.give()


def _mirror(module: Any) -> None:
    """Write each result's mirror image. On the diagonal, that of its lower triangle."""
    f = Function(module, "mirror", 5)
    with _each_pair(f) as pair:
        out, image, step = pair[Pair.OUT], pair[Pair.MIRROR], pair[Pair.OUT_M]
        m, diagonal = pair[Pair.M], out.equals(image)
        left, right = _share(f, pair[Pair.N])
        # Strips of rows stay in the cache, and each of their columns fills a line of the image.
        with f.range(0, m, UNIT_LANES) as top, f.range(left, right) as j:
            first = (diagonal & (j >= top)).choose(j + 1, top)
            with f.range(first, (top + UNIT_LANES).at_most(m)) as i:
                value = f.builder.load(pointer(out + i * step + j * _SIZE, _HALF))
                f.builder.store(value, pointer(image + j * step + i * _SIZE, _HALF))
    f.give()
