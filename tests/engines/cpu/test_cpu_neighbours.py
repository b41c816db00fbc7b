"""The host's threads and compiler live with the rest of the process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import layoutbridge as lb
from layoutbridge.engines.cpu.blas.spread import spread
from layoutbridge.engines.cpu.limits import thread_limit
from layoutbridge.engines.cpu.simd import threads
from layoutbridge.engines.cpu.simd.teams import Team

PRELUDE = """
import os, sys, threading, numpy as np, layoutbridge as lb
from layoutbridge.engines import models
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
models._models["cpu"] = HostModel(Machine(4))
a = np.ones((200_000, 3, 3), "f4")
def right(): return bool((lb.matmul(a, a) == 3).all())
def helpers(): return sum(thread.name == "layoutbridge" for thread in threading.enumerate())
"""


def run(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_small_and_dense_products_never_load_the_compiler():
    code = """
lb.matmul(a[:500], a[:500]), lb.matmul(*np.ones((2, 50, 50), int)), lb.einsum("abc->cba", a[:99])
lb.matmul(*np.ones((2, 800, 800)))
print("llvmlite" in sys.modules)"""
    assert run(code) == ["False"]


def test_kernels_are_kept_on_disk_and_damaged_ones_are_built_again(tmp_path):
    code = "print(right(), 'layoutbridge.engines.cpu.simd.kernels' in sys.modules)"
    call = partial(run, code, LAYOUTBRIDGE_CACHE_DIR=str(tmp_path))
    assert call() == ["True", "True"]
    assert call() == ["True", "False"]
    first, *others = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:200])
    for path in others:
        path.write_bytes(path.read_bytes()[:100] + bytes(512) + path.read_bytes()[612:])
    assert call() == ["True", "True"]
    assert call() == ["True", "False"]


@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['llvmlite.binding'] = None",
        "from layoutbridge.engines.cpu.simd.kernels import tile\n"
        "tile.emit = lambda f, spec: f.builder.phi(f.arguments[0].value.type)",
    ],
    ids=["no import", "no code"],
)
def test_blas_takes_over_with_one_warning_where_no_kernel_can_be_built(tmp_path, damage):
    code = f"""{damage}
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(right(), (lb.matmul(a[1:], a[1:]) == 3).all(), len(caught))"""
    assert run(code, LAYOUTBRIDGE_CACHE_DIR=str(tmp_path)) == ["True", "True", "1"]


def test_torchs_thread_limit_is_obeyed_though_torch_came_late():
    code = """
lb.matmul(a[0], a[0], backend="blas")
import torch
torch.set_num_threads(1)
print(right(), helpers())"""
    assert run(code) == ["True", "0"]


def test_torchs_threads_run_its_kernels_until_they_stall():
    code = """
import torch
from layoutbridge.engines.cpu.simd import teams, threads
threads.thread_limit = int
x = torch.rand(200_000, 3, 3)
teams._STALL_SECONDS = float("inf")
first, on_team = lb.matmul(x, x), teams.torch_team() is not None
print(helpers() == 0 or not on_team)
teams._STALL_SECONDS, teams._REST_SECONDS = -1e9, 1e9
print(all(torch.equal(lb.matmul(x, x), first) for _ in range(2)), helpers())"""
    assert run(code) == ["True", "True", "3"]


def test_a_team_rests_only_once_its_stalls_add_up(monkeypatch):
    monkeypatch.setattr("layoutbridge.engines.cpu.simd.spinning.runnable_count", lambda: 1)
    team = Team()
    assert not team.has_stalled(10, 10.001, 0.001)
    for start in range(10, 100):
        assert team.has_stalled(start, start + 0.01, 0)
    assert team.rests_until == 0
    for start in np.arange(100, 100.1, 0.01):
        team.has_stalled(start, start + 0.01, 0)
    assert team.rests_until > 100.1


def test_our_own_jobs_do_not_keep_a_borrowed_team_spinning_for_ever():
    team = Team()
    offers = [team.may_be_borrowed(now) for now in np.arange(1, 100, 0.05)]
    assert offers[0] and not all(offers[:20]) and not all(offers[-700:])
    assert sum(offers) > 0.9 * len(offers)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the clocks of threads")
def test_a_watch_sees_numpys_threads_spin_sleep_and_end():
    code = """
import time
from layoutbridge.engines.cpu.simd import spinning, teams, threads
team, square = teams.blas_team(), np.ones((500, 500))
if team is None or threads.thread_limit(2) < 2 or not spinning.thread_namer():
    sys.exit(print(*[True] * 4))
def spins_after(work):
    team.spins(1e9), work()
    return team.spins(1e9)
