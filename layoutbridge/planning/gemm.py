"""The BLAS boundary: from a product's strides to transa, transb and leading dimensions."""

from __future__ import annotations

from collections.abc import Iterator

from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.layout import Layout, leading_dimension
from layoutbridge.planning.loops import Axes, Axis, fold
from layoutbridge.planning.product import OUT, A, B, Product

_UNIT = Axis(1, (0, 0, 0))


def matrices(product: Product) -> tuple[Layout, Layout, Layout]:
    """``a``, ``b`` and ``out`` as matrices, for a product with no more than one axis a group."""
    m, n, k = ((axes or (_UNIT,))[0] for axes in (product.m, product.n, product.k))
    return (
        Layout((m.extent, k.extent), (m.strides[A], k.strides[A])),
        Layout((k.extent, n.extent), (k.strides[B], n.strides[B])),
        Layout((m.extent, n.extent), (m.strides[OUT], n.strides[OUT])),
    )


def _operand(matrix: Layout, conjugated: bool) -> tuple[str, int] | None:
    # BLAS conjugates only together with a transpose.
    if not conjugated and (ld := leading_dimension(matrix)) is not None:
        return "N", ld
    ld = leading_dimension(matrix.T)
    return None if ld is None else ("C" if conjugated else "T", ld)


def blas_arguments(product: Product) -> GemmArgs | None:
    """The column-major call for the matrices and the last batch axis, if BLAS has one."""
    a, b, out = matrices(product)
    batch, (stride_a, stride_b, stride_c, *_) = (product.batch or (_UNIT,))[-1]
    left, right = (a, product.a, stride_a), (b, product.b, stride_b)
    # BLAS has no transpose flag for its output, but (AB)ᵀ = BᵀAᵀ.
    for swapped in (True, False):
        (x, x_buffer, x_stride), (y, y_buffer, y_stride) = (
            (right, left) if swapped else (left, right)
        )
        x, y, z = (x.T, y.T, out.T) if swapped else (x, y, out)
        first, second = _operand(x, x_buffer.conjugated), _operand(y, y_buffer.conjugated)
        ldc = leading_dimension(z)
        if first and second and ldc:
            sizes = z.shape[0], z.shape[1], x.shape[1], first[1], second[1], ldc
            return GemmArgs(
                first[0], second[0], *sizes, batch, x_stride, y_stride, stride_c, swapped
            )
    return None


def _choices(axes: Axes) -> Iterator[tuple[Axes, Axes]]:
    """Each way to keep one axis of a group and leave the rest to the batch."""
    for i, axis in enumerate(axes):
        yield (axis,), axes[:i] + axes[i + 1 :]
    if not axes:
        yield (), ()


def arrangements(product: Product) -> Iterator[tuple[Product, GemmArgs]]:
    """Every way for BLAS to do a product in place. The longest batch axis comes last."""
    if len(product.k) > 1:
        return
    for m, other_m in _choices(product.m):
        for n, other_n in _choices(product.n):
            batch = fold((*product.batch, *other_m, *other_n), OUT)
            longest = max(reversed(batch), key=lambda axis: axis.extent, default=None)
            batch = tuple(sorted(batch, key=lambda axis: axis is longest))
            arranged = product._replace(batch=batch, m=m, n=n)
            if (arguments := blas_arguments(arranged)) is not None:
                yield arranged, arguments
