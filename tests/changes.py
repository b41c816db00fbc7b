"""Each way in which a framework changes a 4 × 4 float64 tensor's layout or memory in place."""

import warnings

import numpy as np
import torch


def assign(name, value):
    def change(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            setattr(x, name, value(x))

    return change


_NUMPY = {
    "shrunk": lambda x: x.resize((2, 2), refcheck=False),
    "grown": lambda x: x.resize((400, 400), refcheck=False),
    "reshaped": assign("shape", lambda x: (2, 8)),
    "restrided": assign("strides", lambda x: x.strides[::-1]),
    "retyped": assign("dtype", lambda x: np.int64),
    "byte-swapped": assign("dtype", lambda x: x.dtype.newbyteorder()),
}
_TORCH = {
    "transposed": lambda x: x.t_(),
    "shrunk": lambda x: x.resize_(2, 2),
    "unsqueezed": lambda x: x.unsqueeze_(0),
    "restrided": lambda x: x.as_strided_((4, 4), (0, 1)),
    "set": lambda x: x.set_(x.clone()),
    "data transposed": assign("data", lambda x: x.data.T),
    "data retyped": assign("data", lambda x: x.data.view(torch.int64)),
    "data negated": assign("data", lambda x: x.data._neg_view()),
    "storage freed": lambda x: x.untyped_storage().resize_(0),
    "requires grad": lambda x: x.requires_grad_(),
}
CHANGES = {"numpy": _NUMPY, "torch": _TORCH, "cupy": {"reshaped": _NUMPY["reshaped"]}}
