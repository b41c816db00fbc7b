"""The steps of a plan. Decisions are data, so explanation and execution cannot disagree."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import alignment_of


class Buffer(NamedTuple):
    """Where a step reads or writes: ``offset`` bytes past the address in ``slot``.

    ``unit`` is the bytes in one step of a stride. A ``conjugated`` buffer holds the conjugates
    of the values that are read from it or written to it. Each row of a ``padded`` one has
    spare room up to a multiple of 16 bytes. ``may_be_out`` marks an input that a call may pass as
    ``out`` too.
    """

    name: str
    slot: int
    dtype: DType
    unit: int
    alignment: int
    offset: int = 0
    conjugated: bool = False
    byte_swapped: bool = False
    padded: bool = False
    may_be_out: bool = False

    @property
    def irregularity(self) -> str | None:
        """Why only a plain copy can touch this buffer, if that is so."""
        if self.byte_swapped:
            return "it is byte-swapped"
        if min(self.unit, self.alignment) < self.dtype.itemsize:
            return "its elements are not aligned to their size"
        return None

    def part(self, which: int) -> Buffer:
        """The real (0) or imaginary (1) parts as they lie in memory, with strides in parts."""
        dtype = self.dtype.component
        real = self._replace(dtype=dtype, unit=dtype.itemsize, conjugated=False)
        return real.shifted(which * dtype.itemsize)

    def shifted(self, offset: int) -> Buffer:
        alignment = alignment_of(self.alignment, offset)
        return self._replace(offset=self.offset + offset, alignment=alignment)


class Axis(NamedTuple):
    """One loop of a step, with the stride that each of the step's buffers takes along it."""

    extent: int
    strides: tuple[int, ...]


Axes = tuple[Axis, ...]


def volume(axes: Axes) -> int:
    return prod(axis.extent for axis in axes)


def reach(axes: Axes, position: int) -> int:
    """How many strides apart the furthest elements of one buffer lie."""
    return sum((axis.extent - 1) * abs(axis.strides[position]) for axis in axes)


def _extents(axes: Axes) -> str:
    return "x".join(str(axis.extent) for axis in axes) or "1"


class Scale(NamedTuple):
    """``sign * scalars[position]``, where a call's scalars are 1 and then its factors."""

    position: int = 0
    sign: int = 1

    def value(self, scalars: tuple[complex, ...]) -> complex:
        return self.sign * scalars[self.position]

    def negated(self, negate: bool) -> Scale:
        return Scale(self.position, -self.sign) if negate else self


ONE = Scale()

# gelu(x) = x / 2 * (1 + tanh(GELU_SLOPE * (x + GELU_CUBIC * x**3)))
GELU_SLOPE = 0.7978845608028654
GELU_CUBIC = 0.044715


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """``engine`` names what runs the step, and ``seconds`` is the cost model's estimate.

    A step that stages an operand or the result has ``copied_bytes`` and a ``reason``.
    """

    engine: str = ""
    seconds: float = 0.0
    copied_bytes: int = 0
    reason: str = ""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        raise NotImplementedError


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

    An ``activation`` (``"relu"`` or ``"gelu"``) is applied before the one rounding. Strides are
    those of the inputs, then of ``out``.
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
        return f"{action} {self.out.name} ({_extents(self.axes)})"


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
        return f"sum {self.source.name} over {_extents(self.summed)} into {self.out.name}"


class Fused(NamedTuple):
    """An epilogue within a GEMM. ``bias`` is compact along ``bias_axis`` of the product.

    ``scales`` are single numbers in device memory that multiply ``a`` and ``b``.
    """

    bias: Buffer | None
    bias_axis: Axis | None
    activation: str | None
    scales: tuple[Buffer | None, ...]


class Product(NamedTuple):
    """``out = alpha * sum over k of (a * b) + beta * c``.

    Strides are those of ``a``, ``b`` and ``out``, and each group's axes run slowest first.
    ``c`` has the type and strides of ``out``, and may be the same memory.
    """

    a: Buffer
    b: Buffer
    out: Buffer
    c: Buffer | None
    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    alpha: Scale
    beta: Scale
    work: DType
    precision: str
    fused: Fused | None = None

    @property
    def axes(self) -> Axes:
        return (*self.batch, *self.m, *self.n, *self.k)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return volume(self.batch), volume(self.m), volume(self.n), volume(self.k)

    @property
    def flops(self) -> int:
        return volume(self.axes) * (8 if self.work.kind == "c" else 2)

    def swapped(self) -> Product:
        """The same product with ``a`` and ``b`` exchanged."""
        batch, m, n, k = (
            tuple(Axis(extent, (b, a, out)) for extent, (a, b, out) in axes)
            for axes in (self.batch, self.m, self.n, self.k)
        )
        return self._replace(a=self.b, b=self.a, batch=batch, m=n, n=m, k=k)

    def elements(self, position: int) -> int:
        """How many distinct elements ``a`` (0), ``b`` (1) or ``out`` (2) has."""
        return prod(axis.extent for axis in self.axes if axis.strides[position])

    @property
    def nbytes(self) -> int:
        """The least traffic that any method needs."""
        a, b, out = (self.elements(i) * x.dtype.itemsize for i, x in enumerate(self[:3]))
        return a + b + out * (1 if self.c is None else 2)

    def __str__(self) -> str:
        addend = "" if self.c is None else f" + beta * {self.c.name}"
        bias, _, activation, scales = self.fused or (None, None, None, ())
        factors = "".join(f"{scale.name} * " for scale in scales if scale is not None)
        value = f"{factors}{self.a.name} @ {self.b.name}{addend}{' + bias' if bias else ''}"
        return f"{self.out.name} = {f'{activation}({value})' if activation else value}"


@dataclass(frozen=True, slots=True)
class ProductStep(Step):
    """A product that its engine reads in place, however many axes each group has."""

    product: Product

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        p = self.product
        return (p.a, p.b, p.out) if p.c is None else (p.a, p.b, p.out, p.c)

    def __str__(self) -> str:
        p = self.product
        groups = {"batch": p.batch, "m": p.m, "n": p.n, "k": p.k}
        return f"contract {p}: " + ", ".join(f"{g}={_extents(groups[g])}" for g in groups)


@dataclass(frozen=True, slots=True)
class GemmArgs:
    """The arguments of one column-major BLAS call. With ``swapped``, BLAS's A is ``b``."""

    transa: str
    transb: str
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    batch: int
    stride_a: int
    stride_b: int
    stride_c: int
    swapped: bool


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
            return f"{text} batch={_extents(batch)} (pointer array)"
        if batch:
            text += f" batch={g.batch} strides=({g.stride_a}, {g.stride_b}, {g.stride_c})"
        return f"{text}, looped over {_extents(batch[:-1])}" if len(batch) > 1 else text
