"""Describe the devices of this machine for the planner."""

from __future__ import annotations

import re
from functools import cache
from importlib.util import find_spec

from layoutbridge.core.layout import cuda_index
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import Model


@cache
def model_of(device: str) -> Model:
    from layoutbridge.engines.cpu.model import HostModel

    index = cuda_index(device)
    return HostModel() if index is None else _cuda_model(index)


def _cuda_model(index: int) -> Model:
    from layoutbridge.cuda.driver import device_attribute, device_name
    from layoutbridge.engines.gpu.device import CudaDevice
    from layoutbridge.engines.gpu.model import CudaModel

    major, minor = (device_attribute(index, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    return CudaModel(
        CudaDevice(
            capability=(major, minor),
            multiprocessors=device_attribute(index, "MULTIPROCESSOR_COUNT"),
            shared_bytes=device_attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cublas_version=_cublas_version(),
            has_cutensor=_has_cutensor(),
            has_triton=major >= 8 and find_spec("triton") is not None,
            slow_float64=re.search(r"\bH(20|800)\b", device_name(index)) is not None,
        )
    )


def _cublas_version() -> int:
    from nvmath.bindings import cublasLt

    try:
        return int(cublasLt.get_version())
    except RuntimeError as error:
        raise BackendError(
            f"cuBLAS cannot be loaded ({error}). Install it: pip install '.[cu13]' or '.[cu12]'."
        ) from error


def _has_cutensor() -> bool:
    from nvmath.bindings import cutensor

    try:
        return bool(cutensor.get_version() >= 20000)
    except RuntimeError:
        return False
