"""An attention model trains to the same loss with our matmul swapped in."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import layoutbridge as lb
from benchmarks.attention import Size, jax_trainer, torch_trainer
from tests.places import each_device

SIZE = Size(batch=3, tokens=10, width=16, heads=2, layers=1)


@each_device
@pytest.mark.parametrize("mode", ["eager", "compiled", "jax"])
def test_the_losses_are_the_same(mode, device):
    trainer, own = (jax_trainer, jnp.matmul) if mode == "jax" else (torch_trainer, torch.matmul)
    theirs = trainer(own, SIZE, "float32", device)
    if mode == "compiled":
        # On a GPU the benchmark compares the losses under Inductor, which is slow to start there.
        backend = "inductor" if device == "cpu" else "aot_eager"
        trainer = partial(trainer, compiler=partial(torch.compile, fullgraph=True, backend=backend))
    ours = trainer(lb.matmul, SIZE, "float32", device)
    losses, expected = ([float(step()) for _ in range(30)] for step in (ours, theirs))
    assert losses[-1] < 0.8 * losses[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
