"""Our Triton kernels, launched through the driver: a third of the cost of Triton's launcher."""

from __future__ import annotations

import ctypes
import struct
from functools import cache
from importlib import import_module
from typing import Any

from layoutbridge import dtypes
from layoutbridge.backends import Launch
from layoutbridge.cuda.driver import check, cu, device_attribute
from layoutbridge.errors import BackendError
from layoutbridge.kernels.gpu.call import (
    Integer,
    KernelCall,
    Scalar,
    Variant,
    compile_variant,
    leaves,
    variant_of,
)
from layoutbridge.planning.cuda_device import INT32_MAX
from layoutbridge.planning.steps import Buffer

_WORD = 8
# Triton appends two pointers, to scratch memory that our kernels do not use.
_HIDDEN_PARAMETERS = 2


def call_of(step: Any) -> KernelCall:
    call: KernelCall = import_module(f"layoutbridge.kernels.gpu.{step.kernel}").call_of(step)
    return call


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


def prepare(step: Any, index: int) -> Launch:
    call = call_of(step)
    if call.programs > INT32_MAX:
        raise BackendError(f"The step '{step}' needs {call.programs:,} tiles; a GPU takes 2**31.")
    function, shared = _load(variant_of(call), index)
    passed = [x for _, x in leaves(call.arguments) if isinstance(x, Buffer | Scalar | Integer)]
    # Every kernel takes its buffers first.
    buffers = [x for x in passed if isinstance(x, Buffer)]
    slots, offsets = [x.slot for x in buffers], [x.offset for x in buffers]
    shifted = any(offsets)
    varying = [(i * _WORD, x) for i, x in enumerate(passed) if isinstance(x, Scalar)]
    fixed = [x.value if isinstance(x, Integer) else 0 for x in passed] + [0] * _HIDDEN_PARAMETERS
    write_addresses = struct.Struct(f"{len(buffers)}Q").pack_into
    programs, threads, launch = call.programs, 32 * call.warps, cu.cuLaunchKernel
    # The launch releases the GIL, so each thread in flight needs a parameter block of its own.
    idle: list[tuple[Any, int, list[int]]] = []

    def new_block() -> tuple[Any, int, list[int]]:
        """One little-endian word for each parameter, the address of each, and what they hold."""
        words = (ctypes.c_int64 * (2 * len(fixed)))(*fixed)
        start, size = ctypes.addressof(words), len(fixed) * _WORD
        words[len(fixed) :] = [*range(start, start + size, _WORD)]
        return words, start + size, []

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = new_block()
        words, table, written = block
        if written != pointers:
            written[:] = pointers
            starts = map(pointers.__getitem__, slots)
            write_addresses(words, 0, *(map(int.__add__, starts, offsets) if shifted else starts))
        for at, scalar in varying:
            value = scalar.scale.value(scalars)
            part = dtypes.scalar(
                value.imag if scalar.imaginary else value.real, scalar.dtype.component
            )
            struct.pack_into("8s", words, at, part.tobytes())
        status = launch(function, programs, 1, 1, threads, 1, 1, shared, stream, table, 0)
        idle.append(block)
        if status[0]:
            check(status)

    return Launch(run)
