"""A pytest plugin that gives NumPy's and opt_einsum's own tests our functions in place of NumPy's.

Only the tests see the swap: layoutbridge itself goes on calling the real NumPy.
"""

from fnmatch import fnmatchcase

import numpy as np
import pytest
from opt_einsum.backends import dispatch

import layoutbridge as lb

# The tests that may fail, each with its reason.
EXCEPTIONS = {
    "test_einsum*_object*": "object arrays are refused",
    "test_object_loop": "object arrays are refused",
    "test_matmul_object*": "object arrays are refused",
    "test_matmul_empty": "object arrays are refused",
    "test_*longdouble": "long double is refused",
    "test_different_paths[[][gG]]": "long double is refused",
    "test_einsum_views": "a result is never a view of an operand",
    "test_out_is_res": "the guard against an out that overlaps an operand",
    "test_overlap": "the guard against an out that overlaps an operand",
    "test_einsum_0d_out": "the guard against an integer out for a floating-point product",
    "test_subscript_range": "it wants an error for a label past 51, and ours have no limit",
}
# Left out of matmul's loops over types: long double, object, and C's "long long", whose scalars
# come back in the class of NumPy's other 64-bit integer.
LEFT_OUT_TYPES = "gGOqQ"
# opt_einsum repeats each test for all of its searches, which only changes the order of our calls.
SEARCHES = ("auto", "greedy")
calls = []


def counted(function, **defaults):
    def call(*arguments, **options):
        calls.append(function)
        return function(*arguments, **defaults | options)

    return call


# NumPy's defaults, where ours differ: a new result is row-major, and out must be too.
OURS = {
    "einsum": counted(lb.einsum, order="K"),
    "matmul": counted(lb.matmul, allow_transposed_out=True),
    "tensordot": counted(lb.tensordot),
}


def einsum_unless_objects(*arguments, **options):
    """The test of sums for each type has one case with objects, which must not end it."""
    objects = any(getattr(x, "dtype", None) == np.dtype(object) for x in arguments)
    return (np.einsum if objects else OURS["einsum"])(*arguments, **options)


class Swapped:
    def __init__(self, module, **replacements):
        self.__dict__.update(vars(module) | replacements)
        self._module = module

    def __getattr__(self, name):
        return getattr(self._module, name)


@pytest.fixture(autouse=True)
def swap(request, monkeypatch):
    module, cls = request.module, request.cls
    if module.__name__.startswith("opt_einsum"):
        # These compare opt_einsum, which now computes with our functions, with NumPy's einsum.
        for name in ("einsum", "tensordot"):
            monkeypatch.setitem(dispatch._cached_funcs, (name, "numpy"), OURS[name])
        return
    monkeypatch.setattr(module, "np", Swapped(np, **OURS))
    if request.node.name.startswith("test_einsum_sums") and "object" not in request.node.name:
        module.np.einsum = einsum_unless_objects
    # An error must have NumPy's type, and has words of our own.
    monkeypatch.setattr(module, "pytest", Swapped(pytest, raises=raises_any_text))
    monkeypatch.setattr(module, "assert_raises_regex", assert_raises_any_text)
    if getattr(cls, "matmul", None) is np.matmul:
        monkeypatch.setattr(cls, "matmul", staticmethod(OURS["matmul"]))
        monkeypatch.setattr(cls, "types", "".join(x for x in cls.types if x not in LEFT_OUT_TYPES))


def raises_any_text(error, *arguments, match=None):
    return pytest.raises(error, *arguments)


def assert_raises_any_text(error, pattern, *arguments, **keywords):
    return np.testing.assert_raises(error, *arguments, **keywords)


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_collection_modifyitems(items):
    items[:] = [x for x in items if parameters_of(x).get("optimize", "auto") in SEARCHES]
    for item in items:
        if parameters_of(item).get("einsum_fn") is np.einsum:
            parameters_of(item)["einsum_fn"] = OURS["einsum"]
        for pattern, reason in EXCEPTIONS.items():
            if fnmatchcase(item.name, pattern):
                item.add_marker(pytest.mark.xfail(reason=reason))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(calls)} calls of layoutbridge")
