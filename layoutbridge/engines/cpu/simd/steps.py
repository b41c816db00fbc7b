"""The steps that our kernels run, and the kernels that they name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT16, INT32, INT64, DType
from layoutbridge.engines.cpu.blocks import Cut, spelled_blocks, spelled_staging, spelled_threads
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.planning.loops import spelled
from layoutbridge.planning.step import Combine, ProductStep
from layoutbridge.problem.epilogue import Epilogue

# A register of the matrix units has so many rows, each of so many lanes. A tile is two by two.
UNIT_SIDE = 16


def lane_type(work: DType) -> DType:
    """The type of the lanes in which kernels compute. Narrow integers wrap alike in wider ones."""
    return (INT64 if work.itemsize == 8 else INT32) if work.is_exact else work.accumulator


def readable(dtype: DType, machine: Machine) -> bool:
    """Whether the kernels know this type."""
    if dtype == FLOAT16:
        return machine.instructions != "plain"
    return dtype.is_exact or (dtype.kind in "fc" and dtype.itemsize > 1)


def widens(dtype: DType, work: DType, machine: Machine) -> bool:
    """Whether the kernels can read this type into work of that one."""
    return readable(dtype, machine) and dtypes.promote(dtype, work) == work


class Access(IntEnum):
    """Where the lanes of one vector lie in a tensor."""

    BROADCAST = 0
    ADJACENT = 1
    # Adjacent, with room for the spare lanes.
    PADDED = 2
    STRIDED = 3
    # Strided, but adjacent along another axis, so that squares can be transposed in registers.
    TRANSPOSED = 4
    # Nowhere: each is 1, which makes a product a sum.
    ONES = 5
    # A few elements apart, so that they can be picked from whole vectors, or woven into those.
    STEPPED = 6
    # The same, with the lanes of the kernel's other rows between them. Every vector is full.
    WOVEN = 7


class Use(NamedTuple):
    """How a kernel reads or writes one tensor. ``step`` is the elements between stepped lanes.

    With a ``run`` other than 0, the lanes come in adjacent runs of that length, and their stride
    is the address of a list of the runs' offsets. ``row_step`` is the elements between woven rows.
    """

    dtype: DType
    access: Access
    conjugated: bool = False
    step: int = 0
    run: int = 0
    row_step: int = 0


class Ahead(IntEnum):
    """What to prefetch of an operand that is read in place."""

    NOTHING = 0
    # What lies a fixed distance further on.
    STREAM = 1
    # What the next tile along n will read.
    NEXT_TILE = 2
    # The rows of a later tile along m, which lie end to end, in the order of their addresses.
    ROWS = 3


class Carry(IntEnum):
    """How the sums of several blocks of k are joined."""

    NONE = 0
    PLAIN = 1
    # With the error of each addition carried into the next, so that none builds up.
    COMPENSATED = 2


class Combiner(NamedTuple):
    """A kernel that writes a block elementwise. With one plain source it is a copy.

    With ``twins``, it puts so many ``terms`` of that type in each lane, and its source has their
    bits. With ``flips``, it inverts the top bit of each byte. If a tensor is woven, it takes so
    many ``rows`` at a time.
    """

    sources: tuple[Use, ...]
    target: Use
    work: DType
    lanes: int
    scaled: tuple[bool, ...] = (False,)
    op: str = "add"
    activation: str | None = None
    twins: DType | None = None
    terms: int = 1
    flips: bool = False
    rows: int = 0


class Tile(NamedTuple):
    """A kernel that multiplies a block, holding ``rows`` by ``columns`` vectors in registers.

    The lanes run ``along`` batch, n or k; ``ragged`` says that some vectors are not full.
    ``order`` lists the other loops, outermost first. A ``depth`` other than 0 is the number of
    steps along k, which are unrolled. ``prefetch`` asks ahead for ``out``, and ``ahead`` says how
    to do so for each operand. ``real`` is the position of a real operand of a complex product.
    Each tile prefetches its share of the next block of the tensors at the positions in ``sweeps``.
    With ``dots``, both operands are packed as twins, and ``fours`` has their types if a lane holds
    four. With ``units``, the matrix units multiply them: k is then one run, and the packed rows of
    a are evenly spaced.
    """

    operands: tuple[Use, ...]
    out: Use
    epilogue: Epilogue[Use]
    work: DType
    lanes: int
    along: str
    ragged: bool
    rows: int
    columns: int
    order: tuple[str, ...]
    depth: int
    carry: Carry
    scaled: bool
    adds: bool
    prefetch: bool
    ahead: tuple[Ahead, ...]
    real: int | None = None
    sweeps: tuple[int, ...] = ()
    dots: bool = False
    fours: tuple[DType, ...] = ()
    units: bool = False


class Module(NamedTuple):
    """Native functions that ``emit(module)`` of a Python module writes, and its sources' hash."""

    name: str
    fingerprint: str


class Pack(NamedTuple):
    """How a block is copied: lanes run along cut ``lane``, and any rows along ``across``."""

    kernel: Combiner
    lane: int
    across: int | None


@dataclass(frozen=True, slots=True)
class TiledProduct(ProductStep):
    """A product by our kernels. ``packs`` says how the blocks of ``a`` and ``b`` are repacked.

    Within each group, ``cuts`` run slowest first. Lanes run along cut ``lane``. With several
    ``shares``, k is split, and the sum of each share lands ``share_bytes`` after the last.
    ``swapped`` says that the call's operands have changed places, and ``on_torch`` that it comes
    between torch's own operations. ``bundle`` is the group whose short axes share a vector, if
    any do, and the position of the tensor that they were chosen for.
    """

    cuts: tuple[Cut, ...]
    lane: int
    tile: Tile
    packs: tuple[Pack | None, ...]
    threads: int
    swapped: bool
    on_torch: bool
    shares: int = 1
    share_bytes: int = 0
    bundle: tuple[str, int] | None = None

    def __str__(self) -> str:
        tile, p, text = self.tile, self.product, ProductStep.__str__(self)
        if any(use.access == Access.ONES for use in tile.operands):
            value = str(p).replace(f"{p.a.name} @ {p.b.name}", f"sum({p.a.name})")
            text = f"{value} over {spelled(p.k)}"
        return (
            f"{text} in blocks of {spelled_blocks(self.cuts)}, tiles of "
            f"{tile.rows}x{tile.columns} vectors with {tile.lanes} lanes along {tile.along}"
            f"{', on the matrix units' if tile.units else ', as dot products' * tile.dots}"
            f"{f', k in {self.shares} shares' * (self.shares > 1)}"
            f"{spelled_threads(self.threads)}{spelled_staging(self)}"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class TiledCombine(Combine):
    """An elementwise pass by our kernel. Its cuts have the inputs' strides at ``SOURCES``."""

    cuts: tuple[Cut, ...]
    pack: Pack
    threads: int
    on_torch: bool
