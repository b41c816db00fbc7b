"""layoutbridge as a backend of opt_einsum."""

import numpy as np
import opt_einsum
import pytest
import torch

import layoutbridge as lb
from tests.differentiable import gradients, leaves
from tests.places import GPU, HOST, Foreign, each, fetch

CONTRACTIONS = {
    "ab,cb,cde->eda": [(2, 3), (4, 3), (4, 5, 6)],
    "bij,bjk,kk->ib": [(2, 3, 4), (2, 4, 5), (5, 5)],
    "ab,ab,c->c": [(2, 3), (2, 3), (4,)],
}


@each([place for place in HOST + GPU if place.framework != "dlpack"])
@pytest.mark.parametrize("subscripts", CONTRACTIONS)
def test_contract(subscripts, place):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape) for shape in CONTRACTIONS[subscripts]]
    result = opt_einsum.contract(subscripts, *map(place.put, values), backend="layoutbridge")
    np.testing.assert_allclose(fetch(result), np.einsum(subscripts, *values))


@pytest.mark.parametrize("subscripts", CONTRACTIONS)
def test_an_expression_with_gradients_and_with_out(subscripts):
    tensors = leaves(CONTRACTIONS[subscripts])
    expression = opt_einsum.contract_expression(subscripts, *CONTRACTIONS[subscripts])
    theirs = gradients(lambda *x: torch.einsum(subscripts, *x), tensors)
    ours = gradients(lambda *x: expression(*x, backend="layoutbridge"), tensors)
    torch.testing.assert_close(ours, theirs)
    out = np.empty(theirs[0].shape)
    expression(*map(fetch, tensors), out=out, backend="layoutbridge")
    np.testing.assert_allclose(out, fetch(theirs[0]))


def test_transpose_is_a_view_where_it_can_be():
    x = torch.ones(2, 3, 4)
    for same in (x, x.numpy()):
        info = lb.inspect(lb.transpose(same, (2, 0, 1)))
        assert (info.address, info.strides) == (x.data_ptr(), (1, 12, 4))
    assert lb.transpose(Foreign(x), (-1, 0, 1)).shape == (4, 2, 3)
