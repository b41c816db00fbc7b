"""What cuBLAS can do for a product, what that costs, and how to batch round its defects."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from operator import ge
from typing import NamedTuple

from layoutbridge.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType, promote
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT, alignment_of
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.cublas import CUBLAS
from layoutbridge.engines.gpu.cublas.epilogue import alignments, require_fusable, with_tidy_scales
from layoutbridge.engines.gpu.cublas.odd_rows import add_odd_rows, has_odd_rows
from layoutbridge.engines.gpu.device import INT32_MAX, CudaDevice, overlapped
from layoutbridge.engines.rules import slides, splits_badly
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.gemm_routes import GemmTypes, gemm_routes
from layoutbridge.planning.loops import ONE, volume
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import Product
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.step import Gemm

# The host fills a table of addresses on every call, so it is kept within 1 MiB.
MAX_POINTER_BATCH = (1 << 20) // 32
_POINTER_ARRAYS_SINCE = 120900
_LONG_SUM, _LONG_SKINNY_SUM = 1 << 16, 1 << 11


def gemm_types(contraction: Contraction, device: CudaDevice) -> list[GemmTypes]:
    """The kinds of GEMM that do a contraction's arithmetic."""
    a, b, work = contraction.a.buffer.dtype, contraction.b.buffer.dtype, contraction.work
    if work.is_exact:
        plain = contraction.alpha == ONE and (contraction.c is None or contraction.beta == ONE)
        fits = a == b == INT8 and work == INT32 and plain and device.capability >= (8, 0)
        return [GemmTypes(INT8, (INT32,), vector=16, along_k=True)] if fits else []
    reads = promote(a, b) if a.kind == b.kind == "f" and work == FLOAT32 else work
    found = []
    if a.kind == b.kind == "f" and a.itemsize == b.itemsize == 1 and work.accumulator == FLOAT32:
        reads = FLOAT16 if work == FLOAT32 else work
        if device.capability >= (8, 9) and "float8_e4m3fn" in (a, b):
            found.append(GemmTypes(a, (reads, FLOAT32), vector=16, along_k=True, b_reads=b))
    if reads.itemsize > 2:
        return [GemmTypes(reads, (reads,), vector=4 if reads == FLOAT64 else 1)]
    found.append(GemmTypes(reads, (reads, FLOAT32), vector=8))
    if work == FLOAT32 and not (contraction.groups.m and contraction.groups.n):
        found.append(GemmTypes(FLOAT32, (FLOAT32,)))
    return found if contraction.c is None else [*found, GemmTypes(reads, (FLOAT32,), vector=8)]


def _require_narrow_layout(product: Product, g: GemmArgs) -> None:
    """The kernels for 8-bit types take one order of operands, with whole vectors throughout."""
    if product.a.dtype.itemsize > 1:
        return
    steps = g.k, g.lda, g.ldb, *(x * product.out.dtype.itemsize for x in (g.m, g.ldc))
    aligned = alignment_of(*alignments(product), *steps) == PLAN_ALIGNMENT
    signed = product.a.dtype.is_exact and -1 in (product.alpha.sign, product.beta.sign)
    if (g.transa, g.transb) != ("T", "N") or not aligned or signed or len(product.batch) > 1:
        raise NotApplicable(f"it has no {product.a.dtype} kernel for this layout")


def _stepped_bytes(g: GemmArgs, size: int) -> int:
    """What one GEMM fetches in vain, if the terms of a vector do not follow one another."""
    steps = [g.lda] * (g.m == 1 and g.transa == "N") + [g.ldb] * (g.n == 1 and g.transb != "N")
    return g.k * sum(min(step * size, costs.FETCHED_BYTES) - size for step in steps)


def _runs(g: GemmArgs, size: int) -> list[int]:
    """The bytes of each matrix's lines, and those from one line to the next."""
    contiguous = (g.m if g.transa == "N" else g.k), (g.k if g.transb == "N" else g.n), g.m
    return [size * extent for extent in (*contiguous, g.lda, g.ldb, g.ldc)]


