"""Run recipes on a framework's current stream: its own copies, and one launch for each product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nvmath.bindings import cublasLt as lt

from layoutbridge.calls.by_rule.prepared import ByRule, Maker
from layoutbridge.calls.running import reraise
from layoutbridge.core.dtypes import UINT8, DType
from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec, alignment_of
from layoutbridge.cuda import driver, streams
from layoutbridge.engines.gpu.cublas.matmul import described
from layoutbridge.engines.gpu.cublas.operation import Kind, Operation, operation_of
from layoutbridge.engines.gpu.triton.launch import Parameters
from layoutbridge.engines.gpu.triton.matvec.plan import Tiling, matvec_call, tiled_for
from layoutbridge.engines.gpu.vendor import HostScalars
from layoutbridge.engines.registry import Unavailable
from layoutbridge.engines.rules import is_matvec, suits_cublas
from layoutbridge.exchange import ordering
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.consumer import consumer_of
from layoutbridge.planning.loops import ONE, Buffer, Scale
from layoutbridge.planning.recipes import Link, Recipe

_matmul, _current_context, _new = lt.matmul, driver.cu.cuCtxGetCurrent, object.__new__
# The bytes from each tensor's start to that of a launch's matrices.
_ONE_LAUNCH: tuple[tuple[int, int, int], ...] = ((0, 0, 0),)


class CudaProduct(ByRule):
    """One product of the tensors in slots ``i`` and ``j``: the last, or else an intermediate."""

    __slots__ = ("_asked", "_gemm", "_maker", "_result", "_steps")

    def __init__(
        self,
        maker: CudaMaker,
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
        kind = y_turned, x_turned, bias is not None
        operation = maker.operations.get(kind) or maker.operation(kind)
        of_x = PLAN_ALIGNMENT if x_copied else a.alignment
        of_y = PLAN_ALIGNMENT if y_copied else b.alignment
        of_z, strides, starts = PLAN_ALIGNMENT, (0, 0, 0), _ONE_LAUNCH
        if batch:
            (number, x_step, y_step), size = batch[-1], maker.dtype.itemsize
            count, x_far, y_far = batch[0] if batch[1:] else (1, 0, 0)
            strides, z_far = (y_step, x_step, m * n), number * m * n
            of_x = alignment_of(of_x, x_step * size, x_far * size)
            of_y = alignment_of(of_y, y_step * size, y_far * size)
            of_z = alignment_of(m * n * size)
            starts = tuple(
                (q * size * x_far, q * size * y_far, q * size * z_far) for q in range(count)
            )
        x_order, y_order = x_copied and pair.left.order, y_copied and pair.right.order
        self._maker, self._result = maker, maker.allocator(shape)
        self._steps = (
            i, j, x_order, y_order, pair.turn, bias, operation, maker.scalars[is_last], starts,
        )  # fmt: skip
        # BLAS is column-major, and (AB)ᵀ = BᵀAᵀ.
        self._asked: Any = operation, (n, m, k, ldb, lda, n, number, strides), (of_y, of_x, of_z)
        self._gemm = described(*self._asked, True)

    def with_rows(self, key: tuple[Any, ...], recipe: Recipe) -> CudaProduct | None:
        """This product for a recipe with no batch, in which only the number of rows differs.

        That is the commonest new shape, and this is much quicker than starting from the specs.
        """
        maker = self._maker
        if not suits_cublas(recipe, maker.dtype) or _current_context()[1] != maker.place[2]:
            return None
        operation, (n, _, k, ldb, lda, _, _, strides), aligned = self._asked
        new, dimensions = _new(CudaProduct), (n, recipe.m, k, ldb, lda, n, 1, strides)
        try:
            new._gemm = described(operation, dimensions, aligned, True)
        except (Unavailable, lt.cuBLASLtError):
            return None
        new._asked, new._result = (operation, dimensions, aligned), maker.allocator(recipe.shape)
        new._maker, new._steps = maker, self._steps
        new.key, new.settings, new.result = key, self.settings, self.result
        return new

    def run(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        asked: int | None,
    ) -> Any:
        result, index, context, find_capture = self._maker.place
        i, j, x_order, y_order, turn, bias, operation, host, starts = self._steps
        stream = result.current_stream(index) or 0
        if (
            asked is not None
            or _current_context()[1] != context
            or (find_capture and find_capture())
            or (stream and (x_order or y_order or turn) and streams.is_capturing(stream))
        ):
            return self.general(tensors, addresses, held, scalars, asked)
        try:
            x, y, spare = addresses[i], addresses[j], 0
            if x_order:
                _x, x = result.permuted(tensors[i], x_order)
            if y_order:
                _y, y = result.permuted(tensors[j], y_order)
            (allocate, arguments), (layouts, choice, workspace) = self._result, self._gemm
            out, z = allocate(*arguments, stream)
            if workspace:
                _block, spare = self._maker.scratch(workspace, stream)
            alpha, zero, _ = host.fixed or host.of(scalars)
            entry = bias and operation.pointing_at((addresses[bias],))
            try:
                for p, q, r in starts:
                    _matmul(
                        operation.handle, entry[0] if entry else operation.descriptor, alpha, y + q,
                        layouts.a, x + p, layouts.b, zero, z + r, layouts.c, z + r, layouts.c,
                        choice.address, spare, workspace, stream,
                    )  # fmt: skip
            except lt.cuBLASLtError:
                if choice.workspace_for(operation, layouts) is not None:
                    raise
                # The algorithm of this shape's class does not serve it.
                layouts, choice, _ = self._gemm = described(*self._asked)
                if choice.workspace_for(operation, layouts) is None:
                    raise
                return self.run(tensors, addresses, held, scalars, asked)
            finally:
                if entry:
                    operation.idle.append(entry)
            return result.permuted(out, turn)[0] if turn else result.publish(out, stream)
        except Exception as error:
            reraise(error)


class CudaMatvec(ByRule):
    __slots__ = ("_launch", "_maker")

    def __init__(
        self, maker: CudaMaker, recipe: Recipe, i: int, j: int, specs: Sequence[TensorSpec]
    ) -> None:
        pair, (outer, inner), number, m, n, k, (x_turned, lda), (y_turned, ldb), *_, shape = recipe
        (x_m, x_k), (y_k, y_n) = (
            (1, lda) if x_turned else (lda, 1),
            (1, ldb) if y_turned else (ldb, 1),
        )
        vector, matrix, along, lines = (
            (1, 2, x_k, (y_n, y_k)) if m == 1 else (2, 1, y_k, (x_m, x_k))
        )
        if pair.swapped == (m == 1):
            i, j = j, i
        numbers = (
            inner[0], m * n, k, outer[vector], inner[vector], along, outer[matrix], inner[matrix],
            *lines, inner[0] * m * n, m * n,
        )  # fmt: skip
        aligned = specs[i].alignment == PLAN_ALIGNMENT, specs[j].alignment == PLAN_ALIGNMENT
        tiling, programs = tiled_for(numbers, number, maker.dtype.itemsize, aligned)
        if not (idle := maker.kernels[tiling]):
            idle.append(maker.parameters(tiling, numbers))
        self._maker = maker
        self._launch = i, j, idle, tiling, numbers, programs, *maker.allocator(shape)

    def run(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        asked: int | None,
    ) -> Any:
        result, index, context, find_capture = self._maker.place
        if (
            asked is not None
            or _current_context()[1] != context
            or (find_capture and find_capture())
        ):
            return self.general(tensors, addresses, held, scalars, asked)
        try:
            i, j, idle, tiling, numbers, programs, allocate, arguments = self._launch
            stream = result.current_stream(index) or 0
            out, address = allocate(*arguments, stream)
            try:
                own = idle.pop()
            except IndexError:
                own = self._maker.parameters(tiling, numbers)
            own.resize(numbers, programs)
            own.launch((addresses[i], addresses[j], address), scalars, stream)
            idle.append(own)
            return result.publish(out, stream)
        except Exception as error:
            reraise(error)


class CudaMaker(Maker):
    product = CudaProduct

    def __init__(self, result: Adapter, dtype: DType, index: int, scaled: bool) -> None:
        super().__init__(result, dtype, f"cuda:{index}", scaled)
        self._index, self._alpha = index, Scale(1) if scaled else ONE
        self.scalars = [HostScalars([x, None], dtype.accumulator) for x in (ONE, self._alpha)]
        self.place: Any = (
            result,
            index,
            driver.context(index),
            ordering.capture_finder(result, (), index),
        )
        self.operations: dict[tuple[bool, bool, bool], Operation] = {}
        self.kernels: defaultdict[Tiling, list[Parameters]] = defaultdict(list)
        self.address_of = consumer_of(result).address_of
        self._bytes = result.quick_allocator(UINT8, self.device)

    def scratch(self, size: int, stream: int) -> tuple[Any, int]:
        """For the framework's current stream."""
        if self._bytes is None:
            return self.result.scratch(size, self._index, stream)
        return self._bytes((size,), (1,), stream)

    def prepared(self, links: list[Link], specs: Sequence[TensorSpec]) -> ByRule | None:
        if _current_context()[1] != self.place[2] and not driver.is_current(self._index):
            with driver.entered(self._index):
                return self.prepared(links, specs)
        i, j, last = links[-1]
        if last.batch and is_matvec(last):
            return CudaMatvec(self, last, i, j, specs)
        if self.result.permuted is None and (
            len(links) > 1 or last.copies_left or last.copies_right or last.pair.turn
        ):
            return None
        return Maker.prepared(self, links, specs)

    def is_unusual(self) -> bool:
        result, index, context, find_capture = self.place
        if _current_context()[1] != context or (find_capture and find_capture()):
            return True
        return streams.is_capturing(result.current_stream(index) or 0)

    def operation(self, key: tuple[bool, bool, bool]) -> Operation:
        kind = Kind((self.dtype,) * 3, "NT"[key[0]], "NT"[key[1]], key[2])
        with driver.outside_capture():
            return self.operations.setdefault(key, operation_of(kind, self._index))

    def parameters(self, tiling: Tiling, numbers: tuple[int, ...]) -> Parameters:
        tensors = tuple(Buffer("", slot, self.dtype, self.dtype.itemsize, 1) for slot in range(3))
        with driver.outside_capture():
            return Parameters(matvec_call(tensors, self._alpha, tiling, numbers, 1), self._index)
