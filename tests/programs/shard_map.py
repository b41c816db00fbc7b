"""Products under shard_map over four CPU devices, against the unsharded ones."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import layoutbridge as lb

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(0)
a, b = rng.normal(size=(8, 6)), rng.normal(size=(10, 6))


def loss_and_gradients(product, *operands):
    return jax.value_and_grad(lambda a, b: (product(a, b) ** 3).sum(), (0, 1))(*operands)


def local(a, b):
    return lb.matmul(a, b.T, copy=False)


def handed_over(a, b):
    return lb.matmul(a, b.T)


expected = loss_and_gradients(lambda a, b: a @ b.T, a, b)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    for function, in_specs, out_specs in [
        (local, (P("x"), P("y")), P("x", "y")),
        (handed_over, (P("x"), P("y")), P("x", "y")),
        (lambda a, b: jax.lax.psum(local(a, b), "y"), (P("x", "y"), P(None, "y")), P("x")),
    ]:
        product = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
        shards = jax.device_put((a, b), tuple(NamedSharding(mesh, spec) for spec in in_specs))
        np.testing.assert_allclose(product(*shards), a @ b.T)
        assert "all-gather" not in jax.jit(product).lower(*shards).compile().as_text()
        with jax.set_mesh(mesh):
            ours = jax.jit(loss_and_gradients, static_argnums=0)(product, *shards)
        jax.tree.map(np.testing.assert_allclose, ours, expected)

    partly = jax.shard_map(
        local, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"}
    )
    for gathering in (lambda a, b: lb.einsum("ik,jk", a, b), jax.jit(local), jax.jit(partly)):
        with pytest.raises(lb.ExchangeError, match="shard_map"):
            gathering(*shards)

    # Outside shard_map, XLA partitions its own product.
    shards = jax.device_put((a, b), tuple(NamedSharding(mesh, P(axis)) for axis in "xy"))
    with jax.set_mesh(mesh):
        assert "all-gather" not in jax.jit(handed_over).lower(*shards).compile().as_text()
        assert jax.jit(handed_over)(*shards).sharding.spec == P("x", "y")
        ours = jax.jit(loss_and_gradients, static_argnums=0)(handed_over, *shards)
    jax.tree.map(np.testing.assert_allclose, ours, expected)
print("ok")
