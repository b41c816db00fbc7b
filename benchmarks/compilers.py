"""Small products under autograd, autocast, jax.jit, torch.compile and lb.trace."""

import jax
import jax.numpy as jnp
import torch

import layoutbridge as lb
from benchmarks.calls import race_calls

SIZE, LINKS = 64, 16


def chain(matmul):
    def multiply(x, w):
        for _ in range(LINKS):
            x = matmul(x, w)
        return x

    return multiply


def _operands(device):
    """An orthogonal weight keeps a chain's values in range."""
    x, w = (torch.randn(SIZE, SIZE) for _ in range(2))
    return x.to(device), torch.linalg.qr(w).Q.contiguous().to(device)


def _checked(pairs, tolerance=1e-3):
    for name, calls in pairs.items():
        ours, theirs = (
            torch.from_dlpack(x) if isinstance(x, jax.Array) else x
            for x in (call() for call in calls)
        )
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=name)
    return pairs


def _autograd_pairs(x, w):
    weight, bias = w.clone().requires_grad_(), x[0].clone().requires_grad_()
    stepped = x.repeat(1, 2)[:, ::2]
    linear, grad = torch.nn.functional.linear, torch.autograd.grad
    return {
        "with grad, forward": (lambda: lb.matmul(x, weight), lambda: torch.matmul(x, weight)),
        "with grad and backward": (
            lambda: grad(lb.matmul(x, weight), weight, x)[0],
            lambda: grad(torch.matmul(x, weight), weight, x)[0],
        ),
        "with a bias, grad and backward, F.linear": (
            lambda: grad(lb.matmul(x, weight.T, bias=bias), (weight, bias), x)[0],
            lambda: grad(linear(x, weight, bias), (weight, bias), x)[0],
        ),
        "stepped columns, with grad and backward": (
            lambda: grad(lb.matmul(stepped, weight), weight, x)[0],
            lambda: grad(torch.matmul(stepped, weight), weight, x)[0],
        ),
    }


def _autocast_pairs(x, w):
    weight = w.clone().requires_grad_()
    return {
        "autocast": (lambda: lb.matmul(x, w), lambda: torch.matmul(x, w)),
        "autocast with grad": (lambda: lb.matmul(x, weight), lambda: torch.matmul(x, weight)),
    }


def _compiled_pairs(x, w):
    p, q = (jnp.array(jnp.from_dlpack(each)) for each in (x, w))
    ours, own = (torch.compile(chain(f), fullgraph=True) for f in (lb.matmul, torch.matmul))
    in_full = chain(lambda a, b: jnp.matmul(a, b, precision="highest"))
    jitted, own_jitted = jax.jit(chain(lb.matmul)), jax.jit(in_full)
    # Stacks of small matrices are work on which our kernels gain.
    stack = jnp.tile(jnp.eye(8)[::-1], (2000, 1, 1)).astype(p.dtype)
    r, s = (jax.device_put(stack * scale, p.device) for scale in (2, 1))
    return {
        f"{LINKS} chained stacks of 8x8 in jax.jit": (
            lambda: jitted(r, s),
            lambda: own_jitted(r, s),
        ),
        f"{LINKS} chained in torch.compile": (lambda: ours(x, w), lambda: own(x, w)),
        f"{LINKS} chained in jax.jit": (lambda: jitted(p, q), lambda: own_jitted(p, q)),
        "JAX outside jit": (lambda: lb.matmul(p, q), lambda: jnp.matmul(p, q, precision="highest")),
    }


def _trace_pairs(x, w):
    def many():
        for _ in range(99):
            lb.matmul(x, w)
        return lb.matmul(x, w)

    def traced():
        with lb.trace(quiet=True):
            return many()

    return {"100 calls in lb.trace, and outside": (traced, many)}


def run(device, arguments):
    print(f"\n{SIZE}x{SIZE} products: a ratio above 1 means that layoutbridge is faster")
    x, w = _operands(device)
    rows = race_calls(
        _checked(_autograd_pairs(x, w) | _compiled_pairs(x, w) | _trace_pairs(x, w)), device
    )
    with torch.autocast(device, torch.bfloat16):
        return rows + race_calls(_checked(_autocast_pairs(x, w), 0.05), device)
