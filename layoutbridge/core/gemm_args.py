"""The arguments of BLAS, which appear only at its boundary."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GemmArgs:
    """The arguments of one column-major BLAS call. With ``swapped``, BLAS's A is ``b``."""

    transa: str
    transb: str
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    batch: int
    stride_a: int
    stride_b: int
    stride_c: int
    swapped: bool
