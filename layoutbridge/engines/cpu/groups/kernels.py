"""Run a table of pairs through the vector kernels, as one job for the threads."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from pathlib import Path
from struct import Struct
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.core.memory import address_of
from layoutbridge.engines import kernel_cache
from layoutbridge.engines.cpu import costs, machine
from layoutbridge.engines.cpu.groups import records, ways
from layoutbridge.engines.cpu.groups.records import Listing, Trait
from layoutbridge.engines.cpu.simd import helpers, native, threads
from layoutbridge.engines.cpu.simd.records import SCALAR_WORDS, TENSORS
from layoutbridge.engines.cpu.simd.steps import Access, Module, lane_type
from layoutbridge.planning import groups
from layoutbridge.planning.groups import Pairs

# A late thread leaves its tasks to the others. More of them would pack more blocks twice.
_TASKS_PER_THREAD, _FEWEST_TASKS = 2, 16
_NO_WORDS = (0,) * (1 + TENSORS)
_start_listing: Any = Struct(f"{Listing.ZEROS:d}q").pack_into


def tasks_for(threads: int) -> int:
    return max(_TASKS_PER_THREAD * threads, _FEWEST_TASKS) if threads > 1 else 1


@cache
def _driver() -> tuple[Any, int]:
    """The function ``survey``, and the address of ``run``."""
    helpers.runtime()
    sources = Path(__file__).parent, Path(groups.__file__), Path(machine.__file__)
    module = Module(f"{__package__}.driver", kernel_cache.fingerprint("llvmlite", *sources))
    survey, run = native.functions(module, "survey", "run")
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(survey), run


class _Ways:
    """The address of the way for each number of traits. Each is built on first need."""

    def __init__(self, kind: ways.Kind) -> None:
        self._kind, self._records = kind, list[Any]()
        self._table = np.zeros(1 << Trait.BITS, np.int64)
        self.address = address_of(self._table)

    def add(self, traits: int) -> None:
        tile, copiers, *limits = ways.choose(self._kind, traits)
        words = [native.kernel(tile)]
        for x in copiers:
            squares = x is not None and x.sources[0].access == Access.TRANSPOSED
            words += [native.kernel(x), x.lanes, squares] if x else [0, 1, 0]
        lanes = (1, tile.lanes) if tile.along == "k" else (tile.lanes, 1)
        words += [tile.rows, tile.columns, *lanes, lane_type(tile.work).itemsize, *limits]
        words.append(1 + tile.dots)
        self._records.append(record := np.array(words, np.int64))
        self._table[traits] = address_of(record)


_ways_of = lru_cache(maxsize=256)(_Ways)


class Kernels:
    def __init__(self, step: Pairs, kind: ways.Kind) -> None:
        p, cpu = step.product, kind.machine
        self._ways, self._work, self._on_torch = _ways_of(kind), lane_type(kind.work), step.on_torch
        self._scales = (p.alpha, p.beta) if kind.adds else (p.alpha,) * kind.scaled
        self._sizes = (
            *(x.itemsize for x in (kind.a.dtype, kind.b.dtype, kind.out)),
            ways.room_bytes(cpu),
        )
        self._workspace = records.ROOMS_START + ways.workspace_bytes(cpu)
        self._machine = cpu
        cycles = costs.MULTIPLY_CYCLES * costs.MULTIPLY_SLOWDOWN.get(self._work, 1)
        self._rate = cycles * costs.CYCLE_SECONDS * self._work.itemsize / cpu.vector_bytes

    def __call__(self, table: Any, scalars: tuple[complex, ...]) -> None:
        """Raises ``Unavailable`` before it writes any result, if a kernel cannot be built."""
        survey, run = _driver()
        listing, fields = np.zeros(Listing.WORDS, np.int64), (address_of(table), table.shape[1])
        _start_listing(listing, 0, run, 0, *fields, self._ways.address, 0, *self._sizes)
        while missing := survey(address_of(listing)):
            self._ways.add(missing - 1)
        if not (seconds := listing.item(Listing.COST) * self._rate):
            return
        count = self._machine.threads_for(seconds)
        listing[Listing.TASKS] = tasks_for(count)
        values = b""
        for scale in self._scales:
            value = dtypes.scalar(scale.value(scalars), self._work)
            values += value.tobytes().ljust(8 * SCALAR_WORDS)
        work = threads.Work(address_of(listing), count, self._workspace, seconds, self._on_torch)
        threads.run(work, _NO_WORDS, values)
