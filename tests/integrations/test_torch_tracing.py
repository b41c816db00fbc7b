"""Whatever records or redefines torch's operations sees our calls, or they are refused."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import layoutbridge as lb
from tests.differentiable import gradients, leaves
from tests.places import each_device

pytestmark = pytest.mark.filterwarnings("ignore")

RECORDERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda function, example: make_fx(function)(*example),
    "make_fx before dispatch": lambda f, example: make_fx(f, pre_dispatch=True)(*example),
}
each_recorder = pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)


def product(a, b):
    return lb.matmul(a, b)


@each_device
@each_recorder
@pytest.mark.parametrize(("recorded", "run"), [(1, 5), (5, 1)])
def test_a_graph_broadcasts_as_its_new_operands_do(record, recorded, run, device):
    example = torch.ones(recorded, 2, 3, device=device), torch.ones(5, 3, 4, device=device)
    graph, tensors = record(product, example), leaves([(run, 2, 3), (5, 3, 4)], "float32", device)
    assert_close(gradients(graph, tensors), gradients(torch.matmul, tensors))


@each_recorder
def test_a_graph_follows_the_type_of_its_new_operands(record):
    a, b = leaves([(2, 3), (3, 4)])
    assert_close(record(product, (a.detach().float(), b.detach().float()))(a, b), a @ b)


@each_recorder
def test_a_foreign_first_operand_is_recorded(record):
    double = 2 * np.eye(2, dtype="float32")
    graph = record(lambda x: lb.matmul(double, x, like="torch") + 1, (torch.ones(2, 2),))
    assert graph(torch.full((2, 2), 5.0)).tolist() == [[11, 11]] * 2


@each_recorder
def test_work_on_memory_alone_is_refused_while_a_graph_is_recorded(record):
    x = torch.ones(2, 2)
    plan = lb.plan(x, x)
    bound = plan.bind(x, x)
    for function in (
        lambda x: lb.elementwise("ij,ji->ij", x, x),
        lambda x: plan(x, x),
        lambda x: bound() + x,
        lambda x: torch.from_numpy(lb.convert(x, "numpy")),
        lambda x: torch.from_numpy(lb.matmul(x, x, like="numpy")),
    ):
        with pytest.raises(lb.ExchangeError):
            record(function, (x,))


def test_a_mode_that_records_nothing_stops_nothing():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert lb.elementwise("ij,ji->ij", x, x).sum() == lb.matmul(x, x).sum() == 8


def test_a_layout_can_be_read_while_a_graph_is_recorded():
    graph = make_fx(lambda x: x * lb.inspect(x).strides[0])(torch.ones(2, 3))
    assert graph(torch.ones(2, 3)).sum() == 18


@each_recorder
def test_a_default_that_a_graph_cannot_follow_is_refused(record):
    x = torch.ones(2, 2, dtype=torch.float16)
    graph = record(product, (x, x))
    explicit = record(lambda x: lb.matmul(x, x, dtype="float32"), (x,))
    with lb.options(dtype=torch.float16, like=x):
        assert graph(x, x).dtype == torch.float16
    with lb.options(dtype="bfloat16"):
        assert explicit(x).dtype == torch.float32
        # TorchScript wraps the errors of an operator in its own.
        with pytest.raises((lb.OptionError, RuntimeError), match="cannot change"):
            graph(x, x)


class Tagged(torch.Tensor):
    pass


class Negating(torch.Tensor):
    """Stands for any class that gives a product a meaning of its own."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return -result if func in (torch.matmul, torch.einsum, torch.tensordot) else result


@each_device
@pytest.mark.parametrize("cls", [Tagged, Negating])
@pytest.mark.parametrize("grad", [False, True])
def test_a_subclass_sees_the_call(cls, grad, device):
    a, b = (x.requires_grad_(grad) for x in leaves([(2, 3), (3, 4)], device=device))
    for call in (
        lambda xp: xp.matmul(a.as_subclass(cls), b),
        lambda xp: xp.matmul(a[0], b.as_subclass(cls)),
        lambda xp: xp.einsum("ik,kj->ji", a, b.as_subclass(cls)),
        lambda xp: xp.tensordot(a, b.as_subclass(cls), 1),
    ):
        ours, theirs = call(lb), call(torch)
        assert (type(ours), ours.requires_grad) == (cls, grad)
        assert_close(ours, theirs)


def test_a_subclass_is_not_bypassed_by_a_plan_or_by_elementwise():
    plain = torch.ones(2, 2)
    plan = lb.plan(plain, plain)
    for call in (plan, lambda *x: plan.bind(*x)(), lambda *x: lb.elementwise("ab,ab->ab", *x)):
        assert (call(plain, plain.as_subclass(Tagged)) == 2).all()
        with pytest.raises(lb.ExchangeError, match="Negating"):
            call(plain, plain.as_subclass(Negating))


def test_a_subclass_is_not_bypassed_by_an_option():
    x = torch.ones(2, 2).as_subclass(Negating)
    for options in ({"out": torch.empty(2, 2)}, {"backend": "blas"}, {"like": "numpy"}):
        with pytest.raises(lb.ExchangeError):
            lb.matmul(x, x, **options)
