"""A small attention model, trained by SGD in torch or JAX with whichever matmul it is given."""

from functools import partial
from typing import NamedTuple

import numpy as np

RATE = 0.05


class Size(NamedTuple):
    batch: int
    tokens: int
    width: int
    heads: int
    layers: int


def draw(size):
    """Weights, inputs and targets. A weight has one row for each output, as in nn.Linear."""
    rng, width = np.random.default_rng(0), size.width
    shapes = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    weights = [rng.standard_normal(s, "float32") / s[1] ** 0.5 for s in shapes * size.layers]
    inputs = rng.standard_normal((size.batch, size.tokens, width), "float32")
    return weights, inputs, np.roll(inputs, 1, axis=1)


def loss(weights, x, targets, *, size, matmul, norm, softmax, gelu):
    def heads(x):
        return x.reshape(size.batch, size.tokens, size.heads, -1).swapaxes(1, 2)

    for start in range(0, len(weights), 6):
        *to_qkv, merge, up, down = weights[start : start + 6]
        normed = norm(x)
        q, k, v = (heads(matmul(normed, w.T)) for w in to_qkv)
        attention = softmax(matmul(q * (size.width / size.heads) ** -0.5, k.mT))
        x = x + matmul(matmul(attention, v).swapaxes(1, 2).reshape(x.shape), merge.T)
        x = x + matmul(gelu(matmul(norm(x), up.T)), down.T)
    return ((x - targets) ** 2).mean()


def torch_trainer(matmul, size, dtype, device, compiler=None):
    """A function that takes one step of training and returns the loss before it."""
    import torch
    from torch.nn import functional

    weights, *data = draw(size)
    put = partial(torch.tensor, dtype=getattr(torch, dtype), device=device)
    weights, data = [put(w, requires_grad=True) for w in weights], [*map(put, data)]
    optimizer = torch.optim.SGD(weights, RATE)

    def forward(weights, x, targets):
        return loss(
            weights,
            x,
            targets,
            size=size,
            matmul=matmul,
            norm=lambda x: functional.layer_norm(x, x.shape[-1:]),
            softmax=lambda x: x.softmax(-1),
            gelu=functional.gelu,
        )

    forward = compiler(forward) if compiler else forward

    def step():
        optimizer.zero_grad()
        (value := forward(weights, *data)).backward()
        optimizer.step()
        return value.detach()

    return step


def jax_trainer(matmul, size, dtype, device):
    import jax

    place = jax.devices("gpu" if device == "cuda" else "cpu")[0]
    weights, *data = jax.tree.map(lambda x: jax.device_put(x.astype(dtype), place), draw(size))
    parts = {"norm": jax.nn.standardize, "softmax": jax.nn.softmax, "gelu": jax.nn.gelu}

    @jax.jit
    def update(weights, *data):
        forward = partial(loss, size=size, matmul=matmul, **parts)
        # JAX's default rounds float32 to TF32 on a GPU, which ours does only when asked.
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            value, gradients = jax.value_and_grad(forward)(weights, *data)
        return value, [w - RATE * g for w, g in zip(weights, gradients, strict=True)]

    def step():
        value, weights[:] = update(weights, *data)
        return value

    return step
