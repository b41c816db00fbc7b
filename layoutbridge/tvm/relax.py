"""The Relax pass that turns ``matmul`` into a call of layoutbridge."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax

from layoutbridge.core.dtypes import fits_kind, named
from layoutbridge.tvm.functions import PERMUTED_MATMUL

_MATMUL, _PERMUTE_DIMS = tvm.ir.Op.get("relax.matmul"), tvm.ir.Op.get("relax.permute_dims")


def _is_call_of(expr: Any, op: Any) -> bool:
    return isinstance(expr, relax.Call) and expr.op.same_as(op)


def _can_offload(call: Any) -> bool:
    """The caller allocates the result, so its shape must be known, if only as symbols."""
    types = [expr.ty for expr in (call, *call.args)]
    if call.ty.shape is None or any(ty.ndim < 0 for ty in types):
        return False
    result, *operands = dtypes = [named(str(ty.dtype)) for ty in types]
    if any(dtype.kind == "?" or dtype.startswith("float8") for dtype in dtypes):
        return False
    # Relax casts the operands to the result's type first, which narrowing would make matter.
    return all(
        dtype == result or (fits_kind(dtype, result) and dtype.itemsize < result.itemsize)
        for dtype in operands
    )


@relax.expr_functor.mutator
class _Offloader(relax.PyExprMutator):  # type: ignore[misc]
    def visit_call_(self, call: Any) -> Any:
        if not (_is_call_of(call, _MATMUL) and _can_offload(call)):
            return self.visit_expr_post_order(call)
        (a, a_axes), (b, b_axes) = (self._unpermuted(self.visit_expr(x)) for x in call.args)
        arguments = a, b, relax.ShapeExpr(a_axes), relax.ShapeExpr(b_axes)
        return relax.call_dps_packed(PERMUTED_MATMUL, arguments, call.ty)

    def _unpermuted(self, operand: Any) -> tuple[Any, list[int]]:
        """The tensor behind any chain of ``permute_dims``, and the order that gives ``operand``."""
        rank = operand.ty.ndim
        axes = list(range(rank))
        while isinstance(operand, relax.Var):
            value = self.lookup_binding(operand)
            if not _is_call_of(value, _PERMUTE_DIMS):
                break
            step = range(rank)[::-1] if value.attrs.axes is None else value.attrs.axes
            operand, axes = value.args[0], [int(step[axis]) % rank for axis in axes]
        return operand, axes


def _offload(module: Any, context: Any) -> Any:
    offloader = _Offloader(module)
    for name, function in module.functions_items():
        # Primitive functions and those of another code generator have been claimed already.
        if isinstance(function, relax.Function) and not any(
            key in function.attrs for key in ("Primitive", "Codegen")
        ):
            changed = relax.analysis.remove_all_unused(offloader.visit_expr(function))
            offloader.builder_.update_func(name, changed)
    return offloader.builder_.get()


OFFLOAD_MATMUL = tvm.transform.module_pass(_offload, opt_level=0, name="layoutbridge.OffloadMatmul")
