"""GEMMs and copies by cuBLASLt, which takes its stream and workspace with each call."""

from __future__ import annotations

from layoutbridge.engines.gpu.cublas.copies import transform
from layoutbridge.engines.gpu.cublas.products import gemm
from layoutbridge.engines.gpu.cublas.transform import Transform
from layoutbridge.engines.registry import Launch
from layoutbridge.planning.step import Gemm


def prepare(step: Gemm | Transform, index: int) -> Launch:
    return gemm(step, index) if isinstance(step, Gemm) else transform(step, index)
