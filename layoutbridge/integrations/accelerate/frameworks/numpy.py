"""NumPy's ``matmul`` and ``@``, ``dot``, ``tensordot`` and ``einsum``."""

from __future__ import annotations

from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from layoutbridge.core.dtypes import BFLOAT16, FLOAT16, to_numpy
from layoutbridge.core.layout import TensorSpec
from layoutbridge.core.memory import address_of
from layoutbridge.exchange.adapter import Adapter, Allocator
from layoutbridge.exchange.numpy.adapter import ADAPTER, NumPyAdapter
from layoutbridge.integrations.accelerate.calls import (
    Call,
    Declined,
    Framework,
    Function,
    Outline,
    Run,
    Tensors,
)
from layoutbridge.integrations.accelerate.frameworks import arrays
from layoutbridge.integrations.accelerate.gates import Gate
from layoutbridge.integrations.accelerate.work import Loop, Work, left_to_right, matrix_modes
from layoutbridge.problem.settings import Path

ARRAY, TRAITS = np.ndarray, attrgetter("shape", "strides", "dtype", "dtype.num")
# Before this release, matmul used a loop of its own on matrices that BLAS cannot read.
_COPIES_FOR_BLAS = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
# From this one on, dot warns if its second operand is a stack and its first is no vector.
_DEPRECATES_STACKS = np.lib.NumpyVersion(np.__version__) >= "2.6.0.dev0"


class _Results(NumPyAdapter):
    """Allocates as NumPy's own call does: an array that owns its memory can be resized."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    def allocator(self, spec: TensorSpec) -> Allocator:
        if not self._outline.owns_memory and spec.nbytes >= self.aligned_from:
            return super().allocator(spec)
        (shape, strides), dtype = spec.byte_layout, to_numpy(spec.dtype)

        def allocate(stream: int) -> tuple[Any, int]:
            result = np.ndarray(shape, dtype, None, 0, strides)
            return result, address_of(result)

        return allocate

    def publish(self, result: Any, stream: int | None) -> Any:
        return result[()] if self._outline.is_scalar else result


class NumPy(Framework):
    title, adapter = "NumPy", ADAPTER
    size: Any = staticmethod(attrgetter("size"))

    def same_memory(self, tensors: Tensors) -> bool:
        return len(tensors) == 2 and address_of(tensors[0]) == address_of(tensors[1])

    def obstacle(self, tensors: Tensors, out: Any) -> str | None:
        for x in tensors:
            if x.dtype.metadata is not None:
                return "its type has metadata"
        if out is not None:
            if not (out.flags.c_contiguous and out.flags.writeable):
                return "out is transposed, strided or read-only"
            if any(np.may_share_memory(out, x) for x in tensors):
                return "out may overlap an operand"
        return None

    def zeros(self, spec: TensorSpec, like: Any) -> Any:
        first, end = spec.span
        memory = np.zeros(end - first, np.uint8)
        return np.ndarray(spec.shape, like.dtype, memory, -first, spec.byte_layout.strides)

    def outline(self, result: Any) -> Outline:
        spec = self.spec(result)
        if not spec.layout.is_contiguous or min(spec.strides, default=0) < 0:
            raise Declined("its result has gaps")
        # C's long and long long are equally wide, but give scalars of different classes.
        if spec.dtype.kind == "?" or result.dtype.char != to_numpy(spec.dtype).char:
            raise Declined(f"its type is {result.dtype.type.__name__}")
        return Outline(spec, isinstance(result, np.generic), result.base is None)

    def result_adapter(self, outline: Outline) -> Adapter:
        return _Results(outline)

    def checked_bytes(self, call: Call, outline: Outline) -> int:
        is_silent = outline.spec.dtype.is_exact or (_is_loop(call) and not call.regroups)
        return 0 if is_silent else outline.spec.nbytes

    def finished(self, run: Run, call: Call, outline: Outline) -> Run:
        """NumPy warns of overflow and invalid values, so it computes whatever has any."""
        if not self.checked_bytes(call, outline):
            return run
        is_finite = _all_finite if outline.spec.dtype == FLOAT16 else _sum_is_finite

        def checked(tensors: Tensors, out: Any) -> Any:
            if np.geterr()["under"] != "ignore":
                return None
            result = run(tensors, out)
            return result if result is None or is_finite(result) else None

        return checked


def _is_loop(call: Call) -> bool:
    return isinstance(call.function, Einsum) and call.function.path(call) is None


def _sum_is_finite(x: Any) -> bool:
    """The quickest pass that NumPy has, and one that never warns."""
    total = np.einsum("i->", x.ravel("K")).item()
    return bool(total - total == 0)


def _all_finite(x: Any) -> bool:
    """NumPy's own test goes through float16 one number at a time."""
    return bool((x.ravel("K").view(np.uint16) & 0x7FFF).max() < 0x7C00)


