"""A matmul as one BLAS call that the caller makes, or the reason why there is none."""

from __future__ import annotations

from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.layout import Order, classify
from layoutbridge.errors import CopyRequiredError
from layoutbridge.planning.gemm import arrangements
from layoutbridge.planning.loops import ONE, Axis, volume
from layoutbridge.planning.modes import Contraction, axes_of, group, terms_of
from layoutbridge.planning.product import Product
from layoutbridge.planning.staging import input_obstacle, output_obstacle
from layoutbridge.problem.problem import Problem


def single_gemm(problem: Problem) -> GemmArgs:
    a, b, out = terms = list(terms_of(problem).values())
    work, extents = problem.work, dict(enumerate(problem.equation.extents))
    contraction = Contraction(a, b, out, work)
    obstacles = (
        input_obstacle(a, work),
        input_obstacle(b, work),
        output_obstacle(contraction, [work]),
    )
    for term, obstacle in zip(terms, obstacles, strict=True):
        if obstacle or term.negated:
            cause = obstacle or "it is a negated view"
            raise CopyRequiredError(f"No BLAS call can use {term.buffer.name} in place: {cause}.")
    if 0 in problem.out.shape:
        return _nothing_to_do(problem)
    if 0 in extents.values():
        # With k = 0 the operands are not read, so any legal description of them will do.
        m, n = problem.equation.inputs[0][-2:-1], problem.equation.inputs[1][-1:]
        a, b = (
            x._replace(strides={i: 1 for i in modes if i in out.strides})
            for x, modes in ((a, m), (b, n))
        )
    batch, *mnk = (axes_of(modes, [a, b, out], extents) for modes in group(a, b, out.strides))
    if 0 in extents.values():
        mnk[2] = (Axis(0, (1, 1, 0)),)
    product = Product(a.buffer, b.buffer, out.buffer, None, batch, *mnk, ONE, ONE, work, "full")  # type: ignore[call-arg, arg-type]
    found = min(
        arrangements(product), key=lambda x: (len(x[0].batch), volume(x[0].batch)), default=None
    )
    if found is None:
        raise CopyRequiredError(_why_unreadable(problem))
    if len(found[0].batch) > 1:
        raise CopyRequiredError(
            f"The batch axes {tuple(axis.extent for axis in found[0].batch)} do not fold into one "
            "stride, so no single BLAS call does this. lb.matmul does it without a copy."
        )
    return found[1]


def _nothing_to_do(problem: Problem) -> GemmArgs:
    rows, k, columns, *batch = problem.equation.extents
    count = volume(tuple(Axis(extent, ()) for extent in batch))
    ld = max(columns, 1)
    return GemmArgs("N", "N", columns, rows, k, ld, max(k, 1), ld, count, 0, 0, 0, swapped=True)


def _why_unreadable(problem: Problem) -> str:
    for name, spec in problem.specs.items():
        if classify(spec)[0] == Order.STRIDED:
            return (
                f"BLAS cannot use {name} (shape {spec.shape}, strides {spec.strides}) in place: a "
                "matrix needs one axis of stride 1 and one that steps forward past it. Copy it."
            )
    return (
        "BLAS cannot use these operands in place: it conjugates only a transposed matrix, and "
        "steps along a vector only forwards. Copy the conjugated or reversed operand."
    )
