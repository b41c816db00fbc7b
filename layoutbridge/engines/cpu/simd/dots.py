"""Two terms of a sum in each 32-bit lane, for the dot products of bfloat16 and narrow integers."""

from __future__ import annotations

from collections.abc import Sequence

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.cpu.blocks import TWINS, Cut
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.steps import lane_type
from layoutbridge.planning.product import B, Product

HALVED = 1
_NARROW = {INT8, UINT8, dtypes.named("int16")}
# A shorter sum does not repay the packing of both operands.
_FEWEST_TERMS = 8
# No instruction has fewer.
FEWEST_LANES = 4


def has_dots(p: Product, machine: Machine) -> bool:
    types, work = {x.dtype for x in p.factors}, lane_type(p.work)
    if types == {BFLOAT16}:
        return work == FLOAT32 and machine.bfloat16_units is not None
    x86 = machine.instructions in ("avx2", "avx512")
    return x86 and types <= _NARROW and work == INT32 and p.work.kind != "b"


def has_units(p: Product, machine: Machine) -> bool:
    """Whether AMX takes the twins. Beside it, vectors' dot products are no faster than float32."""
    return p.a.dtype == BFLOAT16 and machine.bfloat16_units == "tiles" and has_dots(p, machine)


def twinned(p: Product, cuts: Sequence[Cut]) -> list[Cut] | None:
    """The cuts with a first one for the twins, and an axis of k, halved, at ``HALVED``.

    That axis is odd only if all of k is.
    """
    strides = {i: cut.strides[: B + 1] for i, cut in enumerate(cuts) if cut.group == "k"}
    if p.sizes.k < _FEWEST_TERMS or not all(map(all, strides.values())):
        return None
    i = min(strides, key=lambda i: (cuts[i].extent % 2, sorted(map(abs, strides[i]))))
    _, extent, steps, *_ = cuts[i]
    halved = Cut("k", ceil_div(extent, 2), tuple([2 * step for step in steps]))
    return [Cut(TWINS, 2, steps, 2), halved, *cuts[:i], *cuts[i + 1 :]]


def carrier(dtype: DType, distance: int) -> DType:
    """The type whose bits are read: those of both twins if they are adjacent, or else of one."""
    return dtypes.named(f"uint{8 * dtype.itemsize * (1 + (distance == dtype.itemsize))}")
