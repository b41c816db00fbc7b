"""lb.options, lb.trace and the log of new plans."""

import asyncio
import io
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.calls import scopes

# No backend reads bytes in the other order in place.
WIDE, SWAPPED = np.ones((30, 40)), np.ones((40, 50), np.dtype("float32").newbyteorder())


def copies_are_allowed():
    try:
        lb.matmul(WIDE, SWAPPED)
    except lb.CopyRequiredError:
        return False
    return True


def test_defaults_hold_for_their_block_and_yield_to_the_call():
    with lb.options(copy=False):
        assert not copies_are_allowed()
        assert lb.matmul(WIDE, SWAPPED, copy=None).shape == (30, 50)
        for call in (
            lambda: lb.einsum("ik,kj", WIDE, SWAPPED),
            lambda: lb.tensordot(WIDE, SWAPPED, 1),
            lambda: lb.plan(WIDE, SWAPPED),
            lambda: lb.matmul(torch.tensor(WIDE, requires_grad=True), SWAPPED),
        ):
            with pytest.raises(lb.CopyRequiredError):
                call()
        with lb.options(like="Torch", precision="tf32"):
            assert not copies_are_allowed()
            assert type(lb.elementwise("ij,ij->ij", WIDE, WIDE)) is torch.Tensor
        assert type(lb.matmul(WIDE, WIDE.T)) is np.ndarray
    assert copies_are_allowed()
    assert not scopes.LIVE


@pytest.mark.parametrize("defaults", [{"alpha": 2}, {"out": WIDE}, {"copy": "no"}, {"speed": 1}])
def test_a_bad_default_is_refused_at_once(defaults):
    with pytest.raises(lb.OptionError), lb.options(**defaults):
        pytest.fail("the block ran")


def test_other_threads_are_left_alone():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with lb.options(copy=False), lb.trace(quiet=True) as calls:
            assert pool.submit(copies_are_allowed).result()
    assert len(calls) == 0


def test_each_task_has_its_own_defaults():
    async def task(copy):
        with lb.options(copy=copy):
            await asyncio.sleep(0)
            return copies_are_allowed()

    async def both():
        return await asyncio.gather(task(False), task(None))

    assert asyncio.run(both()) == [False, True]


def test_a_trace_sums_copies_by_call_site(capsys):
    with lb.trace() as calls:
        lb.einsum("ik,jk,", WIDE, WIDE, 2.0)
        for _ in range(3):
            lb.matmul(WIDE, SWAPPED)
    lb.matmul(WIDE, SWAPPED)
    copied = lb.plan(WIDE, SWAPPED).copied_bytes
    assert [call.copied_bytes for call in calls] == [0, copied, copied, copied]
    assert calls[1].site.lineno == calls[0].site.lineno + 2
    total, worst, reason, *_, last = capsys.readouterr().out.splitlines()
    assert total == f"layoutbridge: 4 calls, {3 * copied:,} bytes copied"
    assert worst.startswith(f"{__file__}:{calls[1].site.lineno}: 3 calls, {3 * copied:,} bytes")
    assert reason.strip() in str(calls[1].plan)
    assert "1 call, 0 bytes copied" in last


def test_traces_nest_survive_errors_and_hold_no_tensor():
    x, report = np.eye(2), io.StringIO()
    with pytest.raises(lb.ShapeError), lb.trace(file=report) as outer:
        with lb.trace(quiet=True) as inner:
            lb.matmul(x, x, out=np.empty((2, 2)))
        lb.elementwise("ij,ji->ij", x, x)
        lb.matmul(WIDE, WIDE)
    assert (len(inner), len(outer)) == (1, 2)
    assert report.getvalue() == f"{outer}\n"
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_a_new_plan_is_logged(caplog):
    x = np.ones((11, 17, 13))
    with caplog.at_level(logging.DEBUG, "layoutbridge"):
        lb.matmul(x, x.mT)
        lb.matmul(x, x.mT)
    (record,) = caplog.records
    assert "(11, 17, 13)" in record.getMessage()
