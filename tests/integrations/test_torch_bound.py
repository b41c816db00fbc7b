"""A bound plan notices the changes in place that only a torch tensor can undergo."""

import pytest
import torch
from torch.autograd import forward_ad

import layoutbridge as lb
from tests.places import each_device

CHANGES = {
    "offset": lambda x: x.as_strided_((2, 2), (2, 1), 1),
    "conjugation": lambda x: setattr(x, "data", x.conj()),
    "smaller storage": lambda x: [x.untyped_storage().resize_(size) for size in (0, 8)],
}


def bind(device):
    values = torch.ones(6, dtype=torch.complex64, device=device)
    a, b, out = (values.clone().resize_(2, 2) for _ in range(3))
    return lb.plan(a, b, out=out).bind(a, b, out=out), (a, b, out)


@each_device
@pytest.mark.parametrize("slot", [0, 2])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_refused(change, slot, device):
    step, tensors = bind(device)
    step()
    change(tensors[slot])
    with pytest.raises(lb.ExchangeError):
        step()


def test_a_new_tangent_is_refused():
    step, (a, b, _) = bind("cpu")
    with forward_ad.dual_level(), pytest.raises(lb.ExchangeError):
        a.add_(forward_ad.make_dual(b, b))
        step()


@each_device
def test_new_values_and_harmless_modes_are_followed(device):
    step, (a, _, out) = bind(device)
    a.mul_(2).requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.autocast(device):
            assert (step() == 4).all()
        out.zero_()
