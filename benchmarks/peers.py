"""The other ways to compute a case. Each gives a row-major result, as layoutbridge does.

A peer is a function that does any planning and returns the call to time.
"""

import string

import numpy as np
import torch


def as_einsum(case, a, b):
    """Subscripts and operands, with the broadcast axes of a matmul dropped by hand."""
    if case.subscripts:
        return case.subscripts, a, b
    batch = string.ascii_uppercase[: max(a.ndim, b.ndim) - 2]
    terms, operands = [], []
    for x, matrix in ((a, "mk"), (b, "kn")):
        kept = [extent > 1 for extent in x.shape[:-2]]
        labels = batch[len(batch) - len(kept) :]
        terms.append(
            "".join(label for label, keep in zip(labels, kept, strict=True) if keep) + matrix
        )
        operands.append(x[tuple(slice(None) if keep else 0 for keep in kept)])
    output = "".join(label for label in batch if label in terms[0] + terms[1])
    return f"{terms[0]},{terms[1]}->{output}mn", *operands


def eager_peers(case, bases, device):
    a, b = case.a.view(bases[0]), case.b.view(bases[1])
    subscripts, x, y = as_einsum(case, a, b)
    peers = {"torch einsum": lambda: lambda: torch.einsum(subscripts, x, y).contiguous()}
    if not case.subscripts:
        peers["torch @"] = lambda: lambda: a @ b
    others = _gpu_peers if device == "cuda" else _cpu_peers
    return peers | others(case, a, b, subscripts, x, y)


def _cpu_peers(case, a, b, subscripts, x, y):
    a, b, x, y = (tensor.numpy() for tensor in (a, b, x, y))

    def tblis():
        import pytblis

        if case.dtype not in ("float32", "float64"):
            raise TypeError("pytblis would hand this type to NumPy")
        return lambda: np.ascontiguousarray(pytblis.contract(subscripts, x, y))

    peers = {
        "numpy einsum": lambda: (
            lambda: np.ascontiguousarray(np.einsum(subscripts, x, y, optimize=True))
        ),
        "pytblis": tblis,
    }
    return (
        peers
        if case.subscripts
        else peers | {"numpy @": lambda: lambda: np.ascontiguousarray(a @ b)}
    )


def _gpu_peers(case, a, b, subscripts, x, y):
    def with_cupy():
        import cupy

        if case.subscripts:
            u, v = cupy.from_dlpack(x), cupy.from_dlpack(y)
            return lambda: cupy.ascontiguousarray(cupy.einsum(subscripts, u, v))
        u, v = cupy.from_dlpack(a), cupy.from_dlpack(b)
        return lambda: u @ v

    def planned(operation):
        operation.plan()
        return lambda: operation.execute().contiguous()

    def with_cublaslt():
        from nvmath.linalg.advanced import Matmul

        return planned(Matmul(a, b))

    def with_cutensor(layout):
        from nvmath.tensor import BinaryContraction

        return planned(BinaryContraction(subscripts, x, y, options={"result_layout": layout}))

    # cuTENSOR may write the row-major result itself, or a layout of its choice that is then copied.
    peers = {
        "cupy": with_cupy,
        "cutensor": lambda: with_cutensor("C"),
        "cutensor, copied": lambda: with_cutensor("optimized"),
    }
    return peers if case.subscripts else peers | {"nvmath Matmul": with_cublaslt}


def exact_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    return jax


def compiled_peers(case, bases, device):
    """The view is taken inside the compiled function, so the compiler can fuse it."""

    def product(einsum, matmul, p, q):
        a, b = case.a.view(p), case.b.view(q)
        return einsum(case.subscripts, a, b) if case.subscripts else matmul(a, b)

    def with_jax():
        jax = exact_jax()
        arrays = [jax.dlpack.from_dlpack(base) for base in bases]
        compiled = jax.jit(lambda p, q: product(jax.numpy.einsum, jax.numpy.matmul, p, q))
        return lambda: compiled(*arrays)

    def with_inductor():
        torch.compiler.reset()
        compiled = torch.compile(
            lambda p, q: product(torch.einsum, torch.matmul, p, q).contiguous()
        )
        return lambda: compiled(*bases)

    return {"jax.jit": with_jax} | ({"torch.compile": with_inductor} if device == "cuda" else {})
