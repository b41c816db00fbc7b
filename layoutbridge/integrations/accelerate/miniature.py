"""Learn what a framework returns for a call, by having it make the call in miniature.

The type of a result, the order of its axes and whether the call is refused follow from rules that
differ between functions and releases. These ask only whether an extent is 1, and which of two is
longer.
"""

from __future__ import annotations

from math import prod
from typing import Any

from layoutbridge.core.layout import TensorSpec
from layoutbridge.integrations.accelerate.calls import Call, Declined, Outline, Tensors


def _small_extents(call: Call) -> dict[int, int]:
    return {extent: rank for rank, extent in enumerate(sorted({1, *call.equation.extents}), 1)}


def _shrunk(spec: TensorSpec, extents: dict[int, int]) -> TensorSpec:
    """The small extents, with strides in the same order and gaps between the same axes."""
    small: dict[int, int] = {0: 0}
    filled = small_filled = 1
    for stride, extent in spec.layout.steps:
        if stride not in small:
            small[stride] = small_filled + (stride != filled)
            filled, small_filled = stride * extent, small[stride] * extents[extent]
    small.setdefault(filled, small_filled)

    def of(stride: int) -> int:
        # Only an axis of extent 1 can have a stride that is not listed.
        above = min([x for x in small if x >= abs(stride)], default=None)
        return (small_filled + 1 if above is None else small[above]) * (-1 if stride < 0 else 1)

    shape = tuple(extents[extent] for extent in spec.shape)
    return spec._replace(shape=shape, strides=tuple(map(of, spec.strides)))


def is_cheap(call: Call) -> bool:
    """Whether the miniature is much smaller. That of a quantum circuit's gate is not."""
    small = _small_extents(call)
    return (
        call.function.has_miniature
        and prod([extent / small[extent] for extent in call.equation.extents]) >= 64
    )


def outline_of(call: Call, tensors: Tensors, out: Any) -> Outline:
    framework, shape, extents = call.function.framework, call.equation.shape, _small_extents(call)
    if not call.function.has_miniature:
        return framework.rehearse(call, tensors, out)
    pairs = zip(call.specs, tensors, strict=True)
    small = [framework.zeros(_shrunk(spec, extents), x) for spec, x in pairs]
    small_out = None if call.out is None else framework.zeros(_shrunk(call.out, extents), out)
    outline = framework.rehearse(call, small, small_out)
    spec = outline.spec
    if spec.shape != tuple(extents[extent] for extent in shape) or not spec.layout.is_contiguous:
        raise Declined(f"{framework.title} lays out its result in a way of its own")
    axes = [*zip(shape, spec.strides, strict=True)]
    strides = tuple(s and prod([n for n, faster in axes if faster < s]) for s in spec.strides)
    return outline._replace(spec=call.out or spec._replace(shape=shape, strides=strides))
