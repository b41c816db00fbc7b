"""Run a schedule: allocate, order streams, launch each step, and hand the result over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from layoutbridge.core.layout import cuda_index
from layoutbridge.core.memory import OCTETS
from layoutbridge.engines import registry as backends
from layoutbridge.errors import BackendError, LayoutBridgeError, OptionError, OutOfMemoryError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.numpy.adapter import NumPyAdapter, address_of
from layoutbridge.planning.schedule import SCRATCH_ALIGNMENT, Schedule

if TYPE_CHECKING:
    from layoutbridge.engines.cpu.blas.gemm import PlainProduct

# Takes the tensors, their addresses (a list that it extends), what keeps those valid, the
# scalars, and a stream or None. Returns the result.
Runner = Callable[[Sequence[Any], list[int], Any, tuple[complex, ...], int | None], Any]

_FEW_BYTES = 2048


def make_runner(
    schedule: Schedule, adapters: Sequence[Adapter], result: Adapter, has_out: bool
) -> Runner:
    """``adapters`` are those of the tensors, of which ``out`` is the last if there is one."""
    index = cuda_index(schedule.problem.out.device)
    try:
        if index is None:
            return _host_runner(_on_own_pool(schedule, adapters), result, has_out)
        from layoutbridge.calls.cuda_runner import cuda_runner

        return cuda_runner(schedule, adapters, result, has_out, index)
    except Exception as error:
        reraise(error)


def reraise(error: Exception) -> NoReturn:
    """Raise a library's failure as one of our errors."""
    if isinstance(error, LayoutBridgeError | Warning | FloatingPointError):
        raise error
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or any(
        sign in text.lower() for sign in ("out of memory", "outofmemory", "allocate memory")
    ):
        raise OutOfMemoryError(f"Memory for this call ran out. {text}") from error
    raise BackendError(f"A library failed during this call. {text}") from error


def _quiet_context() -> Context:
    with np.errstate(all="ignore"):
        return copy_context()


# NaN and infinity are results like any other, on every backend. NumPy keeps its error state in
# a context variable, and entering a ready context costs a tenth of what ``errstate`` does.
_quiet = Context().run(_quiet_context).copy


def _on_own_pool(schedule: Schedule, adapters: Sequence[Adapter]) -> Schedule:
    """Hand the threaded GEMMs of torch's tensors to its BLAS; ``backends.torch`` says why."""
    if any(adapter.name != "torch" for adapter in adapters):
        return schedule
    from layoutbridge.engines.cpu.steps import uses_blas_threads

    steps = (
        replace(step, engine="torch")
        if step.engine == "numpy" and uses_blas_threads(step)
        else step
        for step in schedule.steps
    )
    return schedule._replace(steps=tuple(steps))


def _host_runner(schedule: Schedule, result: Adapter, has_out: bool) -> Runner:
    allocate = None if has_out else result.allocator(schedule.problem.out)
    launches = [backends.prepare(step, None).run for step in schedule.steps]
    size, offsets = schedule.scratch_bytes, schedule.scratch_offsets
    publish, mark_written = result.publish, result.mark_written

    def run(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        stream: int | None,
    ) -> Any:
        if stream is not None:
            raise OptionError("stream= applies to CUDA tensors, but these are on cpu. Omit it.")
        try:
            if allocate is None:
                out = tensors[-1]
            else:
                out, address = allocate(0)
                addresses.append(address)
            if offsets:
                scratch = np.empty(size + SCRATCH_ALIGNMENT, np.uint8)
                base = address_of(scratch)
                base += -base % SCRATCH_ALIGNMENT
                addresses += [base + offset for offset in offsets]
            for launch in launches:
                _quiet().run(launch, addresses, scalars, 0)
            if allocate is not None:
                return publish(out, None)
            mark_written(out, None)
            return out
        except Exception as error:
            reraise(error)

    lone = _lone_product(schedule)
    if lone is None or allocate is None:
        return run
    multiply, (a, b, z), (a_slot, b_slot, _) = lone.multiply, lone.views, lone.slots
    nbytes = schedule.problem.out.nbytes
    allocates = lone.shapes_result and isinstance(result, NumPyAdapter)
    # Making a view of another framework's new tensor takes longer than moving a few bytes there.
    moves = lone.shapes_result and nbytes <= _FEW_BYTES

    # One NumPy call into a new result is the commonest small product, so it skips all the above.
    def run_alone(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        stream: int | None,
    ) -> Any:
        if stream is not None:
            return run(tensors, addresses, held, scalars, stream)
        try:
            if allocates:
                return _quiet().run(multiply, a(addresses[a_slot]), b(addresses[b_slot]))
            out, address = allocate(0)
            if moves:
                product = _quiet().run(multiply, a(addresses[a_slot]), b(addresses[b_slot]))
                OCTETS[address : address + nbytes] = product.tobytes()
            else:
                _quiet().run(multiply, a(addresses[a_slot]), b(addresses[b_slot]), z(address))
            return publish(out, None)
        except Exception as error:
            reraise(error)

    return run_alone


def _lone_product(schedule: Schedule) -> PlainProduct | None:
    """The one NumPy call that does all of a schedule's work, if there is one."""
    if len(schedule.steps) != 1 or schedule.steps[0].engine != "numpy":
        return None
    from layoutbridge.engines.cpu.blas.gemm import plain_product

    return plain_product(schedule.steps[0], schedule.problem.out.shape)


def fixed_product(
    schedule: Schedule, adapters: Sequence[Adapter], out: Any, addresses: Sequence[int]
) -> Callable[[], Any] | None:
    """Run a schedule of one NumPy call on tensors that never move. Others give ``None``."""
    lone = _lone_product(_on_own_pool(schedule, adapters))
    if lone is None:
        return None
    x, y, z = (view(addresses[slot]) for view, slot in zip(lone.views, lone.slots, strict=True))
    if np.may_share_memory(z, x) or np.may_share_memory(z, y):
        return None
    multiply, mark_written = lone.multiply, adapters[-1].mark_written

    def run() -> Any:
        _quiet().run(multiply, x, y, z)
        mark_written(out, None)
        return out

    return run
