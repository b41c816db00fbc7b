"""Read a list of tensors into a table, at a small cost for each if they are of one plain kind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec, alignment_of
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.registry import READERS

# The rows of a stack's table. Strides count bytes.
ADDRESS, ROWS, COLUMNS, DOWN, ACROSS = range(5)


class Kind(NamedTuple):
    """All about a tensor but its address, extents and strides. Those of ``spec`` stand in."""

    adapter: Adapter
    spec: TensorSpec
    copied: str | None


class Stack(NamedTuple):
    """``kinds`` has one entry for each tensor, or one for all. ``others`` are not matrices."""

    name: str
    tensors: Sequence[Any]
    table: Any
    kinds: list[Kind]
    held: Sequence[Any]
    others: dict[int, TensorSpec]

    def kind(self, i: int) -> Kind:
        return self.kinds[i if len(self.kinds) > 1 else 0]

    def shape(self, i: int) -> tuple[int, ...]:
        return self.spec(i).shape

    def spec(self, i: int) -> TensorSpec:
        if i in self.others:
            return self.others[i]
        _, rows, columns, *strides = self.table[:, i].tolist()
        like = self.kind(i).spec
        return like._replace(
            shape=(rows, columns), strides=tuple([s // like.unit for s in strides])
        )


def stack_of(name: str, tensors: Sequence[Any]) -> Stack:
    first = _one_by_one(name, tensors[:1])
    kind = first.kinds[0]
    table = None if first.others or kind.copied else kind.adapter.table_of(tensors)
    size = kind.spec.dtype.itemsize
    if table is None or _any_bits(table) % size:
        return _one_by_one(name, tensors)
    return Stack(name, tensors, table, [kind], tensors, {})


def _any_bits(table: Any) -> int:
    """Those that are set in any address or stride."""
    address, _, _, down, across = np.bitwise_or.reduce(table, 1).tolist()
    return address | down | across


@lru_cache(maxsize=4096)
def _described(adapter: Adapter, key: Any, offset: int) -> tuple[TensorSpec, Kind, tuple[int, ...]]:
    spec = adapter.describe(key)
    alignment = alignment_of(offset, limit=spec.dtype.itemsize)
    like = spec._replace(shape=(2, 2), strides=(2, 1), alignment=alignment)
    shape, strides = spec.byte_layout if len(spec.shape) == 2 else ((0, 0), (0, 0))
    return spec, Kind(adapter, like, adapter.why_copied(key)), (*shape, *strides)


def _one_by_one(name: str, tensors: Sequence[Any]) -> Stack:
    columns, kinds, keepalive, others = [], [], [], {}
    for i, tensor in enumerate(tensors):
        adapter, probe = READERS[type(tensor)]
        try:
            key, address, held = probe(tensor)
        except ExchangeError as error:
            raise type(error)(f"Cannot use {name}[{i}]: {error}") from error.__cause__
        spec, kind, layout = _described(adapter, key, address % PLAN_ALIGNMENT)
        if len(spec.shape) != 2:
            others[i] = spec
        columns.append((address, *layout))
        kinds.append(kind)
        keepalive.append(held)
    table = np.array(columns, np.int64).T
    return Stack(name, tensors, table, kinds if len({*kinds}) > 1 else kinds[:1], keepalive, others)
