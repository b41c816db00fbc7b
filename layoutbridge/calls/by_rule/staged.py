"""Run small host work with passes: casts and lone sums before its products, an epilogue after."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from layoutbridge.calls.by_rule.host import HostMaker
from layoutbridge.calls.by_rule.prepare import maker_for
from layoutbridge.calls.by_rule.prepared import ByRule
from layoutbridge.calls.running import quiet, reraise
from layoutbridge.core.dtypes import DType, to_numpy
from layoutbridge.core.imports import load
from layoutbridge.core.layout import TensorSpec
from layoutbridge.core.memory import FROM_ONE, address_of
from layoutbridge.engines.cpu.blas import TORCH
from layoutbridge.engines.cpu.blas.epilogue import activate
from layoutbridge.engines.cpu.blas.sums import total
from layoutbridge.engines.rule_staging import Staging
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.problem.equation import Shape

_cast = partial(np.copyto, casting="unsafe")


class StagedCall(ByRule):
    __slots__ = ("_count", "_epilogue", "_finishing", "_passes", "_product", "_wide")
    nbytes = 3 * ByRule.nbytes

    def __init__(self, staging: Staging, specs: Sequence[TensorSpec], result: Adapter) -> None:
        views, staged, links, wide, dtype, shape, addends, finishes, activation, _ = staging
        self._wide, self._passes, self._count = to_numpy(wide), [], len(views)
        for slot, ((_, summed, extents, strides), spec) in enumerate(
            zip(views, specs, strict=False)
        ):
            if summed or spec.dtype != wide or not links:
                read = _reader(spec.dtype, extents, strides)
                if (summed or links) and staging.casts_on_torch(spec.dtype, extents, bool(summed)):
                    copy = load(TORCH.launcher).copy_into
                    read = partial(_widened, read, copy, self._wide, "K" if summed else "C")
                self._passes.append((slot, summed, read))
        added = {
            name: (slot, _reader(spec.dtype, spec.shape, spec.strides))
            for name, (slot, spec) in zip(addends, [*enumerate(specs)][len(views) :], strict=True)
        }
        self._epilogue = finishes and (added.get("c"), added.get("bias"), activation)
        maker: HostMaker = maker_for((), result, dtype, None, False)
        self._product: Any = None
        self._finishing: Any = None
        if not links or dtype != wide or finishes:
            source = wide if links or views[0].summed else specs[0].dtype
            by_torch = any(staging.casts_on_torch(x, shape) for x in (source, dtype))
            write = load(TORCH.launcher).copy_into if by_torch else _cast
            self._finishing = *maker.allocator(shape), shape, maker.native, write, result.publish
            maker = maker_for((), result, wide, None, False).inner
        if links:
            self._product = maker.prepared(links, staged, on_numpy=True)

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
        try:
            return quiet().run(self._run, list(tensors), addresses, scalars)
        except Exception as error:
            reraise(error)

    def _run(self, alive: list[Any], addresses: list[int], scalars: tuple[complex, ...]) -> Any:
        count = self._count
        for slot, summed, read in self._passes:
            values = read(addresses[slot])
            if summed:
                values = total(values, summed, self._wide).reshape(values.shape[: summed[0]])
            if self._product is not None:
                alive[slot] = np.asarray(values, self._wide, "C")
                addresses[slot] = address_of(alive[slot])
        if self._product is not None:
            values = self._product.run(alive[:count], addresses[:count], None, scalars, None)
        if self._finishing is None:
            return values
        values = self._finished(np.asarray(values), addresses, scalars)
        allocate, arguments, shape, dtype, write, publish = self._finishing
        out, address = allocate(*arguments, 0)
        write(np.ndarray(shape, dtype, FROM_ONE, address - 1), np.asarray(values))
        return publish(out, None)

    def _finished(self, values: Any, addresses: list[int], scalars: tuple[complex, ...]) -> Any:
        if not self._epilogue:
            return values
        (c, bias, activation), (_, alpha, beta), wide = self._epilogue, scalars, self._wide
        if alpha != 1:
            values *= np.array(alpha, wide)
        for addend, factor in ((c, beta), (bias, 1)):
            if addend is not None:
                term = addend[1](addresses[addend[0]]).astype(wide, copy=False)
                values += term if factor == 1 else term * np.array(factor, wide)
        return values if activation is None else activate(values, activation)


def _widened(read: Callable[[int], Any], copy: Any, wide: Any, order: Any, address: int) -> Any:
    values = read(address)
    copy(target := np.empty_like(values, wide, order), values)
    return target


def _reader(dtype: DType, shape: Shape, strides: Shape) -> Callable[[int], Any]:
    native, steps = to_numpy(dtype), tuple([stride * dtype.itemsize for stride in strides])
    return lambda address: np.ndarray(shape, native, FROM_ONE, address - 1, steps)
