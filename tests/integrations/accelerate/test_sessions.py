"""Starting, stopping, choosing, and the command line."""

import os
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.core.memory import WORDS
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.integrations.accelerate import budget, choice, gates, offers, replacement, session
from layoutbridge.integrations.accelerate.calls import Mode
from layoutbridge.integrations.accelerate.gate_records import SHORT
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings
from tests.gpu_plans import spec
from tests.integrations.accelerate.comparing import accelerated, integers, same, tensor

A, B = integers(5, 7), integers(7, 3, seed=1)


def slots():
    return [WORDS[gate._slot] == gate._original for gate in gates._gates]


def test_stopping_restores_everything_in_any_order():
    finders = [*sys.meta_path]
    outer, inner = lb.accelerate().start(), lb.accelerate(report=True, everything=True).start()
    outer.stop()
    A @ B
    assert not any(slots())
    inner.stop()
    inner.stop()
    A @ B
    assert inner.report.taken == 1
    assert all(slots())
    assert sys.meta_path == finders


def test_starting_twice_is_refused_and_changes_nothing():
    with lb.accelerate() as running:
        with pytest.raises(lb.OptionError, match="started already"):
            running.start()
        assert not any(slots())
    assert all(slots())


def test_an_error_while_starting_or_in_the_block_leaves_no_hook(monkeypatch):
    with pytest.raises(KeyError), lb.accelerate():
        raise KeyError
    assert all(slots())

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(session._gates["numpy"][-1], "open", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lb.accelerate().start()
    assert all(slots())


def test_what_cannot_be_hooked_is_refused():
    with pytest.raises(lb.BackendError, match="cannot hook"):
        gates.Gate(threading.Thread(), print, None)


def test_no_reference_is_lost_or_kept():
    x = integers(60, 70)
    for options in ({}, {"everything": False}, {"everything": False, "report": False}):
        with accelerated(**options):
            x @ x.T.copy()
            before = sys.getrefcount(x), sys.getrefcount(None)
            results = [x @ x.T.copy() for _ in range(500)]
            assert {sys.getrefcount(results[i]) for i in range(500)} == {2}
            assert sys.getrefcount(x) == before[0]
            assert abs(sys.getrefcount(None) - before[1]) < 250


def test_threads_go_on_while_sessions_come_and_go():
    wrong, done, expected = [], threading.Event(), A @ B

    def work():
        x, y = torch.from_numpy(A), torch.from_numpy(B)
        while not done.is_set():
            try:
                wrong.extend(z for z in (A @ B, x @ y) if not np.array_equal(z, expected))
            except Exception as error:
                wrong.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for number in range(200):
        with accelerated(report=number % 3 == 0, everything=number % 2):
            A @ B
    done.set()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_call_outlives_the_session_that_it_began_in():
    class Stops:
        def __array_ufunc__(self, *arguments):
            running.stop()
            return A @ B

    for options in ({}, {"report": True}):
        running = lb.accelerate(**options).start()
        assert np.array_equal(np.matmul(integers(90, 90), Stops()), A @ B)
        assert all(slots())


@pytest.mark.parametrize("where", ["planning", "running"])
def test_what_a_signal_handler_raises_reaches_the_program(where, monkeypatch):
    def handler(*arguments):
        raise TimeoutError("the program's own")

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)

    name = "accelerate.miniature.outline_of" if where == "planning" else "runners.quiet"
    folder = "integrations" if where == "planning" else "calls"
    monkeypatch.setattr(f"layoutbridge.{folder}.{name}", interrupted)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with accelerated(), pytest.raises(TimeoutError, match="own"):
            integers(2, 11) @ integers(11, 13)
    finally:
        signal.signal(signal.SIGUSR1, previous)
        monkeypatch.undo()
    assert same(lambda: integers(2, 11) @ integers(11, 13))


def test_a_plan_that_fails_leaves_the_call_to_the_framework(monkeypatch):
    monkeypatch.setattr("layoutbridge.calls.runners.quiet", None)
    assert not same(lambda: integers(2, 17) @ integers(17, 13))


