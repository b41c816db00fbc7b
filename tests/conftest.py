import os
from functools import cache

import pytest
from hypothesis import settings

# Several frameworks, and several test processes, share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_ENABLE_X64", "true")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests, never skip them")


@cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("needs a CUDA device and a CUDA build of torch")
