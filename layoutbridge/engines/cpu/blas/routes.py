"""Routes through NumPy: its BLAS on whole matrices or block by block, and what each costs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple, TypeVar

from layoutbridge.core.dtypes import FLOAT16, FLOAT64, DType
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.layout import Layout, leading_dimension
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blocks import Limits, cuts_of, grow
from layoutbridge.engines.cpu.machine import (
    BYTES_PER_SECOND,
    CYCLE_SECONDS,
    STEP_SECONDS,
    WAKE_SECONDS,
    Machine,
)
from layoutbridge.engines.cpu.steps import (
    GROUPS,
    GROUPS_OF,
    REVISITED_BY,
    SERIAL_GEMM,
    BlockedGemm,
    Cut,
    SpreadGemm,
    block_count,
    block_sizes,
    has_blas,
    uses_blas_threads,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.gemm import arrangements, blas_arguments
from layoutbridge.planning.gemm_routes import GemmTypes, gemm_routes
from layoutbridge.planning.loops import ONE, Axes, Axis, volume
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import OUT, Product
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.staging import input_obstacle, output_obstacle, staged_out
from layoutbridge.planning.step import Engine, Gemm, Step

_Step = TypeVar("_Step", bound=Step)
_CALL_SECONDS = 3.5e-8
_THREADED_CALL_SECONDS = 1.6e-5
_UNCONTENDED_SECONDS = 8e-7
_LOOP_SECONDS = 5e-10
# With m, n and k all this large, or half as large in a lone GEMM, BLAS runs near its peak.
_DENSE = 192
# OpenBLAS takes dot products in place if they have at least _THIN terms and are this few.
_SMALL_DOTS = 1200
_THIN = 32
# Whole tensors are staged only within this much memory. Larger ones go block by block.
_WHOLE_BYTES = 8 << 20
# Elements in a block that stays in cache, and how many times larger a block may be.
_CACHED_BLOCK = 1 << 18
_LARGEST_BLOCK = 16
_BLOCK_SECONDS = 1e-5
# Elements below which blocks are not worth planning, by whether they are integers.
_FEWEST_BLOCKED = {False: 1 << 18, True: 1 << 10}


def ufunc_seconds(axes: Axes, types: Sequence[DType]) -> float:
    """One elementwise pass by NumPy, whose inner loop is the last axis."""
    count = volume(axes)
    inner = axes[-1] if axes else Axis(1, (1,))
    streams = all(abs(stride) <= 1 for stride in inner.strides)
    moving = sum(dtype.itemsize for dtype in types) / BYTES_PER_SECOND * (1 if streams else 3)
    casting = 1e-9 * (FLOAT16 in types and len(set(types)) > 1)
    return STEP_SECONDS + count * (moving + casting + 5e-9 / inner.extent)


class _Blas(NamedTuple):
    """``pool`` runs the GEMMs that are large enough for the library's own threads."""

    machine: Machine
    pool: Engine = NUMPY

    @property
    def name(self) -> str:
        return "BLAS"

    def on_pool(self, step: _Step) -> _Step:
        return replace(step, engine=self.pool) if uses_blas_threads(step) else step

    def seconds(self, sizes: Sequence[int], dtype: DType) -> float:
        """A batch of GEMMs, one after another."""
        count, m, n, k = sizes
        if not has_blas(dtype):
            return count * m * n * (k + 2) * _LOOP_SECONDS * (6 if dtype == FLOAT16 else 1)
        lanes = self.machine.vector_bytes // dtype.component.itemsize
        vectors = m * k * (max(n, lanes) if min(m, n) > 1 else n) / lanes
        computing = vectors * (2 if dtype.kind == "c" else 0.5) * CYCLE_SECONDS
        moving = (m * k + k * n + m * n) * dtype.itemsize / BYTES_PER_SECOND
        # With AVX-512, OpenBLAS has kernels that take somewhat larger matrices as they lie.
        if m * n * k <= SERIAL_GEMM * (4 if self.machine.instructions == "avx512" else 1):
            return count * (_CALL_SECONDS + computing + moving)
        if min(m, n) > 1:
            # A larger GEMM repacks its operands, and does that poorly if a matrix is thin.
            moving += (m + n) * k * dtype.itemsize / BYTES_PER_SECOND
            moving *= 1.4 if min(m, n, k) < lanes else 0.9
        else:
            moving *= 0.75
        threads = max(min(self.machine.cores, max(m, n) // 16), 1)
        return count * (_THREADED_CALL_SECONDS + (computing + moving) / threads)

    def roofline(self, product: Product) -> float:
        _, m, n, k = sizes = product.sizes
        alone = self.seconds((1, sizes[0] * m, n, k), product.a.dtype)
        return STEP_SECONDS + max(alone, product.nbytes / BYTES_PER_SECOND / self.machine.cores)

    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        count, m, n, _ = sizes = product.sizes
        seconds, dtype = self.seconds(sizes, product.a.dtype), product.a.dtype
        passes = (product.alpha != ONE) + 2 * (product.c is not None)
        seconds += passes * count * m * n * dtype.itemsize / BYTES_PER_SECOND
        threads = min(count, self.machine.threads_for(seconds / 2))
        if threads == 1 or not self._spreads(product, arguments, seconds / count):
            return self.on_pool(
                Gemm(product, arguments, engine=NUMPY, seconds=STEP_SECONDS + seconds)
            )
        seconds = 2 * WAKE_SECONDS + 1.05 * seconds / threads
        return SpreadGemm(product, arguments, threads=threads, engine=NUMPY, seconds=seconds)

    def _spreads(self, product: Product, arguments: GemmArgs, seconds: float) -> bool:
        """Whether several threads can usefully call this GEMM, which takes ``seconds``, at once."""
        dtype = product.a.dtype
        if not has_blas(dtype):
            return True
        if prod(product.sizes[1:]) > SERIAL_GEMM or product.a.conjugated or product.b.conjugated:
            return False
        # Threads that make short calls would spend their time on the lock round BLAS's buffers.
        small = dtype.kind == "f" and not _is_dots(arguments)
        return seconds > _UNCONTENDED_SECONDS or (small and self.machine.has_small_gemms())


def _is_dots(arguments: GemmArgs) -> bool:
    """Whether k runs fastest in both operands."""
    return (arguments.transa, arguments.transb) == ("T", "N")


def _blas_for(builder: PlanBuilder, machine: Machine) -> _Blas:
    return _Blas(machine, TORCH if builder.settings.rules == "torch" else NUMPY)


def _add_panels(builder: PlanBuilder, work: Contraction, machine: Machine) -> None:
    """Cut a few rows times many columns into GEMMs so small that BLAS does not repack them."""
    gemm = in_place(builder, work, machine) if work.c is None else None
    if gemm is None or gemm.product.a.dtype.kind != "f" or not _is_dots(gemm.arguments):
        raise NotApplicable("these are no real dot products in place")
    p, (_, m, n, k) = gemm.product, gemm.product.sizes
    name, thin = ("m", n) if m > n else ("n", m)
    width = min(_SMALL_DOTS // thin, SERIAL_GEMM // (thin * k))
    if not (
        1 < thin <= _THIN and k >= _THIN and 8 <= width < max(m, n) and machine.has_small_gemms()
    ):
        raise NotApplicable("BLAS has no kernel for panels of this size")
    ((extent, strides),) = getattr(p, name)
    count, rest = divmod(extent, width)
    panels = Axis(count, tuple(stride * width for stride in strides))
    parts = [p._replace(batch=(*p.batch, panels), **{name: (Axis(width, strides),)})]  # type: ignore[arg-type]
    if rest:
        a, b, out = (
            x.shifted(count * s * x.unit) for x, s in zip(p.matrices, panels.strides, strict=True)
        )
        parts.append(p._replace(a=a, b=b, out=out, **{name: (Axis(rest, strides),)}))  # type: ignore[arg-type]
    builder.steps += [_Blas(machine).gemm(x, blas_arguments(x) or gemm.arguments) for x in parts]


def in_place(builder: PlanBuilder, work: Contraction, machine: Machine) -> Gemm | None:
    """The fastest way for BLAS to do a contraction as it lies, leaving ``c`` aside."""
    wide = work.work.accumulator
    if (
        input_obstacle(work.a, wide)
        or input_obstacle(work.b, wide)
        or output_obstacle(work, [wide])
    ):
        return None
    steps = (
        _Blas(machine).gemm(*found)
        for found in arrangements(builder.product(work._replace(c=None)))
    )
    return min(steps, key=lambda step: step.seconds, default=None)


def is_dense(sizes: Sequence[int], dtype: DType) -> bool:
    """Whether a product with these sizes of batch, m, n and k is what BLAS is made for."""
    return min(sizes[1:]) >= (_DENSE if sizes[0] > 1 else _DENSE // 2) and has_blas(dtype)


def blas_routes(builder: PlanBuilder, work: Contraction, machine: Machine) -> Iterator[Route]:
    """Routes in place first, then with whole copies, then in panels and in blocks."""
    blas, wide = _blas_for(builder, machine), work.work.accumulator
    kinds = [wide]
    # NumPy's own float16 loop is slow, but it sums in float32 and needs no cast.
    plain = work.c is None and work.alpha == ONE and not any(x.negated for x in work.matrices)
    if work.work == FLOAT16 and plain:
        kinds.append(FLOAT16)
    for dtype in kinds:
        for route in gemm_routes(builder, work, blas, GemmTypes(dtype, (dtype,))):
            if route.trial and sum(route.trial.scratch) - sum(builder.scratch) > _WHOLE_BYTES:
                yield refusal(route.name, "whole copies would take too much memory")
            else:
                yield route
    sizes = [builder.volume(term.strides) for term in work.matrices]
    if max(sizes[:OUT]) > SERIAL_GEMM // _THIN:
        yield Route("BLAS on panels", partial(_add_panels, machine=machine))
    if sum(sizes) > _FEWEST_BLOCKED[wide.is_exact]:
        make = partial(_blocked, blas=blas)
        yield Route(
            "BLAS on blocks", partial(add_strided, writable=work.out.buffer.dtype, make=make)
        )


def add_strided(
    builder: PlanBuilder, work: Contraction, writable: DType, make: Callable[[Product], Step]
) -> None:
    """Append the step of an engine that takes any strides, staging an ``out`` it cannot write."""
    reason = output_obstacle(work, [writable])
    with staged_out(builder, work, reason, work.work.accumulator) as staged:
        builder.steps.append(make(builder.product(staged)))


def _blocked(product: Product, blas: _Blas) -> BlockedGemm:
    buffers, wide = (product.a, product.b, product.out), product.work.accumulator
    reads = FLOAT64 if wide.is_exact else wide
    cuts = cuts_of(product)
    leaders = {
        name: max((i for i in range(3) if name in GROUPS_OF[i]), key=product.elements)
        for name in GROUPS
    }
    cuts.sort(key=lambda c: (GROUPS.index(c.group), -abs(c.strides[leaders[c.group]])))
    # The more often BLAS uses each element, the less it matters that a block stays in cache.
    most = _CACHED_BLOCK * min(max(min(product.sizes[1:3]) // 8, 1), _LARGEST_BLOCK)
    # Integers take several arrays for each block.
    most //= max(reads.itemsize // 4, 4 * wide.is_exact)
    itemsizes = tuple(buffer.dtype.itemsize for buffer in buffers)
    overhead = int(_BLOCK_SECONDS * BYTES_PER_SECOND)
    blocks, _ = grow(cuts, Limits(itemsizes, (most,) * 3, dict.fromkeys(GROUPS, most), overhead, 1))
    count = block_count(blocks, *GROUPS)
    seconds = count * (_BLOCK_SECONDS * (1 + 3 * wide.is_exact))
    seconds += (
        blas.seconds(list(block_sizes(blocks).values()), reads)
        * volume(product.axes)
        / prod(cut.block for cut in blocks)
    )
    staged, copied = [], 0
    for i, buffer in enumerate(buffers):
        regular = buffer.dtype == reads and not (buffer.irregularity or buffer.conjugated)
        staged.append(not (regular and _is_matrix(blocks, i, buffer.dtype.itemsize)))
        passes = 1 if i == 2 else block_count(blocks, REVISITED_BY[i])
        elements = passes * product.elements(i)
        copied += staged[i] * elements * reads.itemsize
        casting = 1e-9 if buffer.dtype == FLOAT16 else 5e-10 * wide.is_exact
        seconds += staged[i] * elements * (casting + 4 * reads.itemsize / BYTES_PER_SECOND)
    depth = block_count(blocks, "k")
    seconds += (depth - 1) * 2 * product.elements(2) * reads.itemsize / BYTES_PER_SECOND
    names = " and ".join(buffer.name for buffer, x in zip(buffers, staged, strict=True) if x)
    through = "exact floating-point" if wide.is_exact else reads
    reason = names and f"BLAS needs {names} as {through} matrices"
    step = BlockedGemm(
        product,
        blocks,
        tuple(staged),
        engine=NUMPY,
        seconds=seconds,
        copied_bytes=copied,
        reason=reason,
    )
    return blas.on_pool(step)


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
