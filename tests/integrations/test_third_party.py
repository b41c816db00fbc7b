"""A library of its own can take the calls that have its tensors."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import layoutbridge as lb


@dataclass
class Quantity:
    values: object
    unit: str


class Units(lb.Integration):
    def call(self, form, operands, out, options):
        quantities = [x if isinstance(x, Quantity) else Quantity(x, "") for x in operands]
        values = self.compute(form, [x.values for x in quantities], out, options)
        return Quantity(values, "".join(x.unit for x in quantities))


def test_a_registered_integration_takes_calls_and_passes_them_on():
    lb.register_integration(Quantity, Units())
    x, w = np.arange(4.0).reshape(2, 2), torch.eye(2, dtype=torch.float64, requires_grad=True)
    for result, unit in [
        (lb.matmul(Quantity(x, "N"), Quantity(x, "m")), "Nm"),
        (lb.einsum("ik,kj", x, Quantity(x / 2, "m"), alpha=2), "m"),
    ]:
        assert (result.unit, result.values.tolist()) == (unit, (x @ x).tolist())
    assert lb.matmul(Quantity(w, "s"), w).values.requires_grad


def test_an_integration_may_decline():
    class Marked(np.ndarray):
        taken = False

    class WhenMarked(lb.Integration):
        def intercepts(self, tensors):
            return any(getattr(x, "taken", False) for x in tensors)

        def call(self, form, operands, out, options):
            return "taken"

    lb.register_integration(Marked, WhenMarked())
    x = np.eye(2).view(Marked)
    assert lb.matmul(x, x).trace() == 2
    x.taken = True
    assert lb.matmul(x, x) == "taken"
    with pytest.raises(lb.OptionError):
        lb.register_integration(Marked, WhenMarked)
