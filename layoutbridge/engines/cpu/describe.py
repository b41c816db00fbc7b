"""Describe the processor that this process runs on."""

from __future__ import annotations

import math
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from layoutbridge.engines.cpu.limits import libraries
from layoutbridge.engines.cpu.machine import Machine

_SMALL_GEMM_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}


def this_machine() -> Machine:
    instructions, flags = _instructions(), _flags()
    kernels = {getattr(x, "architecture", None) for x in libraries() if x.user_api == "blas"}
    units = "tiles" if "amx_bf16" in flags else "dots" if "avx512_bf16" in flags else None
    return Machine(
        cores=usable_cores(),
        instructions=instructions,
        has_compiler=find_spec("llvmlite") is not None,
        cache_bytes=_cache_bytes() or Machine().cache_bytes,
        small_gemms=instructions == "avx512" and bool(kernels) and kernels <= _SMALL_GEMM_KERNELS,
        bfloat16_units=units,
        narrow_torch=instructions == "avx512" and "AuthenticAMD" in flags,
        thin_torch="GenuineIntel" in flags,
        byte_dots=not flags.isdisjoint({"avx512_vnni", "avx_vnni"}),
    )


def _words(path: Path) -> list[str]:
    """The start of one of Linux's descriptions, or nothing where there is none."""
    try:
        with path.open() as file:
            return file.read(4096).split()
    except OSError:
        return []


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that the process may run on, or fewer under a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    top, own = root / "sys/fs/cgroup", _words(root / "proc/self/cgroup")
    group = Path(next((line[4:] for line in own if line.startswith("0::/")), ""))
    quotas = [_words(top / folder / "cpu.max") for folder in (group, *group.parents)]
    quotas.append([x for n in ("quota", "period") for x in _words(top / f"cpu/cpu.cfs_{n}_us")])
    allowed = [math.ceil(int(x[0]) / int(x[1])) for x in quotas if len(x) == 2 and x[0].isdecimal()]
    return min([count or 1, *allowed])


def _instructions() -> str:
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    found = {*simd.get("baseline", ()), *simd.get("found", ())}
    marks = {"avx512": {"X86_V4", "AVX512_SKX"}, "avx2": {"X86_V3", "AVX2"}, "neon": {"ASIMD"}}
    return next((name for name, signs in marks.items() if found & signs), "plain")


def _flags() -> set[str]:
    return set(_words(Path("/proc/cpuinfo")))


def _cache_bytes() -> int | None:
    folder = Path("/sys/devices/system/cpu/cpu0/cache/index2")
    size, sharers = (_words(folder / name) for name in ("size", "shared_cpu_map"))
    if not (size and sharers and size[0].endswith("K")):
        return None
    return (int(size[0][:-1]) << 10) // max(int(sharers[0].replace(",", ""), 16).bit_count(), 1)
