"""A product of two buffers, as the loops that an engine runs."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.planning.loops import Axes, Axis, Buffer, Scale, fastest_stride, volume
from layoutbridge.problem.epilogue import NO_EPILOGUE, Epilogue

# Where each buffer's stride stands in a product's axes. Those of the epilogue's tensors follow.
A, B, OUT, EPILOGUE = range(4)


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Product(NamedTuple):
    """``out = activation(alpha * scales * sum over k of (a * b) + beta * c + bias)``.

    Each group's axes run slowest first. ``c`` has the type and strides of ``out``, and may be the
    same memory.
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
    epilogue: Epilogue[Buffer] = NO_EPILOGUE

    @property
    def factors(self) -> tuple[Buffer, Buffer]:
        return self.a, self.b

    @property
    def matrices(self) -> tuple[Buffer, Buffer, Buffer]:
        return self.a, self.b, self.out

    @property
    def strided(self) -> tuple[Buffer, ...]:
        """The buffer for each position in the axes' strides."""
        return self.a, self.b, self.out, *self.epilogue.tensors

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.strided if self.c is None else (*self.strided, self.c)

    @property
    def kept(self) -> Axes:
        return (*self.batch, *self.m, *self.n)

    @property
    def axes(self) -> Axes:
        return (*self.batch, *self.m, *self.n, *self.k)

    @property
    def sizes(self) -> Sizes:
        return Sizes(volume(self.batch), volume(self.m), volume(self.n), volume(self.k))

    @property
    def flops(self) -> int:
        return volume(self.axes) * (8 if self.work.kind == "c" else 2)

    def free(self, position: int) -> Axes:
        """The axes of the result that one factor alone has."""
        return self.m if position == A else self.n

    def along_k(self, position: int) -> bool:
        """Whether a factor's elements are neighbours along k rather than along m or n."""
        return fastest_stride(self.k, position) <= fastest_stride(self.free(position), position)

    @property
    def out_along_m(self) -> bool:
        return fastest_stride(self.m, OUT) < fastest_stride(self.n, OUT)

    def swapped(self) -> Product:
        """The same product with ``a`` and ``b`` exchanged."""
        batch, m, n, k = (
            tuple(Axis(extent, (b, a, *rest)) for extent, (a, b, *rest) in axes)
            for axes in (self.batch, self.m, self.n, self.k)
        )
        return self._replace(a=self.b, b=self.a, batch=batch, m=n, n=m, k=k)

    def elements(self, position: int) -> int:
        """How many distinct elements one buffer has."""
        return prod([axis.extent for axis in self.axes if axis.strides[position]])

    @property
    def nbytes(self) -> int:
        """The least traffic that any method needs."""
        a, b, out = (self.elements(i) * x.dtype.itemsize for i, x in enumerate(self.matrices))
        return a + b + out * (1 if self.c is None else 2)

    def __str__(self) -> str:
        scales, bias, activation = self.epilogue
        value = "".join(f"{scale.name} * " for scale in scales) + f"{self.a.name} @ {self.b.name}"
        value += "" if self.c is None else f" + beta * {self.c.name}"
        value += "" if bias is None else f" + {bias.name}"
        return f"{self.out.name} = {f'{activation}({value})' if activation else value}"
