"""Tiles for the GPU's elementwise kernel, which copies any layout to any other in one pass."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.cublas.transform import forwards
from layoutbridge.engines.gpu.device import LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.step import Axes, Buffer, Combine, volume

_TILE_BYTES = 8192
_RUN = 64


@dataclass(frozen=True, slots=True)
class TiledCombine(Combine):
    """The last ``across`` axes run across a tile and the others down it.

    ``turned`` marks the inputs that lie along the tile's columns, not along its rows.
    """

    across: int = 0
    tile: tuple[int, int] = (1, 1)
    turned: tuple[bool, ...] = ()
    kernel: ClassVar[str] = "combine.kernel"


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def tile_side(extent: int, largest: int, smallest: int = 1) -> int:
    """The largest power of two in range that wastes little of its tiles on this extent."""
    side = max(min(power_of_two(extent), largest), smallest)
    while side > max(smallest, 32) and -extent % side > 0.2 * extent:
        side //= 2
    return side


def vector_width(
    buffer: Buffer, position: int, axes: Axes, along: Axes, side: int = 16, overrun: bool = False
) -> int:
    """How many elements of a buffer one instruction may move, in a tile's run of ``side``.

    With ``overrun``, it is harmless to touch the spare end of a padded buffer's rows.
    """
    width = PLAN_ALIGNMENT // buffer.dtype.itemsize
    if buffer.dtype.kind == "c" or buffer.alignment < PLAN_ALIGNMENT:
        return 1
    run, start = 1, len(along)
    while start and along[start - 1].strides[position] == run:
        start -= 1
        run *= along[start].extent
    whole = run % width == 0 or (overrun and buffer.padded and start == 0 and run > 1)
    others = (axis.strides[position] for axis in Counter(axes) - Counter(along[start:]))
    return min(width, side) if whole and not any(stride % width for stride in others) else 1


def warp_cost(along: Axes, position: int, buffer: Buffer) -> float:
    """What a warp's access along these axes costs, in units of one that touches few lines."""
    lanes, run, pieces = 1, float(buffer.dtype.itemsize), 1.0
    for extent, strides in reversed(along):
        taken, step = min(extent, 32 / lanes), abs(strides[position]) * buffer.unit
        if step > max(run, 128):
            pieces *= taken
        else:
            run += step * (taken - 1)
        lanes *= extent
        if lanes >= 32:
            break
    return max(pieces * max(run / 128, 1) / 4, 1)


def _fastest(axes: Axes, position: int) -> int | None:
    moving = [i for i, axis in enumerate(axes) if axis.strides[position]]
    return min(moving, key=lambda i: abs(axes[i].strides[position]), default=None)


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
    height, width = volume(axes[:split]), volume(axes[split:])
    cells = _TILE_BYTES // max(buffer.dtype.itemsize for buffer in buffers) * (1 + any(turned))
    columns = tile_side(width, max(_RUN, cells // power_of_two(height)) if any(turned) else cells)
    rows = min(cells // columns, power_of_two(height))
    nbytes = height * width * sum(buffer.dtype.itemsize for buffer in buffers)
    # A turned tile writes short rows, which costs more if they straddle sectors.
    ragged = any(turned) and vector_width(buffers[-1], -1, axes, axes[split:], overrun=True) == 1
    efficiency = 0.6 if ragged and buffers[-1].dtype.itemsize < 4 else 0.85 if ragged else 1
    builder.steps.append(
        TiledCombine(
            *(buffers[:-1], buffers[-1], (*down, *axes[split:]), step.scales),
            step.work,
            step.op,
            step.activation,
            across=len(axes) - split,
            tile=(rows, columns),
            turned=turned,
            engine="triton",
            seconds=LAUNCH_SECONDS + nbytes / (efficiency * device.bandwidth),
            copied_bytes=step.copied_bytes,
            reason=step.reason,
        )
    )
