"""Helper threads for the host. They sleep whenever they are idle, so they slow no other pool."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any

from layoutbridge.core.memory import FIRST_PROCESS

# Takes whether this is the calling thread. Returns whether all the work is known to be done.
Work = Callable[[bool], bool]


class _Ticket:
    """An invitation to one helper. Whoever takes ``claim`` first, helper or caller, decides it."""

    __slots__ = ("claim", "context", "error", "work")

    def __init__(self, work: Work) -> None:
        self.work, self.claim, self.context = work, threading.RLock(), copy_context()
        self.error: BaseException | None = None

    def serve(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                self.context.run(self.work, False)
            except BaseException as error:
                self.error = error
            finally:
                self.claim.release()


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must: it has none of its parent's threads."""
        self.tickets: SimpleQueue[_Ticket] = SimpleQueue()
        self.size, self.lock = 0, threading.Lock()

    def grow(self, size: int) -> None:
        with self.lock:
            while self.size < size:
                try:
                    threading.Thread(target=self.serve, name="layoutbridge", daemon=True).start()
                except RuntimeError:
                    # The system allows no more threads. Callers do what helpers leave undone.
                    return
                self.size += 1

    def serve(self) -> None:
        while True:
            self.tickets.get().serve()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


def is_forked() -> bool:
    return os.getpid() != FIRST_PROCESS


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().lib_controllers


def thread_limit(wanted: int) -> int:
    """``wanted``, or fewer if BLAS or OpenMP is limited to fewer at this moment."""
    limits = [library.get_num_threads() for library in _libraries()]
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if not limits and asked.isdecimal():
        limits = [int(asked)]
    return min([wanted, *filter(None, limits)])


def share(work: Work, threads: int) -> None:
    """Run ``work`` here and on up to ``threads - 1`` helpers. It must divide itself among them."""
    helpers = thread_limit(threads) - 1 if threads > 1 else 0
    if helpers > _pool.size:
        _pool.grow(helpers)
    tickets = [_Ticket(work) for _ in range(min(helpers, _pool.size))]
    done = False
    try:
        for ticket in tickets:
            _pool.tickets.put(ticket)
        done = work(True)
    finally:
        if not done:
            _await(tickets)


def _await(tickets: list[_Ticket]) -> None:
    """Wait even through an interrupt, because helpers write memory that the caller may free."""
    errors: list[BaseException] = []
    for ticket in tickets:
        while True:
            try:
                ticket.claim.acquire()
                break
            except BaseException as error:
                errors.append(error)
        errors += [ticket.error] if ticket.error else []
    if errors:
        raise errors[0]
