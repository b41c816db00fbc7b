"""Products whose blocks NumPy casts or repacks just before its BLAS reads them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product as grid
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.blas.epilogue import finish
from layoutbridge.engines.cpu.blas.exact import exact_matmul
from layoutbridge.engines.cpu.blas.steps import BlockedGemm
from layoutbridge.engines.cpu.blas.sums import add_into, in_runs
from layoutbridge.engines.cpu.blas.views import Array, Matmul, viewer
from layoutbridge.engines.cpu.blocks import GROUPS_OF, block_count, block_sizes
from layoutbridge.engines.registry import Run
from layoutbridge.engines.short_loops import cast
from layoutbridge.planning.loops import Axis, Buffer
from layoutbridge.planning.product import EPILOGUE, OUT, A, B

# Takes the target and the source.
Copy = Callable[[Array, Array], None]


class _Blocks:
    """One tensor, whose axes are those of the batch, of its matrices' rows and of their columns."""

    def __init__(self, step: BlockedGemm, buffer: Buffer, position: int) -> None:
        # The epilogue's tensors have the axes of the result.
        like = min(position, OUT)
        groups = [[c for c in step.cuts if c.group == name] for name in GROUPS_OF[like]]
        axes = tuple(Axis(cut.extent, cut.strides) for cuts in groups for cut in cuts)
        self.view = viewer(buffer._replace(unit=1), axes, position)
        self.conjugated, self.staged = buffer.conjugated, step.staged[like]
        self.batch, self.rows = len(groups[0]), len(groups[0]) + len(groups[1])
        self.size = prod(block_sizes(step.cuts)[name] for name in GROUPS_OF[like])
        rows, columns = (
            min((abs(c.strides[position]) for c in cuts if c.block > 1), default=np.inf)
            for cuts in groups[1:]
        )
        # A copy is fastest if it keeps the tensor's own fastest axis.
        self.by_columns = rows < columns

    def matrices(self, block: Array) -> tuple[int, ...]:
        shape, batch, rows = block.shape, self.batch, self.rows
        return (*shape[:batch], prod(shape[batch:rows]), prod(shape[rows:]))

    def spare(self, block: Array, room: Array) -> Array:
        """Matrices for a copy of this block."""
        *batch, rows, columns = self.matrices(block)
        if self.by_columns:
            return room[: block.size].reshape(*batch, columns, rows).mT
        return room[: block.size].reshape(*batch, rows, columns)

    def read(self, block: Array, room: Array, copy: Copy) -> Array:
        if not self.staged:
            return block.reshape(self.matrices(block))
        matrices = self.spare(block, room)
        copy(matrices.reshape(block.shape), block)
        return np.conjugate(matrices, out=matrices) if self.conjugated else matrices


def blocked_gemm(step: BlockedGemm, matmul: Matmul = np.matmul, copy: Copy = cast) -> Run:
    p = step.product
    a, b, out = (_Blocks(step, buffer, i) for i, buffer in enumerate(p.matrices))
    c = None if p.c is None else _Blocks(step, p.c, OUT)
    extras = [_Blocks(step, buffer, i) for i, buffer in enumerate(p.epilogue.tensors, EPILOGUE)]
    work = p.work.accumulator
    dtype = dtypes.to_numpy(work)
    multiply = partial(exact_matmul, matmul=matmul) if work.is_exact else matmul
    multiply = in_runs(multiply, step.run)
    direct = not out.staged and c is None
    summed = block_count(step.cuts, "k") > 1
    sizes = a.size * a.staged, b.size * b.staged, out.size * (not direct), out.size * summed

    def slices(group: str) -> Any:
        cuts = (cut for cut in step.cuts if cut.group == group)
        return grid(*([slice(i, i + c.block) for i in range(0, c.extent, c.block)] for c in cuts))

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        arrays = [x.view(pointers) for x in (a, b, out)]
        a_room, b_room, out_room, term_room = (np.empty(size, dtype) for size in sizes)
        held: list[Any] = [(None, None)] * 2

        def operand(position: int, index: Any) -> Array:
            if held[position][0] != index:
                blocks, room = (a, a_room) if position == A else (b, b_room)
                held[position] = index, blocks.read(arrays[position][(*index, ...)], room, copy)
            return held[position][1]

        def term(batch: Any, m: Any, n: Any, k: Any, into: Array) -> Array:
            multiply(operand(A, (*batch, *m, *k)), operand(B, (*batch, *k, *n)), into)
            return into

        for batch, m, n in grid(slices("batch"), slices("m"), slices("n")):
            index, depths = (*batch, *m, *n, ...), slices("k")
            target = arrays[OUT][index]
            total = target.reshape(out.matrices(target)) if direct else out.spare(target, out_room)
            term(batch, m, n, next(depths), total)
            add_into(total, (term(batch, m, n, k, out.spare(target, term_room)) for k in depths))
            total = total.reshape(target.shape)
            addend = None if c is None else c.view(pointers)[index]
            finish(p, total, scalars, addend, [x.view(pointers)[index] for x in extras])
            if not direct:
                copy(target, total)

    return run
