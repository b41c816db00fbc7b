"""Two terms of a sum in each 32-bit lane, for the dot products of bfloat16 and narrow integers."""

from __future__ import annotations

from collections.abc import Sequence

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from layoutbridge.engines.cpu.blocks import TWINS, Cut
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.steps import lane_type
from layoutbridge.planning.product import A, B, Product

_NARROW = {INT8, UINT8, dtypes.named("int16")}
# A shorter sum does not repay the packing of both operands.
_FEWEST_TERMS = 8
# No instruction has fewer.
FEWEST_LANES = 4


def has_dots(p: Product, machine: Machine) -> bool:
    types, work = {x.dtype for x in p.factors}, lane_type(p.work)
    if types == {BFLOAT16}:
        # Where there are tiles, the dot products are no faster than float32's multiplications.
        return work == FLOAT32 and machine.bfloat16_units == "dots"
    x86 = machine.instructions in ("avx2", "avx512")
    return x86 and types <= _NARROW and work == INT32 and p.work.kind != "b"


def twinned(p: Product, cuts: Sequence[Cut]) -> list[Cut] | None:
    """The cuts with an even axis of k halved, and a first one for the two terms of each step."""
    even = [
        i
        for i, cut in enumerate(cuts)
        if cut.group == "k" and cut.extent % 2 == 0 and cut.strides[A] and cut.strides[B]
    ]
    if not even or p.sizes.k < _FEWEST_TERMS:
        return None
    i = min(even, key=lambda i: sorted(map(abs, cuts[i].strides[: B + 1])))
    _, extent, strides, *_ = cuts[i]
    halved = Cut("k", extent // 2, tuple([2 * stride for stride in strides]))
    return [Cut(TWINS, 2, strides, 2), *cuts[:i], halved, *cuts[i + 1 :]]


def carrier(dtype: DType, distance: int) -> DType:
    """The type whose bits are read: those of both twins if they are adjacent, or else of one."""
    return dtypes.named(f"uint{8 * dtype.itemsize * (1 + (distance == dtype.itemsize))}")
