"""Our Triton kernels, launched through the driver: a third of the cost of Triton's launcher."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from layoutbridge.core import dtypes
from layoutbridge.cuda.driver import check, cu, device_attribute
from layoutbridge.cuda.graph import Graph
from layoutbridge.engines.gpu.device import INT32_MAX
from layoutbridge.engines.gpu.triton.call import (
    Integer,
    Scalar,
    Variant,
    call_of,
    compile_variant,
    leaves,
    variant_of,
)
from layoutbridge.engines.registry import Launch
from layoutbridge.errors import BackendError
from layoutbridge.planning.step import Buffer

_WORD = 8
# Triton appends two pointers, to scratch memory that our kernels do not use.
_HIDDEN = 2


@cache
def _load(variant: Variant, index: int) -> tuple[Any, int]:
    """The kernel on a device, and its shared memory. It stays loaded, as graphs may hold it."""
    major, minor = (device_attribute(index, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    compiled = compile_variant(variant, (major, minor))
    module = check(cu.cuModuleLoadData(compiled.asm["cubin"]))
    function = check(cu.cuModuleGetFunction(module, compiled.metadata.name.encode()))
    shared = compiled.metadata.shared
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cu.cuFuncSetAttribute(function, attribute, shared))
    return function, shared


class _Parameters:
    """One kernel's launch configuration and parameters. One thread uses them at a time."""

    def __init__(self, step: Any, index: int) -> None:
        call = call_of(step)
        if call.programs > INT32_MAX:
            raise BackendError(
                f"The step '{step}' needs {call.programs:,} tiles; a GPU takes 2**31."
            )
        self.function, shared = _load(variant_of(call), index)
        self.config = config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = call.programs, 32 * call.warps
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = shared
        passed = [x for _, x in leaves(call.arguments) if isinstance(x, Buffer | Scalar | Integer)]
        # Every kernel takes its buffers first.
        self._buffers = [(x.slot, x.offset) for x in passed if isinstance(x, Buffer)]
        self._write_addresses = struct.Struct(f"{len(self._buffers)}Q").pack_into
        self._varying = [(i * _WORD, x) for i, x in enumerate(passed) if isinstance(x, Scalar)]
        # One little-endian word for each parameter, then the address of each.
        values = [x.value if isinstance(x, Integer) else 0 for x in passed] + [0] * _HIDDEN
        self._words = (ctypes.c_int64 * (2 * len(values)))(*values)
        start = ctypes.addressof(self._words)
        self.table = start + len(values) * _WORD
        self._words[len(values) :] = [*range(start, self.table, _WORD)]
        self.stream = 0

    def write(self, pointers: Sequence[int], scalars: tuple[complex, ...]) -> None:
        self._write_addresses(self._words, 0, *[pointers[i] + by for i, by in self._buffers])
        for at, scalar in self._varying:
            value = scalar.scale.value(scalars)
            part = value.imag if scalar.imaginary else value.real
            stored = dtypes.scalar(part, scalar.dtype.component).tobytes()
            struct.pack_into("8s", self._words, at, stored)


def prepare(step: Any, index: int) -> Launch:
    # The launch releases the GIL, so each thread in flight needs parameters of its own.
    idle, launch = [_Parameters(step, index)], cu.cuLaunchKernelEx

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        try:
            own = idle.pop()
        except IndexError:
            own = _Parameters(step, index)
        own.write(pointers, scalars)
        if own.stream != stream:
            own.config.hStream = own.stream = stream
        status = launch(own.config, own.function, own.table, 0)
        idle.append(own)
        if status[0]:
            check(status)

    return Launch(run)


def as_graph(step: Any, index: int, pointers: Sequence[int], scalars: tuple[complex, ...]) -> Graph:
    """The step with its arguments fixed."""
    parameters = _Parameters(step, index)
    parameters.write(pointers, scalars)
    return Graph(index, parameters.function, parameters.config, parameters.table)
