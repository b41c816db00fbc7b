"""Share a job's tasks among threads that never hold the GIL.

The tasks are grouped into units, and each seat gets a range of those. A thread takes from the front
of its own range, so that it meets the same memory call after call, and then from the back of the
others. The caller has seat 0. It waits only for units that were taken, so a helper that has no core
delays nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Variable, Word
from layoutbridge.engines.cpu.simd.records import POOL_ALIGNMENT, RANGE_WORDS, Job, Pool, Tasks

# A range is one word: its first unit, its end, and how many seats its job has.
_FIELD_BITS = 20
_FIELD = (1 << _FIELD_BITS) - 1
_UNITS_PER_SEAT = 16
# An idle helper looks for work for so many ticks, about 50 microseconds, and then sleeps. Beside
# another pool's spinning threads, one that is woken gets a core and one that has given way does
# not. A caller gives way as often, in case a helper needs its core.
_PATIENCE = 130_000
# Waking a thread is a system call, so each that is awake wakes only a few.
_WAKES = 4


def emit(module: Any) -> None:
    for function in (_wake, _work, _introduce, _member, _guest, _share, _serve):
        function(module)


def _range(seat: Word) -> Word:
    return seat * RANGE_WORDS + Pool.RANGES


def _fields(word: Word) -> tuple[Word, Word, Word]:
    return word & _FIELD, word >> _FIELD_BITS & _FIELD, word >> 2 * _FIELD_BITS


def _is_open(word: Word) -> Word:
    first, end, _ = _fields(word)
    return first < end


def _pause(f: Function, clock: Variable) -> None:
    """Wait a moment and advance a clock, by a guess where the processor's own cannot be read."""
    if f.builder.module.triple.startswith("x86"):
        f.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        clock.set(Word(f.builder, f.intrinsic("llvm.readcyclecounter", WORD)))
    else:
        clock.set(clock + 4)


def _mode(f: Function, new: Word | None = None) -> Word:
    """This thread's floating-point mode, which is then changed if there is a ``new`` one."""
    triple, builder, void = f.builder.module.triple, f.builder, ir.VoidType()
    if triple.startswith("x86"):
        place = Word(builder, builder.ptrtoint(f.room(WORD), WORD))
        pointer = builder.inttoptr(place.value, ir.IntType(8).as_pointer())
        place[0] = 0
        f.intrinsic("llvm.x86.sse.stmxcsr", void, pointer)
        old = place[0]
        if new is not None:
            place[0] = new
            f.intrinsic("llvm.x86.sse.ldmxcsr", void, pointer)
        return old
    if not triple.startswith(("aarch64", "arm64")):
        return Word(builder, WORD(0))
    old = Word(builder, f.intrinsic("llvm.aarch64.get.fpcr", WORD))
    if new is not None:
        f.intrinsic("llvm.aarch64.set.fpcr", void, new.value)
    return old


def _timer(f: Function) -> tuple[Callable[[], None], Callable[[], Word]]:
    """Functions that restart a wait, and that wait a moment and say whether patience is spent."""
    clock, start = f.variable(0), f.variable(0)

    def restart() -> None:
        _pause(f, clock)
        start.set(clock)

    def is_spent() -> Word:
        _pause(f, clock)
        # Another core's clock may lag, and the shift makes a negative difference large.
        return (clock - start) >> 1 >= _PATIENCE // 2

    restart()
    return restart, is_spent


def _wake(module: Any) -> None:
    f = Function(module, "wake", 2)
    (pool, seats), woken = f.arguments, f.variable(0)
    with f.range(1, seats) as seat:
        asleep = seat + Pool.ASLEEP
        hopeful = pool.watch(asleep).differs(0) & (woken < _WAKES)
        with f.when(hopeful), f.when(pool.swap(asleep, 0).differs(0)):
            pool[Pool.RELEASE](pool[seat + Pool.LOCKS])
            woken.set(woken + 1)
    f.give()


@contextmanager
def _tally(f: Function, pool: Word) -> Iterator[Variable]:
    """Units are reported together, as all threads must take turns at the one count."""
    yield (done := f.variable(0))
    with f.when(done.differs(0)):
        pool.increase(Pool.DONE, done)