def require_own_types(call: Call) -> None:
    if any(spec.dtype == BFLOAT16 for spec in call.specs):
        raise Declined("NumPy's rules for bfloat16 are those of another library")
    if call.out is not None and any(spec.dtype != call.out.dtype for spec in call.specs):
        raise Declined("out has another type than the operands")


class _Matmul(Function):
    def trace(self, call: Call, work: Work) -> None:
        require_own_types(call)
        (a, b), (batch, m, n, k) = work.terms, matrix_modes(call, work)
        count = work.volume(batch)
        work.gemm(a, b, [], m, n, k)
        sizes = work.gemms.pop()[1:]
        casts = [x.term for x in work.copies if x.is_cast]
        unread = [x for x in work.copies if not x.is_cast]
        work.copies.clear()
        for term in casts:
            work.copy(term, [*term.strides])
        if not work.has_blas or not k or (unread and not (_COPIES_FOR_BLAS and m and n)):
            terms = work.volume([*batch, *m, *n, *k])
            work.loops.append(Loop(terms, 2, max(sizes[2], 4), True))
        else:
            work.copies += [x._replace(nbytes=count * x.nbytes) for x in unread]
            work.gemms.append((count, *sizes))


class _Dot(arrays.Dot):
    def trace(self, call: Call, work: Work) -> None:
        require_own_types(call)
        a, b = (len(spec.shape) for spec in call.specs)
        if _DEPRECATES_STACKS and a > 1 and b > 2:
            raise Declined("NumPy warns that this use of dot is deprecated")
        if max(a, b) <= 2:
            super().trace(call, work)
        else:
            # Each element of the result is a call of its own.
            k = work.extents[call.equation.inputs[0][-1]]
            work.gemms.append((work.volume(work.output), 1, 1, k))


class _Tensordot(arrays.Tensordot):
    def trace(self, call: Call, work: Work) -> None:
        require_own_types(call)
        super().trace(call, work)


class Einsum(arrays.Einsum):
    def path(self, call: Call) -> Path | None:
        if (optimize := self.options(call).get("optimize", False)) is False:
            return None
        return searched_path(call, optimize)

    def alternatives(self, call: Call) -> list[tuple[str, Call]]:
        optimized = call._replace(detail=(*call.detail, ("optimize", True)))
        return [("optimize=True", optimized)] if self.path(call) is None else []

    def trace(self, call: Call, work: Work) -> None:
        require_own_types(call)
        if (path := self.path(call)) is None:
            work.loop(work.terms, work.output)
        else:
            work.einsum(path, None)


def searched_path(call: Call, optimize: Any) -> Path:
    if len(call.specs) <= 2 and optimize is True:
        return left_to_right(len(call.specs))
    return _path(call.detail[0], tuple(spec.shape for spec in call.specs), optimize)


@lru_cache(maxsize=16)
def _path(labels: Any, shapes: tuple[Any, ...], optimize: Any) -> Path:
    operands = [np.broadcast_to(0.0, shape) for shape in shapes]
    optimize = list(optimize) if type(optimize) is tuple else optimize
    return tuple(np.einsum_path(*arrays.arranged(labels, operands), optimize=optimize)[0][1:])


def gates() -> list[Gate]:
    framework, made = NumPy(), []
    for name, kind, hook in (
        ("matmul", _Matmul, arrays.pair_hook),
        ("dot", _Dot, arrays.pair_hook),
        ("tensordot", _Tensordot, arrays.tensordot_hook),
        ("einsum", Einsum, arrays.einsum_hook),
    ):
        function = kind(f"numpy.{name}", framework, getattr(np, name))
        made.append(Gate(function.original, hook(function, ARRAY, TRAITS), function))
    return made
