"""What cuBLAS can do for a product, what that costs, and how to batch round its defects."""

from __future__ import annotations

from typing import NamedTuple

from layoutbridge.dtypes import FLOAT32
from layoutbridge.errors import BackendError
from layoutbridge.layout import PLAN_ALIGNMENT, alignment_of
from layoutbridge.planning.cuda_device import INT32_MAX, LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.draft import Job
from layoutbridge.planning.gemm_routes import GemmTypes
from layoutbridge.planning.steps import Gemm, GemmArgs, Product, volume

# Tables of up to 1 MiB reach the device without the host waiting for the stream.
MAX_POINTER_BATCH = (1 << 20) // 32
_POINTER_ARRAYS_SINCE = 120900


def gemm_types(job: Job) -> list[GemmTypes]:
    """The kinds of GEMM that do a job's arithmetic."""
    a, b, work = job.a.buffer.dtype, job.b.buffer.dtype, job.work
    if work.is_exact:
        return []
    reads = a if a == b and a.accumulator == work else work
    if reads.itemsize > 2:
        return [GemmTypes(reads, (reads,))]
    through_float32 = [] if job.c is None else [GemmTypes(reads, (FLOAT32,), vector=8)]
    return [GemmTypes(reads, (reads, FLOAT32), vector=8), *through_float32]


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
        launches = 2 if tables else volume(product.batch[:-1])
        seconds = launches * LAUNCH_SECONDS * (1 if launches == 1 else 2) + self._seconds(
            product, g
        )
        return Gemm(product, arguments, tables, engine="cublas", seconds=seconds)

    def _seconds(self, product: Product, g: GemmArgs) -> float:
        device, size = self.device, product.a.dtype.itemsize
        count, m, n, k = product.sizes
        rate, bandwidth = device.flop_rate(product.a.dtype, product.precision), device.bandwidth
        tile, depth = (64, 32) if size == 2 else (32, 8)
        if size == 2:
            contiguous = (g.m if g.transa == "N" else g.k), (g.k if g.transb == "N" else g.n), g.m
            steps = (2 * extent for extent in (*contiguous, g.lda, g.ldb, g.ldc))
            alignment = alignment_of(*alignments(product), *steps)
            rate /= {16: 1, 2: 6}.get(alignment, 2.2)
            bandwidth /= {16: 1, 2: 2.5}.get(alignment, 1.4)
        # Work is done in whole tiles, whose narrow side can shrink only so far.
        narrow, wide = sorted((m, n))
        tiled = (narrow + -narrow % 8 if narrow <= 16 else narrow + -narrow % tile) * (
            wide + -wide % tile
        )
        computing = product.flops * tiled / (m * n) * (k + -k % depth) / k / rate
        # Each matrix of a batch reads a broadcast operand again, from the cache at best.
        rereading = count * (m * k + k * n + m * n) * size / (1.5 * bandwidth)
        moving = max(product.nbytes / bandwidth, rereading)
        if size > 2 and 1 < narrow <= 16:
            moving *= 1.6
        return max(computing, moving, count * 3e-9)
