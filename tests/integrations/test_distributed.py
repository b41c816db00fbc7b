"""DTensor, shard_map and Dask against the unsharded result. All traffic stays on loopback."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import layoutbridge as lb
from tests.differentiable import each_case
from tests.test_package import python


def test_two_dtensor_ranks(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)

    def rank(number):
        return python("-m", "tests.programs.dtensor", number, tmp_path / "meeting")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rank, "01")) == ["ok\n"] * 2


def test_shard_map_over_four_devices():
    assert python("-m", "tests.programs.shard_map") == "ok\n"


@pytest.fixture(scope="module")
def da():
    import dask.array
    from distributed import Client, LocalCluster

    # Dask limits BLAS's threads in the environment, which later tests' processes would inherit.
    with mock.patch.dict(os.environ):
        cluster = LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        with cluster, Client(cluster):
            yield dask.array


@pytest.fixture
def in_this_thread():
    """A cluster can confuse the tasks of a graph with those of the same names in the last one."""
    import dask

    with dask.config.set(scheduler="synchronous"):
        yield


@each_case
def test_dask_blocks(case, da):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape) for shape in case.shapes]
    result = case.call(lb, *(da.from_array(x, chunks=2 + i) for i, x in enumerate(values)))
    expected = case.call(np, *values)
    assert (type(result), result.shape, result.dtype) == (da.Array, expected.shape, "float64")
    np.testing.assert_allclose(result.compute(), expected)


@pytest.mark.parametrize("inner_chunk", [3, -1])
def test_dask_with_numpy_operands_and_an_epilogue(inner_chunk, da):
    rng = np.random.default_rng(0)
    a, b, c, bias = (rng.normal(size=shape) for shape in [(5, 7), (7, 6), (5, 1), (6,)])
    blocks = da.from_array(b, chunks=(inner_chunk, 4))
    result = lb.matmul(a, blocks, alpha=2, beta=3, c=c, bias=bias, activation="relu")
    assert result.chunks == ((5,), (4, 2))
    np.testing.assert_allclose(result.compute(), np.maximum(2 * a @ b + 3 * c + bias, 0))


def test_dask_sums_blocks_as_one_product_would(da):
    halves = da.from_array(np.repeat(np.float16([200, -200]), 64), chunks=64)
    assert lb.matmul(halves, abs(halves)).compute() == np.float16(0)
    assert lb.einsum("ii", da.ones((6, 6), chunks=(2, 3)), scale_a=np.array([2.0])).compute() == 12
    for dtype in ("int8", "bool"):
        x = np.arange(60).reshape(3, 20).astype(dtype)
        result = lb.einsum("ik,jk", *[da.from_array(x, chunks=7)] * 2).compute()
        np.testing.assert_array_equal(result, x @ x.T, strict=True)


@pytest.mark.parametrize("inner_chunk", [3, -1])
def test_dask_with_a_scale_for_each_row_and_column(inner_chunk, da):
    rng = np.random.default_rng(0)
    a, b, rows, columns = (rng.normal(size=x) for x in [(2, 5, 7), (7, 6), (2, 5, 1), (6,)])
    left, scale = da.from_array(a, chunks=(1, 2, inner_chunk)), da.from_array(rows, chunks=3)
    result = lb.matmul(left, da.from_array(b, chunks=(-1, 4)), scale_a=scale, scale_b=columns)
    np.testing.assert_allclose(result.compute(), rows * (a @ b) * columns)


@pytest.mark.parametrize("kept", [[], [2], [0, 5], [2, 3]])
@pytest.mark.usefixtures("in_this_thread")
def test_dask_with_empty_chunks(kept, da):
    values = np.arange(12.0).reshape(6, 2)
    x = da.from_array(values, chunks=2)
    x, rows = x[da.isin(x[:, 0], 2 * np.array(kept))].compute_chunk_sizes(), values[kept]
    for ours, expected in [
        (lb.matmul(x, values.T), rows @ values.T),
        (lb.matmul(x.T, x), rows.T @ rows),
        (lb.einsum("ij->j", x), rows.sum(0)),
        (lb.matmul(rows, np.eye(2), beta=1, c=x), 2 * rows),
    ]:
        np.testing.assert_array_equal(ours.compute(), expected, strict=True)


def test_a_dask_array_is_never_gathered(da):
    x = da.ones((4, 4), chunks=2)
    for call in (
        lambda: lb.matmul(x, x, like="numpy"),
        lambda: lb.matmul(x, x, out=np.empty((4, 4))),
        lambda: lb.inspect(x),
        lambda: lb.plan(x, x),
    ):
        with pytest.raises(lb.ExchangeError):
            call()
    with pytest.raises(lb.ShapeError, match="compute_chunk_sizes"):
        lb.matmul(x[x[:, 0] > 0], x)
