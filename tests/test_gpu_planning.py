"""The GPU's decisions, checked without one."""

import pytest

from tests.test_package import python


@pytest.mark.parametrize("machine", ["cublas alone", "old cublas"])
def test_gpu_plans_compute_the_right_values(machine):
    assert python("-m", "tests.simulated_gpu", machine, "150").strip() == "right"
