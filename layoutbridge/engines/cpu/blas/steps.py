"""The products that only the host's libraries run."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from layoutbridge.engines.cpu.blas import TORCH
from layoutbridge.engines.cpu.blocks import Cut, spelled_blocks, spelled_staging, spelled_threads
from layoutbridge.engines.cpu.machine import LEAST_EXPONENT
from layoutbridge.planning.step import Gemm, ProductStep


def has_blas(dtype: DType) -> bool:
    return dtype.kind in "fc" and dtype.itemsize > 2


def torch_copies(source: DType, target: DType) -> bool:
    """Whether torch has this copy, and rounds it as NumPy does."""
    if source == target:
        return not source.is_float8 and (source.kind != "u" or source.itemsize == 1)
    halves = (FLOAT16, BFLOAT16)
    if source in halves or (source.kind == "i" and source.itemsize <= 2):
        return has_blas(target)
    return has_blas(target) and has_blas(source) if source != FLOAT32 else target.kind in "fc"


def _remarks(step: HostGemm | BlockedGemm, reads: DType) -> str:
    text = f", with k in runs of {step.run}" * bool(step.run)
    if step.engine == TORCH and reads == FLOAT32:
        return f"{text} (by NumPy while torch is set to round float32)"
    if reads == BFLOAT16:
        return f"{text} (in float64 if a nonzero number is below 2**{LEAST_EXPONENT})"
    return text


@dataclass(frozen=True, slots=True)
class HostGemm(Gemm):
    """A batch that ``threads`` of ours share, as each GEMM is too small for those of BLAS.

    A ``run`` other than 0 is the most terms that one call of BLAS adds.
    """

    threads: int = 1
    run: int = 0

    def __str__(self) -> str:
        remarks = _remarks(self, self.product.a.dtype)
        return f"{Gemm.__str__(self)}{spelled_threads(self.threads)}{remarks}"


@dataclass(frozen=True, slots=True)
class BlockedGemm(ProductStep):
    """A product whose blocks are cast or repacked just before BLAS reads them.

    ``staged`` says which of ``a``, ``b`` and ``out`` go through a copy. ``run`` is as above.
    """

    cuts: tuple[Cut, ...]
    staged: tuple[bool, ...]
    run: int = 0

    def __str__(self) -> str:
        remarks = _remarks(self, self.product.work.accumulator)
        return (
            f"{ProductStep.__str__(self)} by gemm on blocks of {spelled_blocks(self.cuts)}"
            f"{remarks}{spelled_staging(self)}"
        )
