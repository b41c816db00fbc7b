"""What planning knows of a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.engines.cpu import costs

LINE_BYTES = 64
# Matrix units take numbers below 2**-126 for zero. No product or sum of bfloat16 numbers that are
# at least two to this power has a bit so low.
LEAST_EXPONENT = -56
# Doubling a bfloat16's bits drops its sign, and taking one from those makes zero the largest. A
# number is tiny if this rank of it, as an unsigned 16-bit integer, is below the following.
LEAST_RANK = ((127 + LEAST_EXPONENT) << 8) - 1


@dataclass(frozen=True, slots=True)
class Machine:
    """``instructions`` is ``"avx512"``, ``"avx2"``, ``"neon"`` or ``"plain"``.

    ``cache_bytes`` is one thread's part of the second-level cache. With ``small_gemms``, NumPy's
    BLAS multiplies small real matrices as they lie, without its locked buffers. ``bfloat16_units``
    is ``"tiles"`` for AMX, ``"dots"`` for AVX-512's dot products, or ``None``. With
    ``narrow_torch``, torch's BLAS leaves half of each vector unused, as MKL does on AMD's AVX-512.
    With ``thin_torch``, it reads a matrix in place for a few rows, as MKL does on Intel's cores.
    With ``byte_dots``, the vectors have dot products of bytes (VNNI).
    """

    cores: int = 2
    instructions: str = "avx2"
    has_compiler: bool = True
    cache_bytes: int = 1 << 20
    small_gemms: bool = False
    bfloat16_units: str | None = None
    narrow_torch: bool = False
    byte_dots: bool = False
    thin_torch: bool = False

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32}.get(self.instructions, 16)

    @property
    def registers(self) -> int:
        return 32 if self.instructions in ("avx512", "neon") else 16

    def threads_for(self, seconds: float) -> int:
        """How many should share a kernel's work. Once one helper is called, more cost little."""
        count = int(seconds / costs.THREAD_SECONDS)
        return min(self.cores, count * costs.THREADS_AT_ONCE) if count > 1 else 1

    def streaming(self, traffic: float, threads: int = 1) -> float:
        """The seconds in which so many threads move so many bytes."""
        threads = min(threads, self.cores)
        if traffic <= threads * self.cache_bytes:
            return traffic / costs.CACHED_BYTES_PER_SECOND / threads
        return traffic / costs.BYTES_PER_SECOND / min(threads, costs.STREAMING_CORES)