spinning.running_threads = lambda: {0}
team.meet(1, 0, 0), time.sleep(1)
print(not spins_after(right), spins_after(lambda: square @ square))
team.spins = team.may_be_borrowed = lambda now: True
time.sleep(1), teams.Team.spins(team, 1e9)
print(right() and teams.Team.spins(team, 1e9))
del team.spins
os.wait() if os.fork() else os._exit(0)
time.sleep(0.1)
print(not team.spins(1e9) and right())"""
    assert run(code) == ["True"] * 4


@pytest.mark.parametrize(
    ("spinning", "for_numpy", "for_torch"),
    [
        ("", None, "torch"),
        ("torch", "torch", "torch"),
        ("blas", "blas", "blas"),
        ("torch blas", None, None),
    ],
)
def test_a_job_goes_to_the_one_team_that_spins(monkeypatch, spinning, for_numpy, for_torch):
    teams = {"torch": Team(), "blas": Team()}
    for name, team in teams.items():
        team.spins = lambda now, name=name: name in spinning
    monkeypatch.setattr(threads, "blas_team", lambda: teams["blas"])
    monkeypatch.setattr(threads._local, "torch", teams["torch"])
    monkeypatch.setattr(threads, "_is_main", lambda: True)
    assert threads._team_for(False, 2, 1) is teams.get(for_numpy)
    assert threads._team_for(True, 2, 1) is teams.get(for_torch)


def test_omp_num_threads_is_obeyed():
    assert run("print(right(), helpers())", OMP_NUM_THREADS="1") == ["True", "0"]


def test_threadpoolctl_is_obeyed_and_changes_no_bit():
    x = np.random.default_rng(0).random((300_000, 8))
    with threadpool_limits(1):
        assert thread_limit(64) == 1
        alone = lb.matmul(x.T, x, backend="kernel")
    np.testing.assert_array_equal(lb.matmul(x.T, x, backend="kernel"), alone)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_and_compiles():
    code = """
import signal, torch
x = torch.from_numpy(np.ones((300, 300), "f4"))
z, many = x.to(torch.complex64), torch.from_numpy(a)
right(), lb.matmul(x, x), lb.matmul(z.mH, z), lb.matmul(many, many)
before, stop = helpers(), threading.Event()
def busy():
    while not stop.is_set(): right()
thread = threading.Thread(target=busy); thread.start()
if not os.fork():
    signal.alarm(60)
    a = a.astype("f8")
    print(right(), helpers() == before, lb.matmul(x, x).numpy().min() == 300)
    print(lb.matmul(z.mH, z).numpy().min() == 300, lb.matmul(many, many).numpy().min() == 3)
    sys.stdout.flush()
    os._exit(0)
os.wait(); stop.set(); thread.join()"""
    assert run(code) == ["True"] * 5


@pytest.mark.parametrize("backend", ["blas", "kernel"])
def test_many_threads_share_one_plan(backend):
    def check(value):
        a = np.full((3000, 40, 9), value, "f2").mT
        return all((lb.matmul(a, a.mT, backend=backend) == 40 * value**2).all() for _ in range(3))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(check, range(6)))


def test_a_helpers_error_reaches_the_caller_once_every_part_has_ended():
    ended = []

    def work(part):
        ended.append(part)
        return 1 / part

    with pytest.raises(ZeroDivisionError):
        spread(work, range(50), 2)
    assert sorted(ended) == list(range(50))


def test_work_that_a_helper_spreads_again_is_done():
    ended = []
    spread(lambda _: spread(ended.append, range(3), 2), range(40), 2)
    assert len(ended) == 120


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX timers")
@pytest.mark.parametrize("backend", ["blas", "kernel"])
def test_nothing_is_written_after_a_storm_of_interrupts_has_ended_a_call(backend):
    code = f"""
import signal
x, out = np.ones((2000, 48, 48)), np.zeros((2000, 48, 48))
call = lambda: lb.matmul(x, x, out=out, backend={backend!r})
call()
print("threads" in str(lb.plan(x, x, backend={backend!r})))
def stop(number, frame):
    while frame:
        if frame.f_code is call.__code__: raise KeyboardInterrupt
        frame = frame.f_back
signal.signal(signal.SIGALRM, stop)
stopped = late = 0
for i in range(20):
    out[:] = 0
    signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + i), 5e-5)
    try: call()
    except KeyboardInterrupt: stopped += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    out[:, -1, -1] = 7
    threading.Event().wait(0.02)
    late += (out[:, -1, -1] != 7).any()
print(stopped > 0, late, (call() == 48).all())"""
    assert run(code) == ["True", "True", "0", "True"]


def test_callers_that_contend_for_the_helpers_each_get_their_own_result():
    def check(value):
        a = np.full((500 + value, 5, 5), value, "f4")
        results = (lb.matmul(a, a, backend="kernel") for _ in range(300))
        return all((result == 5 * value**2).all() for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(1, 9)))
