"""A kernel's arguments as data. Nothing here imports Triton.

A kernel is specialised on types, on which integers are 0 or 1, on which tensors allow vector
loads, and on tile sizes. It is never specialised on an extent, so few shapes need a new one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.core.integers import ceil_div
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.triton.access import vector_width
from layoutbridge.planning.loops import Axes, Axis, Buffer, Scale, reach, volume
from layoutbridge.planning.product import OUT, Product

_NARROW_LIMIT = 2**31 - 2**20
_FLOAT8_CODES = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


class Kind(IntEnum):
    """What a kernel must know of a buffer's elements, besides the type of their parts.

    ``LOOSE`` is added for complex elements that are not aligned to their size.
    """

    REAL = 0
    COMPLEX = 1
    CONJUGATED = 2
    BOOLEAN = 3
    FLOAT8_E4M3 = 4
    LOOSE = 8


class Formula(NamedTuple):
    """Stands for the function of an activation among a kernel's constants."""

    activation: str


class Integer(NamedTuple):
    """An integer passed at launch, known to the compiler only as a multiple of ``multiple``."""

    value: int
    wide: bool
    multiple: int = 1


class Scalar(NamedTuple):
    """The real or imaginary part of a scale, passed at launch."""

    scale: Scale
    dtype: DType
    imaginary: bool


class KernelCall(NamedTuple):
    """Arguments are buffers, scalars, integers, compile-time constants, or tuples of these.

    ``kernel`` is the function's path within this package, as in ``"tiled.kernel:tiled"``.
    """

    kernel: str
    arguments: tuple[Any, ...]
    programs: int
    warps: int = 4
    stages: int = 1
    # The argument, if any, whose buffers are all scratch memory on a vector boundary.
    aligned: int | None = None


def type_code(dtype: DType) -> str:
    """Triton's name for the parts of a type. Bool is kept in bytes."""
    part = dtype.component
    if part in _FLOAT8_CODES:
        return _FLOAT8_CODES[part]
    prefix = "bf" if part == "bfloat16" else {"f": "fp", "i": "i"}.get(part.kind, "u")
    return f"{prefix}{8 * part.itemsize}"


def formulas(activation: str | None) -> tuple[Formula, ...]:
    return (Formula(activation),) if activation else ()


def kind_of(buffer: Buffer) -> int:
    if buffer.dtype == "float8_e4m3fn":
        return Kind.FLOAT8_E4M3.value
    if buffer.dtype.kind == "c":
        kind = Kind.CONJUGATED if buffer.conjugated else Kind.COMPLEX
        return kind + Kind.LOOSE * bool(buffer.irregularity)
    return (Kind.BOOLEAN if buffer.dtype.kind == "b" else Kind.REAL).value


def scale_arguments(scale: Scale, work: DType) -> tuple[Any, ...]:
    """A constant sign, or the parts of a value that arrives with the call."""
    if scale.position == 0:
        return (scale.sign, 0, 0)
    imaginary = Scalar(scale, work, True) if work.kind == "c" else 0
    return (0, Scalar(scale, work, False), imaginary)


