"""Choose between the kernels and the loop over BLAS, and say what either copies."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.groups import KERNELS, LIBRARY
from layoutbridge.engines.cpu.groups.library import copies_of
from layoutbridge.engines.cpu.groups.records import HEIGHTS, SMALL_BYTES
from layoutbridge.engines.cpu.groups.ways import is_plain
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.steps import lane_type, readable, widens
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.groups import Grouped, Grouping, Listed, Pairs, on_average
from layoutbridge.planning.product import B, Product
from layoutbridge.planning.routes import NotApplicable

# No listed pair is too large to share a job with the others.
MOST_LISTED_PRODUCTS = float("inf")
_Step = TypeVar("_Step", bound=Pairs)


def obstacle(p: Product, machine: Machine) -> str | None:
    """Why the kernels cannot take these pairs."""
    for buffer in p.matrices:
        if buffer.irregularity:
            return f"they cannot use {buffer.name}: {buffer.irregularity}"
        if not (readable(p.work, machine) and widens(buffer.dtype, p.work.accumulator, machine)):
            return f"the CPU kernels have no {p.work} product with {buffer.dtype} {buffer.name}"
    out = p.out.dtype
    # Few processors round float64 to a half type in one step.
    halved = lane_type(p.work).component == dtypes.FLOAT64 and out.itemsize == 2
    if halved or out.kind != p.work.kind or p.out.conjugated:
        return f"the CPU kernels cannot write a {p.work} product to this out"
    return None


def with_engine(builder: PlanBuilder, step: _Step) -> _Step:
    p, machine = step.product, step.model.machine
    why_not = obstacle(p, machine)
    gathers = isinstance(step, Grouped) and step.grouping is Grouping.INDEX
    staged = copies_of(p) or ("BLAS takes only evenly spaced rows" if gathers else "")
    # Small work takes a kernel only if that is the one way to spare a forbidden copy.
    worthwhile = builder.may_compile or (staged and not step.packs)
    if builder.allows("kernel") and worthwhile and not why_not:
        packed = _packed_bytes(step)
        reason = "vectors load faster from packed blocks" * bool(packed)
        return replace(step, engine=KERNELS, copied_bytes=packed, reason=reason)
    if not builder.allows("blas"):
        raise NotApplicable(why_not)
    return replace(step, engine=LIBRARY, copied_bytes=p.nbytes * bool(staged), reason=staged)


def add_grouped(builder: PlanBuilder, step: Grouped) -> None:
    builder.steps.append(with_engine(builder, step))


def traits_of(table: Any) -> tuple[()]:
    """What a list's plan depends on besides types. The driver chooses for each pair as it runs."""
    return ()


def add_listed(builder: PlanBuilder, step: Listed, traits: tuple[()]) -> None:
    builder.steps.append(with_engine(builder, step))


def _packed_bytes(step: Pairs) -> int:
    """An estimate for groups of average size, as the true ones arrive with each call."""
    p, wide = step.product, lane_type(step.product.work)
    m, n, k = on_average(p, step.grouping) if isinstance(step, Grouped) else p.sizes[1:]
    small = n * k * p.b.dtype.itemsize <= SMALL_BYTES
    along_n = p.n[0].strides[B] == 1
    stays = is_plain(p.b, p.work) and along_n if small else m <= HEIGHTS[-1]
    packed = (not is_plain(p.a, p.work)) * m * k + (not stays) * n * k
    return step.packs * packed * p.sizes.batch * wide.itemsize
