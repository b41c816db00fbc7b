"""Signals, forks and kernels that cannot be built. Each case is a process of its own."""

from __future__ import annotations

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import layoutbridge as lb

if TYPE_CHECKING:
    from stress.case import Case

_PATIENCE_SECONDS = 120


def _in_a_process(case: Case, job: str, **environment: str) -> None:
    seed = str(case.rng.integers(1 << 30))
    command = [sys.executable, "-m", __name__, job, seed, case.machine.device]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)} gave {done.returncode}\n{done.stderr}"


def interrupted(case: Case) -> None:
    _in_a_process(case, case.pick(["signals", "signals", "fork"]))


def unbuildable(case: Case) -> None:
    """A cache that is damaged, or cannot be made, leaves the results right."""
    with tempfile.TemporaryDirectory() as folder:
        if case.chance(0.5):
            _in_a_process(case, "product", LAYOUTBRIDGE_CACHE_DIR=folder)
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                data, at = path.read_bytes(), int(case.rng.integers(path.stat().st_size + 1))
                path.write_bytes(data[:at] + case.pick([b"", bytes(64) + data[at + 64 :]]))
            _in_a_process(case, "product", LAYOUTBRIDGE_CACHE_DIR=folder)
        else:
            nowhere = os.path.join(__file__, "cache")
            _in_a_process(case, "product", LAYOUTBRIDGE_CACHE_DIR=nowhere, TRITON_CACHE_DIR=nowhere)


def product(rng: np.random.Generator, device: str) -> None:
    """Work that takes a kernel and several threads."""
    x: Any = np.ones((300_000, 3, 3), "float32")
    x = x if device == "cpu" else lb.convert(x, "cupy", device=device)
    assert (lb.matmul(x, x) == 3).all()


def signals(rng: np.random.Generator, device: str) -> None:
    """Handlers raise or multiply at random moments, from the first call on. Host work only."""
    x, out = np.ones((500, 500), "int32"), np.zeros((500, 500), "int32")
    armed = False

    def handler(*_: Any) -> None:
        nonlocal armed
        if armed and rng.random() < 0.5:
            armed = False
            side = int(rng.integers(1, 99))
            assert lb.matmul(np.ones(side), np.ones(side, "float32")) == side
            armed = True
        elif armed:
            armed = rng.random() < 0.5
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    for _ in range(20):
        with suppress(KeyboardInterrupt):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.01), 0.002)
                lb.matmul(x, x, out=out)
            finally:
                armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        out[...] = -1
        assert (lb.matmul(x, x) == 500).all(), "the call after an interrupt is wrong"
        assert (out == -1).all(), "an interrupted call wrote after it had raised"


def fork(rng: np.random.Generator, device: str) -> None:
    """A child multiplies, though its parent's threads are gone. CUDA does not survive a fork."""
    product(rng, "cpu")
    warnings.simplefilter("ignore", DeprecationWarning)
    if (child := os.fork()) == 0:
        signal.alarm(_PATIENCE_SECONDS // 2)
        product(rng, "cpu")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    _, job, seed, device = sys.argv
    globals()[job](np.random.default_rng(int(seed)), device)
