"""Our Triton kernels, launched through the driver: a third of the cost of Triton's launcher."""

from __future__ import annotations

import ctypes
import struct
from functools import cache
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
    call_of,
    compile_variant,
    leaves,
    variant_of,
)
from layoutbridge.planning.cuda_device import INT32_MAX
from layoutbridge.planning.steps import Buffer

_WORD = 8
# Triton appends two pointers, to scratch memory that our kernels do not use.
_HIDDEN_PARAMETERS = 2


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


class _Block:
    """A launch's configuration and parameters, and the stream and addresses last put in them."""

    __slots__ = ("config", "pointers", "stream", "table", "words")

    def __init__(self, call: KernelCall, shared: int, values: list[int]) -> None:
        self.config = config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = call.programs, 32 * call.warps
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = shared
        # One little-endian word for each parameter, then the address of each.
        self.words = (ctypes.c_int64 * (2 * len(values)))(*values)
        start = ctypes.addressof(self.words)
        self.table = start + len(values) * _WORD
        self.words[len(values) :] = [*range(start, self.table, _WORD)]
        self.stream = 0
        self.pointers: list[int] = []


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
    launch = cu.cuLaunchKernelEx
    # The launch releases the GIL, so each thread in flight needs a block of its own.
    idle: list[_Block] = []

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = _Block(call, shared, fixed)
        if block.stream != stream:
            block.config.hStream = block.stream = stream
        if block.pointers != pointers:
            block.pointers = pointers.copy()
            starts = map(pointers.__getitem__, slots)
            write_addresses(block.words, 0, *(map(int.__add__, starts, offsets) if shifted else starts))
        for at, scalar in varying:
            value = scalar.scale.value(scalars)
            part = dtypes.scalar(
                value.imag if scalar.imaginary else value.real, scalar.dtype.component
            )
            struct.pack_into("8s", block.words, at, part.tobytes())
        status = launch(block.config, function, block.table, 0)
        idle.append(block)
        if status[0]:
            check(status)

    return Launch(run)
