"""What planning knows of the CPU. Rates are those of one core of a recent processor."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec

import numpy as np

CYCLE_SECONDS = 1 / 3.5e9
BYTES_PER_SECOND = 2.5e10
_KERNEL_BYTES_PER_SECOND = 3.2e10
# The least that a step takes in NumPy, and in our kernels.
STEP_SECONDS = 2e-6
KERNEL_SECONDS = 6e-6
# Waking a helper thread, and the work that makes it worth while.
WAKE_SECONDS = 2e-5
_THREAD_SECONDS = 6e-5
# More cores than this add no memory bandwidth.
_STREAMING_CORES = 8


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _instructions() -> str:
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    found = {*simd.get("baseline", ()), *simd.get("found", ())}
    marks = {"avx512": {"X86_V4", "AVX512_SKX"}, "avx2": {"X86_V3", "AVX2"}, "neon": {"ASIMD"}}
    return next((name for name, signs in marks.items() if found & signs), "plain")


@cache
def _blas_has_small_kernels() -> bool:
    from threadpoolctl import threadpool_info

    found = {x.get("architecture") for x in threadpool_info() if x["user_api"] == "blas"}
    return bool(found) and found <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


@dataclass(frozen=True, slots=True)
class Machine:
    """``instructions`` is ``"avx512"``, ``"avx2"``, ``"neon"`` or ``"plain"``."""

    cores: int = field(default_factory=_cores)
    instructions: str = field(default_factory=_instructions)
    has_numba: bool = field(default_factory=lambda: find_spec("numba") is not None)

    def has_small_gemms(self) -> bool:
        """Whether BLAS multiplies small real matrices as they lie, without its locked buffers."""
        return self.instructions == "avx512" and _blas_has_small_kernels()

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32}.get(self.instructions, 16)

    @property
    def registers(self) -> int:
        return 32 if self.instructions in ("avx512", "neon") else 16

    @property
    def masked_cycles(self) -> float:
        """What it adds to a load or a store to leave some lanes out."""
        return {"avx512": 0.1, "avx2": 1}.get(self.instructions, 4)

    def threads_for(self, seconds: float) -> int:
        """How many threads should share work that takes one thread this long."""
        return max(1, min(self.cores, int(seconds / _THREAD_SECONDS)))

    def shared(self, computing: float, traffic: float, threads: int) -> float:
        """The time of a kernel, from one thread's seconds of computing and its bytes of traffic."""
        moving = traffic / _KERNEL_BYTES_PER_SECOND
        parts = computing / threads, moving / min(threads, _STREAMING_CORES)
        return KERNEL_SECONDS + WAKE_SECONDS * (threads > 1) + max(parts) + 0.2 * min(parts)
