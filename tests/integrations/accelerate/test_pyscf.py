"""PySCF's own einsum, whose results lie differently for small and large operands."""

from functools import partial

import pytest

from tests.integrations.accelerate.comparing import integers, same
from tests.test_package import python


@pytest.mark.parametrize("size", [3, 9])
@pytest.mark.parametrize("subscripts", ["ijab,jbkc->icak", "ia,jb->ijab", "ie,ma,mbje->ijab"])
def test_its_einsum_is_taken_unless_it_has_options(subscripts, size):
    from pyscf import lib

    terms = subscripts.partition("->")[0].split(",")
    operands = [integers(*[size + (x < "i") for x in term]) for term in terms]
    assert same(partial(lib.einsum, subscripts, *operands)) == 1
    assert not same(partial(lib.einsum, subscripts, *operands, optimize=True))


def test_its_serial_blas_does_not_limit_our_threads():
    limit = "from layoutbridge.engines.cpu.limits import thread_limit; print(thread_limit(2))"
    assert python("-c", f"import pyscf.lib; {limit}") == python("-c", limit)
