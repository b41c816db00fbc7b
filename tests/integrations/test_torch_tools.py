"""torch's profiler and its FLOP counter see our products, direct or accelerated."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import layoutbridge as lb
from tests.integrations.accelerate.comparing import accelerated, tensor
from tests.places import each_device

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = {
    "matrices": lambda xp, x, y: xp.matmul(x[0], y[0]),
    "stacks": lambda xp, x, y: xp.matmul(x, y),
    "einsum": lambda xp, x, y: xp.einsum("bij,bjk->kib", x, y),
    "tensordot": lambda xp, x, y: xp.tensordot(x, y, ([0, 2], [0, 1])),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def operands(device, grad):
    return [tensor(*shape, grad=grad, device=device) for shape in ((2, 5, 7), (2, 7, 3))]


def flops(function):
    with FlopCounterMode(display=False) as counter:
        if (result := function()).requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


def events(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events()]


@each_device
@each_call
@pytest.mark.parametrize("grad", [False, True])
def test_the_counter_gives_torchs_own_count(call, grad, device):
    x, y = operands(device, grad)
    expected = flops(lambda: call(torch, x, y))
    call(lb, x, y)
    assert flops(lambda: call(lb, x, y)) == expected > 0
    with accelerated():
        call(torch, x, y)
        assert flops(lambda: call(torch, x, y)) == expected


def test_the_counter_sees_the_backward_pass_of_a_call_that_was_taken():
    x, y = operands("cpu", True)
    theirs = x @ y
    with accelerated() as report:
        ours = x @ y
        assert flops(lambda: ours) == flops(lambda: theirs) > 0
    assert report.taken == 1


@each_device
@each_call
@pytest.mark.parametrize("grad", [False, True])
def test_the_profiler_names_each_product_once(call, grad, device):
    x, y = operands(device, grad)
    with accelerated():
        for xp in (lb, torch):
            call(xp, x, y)
            names = events(lambda xp=xp: call(xp, x, y))
            assert sum(name.startswith("layoutbridge::") for name in names) == 1, names
