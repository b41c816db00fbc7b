"""Run small host work whose factors are first cast, or summed within themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutbridge.calls.by_rule.host import HostMaker
from layoutbridge.calls.by_rule.prepare import maker_for
from layoutbridge.calls.by_rule.prepared import ByRule
from layoutbridge.calls.running import quiet, reraise
from layoutbridge.core.dtypes import to_numpy
from layoutbridge.core.layout import TensorSpec
from layoutbridge.core.memory import FROM_ONE, address_of
from layoutbridge.engines.cpu.blas.sums import total
from layoutbridge.engines.rule_staging import Staging
from layoutbridge.exchange.adapter import Adapter


class StagedCall(ByRule):
    __slots__ = ("_finishing", "_passes", "_product", "_wide")
    nbytes = 3 * ByRule.nbytes

    def __init__(self, staging: Staging, specs: Sequence[TensorSpec], result: Adapter) -> None:
        views, staged, links, wide, dtype, shape = staging
        self._wide, self._passes = to_numpy(wide), []
        for slot, ((_, summed, extents, strides), spec) in enumerate(
            zip(views, specs, strict=True)
        ):
            if summed or spec.dtype != wide or not links:
                steps = tuple([stride * spec.dtype.itemsize for stride in strides])
                self._passes.append((slot, summed, extents, to_numpy(spec.dtype), steps))
        maker: HostMaker = maker_for((), result, dtype, None, False)
        self._product: Any = None
        self._finishing: Any = None
        if not links or dtype != wide:
            self._finishing = *maker.allocator(shape), shape, maker.native, result.publish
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
        for slot, summed, shape, dtype, steps in self._passes:
            values = np.ndarray(shape, dtype, FROM_ONE, addresses[slot] - 1, steps)
            if summed:
                values = total(values, summed, self._wide).reshape(shape[: summed[0]])
            if self._product is not None:
                alive[slot] = np.asarray(values, self._wide, "C")
                addresses[slot] = address_of(alive[slot])
        if self._product is not None:
            values = self._product.run(alive, addresses, None, scalars, None)
        if self._finishing is None:
            return values
        allocate, arguments, shape, dtype, publish = self._finishing
        out, address = allocate(*arguments, 0)
        np.copyto(np.ndarray(shape, dtype, FROM_ONE, address - 1), np.asarray(values), "unsafe")
        return publish(out, None)
