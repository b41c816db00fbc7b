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
from layoutbridge.core.memory import FROM_ONE, OCTETS, address_of
from layoutbridge.engines.cpu.blas import TORCH
from layoutbridge.engines.models import host_model
from layoutbridge.engines.multipliers import numpy_multiplier
from layoutbridge.engines.rules import interleaves, is_bare, runs_on_torch, shares_stack
from layoutbridge.engines.short_loops import compacted, copy_into
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.numpy.adapter import ADAPTER, NumPyAdapter, aligned_empty
from layoutbridge.planning.recipes import Link, Recipe, result_steps
from layoutbridge.problem.equation import Shape

# Moving so few bytes into a new tensor is quicker than making a view of it.
_FEW_BYTES = 2048
_ndarray, _dot = np.ndarray, np.ndarray.dot


def multiplier(
    maker: HostMaker, number: int, m: int, n: int, k: int, suits: bool, padded: bool, turned: bool
) -> tuple[Any, bool]:
    """What multiplies a stack of such matrices, and whether it is torch's."""
    if runs_on_torch(m, n, k, maker.dtype, maker.rules, suits):
        return load(TORCH.launcher).matmul, True
    return numpy_multiplier(number, m, n, k, not padded, turned), False


class HostProduct(ByRule):
    """One product of the tensors in slots ``i`` and ``j``: the last, or else an intermediate."""

    __slots__ = ("_finishing", "_maker", "_multiplying", "_on_tensors", "_reading")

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
        bare: bool = False,
        into_out: bool = False,
    ) -> None:
        pair, batch, number, m, n, k, left, right, x_copied, y_copied, shape = recipe
        (x_turned, lda), (y_turned, ldb) = left, right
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
        x_stack = y_stack = z_steps = None
        if turn and interleaves(pair, m, n, k, maker.dtype, maker.rules == "torch"):
            z_steps = (*[step * size for step in result_steps(recipe)], size)
        if x_copied:
            x_stack, x_shape = x_shape, pair.left.pick(a[0])
            x_steps = tuple([step * size for step in pair.left.pick(a[1])])
        if y_copied:
            y_stack, y_shape = y_shape, pair.right.pick(b[0])
            y_steps = tuple([step * size for step in pair.right.pick(b[1])])
        padded = lda != (m if x_turned else k) or ldb != (k if y_turned else n)
        suits = bare or shares_stack(recipe, size, maker.rules, host_model)
        multiply, on_torch = multiplier(maker, number, m, n, k, suits, padded, x_turned)
        scaled, nbytes = maker.scaled and is_last, number * m * n * size
        small = (
            multiply is _dot and nbytes <= _FEW_BYTES and not (turn or scaled or bias or into_out)
        )
        # torch goes by the strides even of axes that have one element.
        are_matrices = bare and len(a[0]) == 2 and m > 1
        self._on_tensors: Any = are_matrices and load(TORCH.launcher).multiplied
        self._maker = maker
        self._reading = x_shape, x_steps, y_shape, y_steps
        self._multiplying = i, j, x_stack, y_stack, multiply
        self._finishing: Any = None
        # Otherwise NumPy's own array will do as the result.
        if not small or (is_last and not (maker.gives_numpy and shape == z_shape)):
            final = shape if turn is None else recipe.result_shape
            allocate, arguments = (
                (None, ()) if into_out else (maker if is_last else maker.inner).allocator(final)
            )
            finish = (scaled or bias) and (_by_torch if on_torch and bare else _with_epilogue)
            self._finishing = (
                allocate, arguments, small and nbytes, z_shape, z_steps, finish, bias,
                None if z_steps else turn, shape, is_last,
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
        if self._on_tensors and (out := self._without_views(tensors)) is not None:
            return out
        i, j, x_stack, y_stack, multiply = self._multiplying
        (x_shape, x_steps, y_shape, y_steps), maker = self._reading, self._maker
        dtype = maker.native
        x = _ndarray(x_shape, dtype, FROM_ONE, addresses[i] - 1, x_steps)
        y = _ndarray(y_shape, dtype, FROM_ONE, addresses[j] - 1, y_steps)
        try:
            if x_stack:
                x = compacted(x).reshape(x_stack)
            if y_stack:
                y = compacted(y).reshape(y_stack)
            if self._finishing is None:
                return quiet().run(multiply, x, y)
            allocate, arguments, moved, z_shape, z_steps, finish, bias, turn, shape, is_last = (
                self._finishing
            )
            out, address = allocate(*arguments, 0) if allocate else (tensors[-1], addresses[-1])
            if moved:
                OCTETS[address : address + moved] = quiet().run(multiply, x, y).tobytes()
            else:
                z = (
                    _ndarray(z_shape, dtype)
                    if turn
                    else _ndarray(z_shape, dtype, FROM_ONE, address - 1, z_steps)
                )
                if finish:
                    added = bias and _ndarray(z_shape[-1], dtype, FROM_ONE, addresses[bias] - 1)
                    quiet().run(finish, multiply, x, y, z, scalars[maker.scaled], added)
                else:
                    quiet().run(multiply, x, y, z)
                if turn:
                    z = z.reshape(shape).transpose(turn)
                    copy_into(_ndarray(z.shape, dtype, FROM_ONE, address - 1), z)
            if not allocate:
                maker.result.mark_written(out, None)
                return out
            return maker.result.publish(out, None) if is_last else out
        except Exception as error:
            reraise(error)

    def _without_views(self, tensors: Sequence[Any]) -> Any:
        allocate, arguments = self._finishing[:2]
        try:
            out = allocate(*arguments, 0)[0] if allocate else tensors[-1]
            return out if self._on_tensors(out, *(tensors if allocate else tensors[:-1])) else None
        except RuntimeError:
            # The views take what torch refuses, such as an inference tensor for ``out``.
            return None


class _IntoOut(HostProduct):
    """It is its own guard. Only an ``out`` that is in doubt needs the guard of its problem."""

    __slots__ = ("_guard", "bounds")
    # For each input, the distances from ``out`` between which their spans meet.
    bounds: list[tuple[int, int]]

    @property
    def guard(self) -> Any:
        return self

    def check(self, out: Any, held: Any, addresses: Sequence[int]) -> None:
        start, doubtful = addresses[-1], self.result.why_unwritable(out, held) is not None
        for address, (nearest, furthest) in zip(addresses, self.bounds, strict=False):
            doubtful = doubtful or nearest < address - start < furthest
        if doubtful:
            if not hasattr(self, "_guard"):
                guards = load("layoutbridge.calls.guards")
                self._guard = guards.OutputGuard(self.schedule.problem, self.result)
            self._guard.check(out, held, addresses)


def _by_torch(multiply: Any, x: Any, y: Any, z: Any, alpha: complex, bias: Any) -> None:
    load(TORCH.launcher).layer(x, y, z, bias)


def _with_epilogue(multiply: Any, x: Any, y: Any, z: Any, alpha: complex, bias: Any) -> None:
    multiply(x, y, z)
    if alpha != 1:
        z *= alpha
    if bias is not None:
        z += bias


class HostMaker(Maker):
    product = HostProduct
    rules: str
    address_of = staticmethod(address_of)

    def __init__(self, result: Adapter, dtype: DType, scaled: bool) -> None:
        super().__init__(result, dtype, CPU, scaled)
        self.native, self.itemsize = to_numpy(dtype), dtype.itemsize
        self.gives_numpy = isinstance(result, NumPyAdapter)
        # Intermediates are NumPy's arrays, but their products still run on the result's BLAS.
        self.inner: HostMaker = self if self.gives_numpy else HostMaker(ADAPTER, dtype, False)
        self.rules = self.inner.rules = result.rules

    def allocator(self, shape: Shape) -> tuple[Any, Any]:
        if self.gives_numpy:
            return _empty, (shape, self.native, prod(shape) * self.itemsize)
        return super().allocator(shape)

    def prepared(
        self,
        links: list[Link],
        specs: Sequence[TensorSpec],
        into_out: bool = False,
        on_numpy: bool = False,
    ) -> ByRule | None:
        if len(links) > 1:
            return None if into_out else super().prepared(links, specs)
        i, j, recipe = links[0]
        bare = self.rules == "torch" and not (self.scaled or on_numpy) and is_bare(recipe)
        bias = 2 if specs[2:] else None
        arguments = self, recipe, i, j, specs[i], specs[j], bias, True, bare, into_out
        if not into_out:
            return HostProduct(*arguments)
        product, nbytes = _IntoOut(*arguments), prod(recipe.shape) * self.itemsize
        product.bounds = [(-high, nbytes - low) for low, high in (spec.span for spec in specs)]
        return product


def _empty(shape: Shape, dtype: Any, nbytes: int, stream: int) -> tuple[Any, int]:
    small = nbytes < ADAPTER.aligned_from
    result = _ndarray(shape, dtype) if small else aligned_empty(shape, dtype, nbytes)
    return result, address_of(result)
