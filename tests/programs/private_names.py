"""Load our glue while torch and jaxlib lack their private names, then use it."""

from contextlib import ExitStack
from importlib import import_module
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jaxlib import _jax
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import layoutbridge as lb

# The frameworks need these themselves, so each owner is replaced only while we look.
with ExitStack() as hidden:
    hidden.enter_context(patch.object(torch, "_C", None))
    hidden.enter_context(patch.object(torch.autograd, "forward_ad", None))
    hidden.enter_context(patch("jaxlib._jax", None))
    for framework in ("torch", "jax"):
        private = import_module(f"layoutbridge.exchange.{framework}.private")
assert private.export_array is not _jax.buffer_to_dlpack_managed_tensor

x = torch.arange(4.0).reshape(2, 2)
w, out = x.clone().requires_grad_(), torch.zeros(2, 2)
assert_close(lb.matmul(x, x), x @ x)
assert_close(*(torch.autograd.grad(xp.einsum("ij,ij", w, w), w) for xp in (lb, torch)))
assert_close(torch.vmap(lb.matmul)(x, x), (x * x).sum(1))
assert_close(*(torch.func.hessian(lambda v, xp=xp: xp.matmul(v, v))(x[1]) for xp in (lb, torch)))
assert_close(make_fx(lambda x: lb.matmul(x, x))(out)(x), x @ x)
with forward_ad.dual_level():
    dual = forward_ad.make_dual(x, x)
    assert_close(forward_ad.unpack_dual(lb.einsum("ij->j", dual)).tangent, x.sum(0))
with torch.autocast("cpu", torch.bfloat16):
    assert lb.matmul(x, w).dtype == torch.bfloat16

bound, version = lb.plan(x, x, out=out).bind(x, x, out=out), out._version
assert_close(bound(), x @ x)
assert out._version > version
x.t_()
with pytest.raises(lb.ExchangeError):
    bound()

y = jnp.arange(4.0).reshape(2, 2)
np.testing.assert_array_equal(lb.matmul(y, y), y @ y)
np.testing.assert_array_equal(jax.jit(lb.matmul)(y, y), y @ y)
print("ok")