class Cublas(NamedTuple):
    device: CudaDevice

    @property
    def name(self) -> str:
        return "cuBLAS"

    def _takes_strides(self, g: GemmArgs, dtype: DType) -> bool:
        """Negative batch strides are undocumented."""
        strides = g.stride_a, g.stride_b, g.stride_c
        if dtype.kind == "c" and g.batch > 1 and slides(strides, _runs(g, 1)):
            return False
        if self.device.takes_any_batch_stride:
            return min(strides) >= 0
        a = g.lda * (g.k if g.transa == "N" else g.m)
        b = g.ldb * (g.n if g.transb == "N" else g.k)
        return all(map(ge, strides, (a, b, g.ldc * g.n)))

    def roofline(self, product: Product) -> float:
        return self.device.roofline(product)

    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        g, batch = arguments, product.batch
        # The only fast algorithm for half types is wrong if rows lie 2**31 bytes apart.
        ld_unit = product.out.dtype.itemsize if product.a.dtype.itemsize == 2 else 1
        if max(g.m, g.n, g.k, g.batch, max(g.lda, g.ldb, g.ldc) * ld_unit) > INT32_MAX:
            raise NotApplicable("it takes extents and leading dimensions below 2**31")
        strided = not batch or self._takes_strides(g, product.a.dtype)
        tables = (
            (len(batch) > 1 or not strided)
            and volume(batch) <= MAX_POINTER_BATCH
            and self.device.cublas_version >= _POINTER_ARRAYS_SINCE
        )
        if not strided and not tables:
            # A last batch axis of one matrix leaves all the others to the loop.
            product = product._replace(batch=(*batch, batch[-1]._replace(extent=1)))
            arguments = GemmArgs(
                g.transa, g.transb, g.m, g.n, g.k, g.lda, g.ldb, g.ldc, 1, 0, 0, 0, g.swapped
            )
        _require_narrow_layout(product, g)
        require_fusable(product, g, tables, self.device)
        launches = 1 if tables else volume(product.batch[:-1])
        seconds = (
            launches * costs.CUBLAS_CALL_SECONDS
            + tables * (costs.CUBLAS_TABLE_SECONDS + volume(batch) * costs.CUBLAS_ADDRESS_SECONDS)
            + self._seconds(product, g)
        )
        return Gemm(product, arguments, tables, engine=CUBLAS, seconds=seconds)

    def _seconds(self, product: Product, g: GemmArgs) -> float:
        device, size = self.device, product.a.dtype.itemsize
        count, m, n, k = product.sizes
        narrow, wide = sorted((m, n))
        computing_cost, moving_cost = self._slowdowns(product, g)
        rate = device.flop_rate(product.a.dtype, product.precision) / computing_cost
        bandwidth = device.bandwidth / moving_cost
        # Work is done in whole tiles, whose narrow side can shrink only so far.
        side = 8 if narrow <= 16 else 32 if narrow <= 32 else 64
        tiled = round_up(narrow, side) * round_up(wide, 32 if wide <= 32 else 64)
        # Starting and finishing a tile costs as much as some more terms would.
        least = costs.CUBLAS_FEWEST_TERMS[size if size in (4, 8) else 2] * (size != 8 or count > 1)
        terms = max(round_up(k, 32 if size <= 2 else 8) + costs.CUBLAS_EXTRA_TERMS, least)
        computing = product.flops * tiled / (m * n) * terms / k / rate
        # Each matrix of a batch reads a broadcast operand again, from the cache at best.
        each = (m * k + k * n + m * n) * size + _stepped_bytes(g, size)
        rereading = count * each / (costs.CUBLAS_CACHE_SPEEDUP * bandwidth)
        moving = max(product.nbytes / bandwidth, rereading)
        if size > 2:
            moving = overlapped(moving, computing)
        serial = k * self._term_seconds(product, g)
        return max(computing, moving, serial, count * costs.CUBLAS_MATRIX_SECONDS)

    def _term_seconds(self, product: Product, g: GemmArgs) -> float:
        """Of each term, where a sum is not split and takes them one after another."""
        (count, m, n, k), dtype = product.sizes, product.a.dtype
        widens_vector = dtype.itemsize == 2 and product.out.dtype == FLOAT32 and min(m, n) == 1
        if widens_vector and alignment_of(*alignments(product), *_runs(g, 2)) == 2:
            waves = ceil_div(count * ceil_div(m * n, 64), self.device.multiprocessors)
            return waves * costs.CUBLAS_WIDENING_TERM_SECONDS
        if (g.m == 1 and g.transa == "C") or (g.n == 1 and g.transb == "C"):
            return costs.CUBLAS_CONJUGATED_TERM_SECONDS
        if splits_badly(dtype.itemsize, count, m, n, k, g.lda | g.ldb):
            return costs.CUBLAS_UNSPLIT_TERM_SECONDS
        resident = costs.CUBLAS_RESIDENT_MATRICES * self.device.multiprocessors
        waves = ceil_div(count, resident) if min(m, n) > 1 and dtype.component == FLOAT32 else 1
        return costs.CUBLAS_TERM_SECONDS.get(dtype, 0) * waves * (count > 1)

    def _slowdowns(self, product: Product, g: GemmArgs) -> tuple[float, float]:
        """How many times slower than at its best the library computes, and moves memory."""
        dtype, (narrow, wide) = product.a.dtype, sorted((g.m, g.n))
        steps = _runs(g, dtype.itemsize)
        alignment, skinny = alignment_of(*alignments(product), *steps), 1 < narrow <= 16
        if dtype.itemsize <= 2:
            return costs.CUBLAS_MISALIGNED_HALF.get(alignment, (1, 1))
        if dtype == FLOAT64 and self.device.has_float64_cores:
            odd = costs.CUBLAS_MISALIGNED_DOUBLE if alignment < PLAN_ALIGNMENT else 1
            moving = (
                costs.CUBLAS_SKINNY_MOVING if skinny and wide <= 32 else odd if narrow > 32 else 1
            )
            whole_sectors = alignment_of(*steps, limit=32) == 32
            return max(odd, 1 if whole_sectors else costs.CUBLAS_SPLIT_SECTOR_DOUBLE), moving
        single = costs.CUBLAS_SINGLE if alignment == 16 else costs.CUBLAS_MISALIGNED_SINGLE
        single *= costs.CUBLAS_BATCHED_SINGLE if g.batch > 1 else 1
        single = costs.CUBLAS_NARROW_SINGLE if narrow <= 32 else single
        moving = costs.CUBLAS_SKINNY_MOVING if skinny else 1
        if skinny and g.batch == 1 and g.k > _LONG_SKINNY_SUM and dtype.component == FLOAT32:
            moving = costs.CUBLAS_LONG_SUM_MOVING
        if dtype != FLOAT32:
            return 1, moving
        if g.batch == 1 and narrow > 1 and wide <= 64 and g.k > _LONG_SUM:
            moving = costs.CUBLAS_LONG_SUM_MOVING
        elif narrow == 1 and g.batch > 1:
            moving = costs.CUBLAS_BATCHED_VECTOR_MOVING
        return single, moving


def cublas_routes(builder: PlanBuilder, work: Contraction, device: CudaDevice) -> Iterator[Route]:
    kinds = gemm_types(work, device)
    if not kinds:
        yield refusal("cuBLAS", f"only the kernel backend has this {work.work} product")
    elif work.epilogue.scales and not kinds[0].reads.is_float8:
        yield refusal("cuBLAS", "it fuses scales only with float8")
    elif work.epilogue.scales:
        yield Route("cuBLAS", _with_scales)
    else:
        for types in kinds:
            yield from gemm_routes(builder, work, Cublas(device), types)
        if has_odd_rows(builder, work):
            yield Route("cuBLAS on classes of rows", partial(add_odd_rows, blas=Cublas(device)))


def _with_scales(builder: PlanBuilder, work: Contraction) -> None:
    builder.choose(_float8_routes, with_tidy_scales(builder, work))


def _float8_routes(builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
    device = builder.model.device  # type: ignore[attr-defined]
    return gemm_routes(builder, work, Cublas(device), gemm_types(work, device)[0])
