"""The public functions. Each only names its computation and hands it on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from layoutbridge.calls import dispatch
from layoutbridge.calls.entry import one_graph_node, route
from layoutbridge.calls.fast import layer, pair, remembered_tensordot_form
from layoutbridge.calls.options import (
    MatmulOptions,
    Options,
    PlacementOptions,
    read_elementwise_options,
    read_options,
)
from layoutbridge.calls.scopes import LIVE, observer, with_defaults
from layoutbridge.calls.spellings import (
    RESPELLED,
    einsum_form,
    is_matmul,
    matmul_form,
    respelled,
    with_path,
)
from layoutbridge.core.imports import load
from layoutbridge.errors import ShapeError
from layoutbridge.problem.problem import Form

if TYPE_CHECKING:
    from layoutbridge.calls.plans import Plan
    from layoutbridge.core.gemm_args import GemmArgs

_pair, _layer = one_graph_node(pair), one_graph_node(layer)
_ours = RESPELLED.isdisjoint


@one_graph_node
def matmul(a: Any, b: Any, out: Any = None, **options: Unpack[MatmulOptions]) -> Any:
    """``alpha * (a @ b) + beta * c`` as ``numpy.matmul`` defines ``@``, for any tensors."""
    if out is None and not LIVE:
        if not options:
            if (result := _pair(None, a, b)) is not None:
                return result
        elif (
            len(options) == 1
            and "bias" in options
            and (result := _layer(a, b, options["bias"])) is not None
        ):
            return result
    # A NumPy ufunc takes its outputs in a tuple.
    if type(out) is tuple and len(out) == 1:
        out = out[0]
    form = matmul_form(a, b, options.pop("axes")) if "axes" in options else None
    return route(form, (a, b), out, options if _ours(options) else respelled(options))


@one_graph_node
def einsum(
    *arguments: Any, out: Any = None, optimize: Any = True, **options: Unpack[Options]
) -> Any:
    """``alpha * numpy.einsum(subscripts, *operands) + beta * c``, for any tensors.

    ``optimize`` may be a path or a cotengra tree to follow. Otherwise the order is ours.
    """
    if optimize is not True:
        options = with_path(options, optimize)
    if len(arguments) == 3 and isinstance(form := arguments[0], str):
        if out is None and not (options or LIVE) and (result := _pair(*arguments)) is not None:
            return result
        operands = arguments[1:]
    else:
        form, operands = einsum_form(arguments)
    return route(form, operands, out, options if _ours(options) else respelled(options))


@one_graph_node
def tensordot(
    a: Any, b: Any, axes: Any = 2, *, dims: Any = None, out: Any = None, **options: Unpack[Options]
) -> Any:
    """``numpy.tensordot``: sum over the last ``axes`` axes of ``a`` and the first of ``b``.

    ``axes`` may instead be a pair that lists the axes of each operand. torch calls it ``dims``.
    """
    form = remembered_tensordot_form(a, b, axes, dims)
    if out is not None or options or LIVE or (result := _pair(form, a, b)) is None:
        result = route(form, (a, b), out, options if _ours(options) else respelled(options))
    # Unlike NumPy's other products, its tensordot gives a 0-d array and not a scalar.
    return np.asarray(result) if isinstance(result, np.generic) else result


def elementwise(
    subscripts: str,
    *operands: Any,
    op: str = "add",
    scales: Sequence[complex] | None = None,
    out: Any = None,
    **options: Unpack[PlacementOptions],
) -> Any:
    """Combine two or three scaled tensors whose axes may be in different orders.

    ``op`` is ``"add"``, ``"multiply"``, ``"max"`` or ``"min"``.
    """
    if not isinstance(subscripts, str):
        raise ShapeError("elementwise takes subscripts first, such as 'ab,ba->ab'.")
    chosen = with_defaults(options, but="precision")
    request = read_elementwise_options(chosen, op, scales, len(operands))
    return dispatch.call(subscripts, operands, out, request, observer())


def plan(
    *arguments: Any,
    out: Any = None,
    tune: bool = False,
    optimize: Any = True,
    **options: Unpack[MatmulOptions],
) -> Plan:
    """Decide how ``matmul(a, b)`` or ``einsum(subscripts, ...)`` will run, without running it.

    With ``tune``, the candidate routes are timed on these operands and the fastest is kept.
    """
    form: Form
    if is_matmul(arguments):
        a, b = operands = arguments
        form = matmul_form(a, b, options.pop("axes", None))
    else:
        form, operands = einsum_form(arguments)
    chosen = with_defaults(respelled(with_path(options, optimize)))
    make_plan = load("layoutbridge.calls.plans").make_plan
    return make_plan(form, operands, out, read_options(chosen, out is not None), tune=tune)


def gemm_args(a: Any, b: Any, out: Any = None, *, allow_transposed_out: bool = False) -> GemmArgs:
    """The arguments of the one column-major BLAS call that computes ``out = a @ b`` in place."""
    request = read_options({"allow_transposed_out": allow_transposed_out}, out is not None)
    reading = load("layoutbridge.calls.reading").read(None, (a, b), out, request, layouts_only=True)
    return load("layoutbridge.planning.single_gemm").single_gemm(reading.problem)
