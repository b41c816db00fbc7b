"""Each backend turns plan steps into launches, and decides nothing."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from layoutbridge.planning.step import Step

# Takes the address of every slot with the workspace's last, the call's scalars, and the stream.
Run = Callable[[list[int], tuple[complex, ...], int], None]


_MODULES = {
    "numpy": "cpu.blas.launch",
    "torch": "cpu.blas.torch",
    "numba": "cpu.simd.launch",
    "cublas": "gpu.cublas.launch",
    "cutensor": "gpu.cutensor.launch",
    "driver": "gpu.memset.launch",
    "triton": "gpu.triton.launch",
}


class Launch(NamedTuple):
    """A step that is ready to run, and the bytes of device workspace that it needs."""

    run: Run
    workspace: int = 0


def prepare(step: Step, index: int | None) -> Launch:
    """Make a step ready for the host, or for the CUDA device ``index``, which must be current."""
    launch: Launch = import_module(f"{__package__}.{_MODULES[step.engine]}").prepare(step, index)
    return launch
