"""Our Triton kernels, launched through the driver: a third of the cost of Triton's launcher."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from layoutbridge.core import dtypes
from layoutbridge.core.imports import load
from layoutbridge.cuda.driver import check, cu, device_attribute
from layoutbridge.cuda.graph import Graph
from layoutbridge.engines import kernel_cache
from layoutbridge.engines.gpu.device import INT32_MAX
from layoutbridge.engines.gpu.triton.call import (
    Integer,
    KernelCall,
    Scalar,
    Variant,
    taken_apart,
    variant_of,
)
from layoutbridge.engines.registry import Launch, Unavailable
from layoutbridge.errors import BackendError
from layoutbridge.planning.loops import Buffer
from layoutbridge.problem import epilogue

_WORD = 8
# Triton appends two pointers, to scratch memory that our kernels do not use.
_HIDDEN = 2
_met: set[Variant] = set()
_launch = cu.cuLaunchKernelEx


def _build(variant: Variant, capability: tuple[int, int]) -> bytes:
    compiled = load(f"{__package__}.compiler").compile_variant(variant, capability)
    header = f"{compiled.metadata.name} {compiled.metadata.shared}\n"
    return header.encode() + bytes(compiled.asm["cubin"])


@cache
def _capability(index: int) -> tuple[int, int]:
    major, minor = (device_attribute(index, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    return major, minor


def _key(variant: Variant, index: int) -> str:
    sources = kernel_cache.fingerprint("triton", Path(__file__).parent, Path(epilogue.__file__))
    return f"{sources} {_capability(index)} {variant}"


def machine_code(variant: Variant, index: int) -> bytes:
    """A line with the kernel's name and its shared memory, then its cubin."""
    return kernel_cache.cached(_key(variant, index), partial(_build, variant, _capability(index)))


@cache
def _load(variant: Variant, index: int) -> tuple[Any, int] | str:
    """The kernel and its shared memory, or why there is none. Graphs may hold it, so it stays.

    A library's kernel, unlike a module's, can be launched in every context of the device.
    """
    try:
        header, _, cubin = machine_code(variant, index).partition(b"\n")
        name, shared = header.split()
        library = check(cu.cuLibraryLoadData(cubin, None, None, 0, None, None, 0))
        kernel = check(cu.cuLibraryGetKernel(library, name))
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuKernelSetAttribute(attribute, int(shared), kernel, index))
        # Loading it now keeps that out of the first launch, which may be in a capture.
        check(cu.cuKernelGetFunction(kernel))
    except Exception as error:
        return f"A GPU kernel could not be built ({type(error).__name__}: {str(error)[-300:]})."
    return kernel, int(shared)


class Parameters:
    """One kernel's launch configuration and parameters. One thread uses them at a time."""

    def __init__(self, call: KernelCall, index: int) -> None:
        if call.programs > INT32_MAX:
            raise BackendError(
                f"This work needs {call.programs:,} tiles, but a GPU takes only 2**31."
            )
        variant, passed = taken_apart(call)
        if isinstance(loaded := _load(variant, index), str):
            raise Unavailable("kernel", loaded)
        self.kernel, shared = loaded
        self.function = cu.CUfunction(int(self.kernel))
        self.config = config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = call.programs, 32 * call.warps
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = shared
        # Every kernel takes its buffers first.
        self._buffers = [(x.slot, x.offset) for x in passed if isinstance(x, Buffer)]
        self._write_addresses = struct.Struct(f"{len(self._buffers)}Q").pack_into
        self._varying = [(i * _WORD, x) for i, x in enumerate(passed) if isinstance(x, Scalar)]
        # One little-endian word for each parameter, then the address of each.
        values = [x.value if isinstance(x, Integer) else 0 for x in passed] + [0] * _HIDDEN
        self._words = array("q", values * 2)
        start = self._words.buffer_info()[0]
        self.table = start + len(values) * _WORD
        self._words[len(values) :] = array("q", range(start, self.table, _WORD))
        self._integers = 8 * (len(self._buffers) + len(self._varying))
        self._write_integers = struct.Struct(f"{len(passed) - self._integers // 8}q").pack_into
        self.stream = 0

    def resize(self, integers: Sequence[int], programs: int) -> None:
        """Give new values to the integers of a kernel that takes them last."""
        self._write_integers(self._words, self._integers, *integers)
        self.config.gridDimX = programs

    def launch(self, pointers: Sequence[int], scalars: tuple[complex, ...], stream: int) -> None:
        self.write(pointers, scalars)
        if self.stream != stream:
            self.config.hStream = self.stream = stream
        if (status := _launch(self.config, self.function, self.table, 0))[0]:
            check(status)

    def write(self, pointers: Sequence[int], scalars: tuple[complex, ...]) -> None:
        self._write_addresses(self._words, 0, *[pointers[i] + by for i, by in self._buffers])
        for at, scalar in self._varying:
            value = scalar.scale.value(scalars)
            part = value.imag if scalar.imaginary else value.real
            stored = dtypes.scalar(part, scalar.dtype.component).tobytes()
            struct.pack_into("8s", self._words, at, stored)


def prepare(step: Any, index: int) -> Launch:
    # The launch releases the GIL, so each thread in flight needs parameters of its own.
    idle = [Parameters(step.call(), index)]

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        try:
            own = idle.pop()
        except IndexError:
            own = Parameters(step.call(), index)
        own.launch(pointers, scalars, stream)
        idle.append(own)

    return Launch(run)


def build_side_by_side(steps: Sequence[Any], index: int) -> None:
    """Compile a plan's kernels at once. Most of the time passes outside the GIL."""
    variants = {variant_of(step.call()) for step in steps}
    missing = [x for x in variants - _met if kernel_cache.stored(_key(x, index)) is None]
    _met.update(variants)
    if len(missing) > 1:
        with suppress(Exception), ThreadPoolExecutor() as pool:
            # A failure is met again, and reported, when its kernel is loaded.
            list(pool.map(partial(machine_code, index=index), missing))


def as_graph(step: Any, index: int, pointers: Sequence[int], scalars: tuple[complex, ...]) -> Graph:
    """The step with its arguments fixed."""
    parameters = Parameters(step.call(), index)
    parameters.write(pointers, scalars)
    return Graph(
        index, check(cu.cuKernelGetFunction(parameters.kernel)), parameters.config, parameters.table
    )
