"""Every kernel compiles for the GPUs that we name, with no GPU present."""

import pytest

from layoutbridge.backends.triton import call_of
from layoutbridge.kernels.gpu.call import compile_variant, variant_of
from tests.gpu_plans import schedule_on, spec

STEPPED = {"strides": (8192, 2)}
CALLS = {
    "cast and repack": (None, spec((4096, 4096), "int8", **STEPPED), spec((4096, 4096), "float16")),
    "transpose": ("ij->ji", spec((4095, 4095), "complex64")),
}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("name", CALLS)
def test_kernels_compile(name, capability):
    steps = schedule_on(*CALLS[name], capability=capability, has_cutensor=False).steps
    kernels = [step for step in steps if step.engine == "triton"]
    assert kernels
    for step in kernels:
        compiled = compile_variant(variant_of(call_of(step)), capability)
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
