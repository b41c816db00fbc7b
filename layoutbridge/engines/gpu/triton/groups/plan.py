"""Plan grouped products for a GPU. Sizes never come back to the host, so tiles suit the average."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.dtypes import INT32, INT64
from layoutbridge.core.integers import power_of_two
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.groups import LISTED, UPLOAD
from layoutbridge.engines.gpu.triton.groups.packing import is_worth_packing, packed
from layoutbridge.engines.gpu.triton.groups.steps import (
    GroupedTiles,
    ListedTiles,
    RunningTotals,
    SortRows,
    Upload,
    grouped_ways,
    indexing_of,
)
from layoutbridge.engines.gpu.triton.products import kernel_type
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile, choose_tile
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.groups import Grouped, Grouping, Listed, Pair, on_average
from layoutbridge.planning.modes import Term
from layoutbridge.planning.product import OUT, Product
from layoutbridge.planning.routes import NotApplicable

# A listed pair with more multiplications fills the device by itself, and goes to cuBLAS.
MOST_LISTED_PRODUCTS = 1 << 30
# The fewest rows that tensor cores take, and the most in any tile that is chosen for its m.
_FEWEST_ROWS, _TALL = 16, 128


class Traits(NamedTuple):
    """Rough sizes of a list's pairs, and whether most rows are adjacent in a, b and out."""

    sizes: tuple[int, ...]
    by_rows: tuple[bool, ...]


def _tile(p: Product, sizes: tuple[int, ...], device: CudaDevice, in_vectors: bool) -> Tile:
    """The tiled kernel's tile for a tall product, with fewer rows if the groups are short."""
    m, n, k = sizes
    rows, columns, terms = (
        (axes[0]._replace(extent=x),) for axes, x in ((p.m, _TALL), (p.n, n), (p.k, k))
    )
    tile = choose_tile(p._replace(m=rows, n=columns, k=terms), device)
    if tile.dtype.itemsize <= 2 and tile.columns > 64 and not in_vectors:
        # Single elements pass through registers, and a large tile has none to spare.
        tile = tile._replace(columns=128, depth=32, warps=8)
    if (fitted := max(power_of_two(m), _FEWEST_ROWS)) >= tile.rows:
        return tile
    return tile._replace(rows=fitted, columns=min(tile.columns, 128), warps=4)


def add_grouped(builder: PlanBuilder, step: Grouped) -> None:
    if not builder.allows("kernel"):
        raise NotApplicable("on a GPU, only the backend 'kernel' has grouped products")
    p, grouping = step.product._replace(work=kernel_type(step.product.work)), step.grouping
    (count, m, _, k), indexed = p.sizes, grouping is Grouping.INDEX
    fit = partial(_tile, p, on_average(p, grouping), step.model.device)
    widths = [width for _, width in grouped_ways(p, grouping, fit(True))[:OUT]]
    aligned = [x * p.factors[i].dtype.itemsize == PLAN_ALIGNMENT for i, x in enumerate(widths)]
    if packs := not all(aligned) and is_worth_packing(builder, p, grouping):
        p = packed(builder, p, grouping, aligned)
    tile = fit(packs or min(widths) > 1)
    wide, total = indexing_of(p, tile).wide, k if grouping is Grouping.TERMS else m
    reserve = partial(builder.reserve, dtype=INT64 if wide else INT32)
    groups, stride = step.groups, step.groups_step
    if step.groups_on_host:
        length = m if indexed else count
        groups = builder.reserve(groups.name, INT64, length)
        builder.steps.append(Upload(step.groups, groups, length, engine=UPLOAD))
    starts, tiles = (reserve(f"first {x}", count=count + 2) for x in ("rows", "tiles"))
    tables = starts, tiles, reserve("sound groups", count=1)
    totals = partial(RunningTotals, rows=tile.rows, indexed=indexed, engine=TRITON)
    if indexed:
        sizes = reserve("sizes", count=count + 1)
        ranks, order = (reserve(name, count=m) for name in ("ranks", "order"))
        builder.fill(Term(sizes, {builder.new_mode(count + 1): 1}, own=True), 0)
        sort = partial(SortRows, step=stride, count=count, total=m, wide=wide, engine=TRITON)
        builder.steps += [
            sort((groups, ranks, sizes, order), places=False),
            totals((sizes, *tables), 1, count, m, wide),
            sort((groups, ranks, starts, order), places=True),
        ]
    else:
        builder.steps.append(totals((groups, *tables), stride, count, total, wide))
    fields = step.model, step.settings, grouping, groups, stride, step.groups_on_host
    used = (*tables, order) if indexed else tables
    seconds = step.model.device.roofline(p._replace(batch=()))
    builder.steps.append(GroupedTiles(p, *fields, tile, used, engine=TRITON, seconds=seconds))


def traits_of(table: Any) -> Traits:
    """Each pair counts by the work in it."""
    extents = table[Pair.M : Pair.A_M].astype(float)
    weights, strides = np.multiply.reduce(extents) + 1, abs(table[Pair.A_M : Pair.MIRROR])
    weights /= np.add.reduce(weights)
    sizes = [16 if x <= 16 else 32 if x <= 48 else _TALL for x in extents.dot(weights).tolist()]
    by_rows = [x > 0.5 for x in (strides[1::2] <= strides[::2]).dot(weights).tolist()]
    return Traits(tuple(sizes), tuple(by_rows))


def add_listed(builder: PlanBuilder, step: Listed, traits: Traits) -> None:
    """With no step, each pair is a call of its own."""
    if builder.allows("kernel") and builder.may_compile:
        step = replace(step, product=step.product._replace(work=kernel_type(step.product.work)))
        tile = _tile(step.product, traits.sizes, step.model.device, in_vectors=False)
        fields = step.product, step.model, step.settings
        builder.steps.append(ListedTiles(*fields, tile, traits.by_rows, engine=LISTED))
