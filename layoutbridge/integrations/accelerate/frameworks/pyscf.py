"""PySCF's ``lib.einsum``, which takes NumPy's arrays but calls TBLIS or a BLAS of its own."""

from __future__ import annotations

from importlib import import_module

from layoutbridge.integrations.accelerate.calls import Call
from layoutbridge.integrations.accelerate.frameworks import arrays, numpy
from layoutbridge.integrations.accelerate.gates import CodeGate, Gate
from layoutbridge.integrations.accelerate.work import Work


class _PySCF(numpy.NumPy):
    title, shares_blas = "PySCF", False


class _Einsum(numpy.Einsum):
    depth = 2
    # It hands small operands to NumPy, whose results lie differently.
    has_miniature = False

    def alternatives(self, call: Call) -> list[tuple[str, Call]]:
        return []

    def trace(self, call: Call, work: Work) -> None:
        numpy.require_own_types(call)
        work.einsum(numpy.searched_path(call, True), None)


def gates() -> list[Gate]:
    function = _Einsum("pyscf.lib.einsum", _PySCF(), import_module("pyscf.lib").einsum)
    hook = arrays.einsum_hook(function, numpy.ARRAY, numpy.TRAITS, options=frozenset())
    return [CodeGate(function.original, hook, function)]
