"""How long a framework's work takes. Its matrix products are priced as our own plans' are."""

from __future__ import annotations

from typing import Any

from layoutbridge.core.dtypes import BFLOAT16, FLOAT16
from layoutbridge.core.layout import TensorSpec, compact_strides
from layoutbridge.engines import models
from layoutbridge.engines.cpu.blas.library import Library
from layoutbridge.engines.cpu.blas.steps import has_blas
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.integrations.accelerate.calls import Call
from layoutbridge.integrations.accelerate.work import Copy, Loop, Work
from layoutbridge.planning.schedule import schedule
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings

# On one core, and at the quick end of what was seen, so that a gain is not overrated.
_STEP_SECONDS = 2e-6
_COPY_BYTES_PER_SECOND = 1.5e10
_RUN_SECONDS = 3e-9
_GATHER_SECONDS = 5e-10
# One term of a loop: for each byte if it is vectorised, and otherwise for each factor.
_VECTOR_BYTE_SECONDS = 2.5e-11
_FACTOR_SECONDS = 2e-10
_COMPLEX_SLOWDOWN, _FLOAT16_SLOWDOWN = 2, 5
# torch multiplies smaller matrices in a loop of its own, and gives a thread this many elements.
_TORCH_LEAST_BLAS_TERMS = 400
_TORCH_GRAIN = 1 << 15
# One term of torch's products in the types that BLAS lacks.
_TORCH_TERM_SECONDS = 1e-10


def model_for(call: Call) -> Any:
    """cuTENSOR is left out, as its start would hold a program up for half a second."""
    model = models.hopeful_model(call.specs[0].device)
    return model if call.on_host else model.without("cutensor", "Left out.")


def seconds_of(call: Call, work: Work) -> float:
    model = model_for(call)
    if not call.on_host:
        return on_gpu(work, model, call.specs[0].device)
    on_torch = call.function.framework.adapter.rules == "torch"
    machine, size = model.machine, work.dtype.itemsize

    def threads(elements: int) -> int:
        return max(min(machine.cores, elements // _TORCH_GRAIN), 1) if on_torch else 1

    seconds = _STEP_SECONDS * (len(work.copies) + len(work.loops) + len(work.gemms))
    seconds += sum(_copying(x, size) / threads(x.nbytes // size) for x in work.copies)
    seconds += sum(_looping(x, work) / threads(x.terms) for x in work.loops)
    return seconds + sum(_multiplying(sizes, work, machine, on_torch) for sizes in work.gemms)


def _copying(copy: Copy, itemsize: int) -> float:
    elements = copy.nbytes // itemsize
    stepping = elements * min(_GATHER_SECONDS, _RUN_SECONDS / copy.run)
    return copy.nbytes / _COPY_BYTES_PER_SECOND + stepping


def _looping(loop: Loop, work: Work) -> float:
    dtype = work.dtype
    if loop.factors <= 2 and not loop.is_strided and has_blas(dtype) and dtype.kind == "f":
        term = _VECTOR_BYTE_SECONDS * dtype.itemsize
    else:
        term = _FACTOR_SECONDS * loop.factors
    term *= _COMPLEX_SLOWDOWN if dtype.kind == "c" else _FLOAT16_SLOWDOWN if dtype == FLOAT16 else 1
    return loop.terms * (term + _RUN_SECONDS / loop.run)


def _multiplying(sizes: tuple[int, ...], work: Work, machine: Machine, on_torch: bool) -> float:
    (count, m, n, k), dtype, library = sizes, work.dtype, Library(machine, on_torch)
    if not on_torch:
        return library.seconds(sizes, dtype if dtype != BFLOAT16 else FLOAT16)
    sharing = min(count, machine.cores)
    if count > 1 and m * n * k < _TORCH_LEAST_BLAS_TERMS:
        return _looping(Loop(count * m * n * k, 2, max(k, 4), True), work) / sharing
    if not has_blas(dtype) and not (dtype == BFLOAT16 and machine.bfloat16_units):
        if dtype == FLOAT16 and machine.bfloat16_units == "tiles":
            # Processors with those units also have float16 arithmetic, which torch uses.
            return library.seconds(sizes, dtype.accumulator)
        return count * m * n * k * _TORCH_TERM_SECONDS
    alone = library.seconds(sizes, dtype, threaded=False)
    return min(library.seconds(sizes, dtype), alone / sharing)


def on_gpu(work: Work, model: Any, device: str) -> float:
    """Copies and loops run at the full bandwidth, and every matrix is aligned for cuBLAS."""
    from layoutbridge.engines.gpu.costs import LAUNCH_SECONDS

    moved = [2 * copy.nbytes for copy in work.copies]
    moved += [loop.terms * work.dtype.itemsize for loop in work.loops]
    seconds = sum(LAUNCH_SECONDS + nbytes / model.device.bandwidth for nbytes in moved)
    library = model.without("kernel", "Left out.")
    # cuBLAS has no integer products. The framework's own are taken to be as fast as its floats.
    dtype = work.dtype if work.dtype.kind in "fc" else FLOAT16.accumulator
    for count, m, n, k in work.gemms:
        shapes = (count, m, k), (count, k, n)
        specs = [TensorSpec(shape, compact_strides(shape), dtype, device) for shape in shapes]
        seconds += schedule(pose(None, specs, {}, Settings()), library).seconds
    return float(seconds)
