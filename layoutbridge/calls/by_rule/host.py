"""Run recipes on the host, as NumPy calls on views of the operands' memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from layoutbridge.calls.by_rule.prepared import ByRule, Maker
from layoutbridge.calls.running import quiet, reraise
from layoutbridge.core.dtypes import DType, to_numpy
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.core.memory import OCTETS, address_of, view
from layoutbridge.engines.rules import runs_on_torch
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.numpy.adapter import ADAPTER, NumPyAdapter
from layoutbridge.planning.recipes import Recipe
from layoutbridge.problem.equation import Shape

# ``dot`` starts in half the time of ``matmul``, but clears its result first.
_DOT_ELEMENTS = 1 << 12
# Moving so few bytes into a new tensor is quicker than making a view of it.
_FEW_BYTES = 2048
_NO_VIEWS: Any = 0, 0, None, None
_dot = np.ndarray.dot


class HostProduct(ByRule):
    """One product of the tensors in slots ``i`` and ``j``: the last, or else an intermediate."""

    __slots__ = ("_finishing", "_maker", "_multiplying", "_reading", "_views")

    def __init__(
        self,
        maker: HostMaker,
        recipe: Recipe,
        i: int,
        j: int,
        a: TensorSpec,
        b: TensorSpec,
        bias: int | None,
        is_last: bool,
    ) -> None:
        (
            pair,
            batch,
            number,
            m,
            n,
            k,
            (x_turned, lda),
            (y_turned, ldb),
            x_copied,
            y_copied,
            shape,
        ) = recipe
        if pair.swapped:
            i, j, a, b = j, i, b, a
        size, turn = maker.itemsize, pair.turn
        x_shape: Any = m, k
        y_shape: Any = k, n
        z_shape: Any = m, n
        x_steps: Any = (size, lda * size) if x_turned else (lda * size, size)
        y_steps: Any = (size, ldb * size) if y_turned else (ldb * size, size)
        for extent, x_step, y_step in batch[::-1]:
            x_shape, y_shape, z_shape = (extent, *x_shape), (extent, *y_shape), (extent, *z_shape)
            x_steps, y_steps = (x_step * size, *x_steps), (y_step * size, *y_steps)
        x_stack = y_stack = None
        if x_copied:
            x_stack, x_shape = x_shape, pair.left.pick(a[0])
            x_steps = tuple([step * size for step in pair.left.pick(a[1])])
        if y_copied:
            y_stack, y_shape = y_shape, pair.right.pick(b[0])
            y_steps = tuple([step * size for step in pair.right.pick(b[1])])
        multiply: Any = np.matmul
        if runs_on_torch(m * n * k, maker.result.rules):
            multiply = load("layoutbridge.engines.cpu.blas.torch").matmul
        elif number == 1 and m * n <= _DOT_ELEMENTS and m > 1 and n > 1 and k > 1:
            padded = lda != (m if x_turned else k) or ldb != (k if y_turned else n)
            # dot would copy such a matrix.
            multiply = np.matmul if padded else _dot
        scaled, nbytes = maker.scaled and is_last, number * m * n * size
        small = multiply is _dot and nbytes <= _FEW_BYTES and not (turn or scaled or bias)
        self._maker, self._views = maker, _NO_VIEWS
        self._reading = x_shape, x_steps, y_shape, y_steps
        self._multiplying = i, j, x_stack, y_stack, multiply
        self._finishing: Any = None
        # Otherwise NumPy's own array will do as the result.
        if not small or (is_last and not (maker.gives_numpy and shape == z_shape)):
            final = shape if turn is None else tuple([shape[axis] for axis in turn])
            allocate, arguments = (maker if is_last else maker.inner).allocator(final)
            self._finishing = (
                allocate, arguments, small and nbytes, z_shape, scaled, bias, turn, shape, is_last,
            )  # fmt: skip

    def run(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        stream: int | None,
    ) -> Any:
        if stream is not None:
            return self.general(tensors, addresses, held, scalars, stream)
        i, j, x_stack, y_stack, multiply = self._multiplying
        # A view owns nothing, so it serves any tensor that comes to lie at its address.
        p, q, x, y = self._views
        if p != addresses[i] or q != addresses[j]:
            p, q, dtype = addresses[i], addresses[j], self._maker.native
            x_shape, x_steps, y_shape, y_steps = self._reading
            x, y = view(p, x_shape, x_steps, dtype), view(q, y_shape, y_steps, dtype)
            self._views = p, q, x, y
        try:
            if x_stack:
                x = x.copy().reshape(x_stack)
            if y_stack:
                y = y.copy().reshape(y_stack)
            if self._finishing is None:
                return quiet().run(multiply, x, y)
            allocate, arguments, moved, z_shape, scaled, bias, turn, shape, is_last = (
                self._finishing
            )
            out, address = allocate(*arguments, 0)
            if moved:
                OCTETS[address : address + moved] = quiet().run(multiply, x, y).tobytes()
            else:
                z = np.empty(z_shape, x.dtype) if turn else view(address, z_shape, None, x.dtype)  # type: ignore[arg-type]
                if scaled or bias:
                    added = bias and view(addresses[bias], z_shape[-1:], None, x.dtype)  # type: ignore[arg-type]
                    quiet().run(_with_epilogue, multiply, x, y, z, scalars[scaled], added)
                else:
                    quiet().run(multiply, x, y, z)
                if turn:
                    z = z.reshape(shape).transpose(turn)
                    view(address, z.shape, None, x.dtype)[...] = z  # type: ignore[arg-type]
            return self._maker.result.publish(out, None) if is_last else out
        except Exception as error:
            reraise(error)


def _with_epilogue(multiply: Any, x: Any, y: Any, z: Any, alpha: complex, bias: Any) -> None:
    multiply(x, y, z)
    if alpha != 1:
        z *= alpha
    if bias is not None:
        z += bias


class HostMaker(Maker):
    product = HostProduct
    address_of = staticmethod(address_of)

    def __init__(self, result: Adapter, dtype: DType, scaled: bool) -> None:
        super().__init__(result, dtype, CPU, scaled)
        self.native, self.itemsize = to_numpy(dtype), dtype.itemsize
        self.gives_numpy = isinstance(result, NumPyAdapter)
        # Intermediates are NumPy's.
        self.inner: HostMaker = self if self.gives_numpy else HostMaker(ADAPTER, dtype, False)

    def allocator(self, shape: Shape) -> tuple[Any, Any]:
        if self.gives_numpy and prod(shape) * self.itemsize < ADAPTER.aligned_from:
            return _unaligned, (shape, self.native)
        return super().allocator(shape)


def _unaligned(shape: Shape, dtype: Any, stream: int) -> tuple[Any, int]:
    result = np.empty(shape, dtype)
    return result, address_of(result)
