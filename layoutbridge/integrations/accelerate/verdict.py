"""Whether a call can be ours, and whether it is predicted to be clearly faster that way."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layoutbridge.core.layout import CPU
from layoutbridge.engines import models
from layoutbridge.integrations.accelerate.calls import Call, Declined, Outline
from layoutbridge.integrations.accelerate.work import Work
from layoutbridge.planning.step import Gemm

if TYPE_CHECKING:
    from layoutbridge.planning.schedule import Schedule

# Our time must be below the framework's by this factor. A prediction alone needs more room than one
# that is checked against the clock, above all on a GPU, which may have had time to spare.
_GAIN_IF_TIMED, _GAIN_IF_PREDICTED, _GAIN_ON_GPU = 1.1, 1.5, 2.0
# A GPU's times hardly vary, so there the clock can confirm even a slight gain.
_LEAST_GPU_GAIN_SECONDS = 3e-5
# What a call costs in Python besides its steps, and what its backward pass does.
_CALL_SECONDS, _GPU_CALL_SECONDS, BACKWARD_SECONDS = 8e-6, 4e-5, 1e-4
_CHECKED_BYTES_PER_SECOND = 2e10
# A result that other cores wrote slows what comes next: by this share of the call, up to a limit.
_AFTERMATH_SHARE, _AFTERMATH_SECONDS = 0.3, 1e-3
# A library is at its best on matrices whose sides are all at least this long.
_DENSE = 48


def require_possible(call: Call) -> None:
    """Decline whatever a plan could not compute with the framework's meaning."""
    inputs, output, extents = call.equation
    specs = call.specs if call.out is None else (*call.specs, call.out)
    if 0 in extents:
        raise Declined("it is empty")
    if len(inputs) == 1 and all(extents[mode] == 1 or mode in output for mode in inputs[0]):
        raise Declined("it sums nothing, and its result may be a view")
    for spec in specs:
        if spec.dtype.kind == "?" or spec.dtype.is_float8:
            raise Declined(f"its type is {spec.dtype}")
        if spec.byte_swapped or spec.byte_strides or spec.negated:
            raise Declined("a tensor is byte-swapped, packed or lazily negated")
        if spec.device != specs[0].device:
            raise Declined("its tensors are on different devices")
    types = {spec.dtype for spec in specs}
    # A framework that goes pair by pair would let the integers of one pair wrap round.
    if len(types) > 1 and call.regroups and any(dtype.is_exact for dtype in types):
        raise Declined("it mixes integers with other types")
    if any(call.needs_gradients) and (
        len(extents) > 52 or any(len(set(modes)) < len(modes) for modes in inputs)
    ):
        raise Declined("it needs the gradient of a diagonal, or of too many axes")


def require_room(call: Call, work: Work) -> None:
    """Decline, without planning, what the framework's library already does as well as can be."""
    if not (work.is_plain and call.on_host) or min(work.gemms[0][1:]) < _DENSE:
        return
    framework = call.function.framework
    on_torch = framework.adapter.rules == "torch"
    # Unlike NumPy, torch computes both halves of a symmetric result.
    if on_torch and call.same_memory:
        return
    if not (on_torch and models.model_of(CPU).machine.narrow_torch):  # type: ignore[attr-defined]
        raise Declined(f"{framework.title} already makes one dense BLAS call, with no copy")


def require_difference(call: Call, work: Work, steps: Schedule) -> None:
    """Decline a plan that is the framework's own. Any gain would lie in the estimates alone."""
    first, *others = steps.launched
    if (
        work.is_plain
        and not others
        and type(first) is Gemm
        and first.product.sizes == work.gemms[0]
    ):
        raise Declined(f"{call.function.framework.title} already makes the BLAS call that we would")


def our_seconds(call: Call, outline: Outline, steps: float) -> float:
    steps += call.function.framework.checked_bytes(call, outline) / _CHECKED_BYTES_PER_SECOND
    # A GPU works while Python does.
    python = _GPU_CALL_SECONDS + BACKWARD_SECONDS * any(call.needs_gradients)
    return steps + _CALL_SECONDS if call.on_host else max(steps, python)


def with_aftermath(seconds: float) -> float:
    """What a call of ours on the host costs the program."""
    return seconds + min(_AFTERMATH_SHARE * seconds, _AFTERMATH_SECONDS)


def require_gain(call: Call, theirs: float, ours: float, is_timed: bool) -> None:
    if call.on_host:
        # Where the clock has the last word, it counts the aftermath.
        least = ours * _GAIN_IF_TIMED if is_timed else with_aftermath(ours) * _GAIN_IF_PREDICTED
    else:
        least = ours + _LEAST_GPU_GAIN_SECONDS if is_timed else ours * _GAIN_ON_GPU
    if theirs < least:
        raise Declined("our plan would not be clearly faster")
