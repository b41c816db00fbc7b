"""Products whose blocks NumPy casts or repacks just before its BLAS reads them."""

from __future__ import annotations

from functools import partial
from itertools import product as grid
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.blas.exact import exact_matmul
from layoutbridge.engines.cpu.blas.gemm import finish
from layoutbridge.engines.cpu.blas.views import Array, Matmul, viewer
from layoutbridge.engines.cpu.steps import GROUPS_OF, BlockedGemm, block_count, block_sizes
from layoutbridge.engines.registry import Run
from layoutbridge.planning.loops import Axis, Buffer


class _Blocks:
    """One tensor, whose axes are those of the batch, of its matrices' rows and of their columns."""

    def __init__(self, step: BlockedGemm, buffer: Buffer, position: int) -> None:
        groups = [[c for c in step.cuts if c.group == name] for name in GROUPS_OF[position]]
        axes = tuple(Axis(cut.extent, cut.strides) for cuts in groups for cut in cuts)
        self.view = viewer(buffer._replace(unit=1), axes, position)
        self.conjugated, self.staged = buffer.conjugated, step.staged[position]
        self.batch, self.rows = len(groups[0]), len(groups[0]) + len(groups[1])
        self.size = prod(block_sizes(step.cuts)[name] for name in GROUPS_OF[position])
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

    def read(self, block: Array, room: Array) -> Array:
        if not self.staged:
            return block.reshape(self.matrices(block))
        copy = self.spare(block, room)
        np.copyto(copy.reshape(block.shape), block, casting="unsafe")
        return np.conjugate(copy, out=copy) if self.conjugated else copy


def blocked_gemm(step: BlockedGemm, matmul: Matmul = np.matmul) -> Run:
    p = step.product
    a, b, out = (_Blocks(step, buffer, i) for i, buffer in enumerate((p.a, p.b, p.out)))
    c = None if p.c is None else _Blocks(step, p.c, 2)
    work = p.work.accumulator
    dtype = dtypes.to_numpy(work)
    multiply = partial(exact_matmul, matmul=matmul) if work.is_exact else matmul
    direct = not out.staged and c is None
    summed = block_count(step.cuts, "k") > 1
    sizes = a.size * a.staged, b.size * b.staged, out.size * (not direct), out.size * summed

    def slices(group: str) -> Any:
        cuts = (cut for cut in step.cuts if cut.group == group)
        return grid(*([slice(i, i + c.block) for i in range(0, c.extent, c.block)] for c in cuts))

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        arrays = [x.view(pointers) for x in (a, b, out)]
        rooms = [np.empty(size, dtype) for size in sizes]
        held: list[Any] = [(None, None)] * 2

        def operand(position: int, index: Any) -> Array:
            if held[position][0] != index:
                block = arrays[position][(*index, ...)]
                held[position] = index, (a, b)[position].read(block, rooms[position])
            return held[position][1]

        for batch, m, n in grid(slices("batch"), slices("m"), slices("n")):
            target = arrays[2][(*batch, *m, *n, ...)]
            total = target.reshape(out.matrices(target)) if direct else out.spare(target, rooms[2])
            for number, k in enumerate(slices("k")):
                x, y = operand(0, (*batch, *m, *k)), operand(1, (*batch, *k, *n))
                if number:
                    total += multiply(x, y, out.spare(target, rooms[3]))
                else:
                    multiply(x, y, total)
            total = total.reshape(target.shape)
            addend = None if c is None else c.view(pointers)[(*batch, *m, *n, ...)]
            finish(p, total, addend, scalars)
            if not direct:
                np.copyto(target, total, casting="unsafe")

    return run
