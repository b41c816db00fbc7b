"""Steps that only the host runs: work cut into blocks that fit its caches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import NamedTuple

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.planning.step import Combine, Gemm, ProductStep, Step

GROUPS = ("batch", "m", "n", "k")
# The groups along which each of a, b and out can move.
GROUPS_OF = (("batch", "m", "k"), ("batch", "k", "n"), ("batch", "m", "n"))
# The group whose blocks each visit the same block of a, b or out again.
REVISITED_BY = ("n", "m", "k")
# BLAS runs a GEMM of up to this many multiplications on the calling thread.
SERIAL_GEMM = 1 << 18


class Cut(NamedTuple):
    """An axis cut into blocks. Strides count bytes, in ``a``, ``b`` and ``out``."""

    group: str
    extent: int
    strides: tuple[int, ...]
    block: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.extent // self.block)


def block_sizes(cuts: Iterable[Cut]) -> dict[str, int]:
    sizes = dict.fromkeys(GROUPS, 1)
    for cut in cuts:
        sizes[cut.group] *= cut.block
    return sizes


def lane_type(work: DType) -> DType:
    """The type of the lanes in which kernels compute. Narrow integers wrap alike in wider ones."""
    return dtypes.named(f"int{max(32, 8 * work.itemsize)}") if work.is_exact else work.accumulator


class Access(IntEnum):
    """Where the lanes of one vector lie in a tensor."""

    BROADCAST = 0
    ADJACENT = 1
    # Adjacent, with room for the spare lanes.
    PADDED = 2
    STRIDED = 3
    # Strided, but adjacent along another axis, so that squares can be transposed in registers.
    TRANSPOSED = 4


class Ahead(IntEnum):
    """What to prefetch of an operand that is read in place."""

    NOTHING = 0
    # What lies a fixed distance further on.
    STREAM = 1
    # What the next tile along n will read.
    NEXT_TILE = 2


class Mover(NamedTuple):
    """A kernel that copies a block."""

    source: tuple[DType, Access]
    target: tuple[DType, Access]
    work: DType
    lanes: int


class Tile(NamedTuple):
    """A kernel that multiplies a block, holding ``rows`` by ``columns`` vectors in registers.

    The lanes run ``along`` batch, n or k; ``ragged`` says that some vectors are not full.
    ``order`` lists the other loops, outermost first. A ``depth`` other than 0 is the number of
    steps along k, which are unrolled. With ``partial``, k has several blocks. ``prefetch`` asks
    ahead for ``out``, and ``ahead`` says how to do so for each operand.
    """

    operands: tuple[tuple[DType, Access], ...]
    out: tuple[DType, Access]
    work: DType
    lanes: int
    along: str
    ragged: bool
    rows: int
    columns: int
    order: tuple[str, ...]
    depth: int
    partial: bool
    scaled: bool
    adds: bool
    prefetch: bool
    ahead: tuple[Ahead, ...]


class Pack(NamedTuple):
    """How a block is copied: lanes run along cut ``lane``, and a square's rows along ``across``."""

    mover: Mover
    lane: int
    across: int | None


def _blocks(cuts: Iterable[Cut]) -> str:
    return ", ".join(f"{group}={size}" for group, size in block_sizes(cuts).items() if size > 1)


def _staging(step: ProductStep) -> str:
    return f"; copies {step.copied_bytes:,} bytes block by block: {step.reason}" * bool(step.reason)


@dataclass(frozen=True, slots=True)
class TiledProduct(ProductStep):
    """A product by our kernels. ``packs`` says how the blocks of ``a`` and ``b`` are repacked.

    Within each group, ``cuts`` run slowest first. Lanes run along cut ``lane``. With several
    ``shares``, k is split, and the sum of each share lands ``share_bytes`` after the last.
    """

    cuts: tuple[Cut, ...]
    lane: int
    tile: Tile
    packs: tuple[Pack | None, ...]
    threads: int
    shares: int = 1
    share_bytes: int = 0

    def __str__(self) -> str:
        tile = self.tile
        return (
            f"{ProductStep.__str__(self)} in blocks of {_blocks(self.cuts) or 1}, tiles of "
            f"{tile.rows}x{tile.columns} vectors with {tile.lanes} lanes along {tile.along}"
            f"{f', k in {self.shares} shares' * (self.shares > 1)}{_staging(self)}"
        )


@dataclass(frozen=True, slots=True)
class TiledCopy(Combine):
    """A copy by our kernel. The source is ``a`` of its cuts."""

    cuts: tuple[Cut, ...] = ()
    pack: Pack | None = None
    threads: int = 1


@dataclass(frozen=True, slots=True)
class BlockedGemm(ProductStep):
    """A product whose blocks are cast or repacked just before BLAS reads them.

    ``staged`` says which of ``a``, ``b`` and ``out`` go through a copy.
    """

    cuts: tuple[Cut, ...]
    staged: tuple[bool, ...]

    def __str__(self) -> str:
        return (
            f"{ProductStep.__str__(self)} by gemm on blocks of {_blocks(self.cuts)}{_staging(self)}"
        )


@dataclass(frozen=True, slots=True)
class SpreadGemm(Gemm):
    """A batch of GEMMs, each too small for BLAS to use threads, which ours share."""

    threads: int = 1

    def __str__(self) -> str:
        return f"{Gemm.__str__(self)}, on up to {self.threads} threads"


def uses_blas_threads(step: Step) -> bool:
    """Whether a step makes GEMM calls that BLAS may share among its own threads."""
    if isinstance(step, BlockedGemm):
        return prod(cut.block for cut in step.cuts if cut.group != "batch") > SERIAL_GEMM
    return (
        isinstance(step, Gemm)
        and has_blas(step.product.a.dtype)
        and prod(step.product.sizes[1:]) > SERIAL_GEMM
    )


def has_blas(dtype: DType) -> bool:
    return dtype.kind in "fc" and dtype.itemsize > 2


def block_count(cuts: Iterable[Cut], *groups: str) -> int:
    return prod(cut.count for cut in cuts if cut.group in groups)
