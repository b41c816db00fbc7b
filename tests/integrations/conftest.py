from contextlib import nullcontext

import pytest

import layoutbridge as lb


@pytest.fixture
def our_plans():
    """Inside a trace no product is handed to a framework, however small."""
    with lb.trace(quiet=True) as calls:
        yield calls


@pytest.fixture(params=["handed over", "our plans"])
def either_way(request):
    with lb.trace(quiet=True) if request.param == "our plans" else nullcontext():
        yield


@pytest.fixture
def fresh_compiler():
    import torch

    torch.compiler.reset()


@pytest.fixture
def jax_device(request):
    """JAX computes on the CPU, unless the test is marked."""
    import jax

    kind = "gpu" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(kind)[0]):
        yield
