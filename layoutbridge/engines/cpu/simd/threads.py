"""Run a job on the threads that suit it.

A job is one native call, which returns only when every task is done. So no signal can end a call
while a helper still writes its result.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from struct import Struct
from time import perf_counter
from typing import Any, NamedTuple

from layoutbridge.core.memory import FIRST_PROCESS
from layoutbridge.engines.cpu.limits import thread_limit
from layoutbridge.engines.cpu.simd.helpers import Helpers, Spaces, runtime
from layoutbridge.engines.cpu.simd.records import MOST_SEATS, POOL_ALIGNMENT, Job
from layoutbridge.engines.cpu.simd.teams import Team, blas_team, torch_team

pack_job = Struct(f"{Job.SCALARS:d}q").pack


class _Local(threading.local):
    own = Spaces()
    # Whether kernels must run on NumPy's threads, or must run on the helpers.
    joins_blas: bool | None = None
    # OpenMP has a team for each calling thread, which only torch's results may bring into being.
    torch: Team | None = None


def pinned(joins_blas: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose kernels run on NumPy's BLAS threads, or else on our helpers."""
    try:
        _local.joins_blas = joins_blas
        return function(*arguments)
    finally:
        _local.joins_blas = None


_local, _pool = _Local(), Helpers()
if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.start_afresh)


class Work(NamedTuple):
    """A grid of blocks, with what it needs and the ``seconds`` that it should take."""

    grid: int
    threads: int
    workspace_bytes: int
    seconds: float
    on_torch: bool


def seated(work: Work) -> tuple[int, int, Spaces]:
    """The helpers' pool, the seats and the workspaces for a job that native code will start."""
    seats = thread_limit(min(work.threads, MOST_SEATS))
    return _pool.address, seats, _pool.room_for(work.workspace_bytes, seats - 1)


def _team_for(on_torch: bool, seats: int, now: float) -> Team | None:
    """The one team that spins, or if none does, torch's for its own results."""
    blas = blas_team() if seats <= POOL_ALIGNMENT else None
    if _local.joins_blas is not None:
        return blas if _local.joins_blas else None
    if on_torch and _local.torch is None and "torch" in sys.modules:
        _local.torch = torch_team()
    # In a forked child, OpenMP would wait for the parent's threads.
    torch = _local.torch if _local.torch and os.getpid() == FIRST_PROCESS else None
    if blas and blas.spins(now):
        alone = not (torch and torch.spins(now))
        return blas if alone and _is_main() and blas.may_be_borrowed(now) else None
    if on_torch:
        return torch if torch and now >= torch.rests_until else None
    return torch if torch and torch.spins(now) and torch.may_be_borrowed(now) else None


def _is_main() -> bool:
    """Only the main thread disturbs OpenBLAS, as a fork there would end another's job half done."""
    return threading.get_ident() == threading.main_thread().ident


def run(work: Work, words: Sequence[int], scalars: bytes) -> None:
    """``words`` are a job's, from ``C_SHIFT`` on. Which threads run it changes no bit."""
    grid, threads, size, seconds, on_torch = work
    seats, start = thread_limit(min(threads, MOST_SEATS)) if threads > 1 else 1, perf_counter()
    team = _team_for(on_torch, seats, start) if seats > 1 else None
    pool = team or _pool
    own, spaces = _local.own, pool.room_for(size, seats - 1)
    if own.size < size:
        own = _local.own = own.grown(size, 1)
    job = pack_job(grid, seats, own.address, spaces.address, spaces.size, *words)
    runtime().share(pool.address, job + scalars)
    if seats == 1:
        return
    end = perf_counter()
    if (not team or team.has_stalled(start, end, seconds)) and (blas := blas_team()) and _is_main():
        blas.meet(end - start, seats, end)
