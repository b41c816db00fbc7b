"""GEMMs: plain, strided, through pointer arrays, and with a fused epilogue."""

from __future__ import annotations

from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType, Operation

from layoutbridge.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from layoutbridge.core.integers import round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.cuda.upload import upload
from layoutbridge.engines.gpu.cublas.algorithms import choose_algorithm
from layoutbridge.engines.gpu.cublas.descriptors import handle_of, matrix_layout, set_attribute
from layoutbridge.engines.gpu.cublas.epilogue import alignments, blas_scales
from layoutbridge.engines.gpu.vendor import (
    DATA_TYPES,
    Descriptors,
    HostScalars,
    looped,
)
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.exchange.numpy.adapter import address_of
from layoutbridge.planning.loops import Buffer, volume
from layoutbridge.planning.product import Product
from layoutbridge.planning.step import Gemm
from layoutbridge.problem.epilogue import ACTIVATIONS

_Attribute = lt.MatmulDescAttribute
# Stands in for an address while an algorithm is chosen, which looks only at its alignment.
_ALIGNED = 4096 + PLAN_ALIGNMENT


def _compute_type(product: Product) -> int:
    part = product.a.dtype.component
    if part.is_exact:
        return int(ComputeType.COMPUTE_32I)
    if part == FLOAT64:
        return int(ComputeType.COMPUTE_64F)
    if part != FLOAT32:
        return int(ComputeType.COMPUTE_32F)
    # The pedantic type is as fast, and no environment variable can turn it into TF32.
    tf32 = product.precision == "tf32"
    return int(ComputeType.COMPUTE_32F_FAST_TF32 if tf32 else ComputeType.COMPUTE_32F_PEDANTIC)


def _scale_type(product: Product) -> DType:
    return INT32 if product.a.dtype.is_exact else product.a.dtype.accumulator


def _fused_pointers(step: Gemm) -> list[tuple[int, Buffer]]:
    """The attributes that hold the addresses of an epilogue's tensors."""
    scales, _ = blas_scales(step.product, step.arguments)
    pairs = [*zip(("A_SCALE_POINTER", "B_SCALE_POINTER"), scales, strict=False)]
    pairs += [("BIAS_POINTER", bias)] if (bias := step.product.epilogue.bias) else []
    return [(_Attribute[name], buffer) for name, buffer in pairs]


def _operation(owner: Descriptors, step: Gemm) -> int:
    p, g, setter = step.product, step.arguments, lt.matmul_desc_set_attribute
    operation = lt.matmul_desc_create(_compute_type(p), DATA_TYPES[_scale_type(p)])
    owner.own(operation, lt.matmul_desc_destroy)
    set_attribute(setter, operation, _Attribute.TRANSA, Operation[g.transa], "i4")
    set_attribute(setter, operation, _Attribute.TRANSB, Operation[g.transb], "i4")
    _, bias, activation = p.epilogue
    if parts := [*filter(None, [activation and ACTIVATIONS[activation].cublas, bias and "BIAS"])]:
        set_attribute(setter, operation, _Attribute.EPILOGUE, lt.Epilogue["_".join(parts)], "u4")
    if blas_scales(p, g)[1]:
        for mode in (_Attribute.A_SCALE_MODE, _Attribute.B_SCALE_MODE):
            set_attribute(setter, operation, mode, lt.MatmulMatrixScale.OUTER_VEC_32F, "i4")
    for attribute, _ in _fused_pointers(step):
        set_attribute(setter, operation, attribute, _ALIGNED, "u8")
    return int(operation)


def gemm(step: Gemm, index: int) -> Launch:
    p, g = step.product, step.arguments
    owner, handle = Descriptors(), handle_of(index)
    order = (1, 0) if g.swapped else (0, 1)
    buffers = [(p.factors[i], i) for i in order] + [(p.c or p.out, 2), (p.out, 2)]
    batch = volume(p.batch) if step.pointer_array else g.batch
    a_layout, b_layout, c_layout = (
        matrix_layout(owner, x.dtype, *shape, ld, batch, None if step.pointer_array else stride)
        for x, shape, ld, stride in (
            (buffers[0][0], (g.m, g.k) if g.transa == "N" else (g.k, g.m), g.lda, g.stride_a),
            (buffers[1][0], (g.k, g.n) if g.transb == "N" else (g.n, g.k), g.ldb, g.stride_b),
            (p.out, (g.m, g.n), g.ldc, g.stride_c),
        )
    )
    first, aligned = _operation(owner, step), alignments(p)
    described = handle, first, a_layout, b_layout, c_layout, c_layout
    chosen = choose_algorithm(
        owner, described, step, index, (aligned[order[0]], aligned[order[1]], aligned[2])
    )
    algorithm, workspace = address_of(chosen), int(chosen["workspace_size"][0])
    host = HostScalars([p.alpha, None if p.c is None else p.beta], _scale_type(p))
    matmul, held, fixed = lt.matmul, (owner, chosen), host.fixed
    direct = len(p.batch) <= 1 and not step.pointer_array and not any(x.offset for x, _ in buffers)
    a, b, c, d = (buffer.slot for buffer, _ in buffers) if direct else range(4)

    def launcher(operation: int) -> Launch:
        def run(
            pointers: list[int], scalars: tuple[complex, ...], stream: int, _: Any = held
        ) -> None:
            alpha, beta, _ = fixed or host.of(scalars)
            matmul(
                handle, operation, alpha, pointers[a], a_layout, pointers[b], b_layout, beta,
                pointers[c], c_layout, pointers[d], c_layout, algorithm,
                pointers[-1] if workspace else 0, workspace, stream,
            )  # fmt: skip

        if step.pointer_array:
            return _through_tables(run, p, buffers, workspace, index)
        return Launch(run if direct else looped(run, p.batch[:-1], buffers), workspace)

    varying = _fused_pointers(step)
    if not varying:
        return launcher(first)
    # These addresses are part of the descriptor, so each thread in flight needs its own.
    idle = [(first, launcher(first).run)]

    def with_epilogue(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        try:
            operation, run = idle.pop()
        except IndexError:
            operation = _operation(owner, step)
            run = launcher(operation).run
        for attribute, buffer in varying:
            address = pointers[buffer.slot] + buffer.offset
            set_attribute(lt.matmul_desc_set_attribute, operation, attribute, address, "u8")
        run(pointers, scalars, stream)
        idle.append((operation, run))

    return Launch(with_epilogue, workspace)


def _through_tables(
    run: Run, product: Product, buffers: list[tuple[Buffer, int]], workspace: int, index: int
) -> Launch:
    """Upload the address of every matrix to the end of the workspace, then run."""
    # Without a separate c, its table is that of out.
    distinct = list(dict.fromkeys(buffers))
    extents = [axis.extent for axis in product.batch]
    steps = np.array([[axis.strides[at] * x.unit for axis in product.batch] for x, at in distinct])
    count, start = volume(product.batch), round_up(workspace, 256)
    tables = [start + 8 * count * distinct.index(buffer) for buffer in buffers]
    offsets = steps @ np.indices(extents).reshape(len(extents), count)
    offsets += np.array([[x.offset] for x, _ in distinct])
    slots = [x.slot for x, _ in distinct]

    def with_tables(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        base = pointers[-1]
        upload(
            offsets + np.array([pointers[slot] for slot in slots])[:, None],
            base + start,
            index,
            stream,
        )
        run([*(base + table for table in tables), base], scalars, stream)

    return Launch(with_tables, start + offsets.nbytes, offsets.nbytes)
