"""The steps of a plan. Decisions are data, so explanation and execution cannot disagree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.planning.loops import Axes, Buffer, Scale, spelled
from layoutbridge.planning.product import Product


class Engine(NamedTuple):
    """What runs a step. ``backend`` is the name under which ``backend=`` selects it.

    ``launcher`` names the module whose ``prepare`` makes a step ready to run.
    """

    name: str
    backend: str
    launcher: str
    compiles: bool = False


# The engine of a step that is done before the plan runs, or that has not been given one yet.
CALLER = Engine("caller", "", "")


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """``seconds`` is the cost model's estimate.

    A step that stages an operand or the result has ``copied_bytes`` and a ``reason``.
    """

    engine: Engine = CALLER
    seconds: float = 0.0
    copied_bytes: int = 0
    reason: str = ""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """All that it reads or writes, from which the lifetimes of scratch memory follow."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Copied(Step):
    """A copy that had to be made before the plan could read a tensor at all."""

    name: str

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return ()

    def __str__(self) -> str:
        return f"copy {self.name}, {self.copied_bytes:,} bytes: {self.reason}"


@dataclass(frozen=True, slots=True)
class Fill(Step):
    """Set every element to 0 or to 1."""

    out: Buffer
    axes: Axes
    value: int

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.out,)

    def __str__(self) -> str:
        return f"fill {self.out.name} with {self.value}"


@dataclass(frozen=True, slots=True)
class Combine(Step):
    """``out = op(scale * input, ...)`` elementwise, in type ``work``. One input makes a copy.

    An ``activation`` is applied before the one rounding. Strides are those of the inputs, then of
    ``out``.
    """

    inputs: tuple[Buffer, ...]
    out: Buffer
    axes: Axes
    scales: tuple[Scale, ...]
    work: DType
    op: str = "add"
    activation: str | None = None

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.inputs, self.out)

    def may_be_in_place(self, position: int = 0) -> bool:
        """Whether an input can be the very elements of ``out``."""
        source = self.inputs[position]
        alike = source.dtype == self.out.dtype and all(s[position] == s[-1] for _, s in self.axes)
        return alike and (source.slot == self.out.slot or source.may_be_out)

    def __str__(self) -> str:
        names = ", ".join(buffer.name for buffer in self.inputs)
        action = f"{self.op} {names} into" if len(self.inputs) > 1 else f"write {names} to"
        if self.copied_bytes:
            return f"copy {names} to {self.out.name}, {self.copied_bytes:,} bytes: {self.reason}"
        activated = f", through {self.activation}" if self.activation else ""
        return f"{action} {self.out.name} ({spelled(self.axes)}){activated}"


@dataclass(frozen=True, slots=True)
class Reduce(Step):
    """``out = scale * sum(source)``. Strides are those of ``source``, then of ``out``."""

    source: Buffer
    out: Buffer
    kept: Axes
    summed: Axes
    scale: Scale
    work: DType

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.source, self.out

    def __str__(self) -> str:
        return f"sum {self.source.name} over {spelled(self.summed)} into {self.out.name}"


@dataclass(frozen=True, slots=True)
class Compound(Step):
    """A step that runs several products of its own."""


@dataclass(frozen=True, slots=True)
class ProductStep(Step):
    """A product that its engine reads in place, however many axes each group has."""

    product: Product

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.product.buffers

    def __str__(self) -> str:
        p = self.product
        groups = {"batch": p.batch, "m": p.m, "n": p.n, "k": p.k}
        return f"contract {p}: " + ", ".join(f"{g}={spelled(groups[g])}" for g in groups)


@dataclass(frozen=True, slots=True)
class Gemm(ProductStep):
    """A product with at most one axis in each of m, n and k, which BLAS reads in place.

    ``arguments`` cover the last batch axis, and a loop covers the others. With
    ``pointer_array``, one call covers them all through tables of addresses.
    """

    arguments: GemmArgs
    pointer_array: bool = False

    def __str__(self) -> str:
        g, batch = self.arguments, self.product.batch
        text = (
            f"gemm {self.product}: transa={g.transa} transb={g.transb} m={g.m} n={g.n} k={g.k} "
            f"lda={g.lda} ldb={g.ldb} ldc={g.ldc} swapped={g.swapped}"
        )
        if self.pointer_array:
            return f"{text} batch={spelled(batch)} (pointer array)"
        if batch:
            text += f" batch={g.batch} strides=({g.stride_a}, {g.stride_b}, {g.stride_c})"
        return f"{text}, looped over {spelled(batch[:-1])}" if len(batch) > 1 else text
