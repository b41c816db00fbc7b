"""A kernel comes from disk without its compiler, and a library stands in if none can be built."""

import pytest

from tests.test_package import python

pytestmark = pytest.mark.gpu

PROGRAM = """
import sys, warnings, torch, layoutbridge as lb
a = torch.ones(100_000, 8, 8, device="cuda")
with warnings.catch_warnings(record=True) as caught, lb.trace(quiet=True) as calls:
    warnings.simplefilter("always", RuntimeWarning)
    assert all((lb.matmul(x, x) == 8).all() for x in (a, a[1:]))
print(calls[1].backend, len(caught), "layoutbridge.engines.gpu.triton.compiler" in sys.modules)
"""


def test_a_cached_kernel_needs_no_compiler_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTBRIDGE_CACHE_DIR", str(tmp_path))
    assert python("-c", PROGRAM).split() == ["kernel", "0", "True"]
    assert python("-c", PROGRAM).split() == ["kernel", "0", "False"]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert python("-c", PROGRAM).split() == ["kernel", "0", "True"]


def test_a_library_stands_in_with_one_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("LAYOUTBRIDGE_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "file" / "cache"))
    backend, warnings, _ = python("-c", PROGRAM).split()
    assert (backend in ("cublas", "cutensor"), warnings) == (True, "1")
