"""The Relax pass that turns products, with their bias and activation, into calls of ours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from layoutbridge.core.dtypes import fits_kind, named
from layoutbridge.problem.epilogue import ACTIVATIONS
from layoutbridge.tvm.functions import FUSED_EINSUM, FUSED_MATMUL, PERMUTED_MATMUL

# Relax's plain gelu is the exact one, and ours the tanh form.
_ACTIVATIONS = {"relax.nn.relu": "relu", "relax.nn.gelu_tanh": "gelu"}


def _operator(expr: Any) -> str | None:
    return expr.op.name if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op) else None


def _can_offload(call: Any, operands: Sequence[Any]) -> bool:
    """The caller allocates the result, so its shape must be known, if only as symbols."""
    types = [expr.ty for expr in (call, *operands)]
    if call.ty.shape is None or any(ty.ndim < 0 for ty in types):
        return False
    result, *others = dtypes = [named(str(ty.dtype)) for ty in types]
    if any(dtype.kind == "?" or dtype.startswith("float8") for dtype in dtypes):
        return False
    # Relax casts the operands to the result's type first, which narrowing would make matter.
    return all(
        dtype == result or (fits_kind(dtype, result) and dtype.itemsize < result.itemsize)
        for dtype in others
    )


@relax.expr_functor.visitor
class _Uses(relax.PyExprVisitor):  # type: ignore[misc]
    def __init__(self) -> None:
        self.counts = Counter[Any]()

    def visit_var_(self, var: Any) -> None:
        self.counts[var] += 1

    visit_dataflow_var_ = visit_var_


@relax.expr_functor.mutator
class _Offloader(relax.PyExprMutator):  # type: ignore[misc]
    """It matches on the function as it was. What a call has absorbed is left unused."""

    def rewritten(self, function: Any) -> Any:
        uses = _Uses()
        uses.visit_expr(function)
        self.uses, self.values = uses.counts, relax.analysis.get_var2val(function)
        return relax.analysis.remove_all_unused(self.visit_expr(function))

    def visit_call_(self, call: Any) -> Any:
        activation, inner = _ACTIVATIONS.get(_operator(call) or "", ""), call
        if activation:
            fits = named(str(call.ty.dtype)).kind in ACTIVATIONS[activation].kinds
            inner = self._used_once(call.args[0]) if fits else None
        choices: list[tuple[Any, list[Any]]] = [(inner, [])]
        if _operator(inner) == "relax.add":
            x, y = inner.args
            choices = [(self._used_once(x), [y]), (self._used_once(y), [x])]
        for product, bias in choices:
            # A bias that broadcasts the product would have it computed many times.
            fits = product is not None and tvm_ffi.structural_equal(product.ty, call.ty)
            if fits and (offloaded := self._offloaded(product, activation, bias)) is not None:
                return offloaded
        return self.visit_expr_post_order(call)

    def _offloaded(self, product: Any, activation: str, bias: list[Any]) -> Any:
        operands = self._operands(product)
        if len(operands) < 2 or not _can_offload(product, [*operands, *bias]):
            return None
        if _operator(product) == "relax.einsum":
            subscripts, operands = self._without_permutations(product.attrs.subscripts, operands)
            name, arguments = FUSED_EINSUM, [*map(tvm.ir.StringImm, (subscripts, activation))]
            arguments += [*operands, *bias]
        else:
            (a, a_axes), (b, b_axes) = map(self._unpermuted, operands)
            name, arguments = PERMUTED_MATMUL, [a, b, *map(relax.ShapeExpr, (a_axes, b_axes))]
            if activation or bias:
                name, arguments = FUSED_MATMUL, [*arguments, tvm.ir.StringImm(activation), *bias]
        return relax.call_dps_packed(name, [*map(self.visit_expr, arguments)], product.ty)

    def _operands(self, product: Any) -> list[Any]:
        if _operator(product) != "relax.einsum":
            return [*product.args] if _operator(product) == "relax.matmul" else []
        (listed,) = product.args
        listed = listed if isinstance(listed, relax.Tuple) else self._value(listed)
        return [*listed.fields] if isinstance(listed, relax.Tuple) else []

    def _value(self, var: Any) -> Any:
        """What a variable is bound to, if that can be evaluated wherever the variable can."""
        value = self.values.get(var) if isinstance(var, relax.Var) else None
        if value is None or _is_local(var):
            return value
        return None if any(map(_is_local, relax.analysis.free_vars(value))) else value

    def _used_once(self, var: Any) -> Any:
        return self._value(var) if self.uses[var] == 1 else None

    def _unpermuted(self, operand: Any) -> tuple[Any, list[int]]:
        """The tensor behind any chain of ``permute_dims``, and the order that gives ``operand``."""
        rank = operand.ty.ndim
        axes = list(range(rank))
        while _operator(value := self._value(operand)) == "relax.permute_dims":
            step = range(rank)[::-1] if value.attrs.axes is None else value.attrs.axes
            operand, axes = value.args[0], [int(step[axis]) % rank for axis in axes]
        return operand, axes

    def _without_permutations(self, text: str, operands: list[Any]) -> tuple[str, list[Any]]:
        inputs, arrow, output = "".join(text.split()).partition("->")
        terms, tensors = inputs.split(","), list(operands)
        for slot, labels in enumerate(terms):
            if "." not in labels:
                tensors[slot], axes = self._unpermuted(operands[slot])
                terms[slot] = "".join(labels[axes.index(axis)] for axis in range(len(axes)))
        return ",".join(terms) + arrow + output, tensors


def _is_local(var: Any) -> bool:
    """Whether it cannot be named outside its dataflow block."""
    return isinstance(var, relax.DataflowVar)


def _offload(module: Any, context: Any) -> Any:
    offloader = _Offloader(module)
    for name, function in module.functions_items():
        # Primitive functions and those of another code generator have been claimed already.
        if isinstance(function, relax.Function) and not any(
            key in function.attrs for key in ("Primitive", "Codegen")
        ):
            offloader.builder_.update_func(name, offloader.rewritten(function))
    return offloader.builder_.get()


OFFLOAD_MATMUL = tvm.transform.module_pass(_offload, opt_level=0, name="layoutbridge.OffloadMatmul")
