"""The report names the user's line, what the framework does there, and what would help."""

import inspect
import re

import numpy as np
import pytest
import scipy.linalg
import torch

from tests.integrations.accelerate.comparing import accelerated, integers, tensor


def reported(function, **options):
    with accelerated(everything=False, **options) as report:
        function()
    return re.sub(" +", " ", str(report))


def test_a_copy_is_counted_and_the_advice_removes_it():
    x, y = integers(30, 40, 50), integers(40, 6)
    text = reported(lambda: np.tensordot(x, y, (1, 0)))
    assert "a float64 (30, 40, 50), row-major" in text
    assert "NumPy copies a (480 kB a call), and multiplies 1500×40 by 40×6 matrices" in text
    assert "store a with its axes in the order (0, 2, 1)" in text
    stored = x.transpose(0, 2, 1).copy().transpose(0, 2, 1)
    assert "with no copy" in reported(lambda: np.tensordot(stored, y, (1, 0)))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (tensor(8, 64, 4, 32).transpose(1, 2), tensor(8, 4, 32, 16)),
        (tensor(16, 4, 1, 64), tensor(4, 64, 64)),
        (tensor(8, 4, 64, 32), tensor(8, 4, 16, 32).mT),
    ],
)
def test_the_bytes_are_those_that_torch_copies(x, y):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        x @ y
    copied = sum(x.cpu_memory_usage for x in profile.events() if x.name == "aten::clone")
    with accelerated(everything=False) as report:
        x @ y
    assert [tally.work.copied_bytes for tally in report._tallies.values()] == [copied]


def test_a_librarys_call_is_listed_under_the_line_that_led_to_it():
    with accelerated() as report:
        torch.nn.Linear(4, 5)(torch.ones(3, 4))
        line = inspect.currentframe().f_lineno - 1
    assert f"test_report.py:{line}  torch.nn.Linear(4, 5)(torch.ones(3, 4))" in str(report)
    text = reported(lambda: scipy.linalg.pinv(integers(4, 4)))
    assert re.search(r"test_report.py:\d+ text = .*\n through scipy/linalg/_basic.py:\d+", text)


def test_calls_that_take_far_longer_than_their_arithmetic_are_pointed_out():
    x = integers(20, 20)
    with accelerated(everything=False) as report:
        for _ in range(3):
            x @ (x + 1)
    (tally,) = report._tallies.values()
    for tally.their_seconds, is_named in ((1e-5, False), (1.0, True)):
        assert ("OMP_NUM_THREADS" in str(report)) == is_named


def test_it_says_why_a_call_was_declined():
    x = integers(100, 100)
    assert "already makes one dense BLAS call" in reported(lambda: x @ (x + 1), wait=True)
    assert "too short to gain" in reported(lambda: x[:2, :2] @ x[:2, :3])
    assert "out may overlap" in reported(lambda: np.matmul(x, x + 1, out=x))
    assert "no product" in reported(lambda: x + x)
