"""One GEMM's layouts and algorithm. A new shape costs a few microseconds."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, NamedTuple

from nvmath.bindings import cublasLt as lt

from layoutbridge.core.integers import size_class
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.cublas import algorithms
from layoutbridge.engines.gpu.cublas.descriptors import set_batch
from layoutbridge.engines.gpu.cublas.operation import Operation
from layoutbridge.engines.registry import Unavailable

# The library's own choice takes up to 120 us. Below this many multiplications that would show,
# so the choice for a class of sizes serves, and for tiny products a coarser class.
_CLASSED, _COARSE = 1 << 33, 1 << 27
# A lone matrix takes a whole tile, however small it is.
_TILE = 32
_MOST_CLASSES = 1 << 14
_fine = lru_cache(maxsize=1 << 12)(partial(size_class, bits=3))
_UNKNOWN: Any = object()
_create, _destroy = lt.matrix_layout_create, lt.matrix_layout_destroy


class Dimensions(NamedTuple):
    """As BLAS names them. Without ``strides``, a batch goes through tables of addresses."""

    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    batch: int
    strides: tuple[int, int, int] | None


class Layouts:
    __slots__ = ("a", "b", "c")

    def __init__(self, operation: Operation, dimensions: Any) -> None:
        m, n, k, lda, ldb, ldc, batch, strides = dimensions
        (a, b, c), (a_turned, b_turned) = operation.codes, operation.turned
        self.a = _create(a, k, m, lda) if a_turned else _create(a, m, k, lda)
        self.b = _create(b, n, k, ldb) if b_turned else _create(b, k, n, ldb)
        self.c = _create(c, m, n, ldc)
        if batch > 1 or strides is None:
            for layout, stride in zip((self.a, self.b, self.c), strides or [None] * 3, strict=True):
                set_batch(layout, batch, stride)

    def __del__(self, destroy: Any = _destroy) -> None:
        destroy(self.a)
        destroy(self.b)
        destroy(self.c)


def described(
    operation: Operation, dimensions: Any, aligned: tuple[int, int, int], hopeful: bool = False
) -> tuple[Layouts, algorithms.Choice, int]:
    """The layouts, the algorithm and the bytes of its workspace, for a tuple like ``Dimensions``.

    ``aligned`` holds the bytes that divide the address of each A, B and C. If ``hopeful``, the
    launch is left to find out whether the algorithm serves, and the caller asks again if not.
    """
    layouts = Layouts(operation, dimensions)
    m, n, k, _, _, _, batch, _ = dimensions
    if m * n * k * batch < _CLASSED and (key := _class_of(operation, dimensions, aligned)):
        choice = operation.algorithms.get(key) or _for_class(operation, key)
        # How k is split may suit only the very k that it was chosen for.
        if choice and choice.splits > 1 and k != key[2]:
            choice = _for_class(operation, (*key[:2], k, *key[3:]))
        if choice and (not choice.is_defective or choice.is_sound(operation, dimensions)):
            # The workspace of a class is enough for whatever is no larger.
            if hopeful and (not choice.workspace or (m <= key[0] and n <= key[1] and k <= key[2])):
                return layouts, choice, choice.workspace
            if (workspace := choice.workspace_for(operation, layouts)) is not None:
                return layouts, choice, workspace
    choice = algorithms.choose(operation, layouts, Dimensions(*dimensions), aligned)
    return layouts, choice, choice.workspace


def _class_of(
    operation: Operation, dimensions: Any, alignments: tuple[int, int, int]
) -> tuple[Any, ...] | None:
    """Sizes that stand for these, as well or as badly aligned, and that alignment."""
    m, n, k, lda, ldb, ldc, batch, strides = dimensions
    size, (a_turned, b_turned), (of_a, of_b, of_c) = operation.size, operation.turned, alignments
    bits = (lda | ldb | ldc) * size | of_a | of_b | of_c | PLAN_ALIGNMENT
    runs = m | (n if b_turned else 0) | (k if a_turned or not b_turned else 0)
    aligned = bits & -bits
    # Padding lets faster kernels serve than the extents alone would.
    if size == 1 or runs * size & aligned - 1:
        return None
    short = aligned // size if aligned < PLAN_ALIGNMENT else 0
    exact = 2 * short or 2
    if m * n * k * batch < _COARSE:
        least = _TILE - 1 if batch == 1 else 0
        return (
            m if m <= exact else (1 << (m - 1 | least).bit_length()) - short,
            n if n <= exact else (1 << (n - 1 | least).bit_length()) - short,
            k if k <= exact else (1 << (k - 1 | least).bit_length()) - short,
            1 << (batch - 1).bit_length(), strides is None, aligned,
        )  # fmt: skip
    return (
        m if m <= exact else _fine(m) - short,
        n if n <= exact else _fine(n) - short,
        k if k <= exact else _fine(k) - short,
        _fine(batch), strides is None, aligned,
    )  # fmt: skip


def _for_class(operation: Operation, key: tuple[Any, ...]) -> algorithms.Choice | None:
    known = operation.algorithms
    if (choice := known.get(key, _UNKNOWN)) is _UNKNOWN:
        if len(known) >= _MOST_CLASSES:
            known.clear()
        choice = known[key] = _choose_for_class(operation, *key)
    return choice


def _choose_for_class(
    operation: Operation, m: int, n: int, k: int, batch: int, tables: bool, aligned: int
) -> algorithms.Choice | None:
    lda, ldb = m if operation.kind.transa == "N" else k, k if operation.kind.transb == "N" else n
    dimensions = Dimensions(m, n, k, lda, ldb, m, batch, None if tables else (m * k, k * n, m * n))
    try:
        return algorithms.choose(
            operation, Layouts(operation, dimensions), dimensions, (aligned,) * 3
        )
    except (Unavailable, lt.cuBLASLtError):
        return None