class Indexing:
    """Turns the loops of one step into arguments. Strides count real parts, not elements."""

    def __init__(self, buffers: Sequence[Buffer], axes: Axes, counts: Iterable[int]) -> None:
        self._buffers, self._axes = buffers, axes
        spans = (self._parts(i, reach(axes, i)) for i in range(len(buffers)))
        self.wide = max(*spans, *counts) >= _NARROW_LIMIT

    def _parts(self, position: int, stride: int) -> int:
        buffer = self._buffers[position]
        return stride * buffer.unit // buffer.dtype.component.itemsize

    def integer(self, value: int) -> Integer | int:
        return value if value in (0, 1) else Integer(value, self.wide)

    def stride(self, position: int, axis: Axis) -> Integer | int:
        return self.integer(self._parts(position, axis.strides[position]))

    def divisor(self, value: int) -> tuple[Integer, ...]:
        """What ``divide`` takes. In 32 bits, a multiplication and a shift stand for a division."""
        if self.wide:
            return (Integer(value, True),)
        shift = (value - 1).bit_length()
        return tuple(Integer(x, False) for x in (value, ceil_div(1 << 31 + shift, value), shift))

    def group(self, axes: Axes) -> tuple[Any, ...]:
        """``(volume, divisors, steps of each buffer...)``, with the fastest axis first.

        A step is an axis's stride, less the distance that the axis before it covers.
        """
        axes = axes[::-1] or (Axis(1, (0,) * len(self._buffers)),)
        steps = []
        for i in range(len(self._buffers)):
            covered = (0, *(axis.extent * axis.strides[i] for axis in axes))
            pairs = zip(axes, covered, strict=False)
            steps.append(tuple(self.integer(self._parts(i, x.strides[i] - y)) for x, y in pairs))
        return self.integer(volume(axes)), tuple(self.divisor(a.extent) for a in axes[:-1]), *steps

    def vector(self, position: int, along: Axes, side: int, overrun: bool = False) -> int:
        return vector_width(self._buffers[position], position, self._axes, along, side, overrun)

    def result_vector(self, p: Product, along: Axes, side: int) -> int:
        """The same for a product's ``out`` and ``c``."""
        if p.c is not None and p.c.alignment < PLAN_ALIGNMENT:
            return 1
        return vector_width(p.out, OUT, self._axes, along, side, least=PLAN_ALIGNMENT)


def leaves(
    arguments: tuple[Any, ...], path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Every argument inside nested tuples, with its position."""
    for i, argument in enumerate(arguments):
        if type(argument) is tuple:
            yield from leaves(argument, (*path, i))
        else:
            yield (*path, i), argument


def _signature(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_signature, argument))
    if isinstance(argument, Buffer):
        return f"*{type_code(argument.dtype)}"
    if isinstance(argument, Scalar):
        return type_code(argument.dtype)
    if isinstance(argument, Integer):
        return "i64" if argument.wide else "i32"
    return "constexpr"


class Variant(NamedTuple):
    """Everything that one compilation depends on."""

    kernel: str
    signature: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    multiples: tuple[tuple[tuple[int, ...], int], ...]
    warps: int
    stages: int


# There are about as many as kernels have been loaded.
_variants: dict[tuple[Any, ...], Variant] = {}


def _outline(arguments: tuple[Any, ...], passed: list[Any]) -> tuple[Any, ...]:
    """The arguments without what only a launch reads. Those that have such parts are ``passed``."""
    outline = []
    for x in arguments:
        if (kind := type(x)) is tuple:
            x = _outline(x, passed)
        elif kind is Integer:
            passed.append(x)
            x = kind, x.wide, x.multiple
        elif kind is Buffer or kind is Scalar:
            passed.append(x)
            x = kind, x.dtype
        outline.append(x)
    return tuple(outline)


def taken_apart(call: KernelCall) -> tuple[Variant, list[Any]]:
    """A call's variant, and the arguments that are passed at launch."""
    passed: list[Any] = []
    key = call.kernel, _outline(call.arguments, passed), call.warps, call.stages, call.aligned
    return _variants.get(key) or _variants.setdefault(key, _variant(call)), passed


def variant_of(call: KernelCall) -> Variant:
    return taken_apart(call)[0]


def _variant(call: KernelCall) -> Variant:
    constants, multiples = [], []
    for path, leaf in leaves(call.arguments):
        if isinstance(leaf, Buffer) and path[0] == call.aligned:
            multiples.append((path, PLAN_ALIGNMENT))
        elif isinstance(leaf, Integer) and leaf.multiple > 1:
            multiples.append((path, leaf.multiple))
        elif not isinstance(leaf, Buffer | Scalar | Integer):
            constants.append((path, leaf))
    signature = _signature(call.arguments)
    return Variant(
        call.kernel, signature, tuple(constants), tuple(multiples), call.warps, call.stages
    )
