"""What users could store with format 1, which is commit f514e16.

Running this module at that commit wrote ``tests/data/format1``. Those files never change: later
releases must open them, and ``test_stored.py`` checks that they do.
"""

import pickle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import layoutbridge as lb

FOLDER = Path(__file__).parent / "data" / "format1"


def values(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def calls():
    """The arguments and the options of each plan. Between them they take every kind of step."""
    x, y, tiny = values(2, 3), values(3, 4), values(200_000, 3, 3)
    square, halves = values(1024, 1024), values(1500, 1501, dtype="float16")
    return {
        "plain": ((x, y), {}),
        "accumulating": ((x, y), {"out": values(2, 4), "alpha": 2, "beta": -1}),
        "layer": ((x, y), {"bias": values(4), "activation": "relu", "scale_a": values(1)}),
        "complex": ((x, y), {"alpha": 2j, "dtype": "complex128", "c": values(2, 1), "beta": 3}),
        "like": ((x, y), {"like": "torch", "copy": False}),
        "transposed out": ((x, y), {"out": values(4, 2).T, "allow_transposed_out": True}),
        "stepped": ((values(4, 6)[::2, ::2], y), {}),
        "empty sum": ((values(2, 0), values(0, 4)), {}),
        "chain": (("ij, jk, lk -> il", x, y, y), {}),
        "label lists": ((x, [0, 1], y, [1, 2]), {}),
        "sum": (("ij->j", x), {}),
        "scalars": ((",ij,,jk", 2, x, np.float32(0.5), y), {}),
        "zero scalar": (("ij,->ji", x, 0), {}),
        "tiny batch": ((tiny, tiny), {}),
        "spread": ((tiny, tiny), {"backend": "blas"}),
        "eights": ((values(20_000, 8, 8), values(20_000, 8, 8)), {}),
        "short sum": (("bgfd,caeg->fedcba", values(12, 24, 12, 24), values(12, 24, 12, 24)), {}),
        "permutation": (("ij->ji", square), {}),
        "halves": ((halves, halves.T), {}),
        "integers": ((values(90, 70, dtype="int64"), values(70, 80, dtype="int64")), {}),
        "split": ((square, square), {"precision": "split"}),
        "tuned": ((values(20, 1, 12, 30), values(10, 30, 8)), {"tune": True}),
    }


class Layer(torch.nn.Module):
    def forward(self, x, weight, bias, scale):
        hidden = lb.matmul(x, weight.T, bias=bias, activation="relu", scale_a=scale, alpha=2)
        out = torch.empty(x.shape[0], 3, 3)
        lb.einsum("bij,bkj->bik", hidden, hidden, out=out, precision="tf32")
        zero = lb.einsum("bij,bij,->", hidden, hidden, 0)
        return out + zero + lb.tensordot(x, x, 3, alpha=1j, dtype="complex64")


def layer_inputs():
    return tuple(torch.from_numpy(values(*shape)) for shape in ((2, 3, 5), (4, 5), (4,), (1,)))


def _on_gpu(x):
    if not isinstance(x, np.ndarray):
        return x
    strides = [stride // x.itemsize for stride in x.strides]
    return lb.from_pointer(x.ctypes.data, x.shape, x.dtype, strides, "cuda:0")


def _write_plans():
    from layoutbridge.planning.cuda import CudaModel
    from layoutbridge.planning.cuda_device import CudaDevice

    plans = {name: lb.plan(*arguments, **options) for name, (arguments, options) in calls().items()}
    (FOLDER / "cpu_plans.pickle").write_bytes(pickle.dumps(plans))
    (FOLDER / "cpu_plans_protocol_2.pickle").write_bytes(pickle.dumps(plans, 2))
    with patch("layoutbridge.calls.dispatch.model_of", lambda _: CudaModel(CudaDevice())):
        plans = {
            name: lb.plan(*map(_on_gpu, arguments), **{k: _on_gpu(options[k]) for k in options})
            for name, (arguments, options) in calls().items()
            if name not in ("tuned", "spread")
        }
    (FOLDER / "gpu_plans.pickle").write_bytes(pickle.dumps(plans))


def _write_tvm_modules():
    import tvm
    from tvm import relax, te
    from tvm.contrib import cblas

    x, w = te.placeholder((2, 3), "float32"), te.placeholder((4, 3), "float32")
    extern = te.create_prim_func([x, w, cblas.matmul(x, w, transb=True)])
    tvm.compile(extern, "llvm").export_library(FOLDER / "extern.so")
    x, w = (relax.Var(n, relax.TensorType([m, 3], "float32")) for n, m in (("x", 2), ("w", 4)))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, w]):
        builder.emit_func_output(relax.op.nn.relu(relax.op.linear(x, w)))
    tvm.compile(lb.tvm.offload_matmul()(builder.get()), "llvm").export_library(FOLDER / "relax.so")


if __name__ == "__main__":
    _write_plans()
    _write_tvm_modules()
    program = torch.export.export(Layer(), layer_inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / "layer.pt2")
