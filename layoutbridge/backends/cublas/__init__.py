"""GEMMs and copies by cuBLASLt, which takes its stream and workspace with each call."""

from __future__ import annotations

from layoutbridge.backends import Launch
from layoutbridge.backends.cublas.copies import transform
from layoutbridge.backends.cublas.products import gemm
from layoutbridge.planning.steps import Gemm
from layoutbridge.planning.transform import Transform


def prepare(step: Gemm | Transform, index: int) -> Launch:
    return gemm(step, index) if isinstance(step, Gemm) else transform(step, index)
