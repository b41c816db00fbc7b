"""One set of number rules holds on every backend, for every type, at every size."""

import hashlib
import json
import os
import sys
from math import ceil
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.planning.sizes import SMALL_BYTES, SMALL_FLOPS
from layoutbridge.testing import assert_product_close
from tests.cases import random_values
from tests.places import EXACT, FLOATS, NUMPY, TORCH_GPU, each_device, fetch
from tests.test_package import python

PLACES = {"cpu": NUMPY, "cuda": TORCH_GPU}
FORCED = {"cpu": ["blas", "kernel"], "cuda": ["cublas", "cutensor", "kernel"]}
# The kinds of type that a backend declines.
LACKING = {("cpu", "kernel"): "c", ("cuda", "cublas"): "biu", ("cuda", "cutensor"): "biu"}
SWITCHES = ["under bytes", "over bytes", "under flops", "over flops"]


class Setting(NamedTuple):
    device: str
    backend: str | None
    dtype: str
    size: str

    def __str__(self):
        return "-".join(map(str, self))

    @property
    def shapes(self):
        """Tiny batches tempt a kernel past the byte switch, and a stepped ``a`` past the other."""
        under = self.size.startswith("under")
        if self.size.endswith("bytes"):
            count = ceil(SMALL_BYTES / (np.dtype(self.dtype).itemsize * (24 + 30 + 20))) - under
            return (count, 4, 6), (count, 6, 5), (count, 4, 5)
        k = ceil(SMALL_FLOPS / (2 * 520 * 504)) - under
        m, n, k = (5, 7, 6) if self.size == "small" else (520, 504, k)
        return (m, k), (k, n), (m, n)

    def random(self):
        rng = np.random.default_rng(0)
        return [random_values(rng, shape, self.dtype) for shape in self.shapes]

    def matmul(self, a, b, out, **options):
        put = PLACES[self.device].put
        a = put(np.repeat(a, 2, axis=-1))[..., ::2] if self.size.endswith("flops") else put(a)
        return fetch(lb.matmul(a, put(b), out=put(out), backend=self.backend, **options))


def settings(device, types):
    """The planner's choice on both sides of each switch, and each backend that has the type."""
    for dtype in types:
        for size in ["small", *SWITCHES]:
            yield Setting(device, None, dtype, size)
        for backend in FORCED[device]:
            if np.dtype(dtype).kind not in LACKING.get((device, backend), ""):
                yield from (Setting(device, backend, dtype, s) for s in ("small", "over bytes"))


def each_setting(types, sizes=None):
    return pytest.mark.parametrize(
        "setting",
        [
            pytest.param(setting, id=str(setting), marks=[pytest.mark.gpu] * (device == "cuda"))
            for device in PLACES
            for setting in settings(device, types)
            if sizes is None or setting.size in sizes
        ],
    )


@each_setting(FLOATS)
def test_floating_point_rules(setting):
    """The rules share one test, so that they share the kernels that it compiles."""
    a, b, c = setting.random()
    nan = np.full_like(c, np.nan)
    assert_product_close(setting.matmul(a, b, nan), a, b)
    result = setting.matmul(a, b, c, alpha=-0.3, beta=2)
    assert_product_close(result, a, b, alpha=-0.3, beta=2, c=c)

    unread = np.full_like(a, np.nan)
    np.testing.assert_array_equal(setting.matmul(unread, b, c, alpha=0, beta=2), c + c)
    np.testing.assert_array_equal(setting.matmul(unread, b, nan, alpha=0), 0)

    special = a.copy()
    special[..., 0, -1], special[..., 1, 0], special[..., 2, 1:3] = np.nan, np.inf, -np.inf
    b[..., 0, 0] = 0
    result = setting.matmul(special, b, nan)
    assert not np.isfinite(result[..., :3, :]).any()
    assert_product_close(result, special, b)

    # TF32 would drop the last bit.
    a[...], b[...] = 1 + float(ml_dtypes.finfo(setting.dtype).eps), 0
    b[..., 1, :] = 1
    np.testing.assert_array_equal(setting.matmul(a, b, nan), np.full_like(c, a.flat[0]))


@each_setting([*EXACT, "uint16"])
def test_integers_equal_numpys_bit_for_bit(setting):
    a, b, c = setting.random()
    rows = np.s_[..., :: 1 + a.shape[-2] // 40, :]
    result = setting.matmul(a, b, c)
    np.testing.assert_array_equal(result[rows], a[rows] @ b, strict=True)
    if setting.size == "small":
        np.testing.assert_array_equal(setting.matmul(a, b, c, beta=1), a @ b + c, strict=True)
        np.testing.assert_array_equal(setting.matmul(a, b, c, alpha=0, beta=1), c, strict=True)


@each_setting(FLOATS + EXACT, ["small"])
def test_an_empty_sum_is_zero(setting):
    a, b, c = setting.random()
    np.testing.assert_array_equal(setting.matmul(a[:, :0], b[:0], c, beta=1), c)
    np.testing.assert_array_equal(setting.matmul(a[:, :0], b[:0], c), np.zeros_like(c))


@each_setting(FLOATS[:2], ["small"])
@pytest.mark.parametrize("k", [4096, 1 << 18])
def test_half_types_sum_in_float32_even_where_k_is_split(setting, k):
    """Each half of the sum overflows float16, and needs more bits than bfloat16 has."""
    a = np.repeat(np.array([[31, -31]] * 8, setting.dtype), k // 2, axis=1)
    b = np.full((k, 8), 2, setting.dtype)
    b[0] = 3
    np.testing.assert_array_equal(setting.matmul(a, b, np.ones((8, 8), setting.dtype)), 31)


def digests(device, step):
    chosen = [
        setting
        for setting in settings(device, ["float16", "float32"])
        if setting.backend is None or setting.size == "small"
    ]
    return {
        str(setting): hashlib.sha256(setting.matmul(*setting.random()).tobytes()).hexdigest()
        for setting in chosen[::step]
    }


@each_device
def test_equal_calls_give_equal_bits_in_any_order_and_process(device, monkeypatch):
    here = digests(device, 1)
    monkeypatch.setenv("PYTHONHASHSEED", "7" if os.environ.get("PYTHONHASHSEED") == "1" else "1")
    assert json.loads(python("-m", __name__, device)) == here


if __name__ == "__main__":
    print(json.dumps(digests(sys.argv[1], -1)))
