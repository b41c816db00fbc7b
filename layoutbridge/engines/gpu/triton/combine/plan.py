"""Tiles for the GPU's elementwise kernel, which copies any layout to any other in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import SECTOR_BYTES, WARP, contiguous_run, vector_width
from layoutbridge.engines.gpu.triton.call import (
    Indexing,
    KernelCall,
    formulas,
    kind_of,
    scale_arguments,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, Axis, Buffer, forwards, ordered_for, volume
from layoutbridge.planning.step import Combine

_TILE_BYTES = 8192
_RUN = 64
# Threads can step over so many interleaved channels without turning the tile.
_FEW_CHANNELS = 4
# Without vectors each element has an address of its own, which takes registers.
_MOST_RAGGED = 8192
# A tile for half rows that straddle sectors. Few of its sectors are shared with other tiles.
_WIDE = 32, 128


class Sides(NamedTuple):
    """The axes that are the same throughout a tile, and those that run down and across it.

    ``turned`` marks the inputs that lie along the tile's columns, not along its rows.
    """

    outer: Axes
    down: Axes
    across: Axes
    turned: tuple[bool, ...]


@dataclass(frozen=True, slots=True)
class TiledCombine(Combine):
    """In a ``skewed`` tile, each row starts where a sector of ``out`` does."""

    sides: Sides = Sides((), (), (), ())  # noqa: RUF009
    tile: tuple[int, int] = (1, 1)
    skewed: bool = False

    def call(self) -> KernelCall:
        (outer, down, across, turned), (rows, columns) = self.sides, self.tile
        indexing = Indexing(self.buffers, self.axes, [volume(down), volume(across) + WARP])
        runs = ((down, rows) if x else (across, columns) for x in (*turned, False))
        ways = tuple(
            (not x, 1 if self.skewed else indexing.vector(i, *run, overrun=True))
            for i, (x, run) in enumerate(zip((*turned, False), runs, strict=True))
        )
        width = volume(across) + self.skewed * _spare(self.out)
        grid = ceil_div(width, columns), ceil_div(volume(down), rows)
        arguments = (
            self.buffers,
            tuple(scale_arguments(scale, self.work) for scale in self.scales),
            *map(indexing.group, (outer, down, across)),
            tuple(map(indexing.divisor, grid)),
            tuple(map(kind_of, self.buffers)),
            *(ways, self.work, self.work.kind == "c", self.op, formulas(self.activation)),
            *(self.skewed, rows, columns, indexing.wide),
        )
        return KernelCall("combine.kernel:combine", arguments, prod(grid) * volume(outer))


def _spare(out: Buffer) -> int:
    """How many columns a skewed row may start early."""
    return SECTOR_BYTES // out.dtype.itemsize - 1


def tile_side(extent: int, largest: int, smallest: int = 1) -> int:
    """The largest power of two in range that wastes little of its tiles on this extent."""
    side = max(min(power_of_two(extent), largest), smallest)
    while side > max(smallest, 32) and -extent % side > 0.2 * extent:
        side //= 2
    return side


def _fastest(axes: Axes, position: int) -> int | None:
    """``None`` for an input that is the same along whole rows, as any tile reads it well."""
    if axes and not axes[-1].strides[position] and axes[-1].extent >= WARP:
        return None
    moving = [i for i, axis in enumerate(axes) if axis.strides[position]]
    return min(moving, key=lambda i: abs(axes[i].strides[position]), default=None)


def _elements(axes: Axes, position: int) -> int:
    return volume(tuple(axis for axis in axes if axis.strides[position]))


def _interleaves(channels: Axis, line: Axis, position: int) -> bool:
    """Whether a short axis fills the gaps between the elements of a long one."""
    adjacent = abs(line.strides[position]) <= 2 * channels.extent * abs(channels.strides[position])
    return adjacent and channels.extent < _RUN // 2 and line.extent >= _RUN


def _sides(buffers: tuple[Buffer, ...], axes: Axes) -> tuple[Sides, bool]:
    """Also whether a tile needs several rows to read adjacent memory."""
    fastest = [_fastest(axes, i) for i in range(len(buffers) - 1)]
    # Rows follow the output until they are long enough or meet an input's own fastest axis.
    split = max(len(axes) - 1, 0)
    while split > 0 and volume(axes[split:]) < _RUN and split - 1 not in fastest:
        split -= 1
    turned = tuple(axis is not None and axis < split for axis in fastest)
    leader = max(range(len(turned)), key=lambda i: (turned[i], _elements(axes, i)))
    straight = (False,) * len(turned)
    down, across = ordered_for(axes[:split], leader), axes[split:]
    if any(turned) and _interleaves(down[-1], across[-1], leader):
        few = down[-1].extent <= _FEW_CHANNELS
        return Sides(down[:-1], down[-1:], across, straight if few else turned), True
    if any(turned) and volume(across) <= _FEW_CHANNELS and buffers[-1].dtype.itemsize < 4:
        # Narrow elements are written in whole vectors, each gathered from all channels.
        return Sides((), (), axes, straight), False
    return Sides((), down, across, turned), any(turned)


def add_tiled_combine(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    buffers, axes = forwards(step.buffers, step.axes)
    (sides, spans_rows), out = _sides(buffers, axes), buffers[-1]
    height, width, size = power_of_two(volume(sides.down)), volume(sides.across), out.dtype.itemsize
    # Rows that are no whole vectors straddle sectors.
    whole = vector_width(out, -1, axes, sides.across, overrun=True) * size == PLAN_ALIGNMENT
    ragged = spans_rows and not whole
    # For narrow elements, the arithmetic of a skew costs more than it saves.
    plain = out.dtype.kind != "c" and size >= 4 and not out.irregularity
    skewed = ragged and plain and contiguous_run(sides.across, -1) == width >= _RUN
    cells = _TILE_BYTES // max(x.dtype.itemsize for x in buffers) * (1 + any(sides.turned))
    cells = min(cells, _MOST_RAGGED) if ragged else cells
    widest = max(_RUN, cells // height) if spans_rows else cells
    columns = tile_side(width + skewed * _spare(out), widest)
    straddles = ragged or width * size % SECTOR_BYTES
    if straddles and any(sides.turned) and size == 2 and height >= _WIDE[0] and width > _RUN:
        cells, columns = prod(_WIDE), _WIDE[1]
    efficiency = costs.RAGGED_EFFICIENCY if ragged else 1
    if ragged and size < 4:
        efficiency = costs.RAGGED_NARROW_EFFICIENCY
    nbytes = sum(_elements(axes, i) * x.dtype.itemsize for i, x in enumerate(buffers))
    builder.steps.append(
        TiledCombine(
            *(buffers[:-1], out, axes, step.scales, step.work, step.op, step.activation),
            sides=sides,
            tile=(min(cells // columns, height), columns),
            skewed=skewed,
            engine=TRITON,
            seconds=costs.LAUNCH_SECONDS + nbytes / (efficiency * device.bandwidth),
            copied_bytes=step.copied_bytes,
            reason=step.reason,
        )
    )
