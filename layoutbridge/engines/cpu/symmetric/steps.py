"""The steps of a symmetric result."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.planning.groups import Pairs
from layoutbridge.planning.loops import Axes, Buffer, spelled
from layoutbridge.planning.step import Step


@dataclass(frozen=True, slots=True)
class Triangle(Pairs):
    """The blocks on and below the diagonal. Those on it have sides of about ``side``."""

    hermitian: bool
    side: int

    def __str__(self) -> str:
        p, kind = self.product, "Hermitian" if self.hermitian else "symmetric"
        halved = f"as one triangle and its {'conjugated ' * self.hermitian}mirror image"
        return (
            f"contract {p}: batch={spelled(p.batch)}, m=n={p.sizes.m}, k={p.sizes.k}, "
            f"{halved if self.side < p.sizes.m else f'exactly {kind}'}{self.remarks()}"
        )


@dataclass(frozen=True, slots=True)
class Mirror(Step):
    """Overwrite one triangle with the image of the other. ``m`` and ``n`` have equal extents."""

    out: Buffer
    batch: Axes
    m: Axes
    n: Axes
    hermitian: bool
    threads: int

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.out,)

    def __str__(self) -> str:
        kind = "Hermitian" if self.hermitian else "symmetric"
        return f"mirror one triangle of {self.out.name}, which makes it exactly {kind}"
