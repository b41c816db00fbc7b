"""Our calls as torch operators: compiled, exported and traced."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import layoutbridge as lb
from tests.differentiable import CASES, each_case, each_type, gradients, leaves, torch_epilogue
from tests.places import each_device
from tests.test_package import python

# Inductor's own code generation costs seconds, so most tests stop short of it.
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


pytestmark = pytest.mark.usefixtures("fresh_compiler")


@each_type
@each_device
@pytest.mark.parametrize("name", ["conjugated", "broadcast", "diagonal"])
def test_opcheck(name, dtype, device):
    tensors = leaves(CASES[name].shapes, dtype, device)
    graph = make_fx(lambda *x: CASES[name].call(lb, *x))(*tensors).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.layoutbridge.contract.default)
    if name == "conjugated":
        tensors[0] = tensors[0].detach().mH.requires_grad_()
    outcome = torch.library.opcheck(node.target, (tensors, *node.args[1:]))
    assert set(outcome.values()) == {"SUCCESS"}


@each_case
@each_type
def test_compiled_values_and_gradients(case, dtype):
    tensors = leaves(case.shapes, dtype)
    ours = gradients(compiled(lambda *x: case.call(lb, *x)), tensors)
    assert_close(ours, gradients(partial(case.call, torch), tensors))


@each_device
def test_inductor_with_conjugated_operands(device):
    tensors = leaves([(2, 4, 3), (4, 5)], "complex64", device)
    ours = torch.compile(lambda a, b: lb.matmul(a.mH, b, alpha=2j), fullgraph=True)
    assert_close(gradients(ours, tensors), gradients(lambda a, b: 2j * (a.mH @ b), tensors))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.usefixtures("either_way")
def test_a_compiled_epilogue(activation):
    tensors = leaves([(3, 4), (5, 4), (5,)])
    ours = compiled(lambda a, b, bias: lb.matmul(a, b.T, bias=bias, activation=activation))
    theirs = gradients(lambda a, b, bias: torch_epilogue(activation, a @ b.T + bias), tensors)
    assert_close(gradients(ours, tensors), theirs)
    with torch.no_grad():
        assert_close(ours(*tensors), theirs[0])


@pytest.mark.usefixtures("either_way")
def test_dynamic_shapes_compile_once():
    function = compiled(lambda a, b: lb.matmul(a, b.mT, alpha=0.5), dynamic=True)
    for number, (batch, rows) in enumerate([(2, 3), (6, 7), (9, 5)]):
        tensors = leaves([(batch, rows, 4), (8, 4)])
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            ours = gradients(function, tensors)
        assert_close(ours, gradients(lambda a, b: 0.5 * a @ b.T, tensors))


def test_a_factor_may_depend_on_a_dynamic_shape():
    function = compiled(lambda a: lb.matmul(a, a.T, alpha=a.shape[1] ** -0.5), dynamic=True)
    for a in leaves([(3, 4), (3, 9)]):
        assert_close(function(a), a @ a.T / a.shape[1] ** 0.5)


@pytest.mark.usefixtures("either_way")
def test_numpy_scalars_and_arrays_inside_a_compiled_function():
    tensors, beta = leaves([(3, 4), (4, 5), (5,)]), np.float64(3)
    ours = compiled(lambda a, b, c: lb.matmul(a, b, alpha=1 / np.sqrt(4), beta=beta, c=c))
    assert_close(gradients(ours, tensors), gradients(lambda a, b, c: a @ b / 2 + 3 * c, tensors))
    result = compiled(lambda x: lb.matmul(x, x))(np.full((1, 1), 3))
    assert (type(result), result.item()) == (np.ndarray, 9)


def test_our_functions_themselves_compile():
    a, b = leaves([(3, 4), (4, 5)])
    assert_close(compiled(lb.matmul)(a, b), a @ b)
    assert_close(compiled(lb.einsum)("ik,kj", a, b), a @ b)
    assert_close(compiled(lb.tensordot, fullgraph=False)(a, b, 1), a @ b)
    assert_close(compiled(lambda: lb.einsum(a, [..., 1], b, [1, 2]))(), a @ b)


@pytest.mark.usefixtures("either_way")
def test_transforms_and_autocast_inside_a_compiled_function():
    a, b = (x.detach() for x in leaves([(2, 3, 4), (4, 5)], "float32"))

    def function(xp):
        each = torch.vmap(torch.func.grad(lambda b, x: xp.matmul(x, b).sin().sum()), (None, 0))
        with torch.autocast("cpu", torch.bfloat16):
            narrow = xp.matmul(a, b)
        return each(b, a), narrow

    assert_close(compiled(function)(lb), function(torch))


def test_a_compiled_call_writes_and_guards_out():
    a, b, out = (x.detach() for x in leaves([(3, 4), (4, 5), (3, 5)]))
    function, expected = compiled(lambda out: lb.matmul(a, b, out=out, beta=2)), a @ b + 2 * out
    function(out)
    assert_close(out, expected)
    with pytest.raises(lb.TransposedOutputError):
        function(out.T.contiguous().T)


def test_defaults_and_traces_follow_each_run_of_a_compiled_function():
    a, b = (x.detach() for x in leaves([(3, 4), (4, 5)]))
    function = compiled(lambda: lb.matmul(a, b.float()))
    function()
    with lb.options(copy=False, backend="blas"), pytest.raises(lb.CopyRequiredError):
        function()
    with lb.options(backend="blas"), lb.trace(quiet=True) as calls:
        assert_close(function(), a @ b.float().double())
    assert len(calls) == 1
    assert calls.copied_bytes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("either_way")
def test_exported_and_traced_programs_run_on_new_values():
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return lb.matmul(a, b.T)

    example, (a, b) = (torch.ones(3, 4), torch.ones(5, 4)), leaves([(3, 4), (5, 4)], "float32")
    for program in (
        torch.export.export(Model(), example).module(),
        torch.export.export(Model(), example, strict=True).module(),
        torch.jit.trace(Model(), example),
        make_fx(Model())(*example),
    ):
        assert_close(gradients(program, (a, b)), gradients(lambda a, b: a @ b.T, (a, b)))


@pytest.mark.parametrize("imports", ["torch, layoutbridge as lb", "layoutbridge as lb, torch"])
def test_the_first_call_may_be_inside_a_compiled_function(imports):
    code = f"""import {imports}
f = torch.compile(lambda x: lb.matmul(x, x.T) + 1, fullgraph=True, backend="aot_eager")
print(f(torch.ones(1, 3)).item())"""
    assert float(python("-c", code)) == 4


@pytest.mark.usefixtures("either_way")
def test_numpys_keywords_hold_with_a_gradient_and_in_a_graph():
    def ours(a, b):
        return lb.einsum("ij,jk,lk,", a, b, b, 2, order="F", optimize=[(2, 3), (1, 2), (0, 1)])

    tensors = leaves([(3, 4), (4, 5)])
    for function in (ours, compiled(ours)):
        assert function(*tensors).stride() == (1, 3)
        assert_close(gradients(function, tensors), gradients(lambda a, b: 2 * a @ b @ b.T, tensors))
    with pytest.raises(lb.DTypeError, match="casting"):
        lb.matmul(*tensors, dtype="float32", casting="safe")
