"""The recipes of docs/libraries.md give what each library gives by itself."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.differentiable import gradients, leaves
from tests.test_package import python

rng = np.random.default_rng(0)


@pytest.fixture
def calls():
    with lb.trace(quiet=True) as recorded:
        yield recorded
    assert len(recorded), "no call reached layoutbridge"


@pytest.fixture
def network():
    import cotengra

    inputs, output, shapes, sizes = cotengra.utils.rand_equation(8, 3, 2, 1, 1, seed=1)
    tree = cotengra.array_contract_tree(inputs, output, sizes, optimize="greedy")
    summed = next(label for label in inputs[0] if label not in output)
    for label in (*output[:2], summed):
        tree.remove_ind_(label)
    return tree, leaves(shapes, "complex128")


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_cotengra_with_sliced_outputs_and_exponents(network, framework):
    tree, tensors = network
    arrays = [lb.convert(x.detach(), framework, copy=None) for x in tensors]
    mantissa, exponent = tree.contract(arrays, backend="layoutbridge", strip_exponent=True)
    assert lb.inspect(mantissa).framework == framework
    np.testing.assert_allclose(mantissa * 10**exponent, tree.contract(arrays))


@pytest.mark.usefixtures("calls")
def test_cotengra_with_gradients(network):
    tree, tensors = network
    ours = gradients(lambda *x: tree.contract(x, backend="layoutbridge"), tensors)
    torch.testing.assert_close(ours, gradients(lambda *x: tree.contract(x), tensors))


def test_the_symbols_of_cotengra_and_opt_einsum_are_labels():
    import opt_einsum

    for first in range(0, 5620, 20):
        labels = "".join(map(opt_einsum.get_symbol, range(first, first + 20)))
        assert lb.einsum(f"{labels}->{labels[:3]}", np.ones((1,) * 20)).shape == (1, 1, 1)
    with pytest.raises(lb.ShapeError, match="no letter"):
        lb.einsum("ij→i", np.eye(2))


@pytest.mark.usefixtures("calls")
def test_quimb():
    import quimb.tensor as qtn

    def results():
        a, b = qtn.rand_tensor((2, 3), "ij", seed=0), qtn.rand_tensor((3, 4), "jk", seed=1)
        network, lone = a & b, qtn.TensorNetwork([a])
        mantissa, exponent = network.contract(all, strip_exponent=True)
        operator = network.aslinearoperator(["i"], ["k"])
        return (a @ b).data, mantissa.data * 10**exponent, operator @ np.ones(4), (lone ^ all).data

    expected = results()
    with qtn.contract_backend("layoutbridge"), qtn.tensor_linop_backend("layoutbridge"):
        for x, y in zip(results(), expected, strict=True):
            np.testing.assert_allclose(x, y)


@pytest.mark.usefixtures("calls")
def test_tensorly():
    import tensorly as tl
    from tensorly.decomposition import parafac, tucker

    def results():
        fixed = {"n_iter_max": 3, "init": "random", "random_state": 0}
        return parafac(x, 3, **fixed).to_tensor(), tucker(x, [2, 3, 2], **fixed).to_tensor()

    x = rng.random((5, 6, 7))
    expected, own = results(), tl.backend.current_backend().einsum
    tl.tenalg.set_backend("einsum")
    tl.backend.register_backend_method("einsum", lb.einsum)
    try:
        np.testing.assert_allclose(results(), expected)
    finally:
        tl.tenalg.set_backend("core")
        tl.backend.register_backend_method("einsum", own)


def test_pyscf():
    code = """
from pyscf import lib
import layoutbridge as lb
own, lib.einsum = lib.einsum, lb.einsum
from pyscf import cc, gto
field = gto.M(atom="O 0 0 0; H 0 0.76 0.59; H 0 -0.76 0.59", verbose=0).RHF().run()
with lb.trace(quiet=True) as calls:
    ours = cc.CCSD(field).run().e_corr
lib.einsum = own
print(len(calls) > 100, abs(ours - cc.CCSD(field).run().e_corr) < 1e-9)
"""
    assert python("-c", code) == "True True\n"


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_einops(convert, monkeypatch):
    import einops

    q, k = (convert(rng.random((2, 3, 4, 5))) for _ in "qk")
    arguments = q, k, "... i head d, ... j head d -> ... head i j"
    expected = einops.einsum(*arguments)
    monkeypatch.setattr(einops._backends.get_backend(q), "einsum", lb.einsum)
    np.testing.assert_allclose(einops.einsum(*arguments), expected)


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("dim", [None, "time", ["lon", "lat"], ...])
@pytest.mark.parametrize("chunks", [None, 2])
def test_xarray(dim, chunks):
    import xarray as xr

    x = xr.DataArray(rng.random((3, 4, 5)), dims=("time", "lat", "lon"))
    arrays = x.chunk(chunks) if chunks else x, x.isel(time=0).T, x.isel(lon=0)
    result = xr.dot(*arrays, dim=dim, backend="layoutbridge")
    assert (result.chunks is None) == (chunks is None)
    xr.testing.assert_allclose(
        result.compute(scheduler="synchronous"), xr.dot(x, *arrays[1:], dim=dim)
    )
