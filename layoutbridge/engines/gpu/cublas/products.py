"""GEMMs: plain, strided, through pointer arrays, and with a fused epilogue."""

from __future__ import annotations

import numpy as np
from nvmath.bindings import cublasLt as lt

from layoutbridge.core.integers import round_up
from layoutbridge.cuda.upload import upload
from layoutbridge.engines.gpu.cublas.epilogue import adds_to_half, alignments, blas_scales
from layoutbridge.engines.gpu.cublas.matmul import Dimensions, described
from layoutbridge.engines.gpu.cublas.operation import Kind, operation_of
from layoutbridge.engines.gpu.vendor import (
    HostScalars,
    looped,
)
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.planning.loops import Buffer, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.step import Gemm


def gemm(step: Gemm, index: int) -> Launch:
    p, g = step.product, step.arguments
    order, aligned = ((B, A) if g.swapped else (A, B)), alignments(p)
    buffers = [(p.factors[i], i) for i in order] + [(p.c or p.out, OUT), (p.out, OUT)]
    (scales, vectors), (_, bias, activation) = blas_scales(p, g), p.epilogue
    types = buffers[0][0].dtype, buffers[1][0].dtype, p.out.dtype
    kind = Kind(
        types, g.transa, g.transb, bias is not None, activation, len(scales), vectors, p.precision,
        adds_to_half(p),
    )  # fmt: skip
    operation, tables = operation_of(kind, index), step.pointer_array
    dimensions = Dimensions(
        *(g.m, g.n, g.k, g.lda, g.ldb, g.ldc, volume(p.batch) if tables else g.batch),
        None if tables else (g.stride_a, g.stride_b, g.stride_c),
    )
    layouts, choice, workspace = described(
        operation, dimensions, (aligned[order[0]], aligned[order[1]], aligned[OUT])
    )
    host = HostScalars([p.alpha, None if p.c is None else p.beta], operation.scale_type)
    matmul, handle, fixed = lt.matmul, operation.handle, host.fixed
    direct = len(p.batch) <= 1 and not tables and not any(x.offset for x, _ in buffers)
    a, b, c, d = (buffer.slot for buffer, _ in buffers) if direct else range(4)

    def run(
        pointers: list[int],
        scalars: tuple[complex, ...],
        stream: int,
        descriptor: int = operation.descriptor,
    ) -> None:
        alpha, beta, _ = fixed or host.of(scalars)
        matmul(
            handle, descriptor, alpha, pointers[a], layouts.a, pointers[b], layouts.b, beta,
            pointers[c], layouts.c, pointers[d], layouts.c, choice.address,
            pointers[-1] if workspace else 0, workspace, stream,
        )  # fmt: skip

    if tables:
        return _through_tables(run, p, buffers, workspace)
    if not operation.pointers:
        return Launch(run if direct else looped(run, p.batch[:-1], buffers), workspace)
    tensors = [(x.slot, x.offset) for x in (*scales, bias) if x is not None]
    places = [(x.slot, x.offset) for x, _ in buffers]

    def with_epilogue(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        entry = operation.pointing_at(tuple([pointers[slot] + by for slot, by in tensors]))
        if not direct:
            pointers = [*(pointers[slot] + by for slot, by in places), pointers[-1]]
        run(pointers, scalars, stream, entry[0])
        operation.idle.append(entry)

    return Launch(with_epilogue, workspace)


def _through_tables(
    run: Run, product: Product, buffers: list[tuple[Buffer, int]], workspace: int
) -> Launch:
    """Upload the address of every matrix to the end of the workspace, then run."""
    # Without a separate c, its table is that of out.
    distinct = list(dict.fromkeys(buffers))
    extents = [axis.extent for axis in product.batch]
    steps = np.array([[axis.strides[at] * x.unit for axis in product.batch] for x, at in distinct])
    count, start = volume(product.batch), round_up(workspace, 256)
    tables = [start + 8 * count * distinct.index(buffer) for buffer in buffers]
    # The workspace itself comes last.
    tables.append(0)
    offsets = steps @ np.indices(extents).reshape(len(extents), count)
    offsets += np.array([[x.offset] for x, _ in distinct])
    slots = [x.slot for x, _ in distinct]

    def with_tables(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        base = pointers[-1]
        upload(offsets + np.array([[pointers[slot]] for slot in slots]), base + start, stream)
        run([base + table for table in tables], scalars, stream)

    return Launch(with_tables, start + offsets.nbytes, offsets.nbytes)
