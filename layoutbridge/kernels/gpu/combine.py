"""Tiled elementwise work between any layouts: copies, casts, sums and Hadamard products."""

import triton
import triton.language as tl

from layoutbridge.kernels.gpu.call import Indexing, KernelCall, scale_arguments, triton_type
from layoutbridge.kernels.gpu.elements import (
    kind_of,
    load,
    multiply,
    offsets,
    program,
    scaled,
    store,
)
from layoutbridge.planning.steps import volume
from layoutbridge.planning.tiling import TiledCombine


@triton.jit
def combine(
    tensors: tl.tuple,
    scales: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    KINDS: tl.tuple,
    TURNED: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tile = program(WIDE)
    tiles_across = (across[0] + COLUMNS - 1) // COLUMNS
    rows = tile // tiles_across * ROWS + tl.arange(0, ROWS)
    columns = tile % tiles_across * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = rows < down[0], columns < across[0]
    mask = in_rows[:, None] & in_columns[None, :]
    for i in tl.static_range(len(scales)):
        y, x = offsets(rows, down, i), offsets(columns, across, i)
        if TURNED[i]:
            # Threads run along a tile's last axis, so load it the way that it lies.
            turned_mask = in_columns[:, None] & in_rows[None, :]
            v, vi = load(tensors[i] + x[:, None] + y[None, :], turned_mask, KINDS[i], WORK)
            v, vi = tl.trans(v), tl.trans(vi)
        else:
            v, vi = load(tensors[i] + y[:, None] + x[None, :], mask, KINDS[i], WORK)
        v, vi = scaled(v, vi, scales[i], IS_COMPLEX)
        if i == 0:
            real, imaginary = v, vi
        elif OP == "add":
            real, imaginary = real + v, imaginary + vi
        elif OP == "multiply":
            real, imaginary = multiply(real, imaginary, v, vi, IS_COMPLEX)
        elif OP == "max":
            real = tl.maximum(real, v, tl.PropagateNan.ALL)
        else:
            real = tl.minimum(real, v, tl.PropagateNan.ALL)
    OUT: tl.constexpr = len(scales)
    at = tensors[OUT] + offsets(rows, down, OUT)[:, None] + offsets(columns, across, OUT)[None, :]
    store(at, mask, real, imaginary, KINDS[OUT])


def call_of(step: TiledCombine) -> KernelCall:
    split = len(step.axes) - step.across
    down, across = step.axes[:split], step.axes[split:]
    rows, columns = step.tile
    indexing = Indexing(step.buffers, step.axes, [volume(down), volume(across)])
    arguments = (
        step.buffers,
        tuple(scale_arguments(scale, step.work) for scale in step.scales),
        indexing.group(down),
        indexing.group(across),
        tuple(map(kind_of, step.buffers)),
        step.turned,
        triton_type(step.work),
        step.work.kind == "c",
        step.op,
        rows,
        columns,
        indexing.wide,
    )
    return KernelCall(combine, arguments, -(-volume(down) // rows) * -(-volume(across) // columns))
