"""Plan a product whose blocks are cast or repacked just before BLAS reads them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from layoutbridge.core.dtypes import FLOAT16, FLOAT64
from layoutbridge.core.layout import Layout, leading_dimension
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blas.library import Library
from layoutbridge.engines.cpu.blas.steps import BlockedGemm
from layoutbridge.engines.cpu.blocks import (
    GROUPS,
    GROUPS_OF,
    REVISITED_BY,
    Cut,
    Limits,
    block_count,
    block_sizes,
    cuts_of,
    grow,
)
from layoutbridge.engines.cpu.tensors import add_strided
from layoutbridge.engines.multipliers import wakes_threads
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import volume
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import OUT, A, B, Product

# Elements in a block that stays in cache, and how many times larger a block may be.
_CACHED_BLOCK = 1 << 18
_LARGEST_BLOCK = 16
# What starting a block costs, in bytes of traffic.
_BLOCK_OVERHEAD = 250_000


def add_blocked(builder: PlanBuilder, work: Contraction, library: Library) -> None:
    def add(product: Product) -> None:
        builder.steps.append(_blocked(product, library))

    add_strided(builder, work, work.out.buffer.dtype, add)


def _blocks(product: Product, itemsize: int, threads: int) -> tuple[Cut, ...]:
    leaders = {
        name: max((i for i in (A, B, OUT) if name in GROUPS_OF[i]), key=product.elements)
        for name in GROUPS
    }
    cuts = cuts_of(product)
    cuts.sort(key=lambda c: (GROUPS.index(c.group), -abs(c.strides[leaders[c.group]])))
    # The more often BLAS uses each element, the less it matters that a block stays in cache.
    reuse = min(product.sizes.m, product.sizes.n) // 8
    most = _CACHED_BLOCK * min(max(reuse, threads), _LARGEST_BLOCK)
    # Integers take several arrays for each block.
    most //= max(itemsize // 4, 4 * product.work.is_exact)
    itemsizes = tuple(buffer.dtype.itemsize for buffer in product.matrices)
    limits = Limits(itemsizes, (most,) * 3, dict.fromkeys(GROUPS, most), _BLOCK_OVERHEAD, 1)
    return grow(cuts, limits)[0]


def _blocked(product: Product, library: Library) -> BlockedGemm:
    wide, machine = product.work.accumulator, library.machine
    reads = FLOAT64 if wide.is_exact else wide
    copiers = machine.cores if library.on_torch and not wide.is_exact else 1
    blocks = _blocks(product, reads.itemsize, copiers)
    sizes = list(block_sizes(blocks).values())
    on_torch = library.on_torch and (
        not wide.is_exact or wakes_threads(sizes[1], sizes[2], sizes[3], reads)
    )
    starting = (
        costs.BLOCK_SECONDS * (1 + 3 * wide.is_exact) + 3 * on_torch * costs.TORCH_CALL_SECONDS
    )
    seconds = costs.BLOCKED_CALL_SECONDS + block_count(blocks, *GROUPS) * starting
    seconds += library.seconds(sizes, reads) * volume(product.axes) / prod(sizes)
    staged, copied = [], 0
    for i, buffer in enumerate(product.matrices):
        regular = buffer.dtype == reads and not (buffer.irregularity or buffer.conjugated)
        staged.append(not (regular and _is_matrix(blocks, i, buffer.dtype.itemsize)))
        if staged[i]:
            passes = 1 if i == OUT else block_count(blocks, REVISITED_BY[i])
            elements = passes * product.elements(i)
            copied += elements * reads.itemsize
            traffic = costs.BLOCK_STAGING_PASSES * elements * reads.itemsize
            seconds += machine.streaming(traffic, copiers)
            seconds += elements * costs.BLOCK_INTEGER_SECONDS * wide.is_exact
            if buffer.dtype == FLOAT16 and not on_torch:
                seconds += elements * costs.FLOAT16_CAST_SECONDS
    results, epilogue = product.elements(OUT), product.epilogue
    passes = 2 * (block_count(blocks, "k") - 1 + len(epilogue.tensors) + (product.c is not None))
    seconds += machine.streaming(passes * results * reads.itemsize)
    seconds += results * costs.UFUNC_LOGISTIC_SECONDS * bool(epilogue.activation)
    names = " and ".join(x.name for x, copy in zip(product.matrices, staged, strict=True) if copy)
    through = "exact floating-point" if wide.is_exact else reads
    return BlockedGemm(
        *(product, blocks, tuple(staged)),
        run=0 if wide.is_exact else library.run_length(sizes, dots=False),
        engine=TORCH if on_torch else NUMPY,
        seconds=seconds,
        copied_bytes=copied,
        reason=names and f"BLAS needs {names} as {through} matrices",
    )


def _is_matrix(cuts: Sequence[Cut], position: int, itemsize: int) -> bool:
    """Whether every block of a tensor is a stack of matrices that BLAS can use in place."""
    shape, strides = [], []
    for name in GROUPS_OF[position][1:]:
        axes = [cut for cut in cuts if cut.group == name and cut.block > 1]
        for outer, inner in pairwise(axes):
            if inner.count > 1 or outer.strides[position] != inner.strides[position] * inner.extent:
                return False
        shape.append(prod(cut.block for cut in axes))
        strides.append(axes[-1].strides[position] // itemsize if axes else 1)
    matrix = Layout(tuple(shape), tuple(strides))
    return bool(leading_dimension(matrix.T) or leading_dimension(matrix))
