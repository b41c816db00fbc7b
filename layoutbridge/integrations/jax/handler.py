"""Let a compiled program run a plan of our CPU kernels by itself, with no Python and no GIL.

The plan is written down as a script, which the program names by a digest and not by an address.
So a program that JAX has stored on disk finds the script again, or else fails with a message.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import jax
import numpy as np

from layoutbridge.calls.running import quiet
from layoutbridge.core import pages
from layoutbridge.core.integers import round_up
from layoutbridge.core.memory import WORDS, address_of
from layoutbridge.engines import kernel_cache
from layoutbridge.engines.cpu.limits import thread_limit
from layoutbridge.engines.cpu.simd import SIMD, launch, native, threads
from layoutbridge.engines.cpu.simd.helpers import runtime
from layoutbridge.engines.cpu.simd.records import MOST_SEATS
from layoutbridge.engines.cpu.simd.steps import Module
from layoutbridge.engines.registry import Unavailable
from layoutbridge.planning.schedule import Schedule
from layoutbridge.planning.scratch import SCRATCH_ALIGNMENT

TARGET = "layoutbridge_kernels"
BUCKETS = 1024
# A program may still be running when JAX drops it, so scripts are never freed. Beyond so many
# bytes of them, new programs call back into Python.
_BUDGET_BYTES = 32 << 20


class Script(IntEnum):
    """The words of a script. ``ROWS`` to ``ROWS_END`` and ``JOBS`` to ``JOBS_END`` are tables.

    The program lends a room. It starts with the pointers: 0, each operand, the result and the room
    itself. The words of the jobs follow, each from a row: a number, a pointer to add to it, and
    one to subtract. A job is listed by its offset in the room.
    """

    NEXT = 0
    KEY = 1
    SHARE = 2
    POOL = 3
    ROWS = 4
    ROWS_END = 5
    JOBS = 6
    JOBS_END = 7
    ADVISED = 8
    MADVISE = 9


# By key: the bytes of a script's room and of the script, and all that it points into.
_scripts: dict[int, tuple[int, int, Any]] = {}
_adding = threading.Lock()


@cache
def _buckets() -> int | None:
    """Register the handler, and give the address of its table. XLA may refuse its version."""
    here = Path(__file__)
    sources = here, here.with_name("handler_code.py")
    module = Module(f"{__package__}.handler_code", kernel_cache.fingerprint("llvmlite", *sources))
    handle, buckets = native.functions(module, "handle", "buckets")
    try:
        capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(handle))
        jax.ffi.register_ffi_target(TARGET, capsule, platform="cpu")
    except jax.errors.JaxRuntimeError:
        return None
    return int(ctypes.CFUNCTYPE(ctypes.c_int64)(buckets)())


def call_of(
    schedule: Schedule, slots: Sequence[int], scalars: tuple[complex, ...], result: Any
) -> Callable[..., Any] | None:
    """A traceable function of the tensors, unless the plan needs more than our kernels."""
    if {step.engine for step in schedule.launched} != {SIMD}:
        return None
    seats = thread_limit(MOST_SEATS)
    text = repr((schedule.problem, scalars, seats, str(schedule)))
    key = int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1
    try:
        with _adding:
            if (buckets := _buckets()) is None:
                return None
            if key not in _scripts:
                if sum(nbytes for _, nbytes, _ in _scripts.values()) > _BUDGET_BYTES:
                    return None
                bucket = buckets // 8 + key % BUCKETS
                _scripts[key] = quiet().run(_add, schedule, scalars, key, bucket)
    except Unavailable:
        # The callback meets the same failure, and plans round it.
        return None
    room = jax.ShapeDtypeStruct((_scripts[key][0],), np.uint8)
    call = jax.ffi.ffi_call(TARGET, (result, room))
    return lambda *tensors: call(*[tensors[i] for i in slots], key=np.int64(key))[0]


def _add(
    schedule: Schedule, scalars: tuple[complex, ...], key: int, bucket: int
) -> tuple[int, int, Any]:
    steps = [*map(launch.ready, schedule.launched)]
    places = [threads.seated(step.work) for step in steps]
    count = len(schedule.problem.operands) + 2

    def jobs(pointers: list[int], scratch: int, workspace: int) -> list[bytes]:
        _, *tensors, room = pointers
        tensors += [room + scratch + offset for offset in schedule.scratch_offsets]
        made = []
        for step, (_, seats, spaces) in zip(steps, places, strict=True):
            words, values = step.arguments(tensors, scalars)
            start = step.work.grid, seats, room + workspace, spaces.address, spaces.size
            made.append(threads.pack_job(*start, *words) + values)
        return made

    offsets = np.cumsum([8 * count, *map(len, jobs([0] * count, 0, 0))]).tolist()
    scratch = round_up(offsets.pop(), SCRATCH_ALIGNMENT)
    workspace = round_up(scratch + schedule.scratch_bytes, SCRATCH_ALIGNMENT)
    # Moving each pointer in turn by one byte shows which words follow it, and in which direction.
    words = np.array([
        np.frombuffer(b"".join(jobs(moved, scratch, workspace)), np.int64)
        for moved in np.eye(count, dtype=int).tolist()
    ])  # fmt: skip
    moves = words - words[0]
    rows = np.column_stack([words[0], moves.argmax(0), moves.argmin(0)]).astype(np.int64, "C")
    listed = np.array(offsets, np.int64)
    share = ctypes.cast(runtime().share, ctypes.c_void_p).value
    spans = [address_of(table) + end for table in (rows, listed) for end in (0, table.nbytes)]
    advised = pages.advised_bytes(schedule.problem.out.nbytes)
    madvise = advised and ctypes.cast(pages.madvise(), ctypes.c_void_p).value
    script = np.array([WORDS[bucket], key, share, places[0][0], *spans, advised, madvise], np.int64)
    held = steps, places, rows, listed, script
    # A program may also outlive the modules, while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    WORDS[bucket] = address_of(script)
    room = workspace + max(step.work.workspace_bytes for step in steps)
    return room, rows.nbytes + sum(step.nbytes for step in steps), held
