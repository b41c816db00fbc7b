"""The routes that any device has for one contraction: built from its products and its passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, axes_of
from layoutbridge.planning.routes import NotApplicable, Route
from layoutbridge.planning.staging import finish, staged_out
from layoutbridge.planning.step import Reduce
from layoutbridge.problem.epilogue import NO_EPILOGUE

# Appends the steps of a contraction.
Add = Callable[[PlanBuilder, Contraction], None]


def add_product(builder: PlanBuilder, work: Contraction) -> None:
    builder.choose(_product_routes, work)


def _product_routes(builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
    if work.epilogue:
        yield from builder.model.fused_routes(builder, work)
        yield from _unfused_routes(work, add_product)
    else:
        yield from builder.model.product_routes(builder, work)


def _multiply(builder: PlanBuilder, work: Contraction) -> None:
    if work.groups.k:
        raise NotApplicable("there is a sum")
    inputs = [(work.a, work.alpha), (work.b, ONE)]
    builder.combine(inputs, work.out, work.work.accumulator, "multiply")


# For a contraction with no ``c`` and no epilogue.
ELEMENTWISE = Route("an elementwise product", _multiply)


def add_sum(builder: PlanBuilder, work: Contraction) -> None:
    """A copy, a diagonal or a sum of ``a`` alone."""
    if work.epilogue or work.c is not None or work.a.strides.keys() - work.out.strides.keys():
        builder.choose(_sum_routes, work)
    else:
        builder.combine([(work.a, work.alpha)], work.out, work.work.accumulator)


def _sum_routes(builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
    if work.epilogue:
        yield from _unfused_routes(work, add_sum)
    elif work.c is None:
        yield from builder.model.sum_routes(builder, work)
    else:
        yield WITH_ONES


def reduction(builder: PlanBuilder, work: Contraction) -> Reduce:
    """The sum of ``a`` alone as a step, which has no engine yet."""
    a, out = terms = work.a, work.out
    kept, summed = (
        axes_of(modes, terms, builder.extents)
        for modes in (out.strides, [mode for mode in a.strides if mode not in out.strides])
    )
    scale = work.alpha.negated(a.negated ^ out.negated)
    return Reduce(a.buffer, out.buffer, kept, summed, scale, work.work.accumulator)


def _with_ones(builder: PlanBuilder, work: Contraction) -> None:
    summed = [mode for mode in work.a.strides if mode not in work.out.strides]
    dtype = work.a.buffer.dtype
    ones = builder.constant(1, dtype if dtype.accumulator == work.work else work.work, summed)
    add_product(builder, work._replace(b=ones))


WITH_ONES = Route("a product with ones", _with_ones)


def _unfused_routes(work: Contraction, add: Add) -> Iterator[Route]:
    if work.c is None and not (work.epilogue.activation or work.epilogue.scales):
        yield Route("the bias as c", partial(_bias_as_c, add=add))
    yield Route("a second pass", partial(_second_pass, add=add))


def _bias_as_c(builder: PlanBuilder, work: Contraction, add: Add) -> None:
    add(builder, work._replace(c=work.epilogue.bias, beta=ONE, epilogue=NO_EPILOGUE))


def _second_pass(builder: PlanBuilder, work: Contraction, add: Add) -> None:
    wide = work.work.accumulator
    # Scales apply before c is added, and c may be the memory of out.
    if work.out.buffer.dtype == wide and not (work.epilogue.scales and work.c is not None):
        add(builder, work._replace(work=wide, epilogue=NO_EPILOGUE))
        finish(builder, work._replace(alpha=ONE, c=None), work.out)
        return
    reason = f"the epilogue is applied in {wide}, and rounded once"
    with staged_out(builder, work._replace(work=wide), reason, wide, unfinished=True) as bare:
        add(builder, bare)
