"""The route through our fused kernel, whose intermediates never leave the registers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from layoutbridge.core.dtypes import FLOAT64
from layoutbridge.core.integers import ceil_div, power_of_two, round_up
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import vector_width
from layoutbridge.engines.gpu.triton.call import Indexing, KernelCall, kind_of, scale_arguments
from layoutbridge.engines.gpu.triton.products import require_plain, share_arguments
from layoutbridge.engines.gpu.triton.tiled.step import Tiled, tiled_seconds
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile, choose_tile, pieces_for, tile_shares
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import add_sum
from layoutbridge.planning.loops import Axes, fastest_stride, ordered_for, spelled, volume
from layoutbridge.planning.modes import Contraction, Groups, Term, axes_of
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.split_k import Shares
from layoutbridge.planning.step import ProductStep
from layoutbridge.problem.epilogue import Epilogue

# Each of a program's totals adds so many columns one after another at most.
_MOST_SUMMED = 4096
_OUTER_ROWS = 64
_UNFETCHED = 3


class Joined(NamedTuple):
    """``whole.out`` is the sum over ``summed`` of ``weights * (a @ b)``.

    Each of a and b is the elementwise product of its ``sides``. ``groups`` are those of ``a @ b``.
    """

    sides: tuple[tuple[Term, ...], ...]
    weights: tuple[Term, ...]
    groups: Groups
    summed: list[int]
    whole: Contraction


@dataclass(frozen=True, slots=True)
class Fused(ProductStep):
    """The product's scales are all further tensors. ``roles`` has the positions of those that make
    up a, of those that make up b, and of the weights. Its n leaves out the ``summed`` axes.

    With a ``run`` above 1, a is an outer product: each of its tensors varies along the last axis
    of m or along the others, and a tile takes so many indices of the last.
    """

    roles: tuple[tuple[int, ...], ...]
    summed: Axes
    tile: Tile
    shares: Shares
    run: int = 1

    @property
    def side(self) -> int:
        """How many of a tile's columns are summed into one."""
        return min(power_of_two(volume(self.summed)), self.tile.columns)

    @property
    def grid(self) -> tuple[int, ...]:
        (count, _, n, _), tile = self.product.sizes, self.tile
        slow, fast = map(volume, self.rows)
        across, down = ceil_div(n, tile.columns // self.side), ceil_div(slow, tile.rows // self.run)
        return across, ceil_div(fast, self.run), down, count

    @property
    def rows(self) -> tuple[Axes, Axes]:
        m = self.product.m
        return (m[:-1], m[-1:]) if self.run > 1 else (m, ())

    def call(self) -> KernelCall:
        p, tile, columns = self.product, self.tile, self.tile.columns // self.side
        counts = (2 * volume(x) + self.shares.length for x in (p.k, self.summed))
        most = p.elements(OUT) * self.shares.number * 2
        indexing = Indexing(p.strided, (*p.axes, *self.summed), (most, *counts))
        # A tile's side: all its axes, those that neighbouring lanes step along, and their run.
        (slow, fast), rows = self.rows, tile.rows // self.run
        m, n, k = (
            (p.m, fast or slow, self.run if fast else rows),
            (p.n, p.n, columns),
            (p.k, p.k, tile.depth),
        )
        of_fast = tuple(i for i in self.roles[A] if fast and fast[0].strides[i])
        of_slow = tuple(i for i in self.roles[A] if i not in of_fast)
        both = ((*p.n, *self.summed), self.summed, self.side) if self.summed else n

        def uses(positions: tuple[int, ...], *sides: tuple[Axes, Axes, int]) -> tuple[Any, ...]:
            found = []
            for i in positions:
                # The mask of an operand's first tensor, and of out, must cover both sides.
                leads = i <= OUT or i in (*of_slow[:1], *of_fast[:1])
                moves = [leads or any(x.strides[i] for x in axes) for axes, *_ in sides]
                down, across = (fastest_stride(fast, i) for _, fast, _ in sides)
                way = across <= down, indexing.vector(i, *sides[across <= down][1:])
                found.append((i, kind_of(p.strided[i]), tuple(moves), way))
            return tuple(found)

        kinds = [[p.strided[i].dtype for i in self.roles[side]] for side in (A, B)]
        arguments = (
            p.strided,
            scale_arguments(p.alpha, p.work),
            share_arguments(p, self.shares, indexing),
            *map(indexing.group, (p.batch, slow, fast, p.n, p.k, self.summed)),
            tuple(map(indexing.divisor, self.grid)),
            (
                uses(of_slow, (slow, slow, rows), k),
                uses(self.roles[B], k, both),
                uses((OUT,), m, n),
                uses(of_fast, m, k),
            ),
            uses(self.roles[OUT], m, both),
            *(tile.dtype, tile.sum_type(p), p.work),
            tuple(any(x.kind == "c" for x in types) for types in (*kinds, [p.work])),
            *(tile.precision(p), rows, self.run, columns, self.side, tile.depth, indexing.wide),
        )
        programs = self.shares.number * prod(self.grid)
        return KernelCall("fused.kernel:fused", arguments, programs, tile.warps, tile.stages)

    def __str__(self) -> str:
        p = self.product
        a, b, weights = ([p.strided[i].name for i in role] for role in self.roles)
        value = " @ ".join(f"({' * '.join(x)})" if x[1:] else x[0] for x in (a, b))
        value = " * ".join([*weights, f"({value})" if weights else value])
        value = f"sum({value}) over {spelled(self.summed)}" if self.summed else value
        sizes = ", ".join(f"{x}={spelled(getattr(p, x))}" for x in Groups._fields)
        tile = f"{self.tile.rows}x{self.tile.columns}"
        return f"fuse {p.out.name} = {value}: {sizes}, in tiles of {tile}"


def add_fused(builder: PlanBuilder, work: Joined) -> None:
    device: CudaDevice = builder.model.device  # type: ignore[attr-defined]
    whole, wide = work.whole, work.whole.work.accumulator
    terms = [term for side in work.sides for term in side]
    require_plain((*terms, *work.weights, whole.out), wide)
    if builder.volume(work.summed) > _MOST_SUMMED:
        raise NotApplicable("the second sum is too long")
    step = _step(builder, work := _oriented(builder, work), device)
    if step.shares.number == 1 and whole.c is None and not whole.epilogue:
        builder.steps.append(step)
        return
    share = builder.new_mode(step.shares.number)
    partials = builder.temporary("partial sums", wide, [share], whole.out.modes)
    first = partials._replace(strides={x: partials.strides[x] for x in whole.out.strides})
    bare = _step(builder, work._replace(whole=Contraction(first, first, first, wide)), device)
    builder.steps.append(replace(bare, shares=step.shares._replace(stride=partials.strides[share])))
    partials = partials if step.shares.number > 1 else first
    add_sum(builder, whole._replace(a=partials, b=partials))


def _oriented(builder: PlanBuilder, work: Joined) -> Joined:
    """The summed modes are columns. If there are none, the shorter side is."""
    batch, m, n, k = work.groups
    if not any({*work.summed} <= {*side} for side in (m, n)):
        raise NotApplicable("the second sum is not along the rows or the columns alone")
    if work.summed[0] in m if work.summed else builder.volume(m) < builder.volume(n):
        return work._replace(sides=work.sides[::-1], groups=Groups(batch, n, m, k))
    return work


def _run_for(p: Product, positions: tuple[int, ...]) -> int:
    """The run that wastes least of its tiles, if a is an outer product along m."""
    if len(p.m) < 2 or len(positions) < 2:
        return 1
    slow, fast = volume(p.m[:-1]), p.m[-1]
    kinds = {(any(x.strides[i] for x in p.m[:-1]), fast.strides[i] != 0) for i in positions}
    if kinds - {(False, False)} != {(True, False), (False, True)}:
        return 1
    return min(
        (8, 16, 4), key=lambda x: round_up(fast.extent, x) * round_up(slow, _OUTER_ROWS // x)
    )


def _fitted(tile: Tile, p: Product, outer: bool, multiplies: bool) -> Tile:
    """The tiled kernel's tile, with room in the registers for the further tensors."""
    k, rows, stages = volume(p.k), tile.rows, tile.stages
    if tile.dtype.itemsize <= 2:
        return tile._replace(rows=min(rows, 64), columns=min(tile.columns, 64), warps=4)
    if tile.pieces[0] or tile.depth == 1:
        return tile._replace(stages=1)
    if outer:
        tile = tile._replace(rows=_OUTER_ROWS, warps=max(tile.warps * _OUTER_ROWS // rows, 1))
    elif multiplies and (rows, tile.columns, tile.depth) == (128, 32, 16) and k > 128:
        # Each round then has more addresses to work out, so there are fewer rounds.
        return tile._replace(depth=32, stages=min(stages, 3))
    tile = tile._replace(stages=min(stages, 2) if k <= 32 else stages)
    in_vectors = vector_width(p.a, A, p.axes, p.k if p.along_k(A) else p.m) > 1
    if in_vectors or p.work.kind == "c" or (p.elements(A) < p.elements(B) and not outer):
        return tile
    # Each single element has an address of its own.
    if tile.columns <= 16:
        return tile._replace(depth=16) if k <= 32 else tile
    return tile._replace(stages=1) if k <= 32 else tile._replace(rows=max(tile.rows // 2, 32))


def _step(builder: PlanBuilder, work: Joined, device: CudaDevice) -> Fused:
    # Each operand is led by its largest tensor.
    (a, *left), (b, *right) = (
        sorted(side, key=lambda term: -builder.volume(term.strides)) for side in work.sides
    )
    whole, further = work.whole, (*left, *right, *work.weights)
    places = iter(range(OUT + 1, OUT + 1 + len(further)))
    roles = [tuple(next(places) for _ in terms) for terms in (left, right, work.weights)]
    terms, (batch, m, n, k) = (a, b, whole.out, *further), work.groups
    groups = batch, m, [mode for mode in n if mode not in work.summed], k, work.summed
    count, rows, columns, depth, summed = (axes_of(x, terms, builder.extents, OUT) for x in groups)
    p = Product(
        *(a.buffer, b.buffer, whole.out.buffer, None, count, rows, columns, ordered_for(depth, A)),
        whole.alpha.negated(sum(term.negated for term in terms) % 2 == 1),
        *(whole.beta, whole.work.accumulator, builder.settings.precision),
        Epilogue(tuple(term.buffer for term in further)),
    )
    core = p._replace(n=(*p.n, *(summed := ordered_for(summed, B))))
    # An operand is as wide as the widest of its tensors.
    wide_a, wide_b = (
        x.buffer._replace(dtype=p.work) if rest else x.buffer for x, rest in ((a, left), (b, right))
    )
    first, second = (pieces_for(*(x.buffer.dtype for x in side)) for side in work.sides)
    tile = choose_tile(core._replace(a=wide_a, b=wide_b), device, (first, second))
    if tile.dtype == FLOAT64 and min(x.dtype.itemsize for x in p.strided) < 4 < tile.depth:
        raise NotApplicable("Triton cannot feed float64 tensor cores from narrow types")
    run = _run_for(p, (A, *roles[A])) if tile.depth > 1 else 1
    tile = _fitted(tile, p, run > 1, bool(left or right))
    # Each stage of the pipeline holds a tile of every tensor of both operands.
    lines = zip((tile.rows, tile.columns), work.sides, strict=True)
    stage = tile.depth * sum(n * x.buffer.dtype.itemsize for n, side in lines for x in side)
    tile = tile._replace(stages=max(min(tile.stages, device.shared_bytes // stage), 1))
    step = Fused(p, ((A, *roles[A]), (B, *roles[B]), roles[OUT]), summed, tile, Shares(1, 1), run)
    programs = ceil_div(prod(step.grid) * tile.rows, _OUTER_ROWS if run > 1 else tile.rows)
    shares = tile_shares(p, tile, programs, device)
    nbytes = sum(builder.volume(x.strides) * x.buffer.dtype.itemsize for x in further)
    tiles = prod(step.grid[:-1]) * ceil_div(volume(summed), step.side)
    # Each further tensor that fills a side of the tile takes as long to fetch as the first.
    full = [x for x in left if run == 1 and x.strides.keys() & {*m} and x.strides.keys() & {*k}]
    seconds = tiled_seconds(Tiled(core, tile, shares), device, tiles) * (1 + len(full))
    # A program takes the tiles of its second sum in turn, and with one stage waits for every load.
    rounds = ceil_div(volume(summed), step.side) * ceil_div(
        min(shares.length, p.sizes.k), tile.depth
    )
    seconds = max(seconds, rounds * costs.ROUND_SECONDS * (_UNFETCHED if tile.stages == 1 else 1))
    seconds = overlapped(seconds, nbytes / device.bandwidth)
    return replace(step, shares=shares, engine=TRITON, seconds=seconds)
