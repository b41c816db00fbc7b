"""The host's threads and compiler live with the rest of the process."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import layoutbridge as lb
from layoutbridge.engines.cpu import threads

PRELUDE = """
import os, sys, threading, numpy as np, layoutbridge as lb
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
lb.matmul(a[:5000], a[:5000]), lb.matmul(*np.ones((2, 90, 90), int)), lb.einsum("abc->cba", a[:99])
lb.matmul(*np.ones((2, 800, 800)))
print("numba" in sys.modules)"""
    assert run(code) == ["False"]


def test_kernels_are_kept_on_disk(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (run("print(right())", **settings) for _ in range(2))
    assert "saved" in first
    assert "saved" not in second
    assert "loaded" in second
    assert first[-1] == second[-1] == "True"


@pytest.mark.parametrize("setting", [{"NUMBA_DISABLE_JIT": "1"}, {"NUMBA_CPU_NAME": "generic"}])
def test_blas_takes_over_where_numba_is_configured_away(setting):
    code = "a = a.astype('f2'); print(right(), lb.plan(a, a).backend)"
    assert run(code, **setting) == ["True", "blas"]


def test_blas_takes_over_where_numba_fails_to_import(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    code = f"sys.path.insert(0, {str(tmp_path)!r}); print(right(), lb.plan(a, a).backend)"
    assert run(code) == ["True", "blas"]


def test_omp_num_threads_is_obeyed():
    assert run("print(right(), helpers())", OMP_NUM_THREADS="1") == ["True", "0"]


def test_threadpoolctl_is_obeyed_and_changes_no_bit():
    x = np.random.default_rng(0).random((300_000, 8))
    with threadpool_limits(1):
        assert threads.thread_limit(64) == 1
        alone = lb.matmul(x.T, x, backend="kernel")
    np.testing.assert_array_equal(lb.matmul(x.T, x, backend="kernel"), alone)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_and_compiles():
    code = """
import signal, torch
x = torch.from_numpy(np.ones((300, 300), "f4"))
right(), lb.matmul(x, x)
before, stop = helpers(), threading.Event()
def busy():
    while not stop.is_set(): right()
thread = threading.Thread(target=busy); thread.start()
if not os.fork():
    signal.alarm(60)
    a = a.astype("f8")
    print(right(), helpers() == before, lb.matmul(x, x).numpy().min() == 300, flush=True)
    os._exit(0)
os.wait(); stop.set(); thread.join()"""
    assert run(code) == ["True"] * 3


@pytest.mark.parametrize("backend", ["blas", "kernel"])
def test_many_threads_share_one_plan(backend):
    def check(value):
        a = np.full((3000, 40, 9), value, "f2").mT
        return all((lb.matmul(a, a.mT, backend=backend) == 40 * value**2).all() for _ in range(3))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(check, range(6)))


def test_a_failing_caller_waits_for_its_helpers_and_sees_their_errors(monkeypatch):
    monkeypatch.setattr(threads, "thread_limit", int)
    started, finished = threading.Event(), []

    def work(calling, failing):
        if calling:
            assert started.wait(30)
        else:
            started.set()
            threading.Event().wait(0.05)
            finished.append(True)
        if calling == failing:
            raise KeyboardInterrupt
        return False

    for count, failing in enumerate((True, False), 1):
        started.clear()
        with pytest.raises(KeyboardInterrupt):
            threads.share(lambda calling, failing=failing: work(calling, failing), 2)
        assert len(finished) == count
