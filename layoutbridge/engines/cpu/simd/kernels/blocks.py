"""The loop over blocks that every thread runs, without the GIL, until no task is left."""

from __future__ import annotations

from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from layoutbridge.engines.cpu.simd.kernels.compiler import KERNEL, compiled
from layoutbridge.engines.cpu.simd.kernels.frame import FIRST, FRAME_WORDS, LAST, PARTIAL

# A call's state: the next task, the tasks done, the addresses of x, y and out, and a frame.
NEXT, DONE, X, Y, OUT, FRAME = range(6)
STATE_WORDS = FRAME + FRAME_WORDS
# About a tenth of a millisecond, which is what falling asleep and waking would cost.
_SPINS = 1 << 18


@intrinsic
def _call(context: Any, function: Any, header: Any, x: Any, y: Any, out: Any, frame: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments[1:]])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return numba.void(numba.int64, *KERNEL.args), generate


@intrinsic
def _fetch_add(context: Any, address: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        return builder.atomic_rmw("add", pointer, arguments[1], "seq_cst")

    return numba.int64(numba.int64, numba.int64), generate


@intrinsic
def _fetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], arguments[0].type.as_pointer())
        return builder.load_atomic(pointer, "acquire", 8)

    return numba.int64(numba.int64), generate


def _run_blocks(
    grid: Any, programs: Any, sizes: Any, state: Any, workspace: Any, wait: bool
) -> bool:
    """Take tasks in turn. Returns whether all of them are done, which others may be doing.

    ``grid`` has a row for each axis that is cut, fastest first, with those of k before the rest:
    its number of blocks, a block's step in x, y and out, and the bit that its last block sets in
    the index of ``programs``. A program is a kernel and its header for packing x, for packing y,
    and for the block itself. A task is one block of out and one share of the blocks of k.
    """
    tasks, depth, shares, share_step = sizes[0], sizes[1], sizes[2], sizes[3]
    shared, frame = numba.int64(state.ctypes.data), numba.int64(workspace.ctypes.data)
    for i in range(FRAME_WORDS):
        workspace[i] = state[FRAME + i]
    packed_x, packed_y, workspace[PARTIAL] = frame + sizes[4], frame + sizes[5], frame + sizes[6]
    held_x = held_y = (0, 0)
    for _ in range(tasks):
        task = _fetch_add(shared + 8 * NEXT, 1)
        if task >= tasks:
            break
        block, share = task // shares, task % shares
        first, end = share * depth // shares, (share + 1) * depth // shares
        for step in range(first, end):
            x, y, out = state[X], state[Y], state[OUT] + share * share_step
            rest, edges = block * depth + step, 0
            for axis in range(grid.shape[0]):
                count = grid[axis, 0]
                rest, index = rest // count, rest % count
                x += index * grid[axis, 1]
                y += index * grid[axis, 2]
                out += index * grid[axis, 3]
                edges |= grid[axis, 4] if index == count - 1 else 0
            workspace[FIRST], workspace[LAST] = step == first, step == end - 1
            if programs[edges, 0]:
                if held_x != (x, programs[edges, 1]):
                    _call(programs[edges, 0], programs[edges, 1], x, 0, packed_x, frame)
                held_x, x = (x, programs[edges, 1]), packed_x
            if programs[edges, 2]:
                if held_y != (y, programs[edges, 3]):
                    _call(programs[edges, 2], programs[edges, 3], y, 0, packed_y, frame)
                held_y, y = (y, programs[edges, 3]), packed_y
            _call(programs[edges, 4], programs[edges, 5], x, y, out, frame)
        _fetch_add(shared + 8 * DONE, 1)
    spins = _SPINS if wait else 0
    while spins and _fetch(shared + 8 * DONE) != tasks:
        spins -= 1
    return spins > 0


_TABLE, _ROW = numba.int64[:, ::1], numba.int64[::1]
run_blocks = compiled(
    partial(numba.njit, numba.boolean(_TABLE, _TABLE, _ROW, _ROW, _ROW, numba.boolean)),
    _run_blocks,
    "blocks",
    nogil=True,
    error_model="numpy",
)
