"""A GPU as numbers: what is installed for it, and how fast it moves and multiplies."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.core.dtypes import FLOAT32, FLOAT64, DType
from layoutbridge.engines.gpu import costs
from layoutbridge.planning.product import Product

INT32_MAX = 2**31 - 1


def overlapped(first: float, second: float) -> float:
    """The time of two kinds of work that hide one another only in part."""
    return max(first, second) + costs.UNHIDDEN_SHARE * min(first, second)


@dataclass(frozen=True, slots=True)
class CudaDevice:
    """The defaults describe a Hopper card with everything installed."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    cublas_version: int = 130100
    has_cutensor: bool = True
    has_triton: bool = True
    # Some cards share a capability with others, but have a fraction of their float64 rate.
    slow_float64: bool = False

    @property
    def bandwidth(self) -> float:
        return costs.RATES.get(self.capability, costs.CONSUMER_RATES)[3] * self.multiprocessors

    def flop_rate(self, dtype: DType, precision: str = "full") -> float:
        half, single, double, _ = costs.RATES.get(self.capability, costs.CONSUMER_RATES)
        if self.slow_float64:
            double = costs.CONSUMER_RATES[2]
        if dtype.component == FLOAT32 and precision == "tf32":
            single = half / costs.TF32_SLOWDOWN_FROM_HALF
        rate = {1: 2 * half, 2: half, 4: single, 8: double}[dtype.component.itemsize]
        return rate * self.multiprocessors

    def scalar_rate(self, dtype: DType) -> float:
        """Flops a second without tensor cores."""
        single = self.flop_rate(FLOAT32)
        if dtype.itemsize < 8:
            return single / (2 if dtype.is_exact else 1)
        return single / 8 if dtype.is_exact else min(self.flop_rate(FLOAT64), single / 2)

    @property
    def access_rate(self) -> float:
        """Load and store instructions a second, each for a whole warp."""
        return costs.ACCESS_RATE * self.multiprocessors

    @property
    def takes_any_batch_stride(self) -> bool:
        """On capability 12, cuBLAS reads past the end of a batch whose matrices overlap."""
        return self.capability[0] != 12

    @property
    def has_float64_cores(self) -> bool:
        """Whether float64 on tensor cores keeps up with float32 off them."""
        return self.flop_rate(FLOAT64) > 0.9 * self.flop_rate(FLOAT32)

    def roofline(self, product: Product) -> float:
        computing = product.flops / self.flop_rate(product.a.dtype, product.precision)
        return costs.LAUNCH_SECONDS + max(computing, product.nbytes / self.bandwidth)
