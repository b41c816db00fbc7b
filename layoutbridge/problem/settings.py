"""The options of a call that bear on its plan."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from layoutbridge.core.dtypes import DType

# Positions to contract in turn, in a list of operands to which each result is appended.
Path = tuple[tuple[int, ...], ...]
# No default limit on scratch memory is lower, so most calls need not look it up.
ALWAYS_ALLOWED = 64 << 20


class Factor(IntEnum):
    """What a plan knows of a number such as alpha. The value itself arrives with each call."""

    ZERO = 0
    ONE = 1
    INTEGER = 2
    REAL = 3
    COMPLEX = 4


class Settings(NamedTuple):
    # Alpha and beta, or the scales of an elementwise ``op``.
    factors: tuple[Factor, ...] = (Factor.ONE, Factor.ZERO)
    # Whether one of them lies outside the normal range of float32.
    extreme_factor: bool = False
    activation: str | None = None
    op: str | None = None
    dtype: DType | None = None
    # The framework whose promotion of types applies.
    rules: str = "numpy"
    # The product's type, where a framework has promoted the operands' itself.
    promoted: DType | None = None
    # The types of scalar operands, which have become part of alpha.
    scalar_types: tuple[DType, ...] = ()
    # Whether one of those is zero, which unlike a zero alpha hides no NaN.
    zero_operand: bool = False
    # NumPy's keywords.
    casting: str | None = None
    order: str = "C"
    path: Path | None = None
    copy: bool = True
    # The name of each tensor that was copied before the plan sees it, with the reason.
    copied: tuple[tuple[str, str], ...] = ()
    precision: str = "full"
    backend: str | None = None
    allow_transposed_out: bool = False
    # Whether the plan will run often enough to be worth any search and any compiling.
    reused: bool = False
    # The most bytes of scratch memory, or None for the device's default.
    memory_limit: int | None = None
    # Whether a callback arrives with each call, to be told how far it has come.
    progress: bool = False

    @property
    def alpha(self) -> Factor:
        return self.factors[0]

    @property
    def beta(self) -> Factor:
        return self.factors[1]
