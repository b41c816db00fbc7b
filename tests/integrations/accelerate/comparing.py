"""Make a call with and without acceleration, and require the same outcome."""

import contextlib
import io
import warnings

import numpy as np
import torch

import layoutbridge as lb


@contextlib.contextmanager
def accelerated(**options):
    """Gives the report. Unless told otherwise, every call that can be is taken."""
    with (
        contextlib.redirect_stderr(io.StringIO()),
        lb.accelerate(**{"report": True, "everything": True} | options) as session,
    ):
        yield session.report


def outcome(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # torch says so only once, in whichever backward pass first uses cuBLAS.
        warnings.filterwarnings("ignore", ".*there was no current CUDA context")
        try:
            result = function()
        except Exception as error:
            result = error
    return result, [(x.category, str(x.message), x.filename, x.lineno) for x in caught]


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, Exception):
        assert str(ours) == str(theirs)
    elif torch.is_tensor(theirs):
        assert ours.requires_grad == theirs.requires_grad
        is_dense = theirs.layout == torch.strided
        torch.testing.assert_close(ours, theirs, equal_nan=True, check_stride=is_dense)
    elif isinstance(theirs, np.ndarray | np.generic):
        assert (ours.dtype.char, ours.strides) == (theirs.dtype.char, theirs.strides)
        assert ours.flags.writeable == theirs.flags.writeable
        assert ours.flags.owndata >= theirs.flags.owndata
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif hasattr(theirs, "__cuda_array_interface__"):
        assert ours.strides == theirs.strides
        np.testing.assert_array_equal(ours.get(), theirs.get(), strict=True)
    else:
        assert ours == theirs


def same(function, **options):
    """How many calls were taken. Operands must hold small integers, so that no sum is rounded."""
    theirs, their_warnings = outcome(function)
    with accelerated(**options) as report:
        ours, our_warnings = outcome(function)
    assert_alike(ours, theirs)
    assert our_warnings == their_warnings
    return report.taken


def integers(*shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def tensor(*shape, dtype="float64", seed=0, grad=False, device="cpu"):
    values = torch.from_numpy(integers(*shape, seed=seed))
    return values.to(device, getattr(torch, dtype)).requires_grad_(grad)
