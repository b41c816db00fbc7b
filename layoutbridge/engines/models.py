"""Describe the devices of this machine for the planner."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, cuda_index
from layoutbridge.errors import BackendError

if TYPE_CHECKING:
    from layoutbridge.planning.routes import Model

_models: dict[str, Model] = {}


def model_of(device: str) -> Model:
    if device not in _models:
        index = cuda_index(device)
        host = load("layoutbridge.engines.cpu.model").HostModel if index is None else None
        _models[device] = host() if host else _cuda_model(index or 0, _has_cutensor)
    return _models[device]


host_model = partial(model_of, CPU)


def hopeful_model(device: str) -> Model:
    """The same, but taking cuTENSOR for granted until someone has asked: it is slow to load.

    A plan for this model is right if it leaves cuTENSOR out.
    """
    index = cuda_index(device)
    return model_of(device) if index is None or is_probed(device) else _cuda_model(index, _assumed)


def is_probed(device: str) -> bool:
    return device in _models


def _assumed() -> bool:
    return True


def retire(device: str, backend: str, remedy: str) -> None:
    """Plan without a backend from now on."""
    _models[device] = model_of(device).without(backend, remedy)


@cache
def _cuda_model(index: int, has_cutensor: Callable[[], bool]) -> Model:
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
            has_cutensor=has_cutensor(),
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
