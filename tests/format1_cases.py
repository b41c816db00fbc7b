"""What users could store with format 1, which is commit f514e16.

These calls and this model, at that commit, made the files in ``tests/data/format1``. The same
calls made those in ``format2``. The files never change: later releases must open them.
"""

import numpy as np
import torch

import layoutbridge as lb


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


def on_gpu(x):
    """A tensor of the same layout that claims to be on a GPU, which is enough to plan for."""
    if not isinstance(x, np.ndarray):
        return x
    strides = [stride // x.itemsize for stride in x.strides]
    return lb.from_pointer(x.ctypes.data, x.shape, x.dtype, strides, "cuda:0")
