"""Where we predict no gain a framework computes the product itself, within our error bound."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import layoutbridge as lb
from layoutbridge.testing import assert_product_close
from tests.differentiable import gradients, leaves
from tests.places import JAX, JAX_GPU, TORCH, TORCH_GPU, each, each_device, fetch

pytestmark = pytest.mark.usefixtures("fresh_compiler", "jax_device")

OURS = "layoutbridge.contract.default"


def run_compiled(function, *tensors):
    """The result, and the names of the operators in the forward graph."""
    names = []

    def compiler(module, _):
        names.extend(str(x.target) for x in module.graph.nodes if x.op == "call_function")
        return module

    compiled = torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    return compiled(*tensors), names


def runs_our_plan(function, *arrays):
    return "custom_call" in jax.jit(function).lower(*arrays).as_text()


@contextmanager
def rounding_float32():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@each_device
def test_torch_compiles_its_own_small_product(device):
    x = torch.ones(4, 4, device=device)
    assert run_compiled(lambda x: lb.matmul(x, x), x)[1] == ["aten.mm.default"]
    for option in ({"copy": False}, {"backend": "blas" if device == "cpu" else "cublas"}):
        assert run_compiled(lambda x, option=option: lb.matmul(x, x, **option), x)[1] == [OURS]


def test_each_call_is_one_node():
    def calls(a, b):
        return (
            lb.tensordot(a, b, dims=([1], [0]), copy=False),
            lb.einsum("ik,kj", [a, b], copy=False),
            lb.einsum("ik,kj,lj", a, b, b, optimize=[(1, 2), (0, 1)], copy=False),
        )

    a, b = (x.detach() for x in leaves([(2, 3), (3, 4)]))
    results, names = run_compiled(calls, a, b)
    assert names == [OURS] * 3
    assert_close(results, (a @ b, a @ b, a @ b @ b.T))


@pytest.mark.parametrize("gain", [1.0, 3.0])
def test_large_work_follows_the_predicted_gain(gain, monkeypatch):
    monkeypatch.setattr("layoutbridge.integrations.execution.gain", lambda problem: gain)
    x = np.ones((1 << 16, 4, 4), "float32")
    assert (OURS in run_compiled(lambda x: lb.matmul(x, x), torch.tensor(x))[1]) == (gain > 1)
    function = jax.jit(lambda x: lb.matmul(x, x))
    assert runs_our_plan(function, x) == (gain > 1)
    exported = jax.export.export(function)(x)
    assert (exported.call(x) == 4).all()


@each_device
def test_torchs_flags_do_not_round_our_operands(device):
    x, w = torch.full((64, 64), 1 + 2**-12, device=device), torch.eye(64, device=device)
    compiled = torch.compile(lambda x, w: lb.matmul(x, w), backend="aot_eager")
    compiled(x, w)
    with rounding_float32():
        assert torch.equal(compiled(x, w), x)
        assert run_compiled(lambda x, w: lb.matmul(x, w), x, w)[1] == [OURS]
        assert torch.equal(lb.matmul(x, w.requires_grad_()), x)


@each([JAX, JAX_GPU])
def test_jaxs_default_precision_does_not_round_our_operands(place):
    x, w = place.put(np.full((64, 64), 1 + 2**-12, "float32")), place.put(np.eye(64, dtype="f4"))
    with jax.default_matmul_precision("bfloat16"):
        assert not runs_our_plan(lb.matmul, x, w)
        assert (jax.jit(lb.matmul)(x, w) == x).all()


def handed_over(place, function, *values):
    tensors = [*map(place.put, values)]
    if place.framework == "jax":
        return jax.jit(function)(*tensors)
    return run_compiled(function, *tensors)[0]


@each([TORCH, TORCH_GPU, JAX, JAX_GPU])
def test_half_sums_do_not_overflow(place):
    row = np.repeat(np.float16([200, -200]), 8192)
    a, b = np.tile(row, (8, 1)), np.full((16384, 8), 200, "float16")

    def sums(a, b):
        return lb.matmul(a, b), lb.einsum("ik,kj,jl", a, b, b[:8]), lb.einsum("ik,lj->ij", a, b[:1])

    assert not any(fetch(x).any() for x in handed_over(place, sums, a, b))
    if place.framework == "torch":
        assert not lb.matmul(place.put(a).requires_grad_(), place.put(b)).any()


@each([TORCH, TORCH_GPU, JAX, JAX_GPU])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
def test_an_epilogue_stays_within_the_bound(dtype, place):
    rng = np.random.default_rng(0)
    shapes = [(5, 32), (32, 7), (5, 7), (7,), (5, 1)]
    values = [(9 * rng.normal(size=shape)).astype(dtype) for shape in shapes]

    def options(c, bias, rows):
        return {"c": c, "bias": bias, "scale_a": rows, "alpha": 3, "beta": -2, "activation": "relu"}

    result = handed_over(place, lambda a, b, *x: lb.matmul(a, b, **options(*x)), *values)
    assert_product_close(fetch(result), *values[:2], **options(*values[2:]))


@each([TORCH, JAX])
def test_zero_factors_hide_the_same_nans(place):
    def calls(x):
        return lb.matmul(x, x, alpha=0, beta=0, c=x), lb.einsum(",ij", 0, x)

    hidden, shown = handed_over(place, calls, np.full((2, 2), np.nan))
    assert not fetch(hidden).any() and np.isnan(fetch(shown)).all()


def test_a_result_is_new_and_row_major():
    x = torch.ones(3, 4)
    for result in run_compiled(lambda x: (lb.einsum("ij", x), lb.einsum("ij,ij->ji", x, x)), x)[0]:
        assert result.is_contiguous() and result.data_ptr() != x.data_ptr()


def test_exported_programs_need_no_layoutbridge():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return lb.matmul(x, w.T, activation="relu")

    for strict in (False, True):
        program = torch.export.export(Layer(), (torch.ones(3, 4), torch.ones(5, 4)), strict=strict)
        assert OURS not in {str(x.target) for x in program.run_decompositions().graph.nodes}
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 4"), "float32")
    exported = jax.export.export(jax.jit(lambda x: lb.matmul(x.T, x)))(rows)
    assert (exported.call(jnp.ones((6, 4), "float32")) == 6).all()


def test_a_trace_records_a_function_that_was_compiled_before_it():
    x, function = jnp.ones((4, 4)), jax.jit(lambda x: lb.matmul(x, x))
    function(x)
    with lb.trace(quiet=True) as calls:
        function(x).block_until_ready()
    assert len(calls) == 1


@each_device
@pytest.mark.parametrize(
    ("shapes", "call", "is_torchs"),
    [
        ([(3, 4), (5, 4)], lambda xp, a, b: xp.matmul(a, b.T), True),
        ([(3, 4), (5, 4)], lambda xp, a, b: xp.einsum("ik,jk", a, b), True),
        ([(2, 3, 4), (4, 5)], lambda xp, a, b: xp.tensordot(a, b, 1), True),
        ([(2, 3, 4), (2, 5, 4)], lambda xp, a, b: xp.matmul(a, b.mT), True),
        ([(2, 3, 4), (4,)], lambda xp, a, b: xp.matmul(a, b), True),
        ([(4,), (4, 5)], lambda xp, a, b: xp.matmul(a, b), True),
        ([(4,), (4,)], lambda xp, a, b: xp.matmul(a, b), True),
        ([(4,), (2, 4, 5)], lambda xp, a, b: xp.matmul(a, b), False),
        ([(3, 8), (4, 5)], lambda xp, a, b: xp.matmul(a[:, ::2], b), False),
        ([(2, 1, 3, 4), (6, 4, 5)], lambda xp, a, b: xp.matmul(a, b), False),
        ([(3, 1), (4, 5)], lambda xp, a, b: xp.einsum("ik,kj", a, b), False),
    ],
)
def test_autograd_takes_torchs_call_only_where_that_copies_nothing(shapes, call, is_torchs, device):
    tensors = leaves(shapes, device=device)
    assert ("Plain" not in call(lb, *tensors).grad_fn.name()) == is_torchs
    assert_close(*(gradients(partial(call, xp), tensors) for xp in (lb, torch)))


def random_einsum(rng):
    """Subscripts with diagonals, lone sums, broadcasts and empty axes, and operands for them."""
    extents = dict(zip("abcde", rng.choice([0, 1, 2, 3, 4, 5, 17], 5), strict=True))
    terms = ["".join(rng.choice([*extents], rng.integers(4))) for _ in range(rng.integers(1, 5))]
    used = sorted({*"".join(terms)})
    output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
    dtype = rng.choice(["float16", "bfloat16", "float32", "float64", "int32"])
    values = []
    for term in terms:
        own = {label: 1 if rng.random() < 0.15 else extents[label] for label in term}
        draw = 2 * rng.normal(size=[own[label] for label in term])
        values.append(np.asarray(draw).astype(dtype if rng.random() < 0.8 else "float32"))
    return f"{','.join(terms)}->{output}", values


@each([TORCH, TORCH_GPU, JAX, JAX_GPU])
def test_random_einsums_stay_within_the_bound(place):
    rng = np.random.default_rng(0)
    cases = [random_einsum(rng) for _ in range(40)]
    ends = np.cumsum([len(values) for _, values in cases]).tolist()
    calls = [(text, slice(end - len(x), end)) for (text, x), end in zip(cases, ends, strict=True)]

    def every_case(*tensors):
        return [lb.einsum(text, *tensors[own]) for text, own in calls]

    results = handed_over(place, every_case, *(x for _, values in cases for x in values))
    for result, (subscripts, values) in zip(results, cases, strict=True):
        eager = lb.einsum(subscripts, *map(place.put, values))
        assert (result.dtype, result.shape) == (eager.dtype, eager.shape)
        assert_product_close(fetch(result), subscripts, *values)