def _work(module: Any) -> None:
    """``work(pool, seat)`` does units until none is left. A job is read only under a taken unit."""
    f = Function(module, "work", 2)
    (pool, seat), serial = f.arguments, f.variable(0)
    seats = _fields(pool.watch(_range(seat)))[2]
    with f.range(0, seats) as distance, _tally(f, pool) as done, f.forever() as leave:
        place, own = _range((seat + distance) % seats), distance.equals(0)
        word = pool.watch(place)
        first, end, allowed = _fields(word)
        leave((first >= end) | (seat >= allowed))
        with f.when(pool.replace(place, word, own.choose(word + 1, word - (1 << _FIELD_BITS)))):
            unit, job, units = own.choose(first, end - 1), pool[Pool.JOB], pool[Pool.UNITS]
            tasks = job[Job.GRID][Tasks.COUNT]
            space = job[Job.SPACES] + (seat - 1) * job[Job.SPACE_BYTES]
            frame = seat.equals(0).choose(job[Job.WORKSPACE], space)
            fresh = pool[Pool.SERIAL] - serial
            serial.set(pool[Pool.SERIAL])
            span = unit * tasks // units, (unit + 1) * tasks // units
            # Otherwise a result would depend on which thread took each unit.
            mode = _mode(f, pool[Pool.MODE])
            job[Job.GRID][Tasks.RUN](job, frame, *span, fresh)
            _mode(f, mode)
            done.set(done + 1)
    f.give()


def _introduce(module: Any) -> None:
    """It is given the pool's address plus a seat."""
    f = Function(module, "introduce", 1)
    seat = f.arguments[0] & POOL_ALIGNMENT - 1
    pool = f.arguments[0] - seat
    with f.when(seat.equals(1) & pool[Pool.MEMBER].equals(0) & pool[Pool.NAMER].differs(0)):
        pool[Pool.MEMBER] = pool[Pool.NAMER]() & 0x7FFFFFFF
    f.give()


def _member(module: Any) -> None:
    """What each thread of an OpenMP team runs."""
    f = Function(module, "member", 1)
    (pool,) = f.arguments
    seat = pool[Pool.NUMBER]() & _FIELD
    f.address_of("introduce")(pool + seat.at_most(2))
    with f.when(seat < pool[Pool.JOB][Job.SEATS]):
        f.address_of("work")(pool, seat)
    f.give()


def _guest(module: Any) -> None:
    """What each of OpenBLAS's threads runs. It is given the pool's address plus its seat."""
    f = Function(module, "guest", 1)
    seat = f.arguments[0] & POOL_ALIGNMENT - 1
    f.address_of("work")(f.arguments[0] - seat, seat)
    f.give()


def _share(module: Any) -> None:
    """``share(pool, job)`` returns when the job is done. A busy pool leaves it to the caller."""
    f = Function(module, "share", 2)
    pool, job = f.arguments
    tasks, seats = job[Job.GRID][Tasks.COUNT], job[Job.SEATS]
    with f.when(seats > 1), f.when(pool.replace(Pool.TAKEN, 0, 1)):
        units = tasks.at_most(seats * _UNITS_PER_SEAT)
        pool[Pool.JOB], pool[Pool.UNITS], pool[Pool.DONE] = job, units, 0
        pool[Pool.SERIAL] += 1
        pool[Pool.MODE] = _mode(f)
        with f.range(0, seats) as seat:
            first, end = seat * units // seats, (seat + 1) * units // seats
            pool.publish(_range(seat), first | end << _FIELD_BITS | seats << 2 * _FIELD_BITS)
        f.builder.fence("seq_cst")
        with f.builder.if_else(pool[Pool.PARALLEL].differs(0).value) as (on_team, on_helpers):
            with on_team:
                # A team of any other size than the usual would make OpenMP end or start threads.
                pool[Pool.PARALLEL](f.address_of("member"), pool, 0, 0)
            with on_helpers:
                with f.when(pool[Pool.SPREAD].differs(0)):
                    pool[Pool.SPREAD](seats, f.address_of("guest"), pool, 1)
                with f.when(pool[Pool.SPREAD].equals(0)):
                    f.address_of("wake")(pool, seats)
                    f.address_of("work")(pool, 0)
        restart, is_spent = _timer(f)
        with f.forever() as leave:
            leave(pool.watch(Pool.DONE).equals(units))
            with f.when(is_spent()):
                pool[Pool.YIELD]()
                restart()
        pool.swap(Pool.TAKEN, 0)
        f.give()
    job[Job.GRID][Tasks.RUN](job, job[Job.WORKSPACE], 0, tasks, 1)
    f.give()


def _serve(module: Any) -> None:
    """``serve(pool, seat)`` is a helper's whole life."""
    f = Function(module, "serve", 2)
    (pool, seat), (restart, is_spent) = f.arguments, _timer(f)
    asleep = seat + Pool.ASLEEP
    with f.forever():
        word = pool.watch(_range(seat))
        with f.when(_is_open(word)):
            f.address_of("wake")(pool, _fields(word)[2])
            f.address_of("work")(pool, seat)
            restart()
        with f.when(is_spent()):
            pool.swap(asleep, 1)
            # Whoever else clears the mark also releases the lock, which must then be taken.
            sleeps = f.variable(1)
            with f.when(_is_open(pool.watch(_range(seat)))):
                sleeps.set(pool.swap(asleep, 0).equals(0).choose(1, 0))
            with f.when(sleeps.differs(0)):
                pool[Pool.ACQUIRE](pool[seat + Pool.LOCKS], 1)
            restart()
    f.give()
