"""``precision="split"``: float32 products on tensor cores, from pairs of float16 pieces."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from layoutbridge.core.dtypes import FLOAT16, FLOAT32, INT32
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.call import Indexing, Integer, KernelCall, kind_of
from layoutbridge.engines.gpu.triton.products import Kernel, banded, result_arguments, ways_of
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, Axis, Buffer, fastest_stride, ordered_for, volume
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.step import Fill, ProductStep, Step

# In shorter sums the pieces' own rounding would exceed that of plain float32 arithmetic.
LEAST_K = 256
K_MULTIPLE = 64
# The depth of the plain float32 loop that serves lines which the pieces cannot represent.
PLAIN_DEPTH = 16
_LINES = 64
_REASON = "precision='split' multiplies float16 pieces"


@dataclass(frozen=True, slots=True)
class Split(Step):
    """One of two passes over an operand, whose ``lines`` are its rows or columns.

    Without ``pieces``, it finds each line's largest magnitude. With them, it writes the scaled
    leading and trailing pieces, and marks each line that they cannot represent.
    ``survey`` holds a magnitude and then a mark for each line.
    """

    source: Buffer
    survey: Buffer
    pieces: Buffer | None
    lines: Axes
    k: Axes

    def call(self) -> KernelCall:
        lines, depth = volume(self.lines), ceil_div(volume(self.k), K_MULTIPLE)
        indexing = Indexing([self.source], (*self.lines, *self.k), [2 * lines * depth * K_MULTIPLE])
        by_k = runs_along_k(self)
        arguments = (
            (self.source, self.survey, self.pieces),
            self.pieces is None,
            indexing.group(self.lines),
            indexing.group(self.k),
            kind_of(self.source),
            (by_k, indexing.vector(0, self.k if by_k else self.lines, _LINES)),
            _LINES,
            K_MULTIPLE,
            indexing.wide,
        )
        return KernelCall("split.pieces:split", arguments, ceil_div(lines, _LINES) * depth)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.source, self.survey) + (() if self.pieces is None else (self.pieces,))

    def __str__(self) -> str:
        if self.pieces is None:
            return f"find the scale of each of {volume(self.lines)} lines of {self.source.name}"
        return (
            f"copy {self.source.name} to {self.pieces.name}, {self.copied_bytes:,} bytes: {_REASON}"
        )


@dataclass(frozen=True, slots=True)
class SplitProduct(ProductStep):
    """``prepared`` holds the survey and the pieces of ``a``, then those of ``b``."""

    prepared: tuple[Buffer, ...]
    tile: Tile

    def call(self) -> KernelCall:
        p, tile = self.product, self.tile
        count, m, n, k = p.sizes
        depth = round_up(k, K_MULTIPLE)
        indexing = Indexing(p.strided, p.axes, [2 * count * max(m, n) * depth])
        tensors, *result = result_arguments(p, p.m, p.n)
        grid = banded(ceil_div(m, tile.rows), ceil_div(n, tile.columns))
        arguments = (
            tensors,
            self.prepared,
            *result,
            Integer(depth, indexing.wide, K_MULTIPLE),
            *map(indexing.group, (p.batch, p.m, p.n, p.k)),
            tuple(map(indexing.divisor, grid)),
            ways_of(p, indexing, p.m, (), (tile.rows, 1, tile.columns, PLAIN_DEPTH)),
            tile.rows,
            tile.columns,
            tile.depth,
            indexing.wide,
        )
        programs = count * prod(grid)
        return KernelCall(
            "split.kernel:split_product", arguments, programs, tile.warps, tile.stages, aligned=1
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return *self.product.buffers, *self.prepared

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, from float16 pieces"


def add_split(builder: PlanBuilder, contraction: Contraction, device: CudaDevice) -> None:
    groups = contraction.groups
    if contraction.work != FLOAT32 or builder.volume(groups.k) < LEAST_K:
        raise NotApplicable(f"it applies to real float32 products, from k = {LEAST_K}")
    if contraction.c is not None and contraction.c.buffer.dtype != contraction.out.buffer.dtype:
        raise NotApplicable("it needs c and out of one type")
    # The result decides the order of m and n. An operand that runs against it is turned first.
    k = (contraction.a if contraction.a.fastest in groups.k else contraction.b).ordered(groups.k)
    terms = []
    for term, free in ((contraction.a, groups.m), (contraction.b, groups.n)):
        lines = contraction.out.ordered(groups.batch), contraction.out.ordered(free)
        if term.fastest not in (*k[-1:], *lines[1][-1:]):
            term = builder.pack(term, FLOAT32, "it runs along neither side of a tile", *lines, k)
        terms.append(term)
    p = builder.product(contraction._replace(a=terms[0], b=terms[1], work=FLOAT32), groups)
    p = p._replace(k=ordered_for(p.k, int(contraction.a.fastest not in groups.k)))
    count, m, n, depth = p.sizes
    depth = round_up(depth, K_MULTIPLE)
    prepared = [
        buffer
        for i, free in enumerate((p.m, p.n))
        for buffer in _prepare(
            builder, p.factors[i], _of((*p.batch, *free), i), _of(p.k, i), depth, device
        )
    ]
    # Only Hopper has the shared memory for the deeper tile: later cards keep more of it there.
    tile = Tile(128, 128, 64 if device.capability == (9, 0) else 32, FLOAT16, warps=8)
    tiles = count * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    tiles = round_up(tiles, device.multiprocessors)
    flops = 3 * 2 * tiles * tile.rows * tile.columns * depth
    seconds = costs.LAUNCH_SECONDS + flops / (costs.SPLIT_EFFICIENCY * device.flop_rate(FLOAT16))
    builder.steps.append(SplitProduct(p, tuple(prepared), tile, engine=TRITON, seconds=seconds))


def _of(axes: Axes, position: int) -> Axes:
    return tuple(Axis(extent, (strides[position],)) for extent, strides in axes)


def runs_along_k(step: Split) -> bool:
    return fastest_stride(step.k, 0) <= fastest_stride(step.lines, 0)


def _prepare(
    builder: PlanBuilder, source: Buffer, lines: Axes, k: Axes, depth: int, device: CudaDevice
) -> tuple[Buffer, Buffer]:
    count = volume(lines)
    survey = builder.reserve(f"scales of {source.name}", INT32, 2 * count)
    pieces = builder.reserve(f"pieces of {source.name}", FLOAT16, 2 * count * depth)
    builder.model.add_fill(builder, Fill(survey, (Axis(2 * count, (1,)),), 0))
    nbytes = 4 * count * depth
    reading = nbytes / device.bandwidth
    builder.steps += [
        Split(
            source, survey, None, lines, k, engine=TRITON, seconds=costs.LAUNCH_SECONDS + reading
        ),
        Split(
            *(source, survey, pieces, lines, k),
            engine=TRITON,
            seconds=costs.LAUNCH_SECONDS + 2 * reading,
            copied_bytes=nbytes,
            reason=_REASON,
        ),
    ]
    return survey, pieces


SPLIT = Kernel("split", add_split, precision="split")
