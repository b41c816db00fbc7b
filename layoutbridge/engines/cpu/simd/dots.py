"""Several terms of a sum in each 32-bit lane, for dot products of bfloat16 and narrow integers.

The terms in one lane are called twins. There are two, or four if they are bytes and the processor
has instructions for those.
"""

from __future__ import annotations

from collections.abc import Sequence

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.cpu.blocks import TWINS, Cut
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.steps import lane_type
from layoutbridge.planning.product import A, B, Product

HALVED = 1
_NARROW = {INT8, UINT8, dtypes.named("int16")}
_UNIT_TYPES = {BFLOAT16, INT8, UINT8}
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
    """Whether AMX takes the twins."""
    if machine.bfloat16_units != "tiles" or not has_dots(p, machine):
        return False
    evenly_packed = len(p.k) == 1 and all(axis.strides[A] for axis in p.m)
    return evenly_packed and all(x.dtype in _UNIT_TYPES for x in p.factors)


def _in_fours(p: Product, machine: Machine) -> bool:
    fits = len(p.k) == 1 and all(x.dtype.itemsize == 1 for x in p.factors)
    return fits and (machine.byte_dots or has_units(p, machine))


def shifts_sign(p: Product, cuts: Sequence[Cut], machine: Machine) -> bool:
    """Whether a's bytes are moved by 128, as vectors multiply only signed by unsigned ones."""
    fours = cuts[0].group == TWINS and cuts[0].extent > 2
    return fours and p.a.dtype == p.b.dtype and not has_units(p, machine)


def twinned(p: Product, cuts: Sequence[Cut], machine: Machine) -> list[Cut] | None:
    """The cuts with a first one for the twins, and an axis of k, divided, at ``HALVED``.

    That axis leaves a lane partly empty only if all of k does.
    """
    strides = {i: cut.strides[: B + 1] for i, cut in enumerate(cuts) if cut.group == "k"}
    if p.sizes.k < _FEWEST_TERMS or not all(map(all, strides.values())):
        return None
    i = min(strides, key=lambda i: (cuts[i].extent % 2, sorted(map(abs, strides[i]))))
    _, extent, steps, *_ = cuts[i]
    terms = 4 if _in_fours(p, machine) else 2
    halved = Cut("k", ceil_div(extent, terms), tuple([terms * step for step in steps]))
    return [Cut(TWINS, terms, steps, terms), halved, *cuts[:i], *cuts[i + 1 :]]


def carrier(dtype: DType, distance: int, terms: int = 2) -> DType:
    """The type whose bits are read: those of all twins if they are adjacent, or else of one."""
    return dtypes.named(f"uint{8 * dtype.itemsize * (terms if distance == dtype.itemsize else 1)}")
