"""A GPU as numbers: what is installed for it, and how fast it moves and multiplies."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.dtypes import FLOAT32, DType
from layoutbridge.planning.steps import Product

LAUNCH_SECONDS = 4e-6
INT32_MAX = 2**31 - 1

# Per multiprocessor: flops a second in float16, float32 and float64, and bytes a second.
# Only their ratios steer the planner, so one row serves a family of cards.
_RATES = {
    (8, 0): (2.4e12, 1.7e11, 1.6e11, 1.5e10),
    (9, 0): (5.7e12, 3.9e11, 4.4e11, 2.8e10),
    (10, 0): (1.1e13, 4.4e11, 2.5e11, 4.4e10),
}
_CONSUMER_RATES = (1.2e12, 4.0e11, 8.0e9, 7.5e9)


@dataclass(frozen=True, slots=True)
class CudaDevice:
    """The defaults describe a Hopper card with everything installed."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    cublas_version: int = 130100
    has_cutensor: bool = True
    has_triton: bool = True

    @property
    def bandwidth(self) -> float:
        return _RATES.get(self.capability, _CONSUMER_RATES)[3] * self.multiprocessors

    def flop_rate(self, dtype: DType, precision: str = "full") -> float:
        half, single, double, _ = _RATES.get(self.capability, _CONSUMER_RATES)
        if dtype.component == FLOAT32 and precision == "tf32":
            single = half / 2.5
        rate = {1: 2 * half, 2: half, 4: single, 8: double}[dtype.component.itemsize]
        return rate * self.multiprocessors

    def roofline(self, product: Product) -> float:
        computing = product.flops / self.flop_rate(product.a.dtype, product.precision)
        return LAUNCH_SECONDS + max(computing, product.nbytes / self.bandwidth)
