"""Put values in any framework, on any device, with any strides; and get them back."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.core import dtypes, memory
from layoutbridge.core.layout import TensorSpec

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
EXACT = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


class Foreign:
    """A producer that layoutbridge knows only through DLPack."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class Place(NamedTuple):
    framework: str
    device: str = "cpu"

    def __str__(self):
        return f"{self.framework}-{self.device}"

    @property
    def is_gpu(self):
        return self.device == "cuda"

    def put(self, values):
        """A compact copy of ``values``."""
        values = np.array(values, order="C")
        if self.framework == "jax":
            import jax

            return jax.device_put(values, jax.devices("gpu" if self.is_gpu else "cpu")[0])
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return self.view(values.reshape(-1), values.shape, strides, 0)[0]

    def view(self, flat, shape, strides, offset):
        """A strided view of a copy of ``flat``, and that copy."""
        size, byte_strides = flat.itemsize, tuple(stride * flat.itemsize for stride in strides)
        if self.framework == "numpy":
            base = flat.copy()
            return np.lib.stride_tricks.as_strided(
                base[offset:].view(f"V{size}"), shape, byte_strides
            ).view(flat.dtype), base
        if self.framework == "cupy":
            import cupy

            base = cupy.asarray(flat.view("u1"))
            pointer = base.data + offset * size
            return cupy.ndarray(shape, flat.dtype, pointer, byte_strides), base
        import torch

        base = torch.empty(flat.shape, dtype=getattr(torch, flat.dtype.name), device=self.device)
        if flat.size:
            base.view(torch.uint8).copy_(torch.from_numpy(flat.view("u1").copy()))
        if self.framework == "torch":
            return base.as_strided(shape, strides, offset), base
        device = "cuda:0" if self.is_gpu else "cpu"
        spec = TensorSpec(tuple(shape), tuple(strides), dtypes.named(flat.dtype.name), device)
        return Foreign(lb.Tensor(spec, base.data_ptr() + offset * size, base)), base


NUMPY, TORCH, JAX, FOREIGN = HOST = [Place(x) for x in ("numpy", "torch", "jax", "dlpack")]
TORCH_GPU, CUPY, JAX_GPU, FOREIGN_GPU = GPU = [
    Place(x, "cuda") for x in ("torch", "cupy", "jax", "dlpack")
]
WRITABLE = [place for place in HOST + GPU if place.framework != "jax"]


def params(places):
    """Places as pytest parameters, with those on a GPU marked."""
    return [pytest.param(p, id=str(p), marks=[pytest.mark.gpu] * p.is_gpu) for p in places]


def each(places, name="place"):
    return pytest.mark.parametrize(name, params(places))


each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def capturing(graph):
    """A global capture would fail whenever JAX's own thread polls its streams."""
    import torch

    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def fetch(x):
    """The values of any tensor as a NumPy array, read the way that its own framework would."""
    package = type(x).__module__.partition(".")[0]
    if package == "torch":
        import torch

        x = x.detach().resolve_conj().resolve_neg().cpu()
        return (
            x.view(torch.int16).numpy().view(BFLOAT16) if x.dtype == torch.bfloat16 else x.numpy()
        )
    if package == "cupy":
        return x.get()
    if isinstance(x, Foreign):
        return fetch(x.inner)
    if isinstance(x, lb.Tensor):
        import torch

        dtype, (low, high) = dtypes.to_numpy(x.dtype), x.spec.span
        if not high:
            return np.empty(x.shape, dtype)
        spec = TensorSpec((high - low,), (1,), dtypes.named("uint8"), x.device)
        span = lb.Tensor(spec, x.address + low, x)
        span.ready = x.ready
        data = torch.from_dlpack(span).cpu().numpy()
        return memory.view(
            data.ctypes.data - low, x.shape, x.spec.byte_layout.strides, dtype
        ).copy()
    return np.asarray(x)