def test_our_own_calls_are_not_offered():
    x, y = tensor(70, 80), tensor(80, 90)
    with accelerated() as report:
        lb.matmul(A, B), lb.matmul(x, y), lb.einsum("ij,jk,kl", A, B, B.T)
    assert report.taken == report.declined == 0


def test_with_wait_the_choice_follows_from_the_call():
    stack, weights, dense = integers(40, 50, 60), integers(60, 70), integers(200, 200)
    assert same(lambda: np.einsum("abk,kn", stack, weights), everything=False, wait=True)
    assert not same(lambda: (dense @ (dense + 1), A @ B), everything=False, wait=True)


def test_torchs_deterministic_mode_waits():
    x, y = tensor(64, 8, 1, 200), tensor(8, 200, 200)
    torch.use_deterministic_algorithms(True)
    try:
        assert same(lambda: x @ y, everything=False)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_plan_that_loses_to_the_clock_is_dropped():
    losing, winning = (choice.Choice(None, None, Mode.MEASURING) for _ in "ab")
    for each, seconds in ((losing, 0.9e-3), (winning, 0.7e-3)):
        each.theirs = 1e-3
        for _ in range(100):
            each._account(seconds)
    assert "not faster" in losing.reason
    assert winning.reason is None


@pytest.mark.parametrize(("terms", "threaded"), [(8, False), (4000, True)])
def test_brief_work_among_numpys_serial_calls_stays_on_one_thread(terms, threaded):
    a, b = spec((500, terms), "float64"), spec((terms, 500), "float64")
    problem = pose(None, [x._replace(device="cpu") for x in (a, b)], {}, Settings(backend="kernel"))
    steps = replacement._among_serial_work(problem, HostModel(Machine(16, "avx512")))
    assert (steps.launched[0].threads > 1) == threaded


def test_a_plan_outlives_one_call_that_was_held_up():
    each = choice.Choice(None, None, Mode.MEASURING)
    each.theirs = 1e-3
    for seconds in (3e-4, 2e-2, 3e-4, 1.1e-3, 3e-4):
        each._account(seconds)
    assert each.reason is None
    each._account(2e-2)
    assert "not faster" in each.reason


def test_a_very_brief_call_is_mostly_counted_and_seldom_timed(monkeypatch):
    monkeypatch.setattr(choice, "BUDGET", budget.Budget())
    brief = choice.Choice(None, None, Mode.MEASURING)
    for _ in range(2):
        brief._sample(3e-5)
    assert brief.serve((), None) is False
    brief.unseen = 32
    assert callable(brief.serve((), None))
    assert brief.stake == pytest.approx(35 * 3e-5)


@pytest.mark.parametrize(("answer", "side", "kinds"), [(False, 101, 2), (SHORT, 103, 1)])
def test_the_gate_tells_layouts_apart_unless_a_call_is_short(monkeypatch, answer, side, kinds):
    x, offered = tensor(side, side), []
    monkeypatch.setattr(
        "layoutbridge.integrations.accelerate.frameworks.torch.offer",
        lambda key, tensors: offered.append(tensors[1].stride()) or answer,
    )
    with lb.accelerate():
        for _ in range(20):
            x @ x, x @ x.T
    assert len(offered) == len(set(offered)) == kinds


def test_later_kernels_are_paid_for_by_what_the_first_have_saved():
    spent = budget.Budget()
    assert not spent.may_compile()
    spent.missed = 5
    assert spent.may_compile()
    spent.compiling = 1
    assert not spent.may_compile()
    spent.saved = 5
    assert spent.may_compile()


def test_waiting_leaves_the_budget_of_other_sessions_alone():
    before = budget.BUDGET.planning
    assert same(lambda: integers(2, 19) @ integers(19, 13))
    assert budget.BUDGET.planning == before


def test_memory_does_not_grow_with_the_number_of_shapes(monkeypatch):
    monkeypatch.setattr(offers, "_MOST_CHOICES", 16)
    x = np.ones(4000)
    with lb.accelerate():
        for n in range(3000, 3100):
            x[:n] @ x[:n], x[:n] @ x[:n]
        assert 0 < len(offers.STATE.choices) <= 16


