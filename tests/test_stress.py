"""A short run of the stress campaign, and proof that it notices what goes wrong."""

import os
import re
import subprocess
import sys

import pytest

from stress.kinds import KINDS, LEFT_OUT
from tests.places import each_device

# Loaded by every worker. Each misdeed happens once, as its file records.
SABOTAGE = """
import os, time, pathlib, layoutbridge as lb

def tensordot(*arguments, honest=lb.tensordot, **options):
    for misdeed in ("shape", "crash", "hang"):
        record = pathlib.Path(__file__).with_name(misdeed)
        if not record.exists():
            record.touch()
            if misdeed == "crash":
                os._exit(9)
            time.sleep(600 * (misdeed == "hang"))
            return arguments[0]
    return honest(*arguments, **options)

lb.tensordot = tensordot
"""


def stress(options, status=0, **environment):
    command = [sys.executable, "-m", "stress", *options.split()]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@each_device
def test_a_short_campaign(device):
    cases = 3000 if device == "cpu" else 600
    options = f"--device {device} --cases {cases} --threads 8 --streams 4 --compile-share 0.002"
    report = stress(options)
    assert f"{cases:,} passed, 0 failed" in report
    total = sum(weight for _, weight in KINDS.values())
    common = {kind for kind, (_, weight) in KINDS.items() if weight * cases > 8 * total}
    assert all(kind in report for kind in common - LEFT_OUT[device])


@each_device
def test_signals_forks_and_damaged_caches(device):
    for kind in ("interrupted", "unbuildable"):
        assert "2 passed, 0 failed" in stress(f"--device {device} --cases 2 --kinds {kind}")


def test_memory_is_flat_and_an_evicted_plan_stays_valid():
    assert "flat_memory passed" in stress("--cases 0 --shapes 5000")


@pytest.mark.parametrize(
    "option", ["--threads=0", "--cases=-1", "--kinds=nothing", "--kinds=captured"]
)
def test_bad_options_are_refused(option):
    assert not stress(option, status=2)


def test_a_wrong_result_a_crash_and_a_hang_are_reported_and_the_run_goes_on(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    path = os.pathsep.join([str(tmp_path), os.getcwd()])
    options = "--cases 10 --kinds tensordot --patience 5 --compile-share 0"
    report = stress(options, status=1, PYTHONPATH=path)
    for sign in ("AssertionError", "died (9)", "hung", "7 passed, 3 failed"):
        assert sign in report
    commands = re.findall(r"python -m stress (.* --only (\d+))", report)
    assert [number for _, number in commands] == ["0", "1", "2"]
    assert "case 2 (tensordot) passed" in stress(commands[2][0])
