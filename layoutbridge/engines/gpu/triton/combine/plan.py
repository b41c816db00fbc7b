"""Tiles for the GPU's elementwise kernel, which copies any layout to any other in one pass."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import vector_width
from layoutbridge.engines.gpu.triton.call import (
    Indexing,
    KernelCall,
    formulas,
    kind_of,
    scale_arguments,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, Axis, forwards, volume
from layoutbridge.planning.step import Combine

_TILE_BYTES = 8192
_RUN = 64
# Threads can step over so many interleaved channels without turning the tile.
_FEW_CHANNELS = 4


@dataclass(frozen=True, slots=True)
class TiledCombine(Combine):
    """The last ``across`` axes run across a tile and the others down it.

    ``turned`` marks the inputs that lie along the tile's columns, not along its rows.
    """

    across: int = 0
    tile: tuple[int, int] = (1, 1)
    turned: tuple[bool, ...] = ()

    def call(self) -> KernelCall:
        split = len(self.axes) - self.across
        down, across = self.axes[:split], self.axes[split:]
        rows, columns = self.tile
        indexing = Indexing(self.buffers, self.axes, [volume(down), volume(across)])
        ways = tuple(
            (False, indexing.vector(i, down, rows, overrun=True))
            if turned
            else (True, indexing.vector(i, across, columns, overrun=True))
            for i, turned in enumerate((*self.turned, False))
        )
        tiles_across = ceil_div(volume(across), columns)
        arguments = (
            self.buffers,
            tuple(scale_arguments(scale, self.work) for scale in self.scales),
            indexing.group(down),
            indexing.group(across),
            indexing.divisor(tiles_across),
            tuple(map(kind_of, self.buffers)),
            ways,
            self.work,
            self.work.kind == "c",
            self.op,
            formulas(self.activation),
            rows,
            columns,
            indexing.wide,
        )
        return KernelCall(
            "combine.kernel:combine", arguments, ceil_div(volume(down), rows) * tiles_across
        )


def tile_side(extent: int, largest: int, smallest: int = 1) -> int:
    """The largest power of two in range that wastes little of its tiles on this extent."""
    side = max(min(power_of_two(extent), largest), smallest)
    while side > max(smallest, 32) and -extent % side > 0.2 * extent:
        side //= 2
    return side


def _fastest(axes: Axes, position: int) -> int | None:
    moving = [i for i, axis in enumerate(axes) if axis.strides[position]]
    return min(moving, key=lambda i: abs(axes[i].strides[position]), default=None)


def _interleaves(channels: Axis, line: Axis, position: int) -> bool:
    """Whether a short axis fills the gaps between the elements of a long one."""
    adjacent = abs(line.strides[position]) <= 2 * channels.extent * abs(channels.strides[position])
    return adjacent and channels.extent < _RUN // 2 and line.extent >= _RUN


def add_tiled_combine(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    buffers, axes = forwards(step.buffers, step.axes)
    inputs = range(len(step.inputs))
    fastest = [_fastest(axes, i) for i in inputs]
    # Rows follow the output until they are long enough or meet an input's own fastest axis.
    split = max(len(axes) - 1, 0)
    while split > 0 and volume(axes[split:]) < _RUN and split - 1 not in fastest:
        split -= 1
    turned = tuple(axis is not None and axis < split for axis in fastest)
    leader = turned.index(True) if any(turned) else 0
    down = sorted(axes[:split], key=lambda axis: -abs(axis.strides[leader] or 2**63))
    cells = _TILE_BYTES // max(buffer.dtype.itemsize for buffer in buffers) * (1 + any(turned))
    spans_rows = any(turned)
    if any(turned) and _interleaves(down[-1], axes[-1], leader):
        # A tile takes the few channels of one long run, and so reads adjacent memory.
        axes, split = (down[-1], *down[:-1], *axes[split:]), 1
        down = [axes[0]]
        turned = tuple(x and axes[0].extent > _FEW_CHANNELS for x in turned)
        cells //= 1 if any(turned) else 2
    elif any(turned) and volume(axes[split:]) <= _FEW_CHANNELS and buffers[-1].dtype.itemsize < 4:
        # Narrow elements are written in whole vectors, each gathered from all channels.
        split, down, turned = 0, [], (False,) * len(turned)
        cells //= 4
    height, width = volume(axes[:split]), volume(axes[split:])
    columns = tile_side(width, max(_RUN, cells // power_of_two(height)) if spans_rows else cells)
    rows = min(cells // columns, power_of_two(height))
    nbytes = height * width * sum(buffer.dtype.itemsize for buffer in buffers)
    # A turned tile writes short rows, which costs more if they straddle sectors.
    ragged = any(turned) and vector_width(buffers[-1], -1, axes, axes[split:], overrun=True) == 1
    efficiency = 1.0
    if ragged:
        narrow = buffers[-1].dtype.itemsize < 4
        efficiency = costs.RAGGED_NARROW_EFFICIENCY if narrow else costs.RAGGED_EFFICIENCY
    builder.steps.append(
        TiledCombine(
            *(buffers[:-1], buffers[-1], (*down, *axes[split:]), step.scales),
            step.work,
            step.op,
            step.activation,
            across=len(axes) - split,
            tile=(rows, columns),
            turned=turned,
            engine=TRITON,
            seconds=costs.LAUNCH_SECONDS + nbytes / (efficiency * device.bandwidth),
            copied_bytes=step.copied_bytes,
            reason=step.reason,
        )
    )