@pytest.fixture
def run(tmp_path):
    """Runs a program with an empty cache of kernels."""

    def run(source, *command, accelerate=True):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, *["-m", "layoutbridge", "run"] * accelerate, *command],
            cwd=tmp_path,
            env=os.environ | {"LAYOUTBRIDGE_CACHE_DIR": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_a_program_runs_as_python_runs_it(run, program):
    source = """
        import os, sys
        print(__name__, sys.argv, sys.path, sorted(os.environ.items()), "numpy" in sys.modules)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        import numpy, threadpoolctl
        print([x["num_threads"] for x in threadpoolctl.threadpool_info()], "torch" in sys.modules)
        numpy.ones((90, 90)) @ numpy.ones((91, 90))
    """
    ours, plain = (run(source, *program, "--report", "a b", accelerate=x) for x in (True, False))
    assert "mismatch" in plain.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)


def test_a_framework_is_hooked_whenever_it_is_imported(run):
    source = """
        import layoutbridge, numpy, sys
        numpy.eye(3) @ numpy.eye(3)
        import torch
        torch.eye(3) @ torch.eye(3)
        sys.exit(7)
    """
    done = run(source, "--report", "--everything", "program.py")
    assert (done.returncode, done.stdout) == (7, "")
    assert "It computed 2 of them" in done.stderr


def test_a_session_may_end_while_another_thread_imports_a_framework(run):
    source = """
        import threading, layoutbridge as lb

        with lb.accelerate(report=True, everything=True):
            (thread := threading.Thread(target=__import__, args=["torch"])).start()
            while thread.is_alive():
                with lb.accelerate():
                    thread.join(0.05)
            import torch
            torch.eye(3) @ torch.eye(3)
    """
    assert "It computed 1 of them" in run(source, "program.py", accelerate=False).stderr


def test_numpys_own_threads_run_the_kernels_that_replace_its_blas(run):
    source = """
        import os, warnings
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, layoutbridge as lb
        from layoutbridge.engines.cpu.simd import threads

        x, y = np.arange(300 * 40 * 90.0).reshape(300, 40, 90) % 7, np.arange(160.0).reshape(40, 4)
        expected = np.tensordot(x, y, (1, 0))
        right = lambda _: np.array_equal(np.tensordot(x, y, (1, 0)), expected)
        with lb.accelerate(everything=True):
            with ThreadPoolExecutor(3) as pool:
                assert all(pool.map(right, range(60)))
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                os._exit(not right(0))
            assert right(0)
        print(os.waitpid(child, 0)[1], not (threads._pool._last_seat and threads.blas_team()))
    """
    done = run(source, "program.py", accelerate=False)
    assert done.stdout == "0 True\n", done.stderr


def test_the_command_says_what_it_lacks(run):
    assert "name a script" in run("", "--report").stderr
    assert "unrecognized arguments: --fast" in run("", "--fast", "program.py").stderr


def test_kernels_compile_in_the_background_across_a_fork_and_at_exit(run):
    source = """
        import os, threading, time
        import numpy as np, layoutbridge as lb
        from layoutbridge.engines import kernel_cache
        from layoutbridge.integrations.accelerate import background, budget

        budget.BUDGET.saved = 1e9
        build, builders = kernel_cache.cached, set()

        def noted(*arguments):
            builders.add(threading.current_thread().name)
            return build(*arguments)

        kernel_cache.cached = noted
        report = lb.accelerate(report=True).start().report

        def until(condition, x):
            expected, end = x * 4, time.time() + 30
            while not condition():
                assert np.array_equal(np.einsum("nij,njk->nik", x, x), expected)
                assert time.time() < end

        x = np.ones((50_000, 4, 4), "float32")
        until(background.is_busy, x)
        child = os.fork()
        until(lambda: builders and not background.is_busy() and report.taken, x)
        if not child:
            os._exit(0)
        print(os.waitpid(child, 0)[1], builders)
        until(background.is_busy, x.astype("float64"))
    """
    done = run(source, "program.py", accelerate=False)
    assert (done.returncode, done.stdout) == (0, "0 {'layoutbridge-compiler'}\n"), done.stderr
    assert "Traceback" not in done.stderr
