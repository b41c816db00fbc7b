"""What cuBLAS can do for a product, what that costs, and how to batch round its defects."""

from __future__ import annotations

from typing import NamedTuple

from layoutbridge.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, promote
from layoutbridge.core.layout import PLAN_ALIGNMENT, alignment_of
from layoutbridge.engines.gpu.device import INT32_MAX, LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import Contraction
from layoutbridge.planning.gemm_routes import GemmTypes
from layoutbridge.planning.step import ONE, Gemm, GemmArgs, Product, volume

# Tables of up to 1 MiB reach the device without the host waiting for the stream.
MAX_POINTER_BATCH = (1 << 20) // 32
_POINTER_ARRAYS_SINCE = 120900
_CALL_SECONDS = 1.7 * LAUNCH_SECONDS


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
    return found if contraction.c is None else [*found, GemmTypes(reads, (FLOAT32,), vector=8)]


def _require_narrow_layout(product: Product, g: GemmArgs) -> None:
    """The kernels for 8-bit types take one order of operands, with whole vectors throughout."""
    if product.a.dtype.itemsize > 1:
        return
    steps = g.k, g.lda, g.ldb, *(x * product.out.dtype.itemsize for x in (g.m, g.ldc))
    aligned = alignment_of(*alignments(product), *steps) == PLAN_ALIGNMENT
    signed = product.a.dtype.is_exact and -1 in (product.alpha.sign, product.beta.sign)
    if (g.transa, g.transb) != ("T", "N") or not aligned or signed or len(product.batch) > 1:
        raise BackendError(f"cuBLAS has no {product.a.dtype} kernel for {g}.")


def _require_fusable(product: Product, g: GemmArgs, tables: bool) -> None:
    if product.fused is None:
        return
    bias, bias_axis, _, scales = product.fused
    dtype, narrow = product.out.dtype, product.a.dtype.itemsize == 1
    steps = (x * dtype.itemsize for x in (g.m, g.ldc))
    fusable = (
        dtype.accumulator == FLOAT32
        and not tables
        and len(product.batch) <= 1
        and not adds_to_half(product)
        and alignment_of(*alignments(product), *steps) == PLAN_ALIGNMENT
        and all(x is None or (narrow and x.dtype == FLOAT32) for x in scales)
    )
    if bias is not None:
        # There is one bias for each row of BLAS's result, and those must be the last axis.
        rows = product.n if g.swapped else product.m
        fusable &= bias.dtype == dtype and bias.alignment == PLAN_ALIGNMENT
        fusable &= rows == (bias_axis,) and not (narrow and dtype == FLOAT32)
    if not fusable:
        raise BackendError("cuBLAS cannot fuse this epilogue.")


def adds_to_half(product: Product) -> bool:
    """The fastest kernels round such a product before they add ``c``, so they are avoided."""
    return product.c is not None and product.out.dtype.itemsize == 2


def alignments(product: Product) -> tuple[int, ...]:
    """The bytes that cuBLAS may take to divide the address of each ``a``, ``b`` and ``out``."""
    # The kernels that round twice all need 16 bytes.
    limit = 8 if adds_to_half(product) else PLAN_ALIGNMENT
    found = [
        alignment_of(limit, x.alignment, *(axis.strides[i] * x.unit for axis in product.batch))
        for i, x in enumerate(product[:3])
    ]
    return found[0], found[1], min(found[2], (product.c or product.out).alignment)


class Cublas(NamedTuple):
    device: CudaDevice

    def roofline(self, product: Product) -> float:
        return self.device.roofline(product)

    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        g, batch = arguments, product.batch
        # The only fast algorithm for half types is wrong if rows lie 2**31 bytes apart.
        ld_unit = product.out.dtype.itemsize if product.a.dtype.itemsize == 2 else 1
        if max(g.m, g.n, g.k, g.batch, max(g.lda, g.ldb, g.ldc) * ld_unit) > INT32_MAX:
            raise BackendError(
                f"cuBLAS takes extents and leading dimensions below 2**31, but this needs {g}."
            )
        # Negative batch strides are undocumented, and zero ones overrun on capability 12.
        least = 1 if self.device.capability[0] == 12 else 0
        strided = not batch or min(batch[-1].strides) >= least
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
        _require_fusable(product, g, tables)
        launches = 2 if tables else volume(product.batch[:-1])
        seconds = launches * _CALL_SECONDS + self._seconds(product, g)
        return Gemm(product, arguments, tables, engine="cublas", seconds=seconds)

    def _seconds(self, product: Product, g: GemmArgs) -> float:
        device, size = self.device, product.a.dtype.itemsize
        count, m, n, k = product.sizes
        narrow, wide = sorted((m, n))
        computing_cost, moving_cost = self._slowdowns(product, g)
        rate = device.flop_rate(product.a.dtype, product.precision) / computing_cost
        bandwidth = device.bandwidth / moving_cost
        # Work is done in whole tiles, whose narrow side can shrink only so far.
        side = 8 if narrow <= 16 else 32 if narrow <= 32 else 64
        tiled = (narrow + -narrow % side) * (wide + -wide % (32 if wide <= 32 else 64))
        # Starting and finishing a tile costs as much as some more terms would.
        least = {4: 52, 8: 104 if count > 1 else 0}.get(size, 64)
        terms = max(k + -k % (32 if size <= 2 else 8) + 16, least)
        computing = product.flops * tiled / (m * n) * terms / k / rate
        # Each matrix of a batch reads a broadcast operand again, from the cache at best.
        rereading = count * (m * k + k * n + m * n) * size / (1.5 * bandwidth)
        moving = max(product.nbytes / bandwidth, rereading)
        if size > 2:
            moving = overlapped(moving, computing)
        # The sums of a batch are not split, so each takes its terms one after another.
        serial = k * {4: 3e-8, 8: 8e-9}.get(size, 0) * (count > 1)
        return max(computing, moving, serial, count * 3e-9)

    def _slowdowns(self, product: Product, g: GemmArgs) -> tuple[float, float]:
        """How many times slower than at its best the library computes, and moves memory."""
        dtype, (narrow, wide) = product.a.dtype, sorted(product.sizes[1:3])
        contiguous = (g.m if g.transa == "N" else g.k), (g.k if g.transb == "N" else g.n), g.m
        steps = [dtype.itemsize * extent for extent in (*contiguous, g.lda, g.ldb, g.ldc)]
        alignment, skinny = alignment_of(*alignments(product), *steps), 1 < narrow <= 16
        if dtype.itemsize <= 2:
            return {2: (6, 2.5), 4: (4.2, 1.4), 8: (2.2, 1.4)}.get(alignment, (1, 1))
        if dtype == FLOAT64 and self.device.has_float64_cores:
            moving = 1.4 if skinny and wide <= 32 else 1.35 if narrow > 32 and alignment < 16 else 1
            whole_sectors = alignment_of(*steps, limit=32) == 32
            return 1.35 if alignment < 16 else 1 if whole_sectors else 1.15, moving
        single = 1.6 if narrow <= 32 else 1.05 if alignment == 16 else 1.08
        return single if dtype == FLOAT32 else 1, 1.4 if skinny else 1
