"""A refused call names its cause and leaves ``out`` untouched."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import CUPY, JAX, JAX_GPU, NUMPY, TORCH, TORCH_GPU, Foreign, each, fetch

SLICEABLE = [NUMPY, TORCH, TORCH_GPU, CUPY]


def counting(place, *shape):
    return place.put(np.arange(np.prod(shape), dtype="f8").reshape(shape))


def assert_refused(error, match, a, b, out, **options):
    before = fetch(out).copy()
    # The second time, the call may be cached.
    for _ in range(2):
        with pytest.raises(error, match=match):
            lb.matmul(a, b, out=out, **options)
    np.testing.assert_array_equal(fetch(out), before)


@each(SLICEABLE)
def test_overlap_is_checked_on_every_call(place):
    x, b = counting(place, 16, 8), counting(place, 8, 8)
    lb.matmul(x[:8], b, out=x[8:])
    assert_refused(lb.OverlapError, "with a", x[:8], b, x[:8])
    assert_refused(lb.OverlapError, "with a", x[:8], b, x[4:12])
    assert_refused(lb.OverlapError, "with b", b, x[7:15], x[:8])
    assert_refused(lb.OverlapError, "with c", b, b, x[:8], c=x[1:9], beta=1)
    assert_refused(lb.OverlapError, "with c", b, b, x[:8], c=x[:8].T, beta=1)


@each(SLICEABLE)
def test_interleaved_slices_and_c_as_out_are_accepted(place):
    x, b = counting(place, 6, 8), counting(place, 4, 4)
    expected = fetch(x)[:, 4:] @ fetch(b) + 2 * fetch(x)[:, :4]
    lb.matmul(x[:, 4:], b, out=x[:, :4], c=x[:, :4], beta=2, copy=False)
    np.testing.assert_array_equal(fetch(x)[:, :4], expected)


@each(SLICEABLE)
@pytest.mark.parametrize("strides", [(0, 1), (2, 1), (4, 0)])
def test_out_that_overlaps_itself(place, strides):
    out, _ = place.view(np.zeros(16), (3, 4), strides, 0)
    assert_refused(lb.OverlapError, "itself", counting(place, 3, 2), counting(place, 2, 4), out)


@each(SLICEABLE)
def test_transposed_out_needs_permission_but_no_copy(place):
    a, b, out = counting(place, 3, 2), counting(place, 2, 4), counting(place, 4, 3).T
    assert_refused(lb.TransposedOutputError, "allow_transposed_out", a, b, out)
    lb.matmul(a, b, out=out, allow_transposed_out=True, copy=False)
    np.testing.assert_array_equal(fetch(out), fetch(a) @ fetch(b))


def test_read_only_arrays_are_inputs_but_no_outputs(tmp_path):
    frozen = np.ones((3, 3))
    frozen.tofile(tmp_path / "ones")
    frozen.flags.writeable = False
    mapped = np.memmap(tmp_path / "ones", "f8", "r", shape=(3, 3))
    for x in (frozen, np.broadcast_to(np.ones(3), (3, 3)), mapped, Foreign(frozen)):
        assert (fetch(lb.matmul(x, x)) == 3).all()
        assert_refused(lb.ReadOnlyError, "read-only", np.eye(3), np.eye(3), x)


@each([JAX, JAX_GPU])
def test_a_jax_array_is_never_written(place):
    assert_refused(lb.ReadOnlyError, "immutable", *(counting(place, 2, 2) for _ in range(3)))


def test_errors_come_in_the_documented_order():
    x = np.zeros((4, 8))
    stepped, frozen = x[:, ::2], np.broadcast_to(x[:, :4], (4, 4))
    masked = np.ma.masked_equal(np.zeros((4, 3), "c8"), 0)
    for error, b, out in (
        (lb.ExchangeError, masked, frozen),
        (lb.DTypeError, masked.data, frozen),
        (lb.ShapeError, np.zeros((4, 3)), frozen),
        (lb.ReadOnlyError, np.eye(4), frozen),
        (lb.OverlapError, np.eye(4), stepped.T),
        (lb.TransposedOutputError, np.eye(4), np.eye(4).T),
        (lb.CopyRequiredError, np.eye(4), np.eye(4)),
    ):
        assert_refused(error, None, stepped, b, out, copy=False, backend="blas")


EYE = np.eye(2)


@pytest.mark.parametrize(
    ("error", "match", "a", "b", "options"),
    [
        (lb.ShapeError, "3 columns .* 2 rows", np.ones((2, 3)), EYE, {}),
        (lb.ShapeError, "1 columns .* 2 rows", np.ones((2, 1)), EYE, {}),
        (lb.ShapeError, "do not broadcast", np.ones((3, 2, 2)), np.ones((2, 2, 2)), {}),
        (lb.ShapeError, "b is 0-d", EYE, np.float64(2), {}),
        (lb.ShapeError, r"out has shape \(1, 2, 2\)", EYE, EYE, {"out": np.ones((1, 2, 2))}),
        (lb.ShapeError, "c has shape", EYE, EYE, {"c": np.ones(3), "beta": 1}),
        (lb.DTypeError, "a is object", EYE.astype(object), EYE, {}),
        (lb.DTypeError, "does not fit", EYE, EYE, {"out": np.ones((2, 2), int)}),
        (lb.DTypeError, "Cannot cast the product", EYE, EYE, {"out": EYE + 1, "dtype": "c16"}),
        (lb.DTypeError, "alpha is fractional", EYE.astype(int), EYE.astype(int), {"alpha": 0.5}),
        (lb.DTypeError, "alpha is complex", EYE, EYE, {"alpha": 1j}),
        (lb.DTypeError, "alpha must be", EYE, EYE, {"alpha": "2"}),
        (lb.DTypeError, "not a type", EYE, EYE, {"dtype": "floot"}),
        (lb.ExchangeError, "b: a dict has no __dlpack__", EYE, {}, {}),
        (lb.OptionError, "nothing to scale", EYE, EYE, {"beta": 1}),
        (lb.OptionError, "Pass beta", EYE, EYE, {"c": EYE}),
        (lb.OptionError, "Unknown option alfa", EYE, EYE, {"alfa": 1}),
        (lb.OptionError, "Choose from", EYE, EYE, {"precision": "low"}),
        (lb.OptionError, "no framework named", EYE, EYE, {"like": "pandas"}),
        (lb.OptionError, "stream= applies to CUDA", EYE, EYE, {"stream": 7}),
        (lb.BackendError, "does not run on cpu", EYE, EYE, {"backend": "cuBLAS"}),
    ],
)
def test_bad_calls_name_their_cause(error, match, a, b, options):
    with pytest.raises(error, match=match):
        lb.matmul(a, b, **options)


def test_a_result_too_large_for_memory_is_our_error():
    column = np.broadcast_to(1.0, (2**27, 1))
    with pytest.raises(lb.OutOfMemoryError):
        lb.matmul(column, column.T)


@pytest.mark.gpu
def test_data_never_changes_device():
    x = torch.eye(2)
    with pytest.raises(lb.DeviceError, match="a is on cuda:0 but b is on cpu"):
        lb.matmul(x.cuda(), x)
    with pytest.raises(lb.DeviceError, match="NumPy cannot hold"):
        lb.matmul(x.cuda(), x.cuda(), like="numpy")
    assert lb.matmul(x.pin_memory(), x).device.type == "cpu"
