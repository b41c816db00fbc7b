"""GEMMs and copies by cuBLASLt, which takes its stream and workspace with each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType, Operation

from layoutbridge.backends import Launch, Run
from layoutbridge.backends.vendor import (
    DATA_TYPES,
    WORKSPACE_LIMIT,
    Descriptors,
    HostScalars,
    looped,
)
from layoutbridge.cuda.upload import upload
from layoutbridge.dtypes import FLOAT32, FLOAT64, DType
from layoutbridge.errors import BackendError
from layoutbridge.planning.cublas import adds_to_half, alignments
from layoutbridge.planning.cuda_device import INT32_MAX
from layoutbridge.planning.steps import Buffer, Gemm, Product, Step, volume
from layoutbridge.planning.transform import Transform

_Layout = lt.MatrixLayoutAttribute
_Preference = lt.MatmulPreferenceAttribute
_Config = lt.MatmulAlgoConfigAttribute
_CANDIDATES = 8

# This algorithm is wrong for some uneven splits of k, and for rows over 2**31 bytes apart.
_DEFECTIVE = 66
_SPLIT_GRAIN = 128


def prepare(step: Step, index: int) -> Launch:
    if isinstance(step, Transform):
        return _transform(step, index)
    if isinstance(step, Gemm):
        return _gemm(step, index)
    raise BackendError(f"cuBLAS cannot run the step '{step}'.")


@cache
def _handle(index: int) -> int:
    return int(lt.create())


def _set(setter: Callable[..., None], target: int, attribute: int, value: int, kind: str) -> None:
    stored = np.array(value, kind)
    setter(target, attribute, stored.ctypes.data, stored.nbytes)


def _layout(
    owner: Descriptors,
    dtype: DType,
    rows: int,
    columns: int,
    ld: int,
    batch: int,
    stride: int | None,
) -> int:
    """Describe a batch of column-major matrices. Without a stride, it is a pointer array."""
    layout = lt.matrix_layout_create(DATA_TYPES[dtype], rows, columns, ld)
    owner.own(layout, lt.matrix_layout_destroy)
    _set(lt.matrix_layout_set_attribute, layout, _Layout.BATCH_COUNT, batch, "i4")
    if stride is None:
        mode = lt.BatchMode.POINTER_ARRAY
        _set(lt.matrix_layout_set_attribute, layout, _Layout.BATCH_MODE, mode, "u4")
    elif batch > 1:
        _set(lt.matrix_layout_set_attribute, layout, _Layout.STRIDED_BATCH_OFFSET, stride, "i8")
    return int(layout)


def _transform(step: Transform, index: int) -> Launch:
    owner, handle = Descriptors(), _handle(index)
    *loops, batch, columns, rows = step.axes
    source, out = step.buffers
    stored = (columns, rows) if step.transposed else (rows, columns)
    read, written = (
        _layout(
            *(owner, buffer.dtype, down.extent, across.extent),
            across.strides[i] if across.extent > 1 else down.extent,
            batch.extent,
            batch.strides[i],
        )
        for i, (buffer, (down, across)) in enumerate([(source, stored), (out, (rows, columns))])
    )
    scale_type = out.dtype.accumulator
    descriptor = lt.matrix_transform_desc_create(DATA_TYPES[scale_type])
    owner.own(descriptor, lt.matrix_transform_desc_destroy)
    if step.transposed:
        transa = lt.MatrixTransformDescAttribute.TRANSA
        _set(lt.matrix_transform_desc_set_attribute, descriptor, transa, Operation.T, "i4")
    host = HostScalars([step.scales[0], None], scale_type)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int, _: Any = owner) -> None:
        alpha, zero, _ = host.fixed or host.of(scalars)
        lt.matrix_transform(
            handle, descriptor, alpha, pointers[0], read, zero, 0, 0, pointers[1], written, stream
        )

    return Launch(looped(run, tuple(loops), [(source, 0), (out, 1)]))


def _compute_type(product: Product) -> int:
    part = product.a.dtype.component
    if part == FLOAT64:
        return int(ComputeType.COMPUTE_64F)
    if part != FLOAT32:
        return int(ComputeType.COMPUTE_32F)
    # The pedantic type is as fast, and no environment variable can turn it into TF32.
    tf32 = product.precision == "tf32"
    return int(ComputeType.COMPUTE_32F_FAST_TF32 if tf32 else ComputeType.COMPUTE_32F_PEDANTIC)


def _gemm(step: Gemm, index: int) -> Launch:
    p, g = step.product, step.arguments
    owner, handle = Descriptors(), _handle(index)
    scale_type = p.a.dtype.accumulator
    operation = lt.matmul_desc_create(_compute_type(p), DATA_TYPES[scale_type])
    owner.own(operation, lt.matmul_desc_destroy)
    for name, flag in (("TRANSA", g.transa), ("TRANSB", g.transb)):
        _set(
            lt.matmul_desc_set_attribute,
            operation,
            lt.MatmulDescAttribute[name],
            Operation[flag],
            "i4",
        )
    batch = volume(p.batch) if step.pointer_array else g.batch
    a_layout, b_layout, c_layout = (
        _layout(owner, dtype, *shape, ld, batch, None if step.pointer_array else stride)
        for dtype, shape, ld, stride in (
            (p.a.dtype, (g.m, g.k) if g.transa == "N" else (g.k, g.m), g.lda, g.stride_a),
            (p.b.dtype, (g.k, g.n) if g.transb == "N" else (g.n, g.k), g.ldb, g.stride_b),
            (p.out.dtype, (g.m, g.n), g.ldc, g.stride_c),
        )
    )
    first, second = (1, 0) if g.swapped else (0, 1)
    aligned = alignments(p)
    described = handle, operation, a_layout, b_layout, c_layout, c_layout
    chosen = _algorithm(owner, described, step, (aligned[first], aligned[second], aligned[2]))
    algorithm, workspace = chosen.ctypes.data, int(chosen["workspace_size"][0])
    host = HostScalars([p.alpha, None if p.c is None else p.beta], scale_type)
    matmul, held = lt.matmul, (owner, chosen)

    def launcher(a: int, b: int, c: int, d: int) -> Run:
        def run(
            pointers: list[int], scalars: tuple[complex, ...], stream: int, _: Any = held
        ) -> None:
            alpha, beta, _ = host.fixed or host.of(scalars)
            matmul(
                handle, operation, alpha, pointers[a], a_layout, pointers[b], b_layout, beta,
                pointers[c], c_layout, pointers[d], c_layout, algorithm,
                pointers[-1] if workspace else 0, workspace, stream,
            )  # fmt: skip

        return run

    buffers = [((p.a, p.b)[i], i) for i in (first, second)] + [(p.c or p.out, 2), (p.out, 2)]
    if step.pointer_array:
        return _through_tables(launcher(0, 1, 2, 3), p, buffers, workspace)
    if len(p.batch) > 1 or any(buffer.offset for buffer, _ in buffers):
        return Launch(looped(launcher(0, 1, 2, 3), p.batch[:-1], buffers), workspace)
    return Launch(launcher(*(buffer.slot for buffer, _ in buffers)), workspace)


def _through_tables(
    run: Run, product: Product, buffers: list[tuple[Buffer, int]], workspace: int
) -> Launch:
    """Upload the address of every matrix to the end of the workspace, then run."""
    # Without a separate c, its table is that of out.
    distinct = list(dict.fromkeys(buffers))
    extents = [axis.extent for axis in product.batch]
    steps = np.array([[axis.strides[at] * x.unit for axis in product.batch] for x, at in distinct])
    count, start = volume(product.batch), workspace + -workspace % 256
    tables = [start + 8 * count * distinct.index(buffer) for buffer in buffers]
    offsets = steps @ np.indices(extents).reshape(len(extents), count)

    def with_tables(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        base = pointers[-1]
        upload(offsets + [[pointers[x.slot] + x.offset] for x, _ in distinct], base + start, stream)
        run([*(base + table for table in tables), base], scalars, stream)

    return Launch(with_tables, start + offsets.nbytes)


def _algorithm(
    owner: Descriptors, described: tuple[int, ...], step: Gemm, aligned: tuple[int, int, int]
) -> np.ndarray[Any, Any]:
    """The library's first choice that is safe, as an array of one heuristic result."""
    preference = owner.own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
    for attribute, value, kind in (
        (_Preference.MAX_WORKSPACE_BYTES, WORKSPACE_LIMIT, "u8"),
        # The other schemes would keep partial sums in the output's type.
        (_Preference.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE, "u4"),
        (_Preference.MIN_ALIGNMENT_A_BYTES, aligned[0], "u4"),
        (_Preference.MIN_ALIGNMENT_B_BYTES, aligned[1], "u4"),
        (_Preference.MIN_ALIGNMENT_C_BYTES, aligned[2], "u4"),
        (_Preference.MIN_ALIGNMENT_D_BYTES, aligned[2], "u4"),
    ):
        _set(lt.matmul_preference_set_attribute, preference, attribute, value, kind)
    results, found = np.zeros(_CANDIDATES, lt.matmul_heuristic_result_dtype), np.zeros(1, "i4")
    lt.matmul_algo_get_heuristic(
        *described, preference, _CANDIDATES, results.ctypes.data, found.ctypes.data
    )
    candidates = [results[i : i + 1].copy() for i in range(found[0])]
    for candidate in candidates:
        if _is_safe(candidate, step):
            return candidate
    # Every choice splits k unevenly. Splitting it evenly, if only in one, needs less workspace.
    for candidate in candidates:
        k, splits = step.arguments.k, _read_config(candidate, _Config.SPLITK_NUM)
        even = next((s for s in range(splits, 1, -1) if k % (s * _SPLIT_GRAIN) == 0), 1)
        setter, algorithm = lt.matmul_algo_config_set_attribute, candidate.ctypes.data
        _set(setter, algorithm, _Config.SPLITK_NUM, even, "i4")
        if even == 1:
            _set(setter, algorithm, _Config.REDUCTION_SCHEME, lt.ReductionScheme.NONE, "u4")
        if _is_safe(candidate, step):
            return candidate
    raise BackendError(f"cuBLAS has no sound algorithm for the step '{step}'.")


def _read_config(candidate: np.ndarray[Any, Any], attribute: int) -> int:
    value, written = np.zeros(1, "i4"), np.zeros(1, "u8")
    lt.matmul_algo_config_get_attribute(
        candidate.ctypes.data, attribute, value.ctypes.data, value.nbytes, written.ctypes.data
    )
    return int(value[0])


def _is_safe(candidate: np.ndarray[Any, Any], step: Gemm) -> bool:
    if _read_config(candidate, _Config.ID) != _DEFECTIVE:
        return True
    g, splits = step.arguments, _read_config(candidate, _Config.SPLITK_NUM)
    even = splits in (0, 1) or (splits > 1 and g.k % (splits * _SPLIT_GRAIN) == 0)
    near = max(g.lda, g.ldb, g.ldc) * step.product.out.dtype.itemsize <= INT32_MAX
    return even and near and not adds_to_half(step.product)
