"""``convert`` against each framework's ``from_dlpack``, and TVM's calls against NumPy's."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

import layoutbridge as lb
from benchmarks.calls import race_calls


def _importers(device):
    import jax
    import tvm_ffi

    importers = {"torch": torch.from_dlpack, "jax": jax.dlpack.from_dlpack}
    if device == "cuda":
        import cupy

        return {"cupy": cupy.from_dlpack, **importers, "tvm": tvm_ffi.from_dlpack}
    return {"numpy": np.from_dlpack, **importers, "tvm": tvm_ffi.from_dlpack}


def _conversions(device):
    importers = _importers(device)
    values = np.ones((8, 8), np.float32)
    # Each is a view of an aligned copy, so that every framework can share it.
    aligned = lb.convert(values, "torch", copy=True, device=device)
    sources = {name: take(aligned) for name, take in importers.items()} | {"torch": aligned}
    if device == "cpu":
        import array_api_strict
        import pyarrow

        sources["pyarrow"] = pyarrow.array(sources["numpy"].ravel())
        sources["array-api-strict"] = array_api_strict.asarray(sources["numpy"])
    return {
        f"{name} to {to}, from_dlpack": (
            lambda x=x, to=to: lb.convert(x, to, allow_writable=True),
            lambda x=x, take=take: take(x),
        )
        for name, x in sources.items()
        for to, take in importers.items()
        if to != name
    }


def _compiled_calls():
    import tvm
    from tvm import te
    from tvm.contrib import cblas

    lb.tvm.register()
    pairs = {}
    for size, transb in ((4, False), (4, True), (512, False), (512, True)):
        a, b = (te.placeholder((size, size), "float32") for _ in range(2))
        function = te.create_prim_func([a, b, cblas.matmul(a, b, transb=transb)])
        tensors = [lb.convert(torch.rand(size, size), "tvm") for _ in range(3)]
        x, y, out = (lb.convert(tensor, "numpy") for tensor in tensors)
        pairs[f"{size}x{size} compiled TVM module, transb={transb}, numpy.matmul"] = (
            partial(tvm.compile(function, "llvm").jit()["main"], *tensors),
            partial(np.matmul, x, y.T if transb else y, out),
        )
    return pairs


def run(device, arguments):
    rows = race_calls(_conversions(device), device)
    worst = max(rows, key=lambda row: row["ours"] - row["peer"])
    print(f"\nmost added: {worst['ours'] - worst['peer']:.2f} us ({worst['name']})")
    if device == "cpu" and find_spec("tvm"):
        rows += race_calls(_compiled_calls(), device)
    return rows
