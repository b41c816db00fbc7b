"""Which axes of which tensors belong together, for ``matmul`` and for subscripts alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from layoutbridge.errors import ShapeError

Shape = tuple[int, ...]


class Equation(NamedTuple):
    """A mode is an index into ``extents``. An axis of extent 1 broadcasts along its mode."""

    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    extents: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(self.extents[mode] for mode in self.output)


def matmul_equation(a: Shape, b: Shape) -> Equation:
    """The contraction that ``numpy.matmul`` does on these shapes."""
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise ShapeError(f"{name} is 0-d, but matmul needs an axis. Scale with alpha= instead.")
    inner = b[-2:][0]
    if a[-1] != inner:
        raise ShapeError(
            f"a (shape {a}) has {a[-1]} columns but b (shape {b}) has {inner} rows. "
            "They must be equal; one operand may need transposing."
        )
    batch = broadcast([a[:-2], b[:-2]])
    if batch is None:
        raise ShapeError(
            f"The batch axes of a {a[:-2]} and of b {b[:-2]} do not broadcast. "
            "Counted from the right, extents must be equal or 1."
        )
    m, k, n = 0, 1, 2
    modes = tuple(range(3, 3 + len(batch)))
    rows, columns = ((m,) if len(a) > 1 else ()), ((n,) if len(b) > 1 else ())
    return Equation(
        inputs=((*modes, *rows, k)[-len(a) :], (*modes, k, *columns)[-len(b) :]),
        output=(*modes, *rows, *columns),
        extents=(a[-2] if rows else 1, inner, b[-1] if columns else 1, *batch),
    )


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that all broadcast to, or ``None``. NumPy's own function stops at 32 axes."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            return None
        result.append(extents.pop() if extents else 1)
    return tuple(result)
