"""CuPy's ``matmul`` and ``@``, ``dot``, ``tensordot`` and ``einsum``."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import cupy

from layoutbridge.core.layout import TensorSpec
from layoutbridge.exchange.cupy.adapter import ADAPTER
from layoutbridge.integrations.accelerate.calls import Call, Declined, Framework, Function, Tensors
from layoutbridge.integrations.accelerate.frameworks import arrays
from layoutbridge.integrations.accelerate.gates import CodeGate, Gate, MethodGate
from layoutbridge.integrations.accelerate.work import Work, left_to_right, matrix_modes
from layoutbridge.problem.settings import Path


class _CuPy(Framework):
    title, adapter = "CuPy", ADAPTER
    # Nobody watches CuPy, and its arrays are all dense: ``callable`` and ``bool`` give False.
    reader = (
        cupy.ndarray, cupy.ndarray, callable, bool, bool, attrgetter("shape"), attrgetter("dtype"),
        type, cupy.ndarray, attrgetter("strides"), callable,
    )  # fmt: skip

    def gpu_of(self, x: Any) -> int | None:
        return int(x.data.device_id)

    def same_memory(self, tensors: Tensors) -> bool:
        return len(tensors) == 2 and tensors[0].data.ptr == tensors[1].data.ptr

    def obstacle(self, tensors: Tensors, out: Any) -> str | None:
        if out is not None:
            return "it has out="
        if tensors[0].data.device_id != cupy.cuda.runtime.getDevice():
            return "its arrays are not on the current device"
        if (stream := cupy.cuda.get_current_stream()).ptr and stream.is_capturing():
            return "a CUDA graph is being captured"
        linalg = cupy._core._routines_linalg
        if linalg.get_compute_type(cupy.float32) > linalg.COMPUTE_TYPE_PEDANTIC:
            return "CuPy is set to round float32"
        return None

    def zeros(self, spec: TensorSpec, like: Any) -> Any:
        first, end = spec.span
        memory = cupy.zeros(end - first, cupy.uint8)
        return cupy.ndarray(spec.shape, like.dtype, memory.data - first, spec.byte_layout.strides)


class _Matmul(Function):
    depth = 3

    def trace(self, call: Call, work: Work) -> None:
        (a, b), (batch, m, n, k) = work.terms, matrix_modes(call, work)
        if max(len(spec.shape) for spec in call.specs) <= 2:
            work.gemm(a, b, [], m, n, k, gapless=True)
            return
        # Stacks are made row-major, and broadcast through tables of addresses.
        for term in work.terms:
            if work.folded(term, [*term.strides]) != 1:
                work.copy(term, [*term.strides])
        work.gemms.append((work.volume(batch), work.volume(m), work.volume(n), work.volume(k)))


class _Einsum(arrays.Einsum):
    def path(self, call: Call) -> Path | None:
        if self.options(call).get("optimize", False) is not False and len(call.specs) > 2:
            raise Declined("CuPy searches for the order of contraction itself")
        return left_to_right(len(call.specs))

    def trace(self, call: Call, work: Work) -> None:
        work.einsum(self.path(call) or (), work.stepped(range(len(work.extents))))


def gates() -> list[Gate]:
    framework, traits = _CuPy(), attrgetter("shape", "strides", "dtype", "data.device_id")
    made: list[Gate] = []
    function: Function
    for name, kind, hook in (
        ("dot", arrays.Dot, arrays.pair_hook),
        ("tensordot", arrays.Tensordot, arrays.tensordot_hook),
        ("einsum", _Einsum, arrays.einsum_hook),
    ):
        function = kind(f"cupy.{name}", framework, getattr(cupy, name))
        function.depth = 2
        made.append(CodeGate(function.original, hook(function, cupy.ndarray, traits), function))
    # The operator goes straight to compiled code.
    function = _Matmul("cupy.matmul", framework, cupy.ndarray.__matmul__)
    function.depth, operator = 2, arrays.pair_hook(function, cupy.ndarray, traits)
    made.append(MethodGate(cupy.ndarray, "__matmul__", operator, function))
    matmul, function = cupy.matmul, _Matmul("cupy.matmul", framework, cupy.matmul)
    multiply = arrays.pair_hook(function, cupy.ndarray, traits)

    def hook_of_class(ufunc: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """``matmul`` shares its ``__call__`` with every generalised ufunc."""
        return multiply(*arguments, **keywords) if ufunc is matmul else None

    return [*made, CodeGate(type(matmul).__call__, hook_of_class, function)]
