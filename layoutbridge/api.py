"""The public functions. Each only names its computation and hands it on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from layoutbridge.calls import dispatch
from layoutbridge.calls.entry import one_graph_node, route
from layoutbridge.calls.fast import pair
from layoutbridge.calls.options import (
    Options,
    PlacementOptions,
    read_elementwise_options,
    read_options,
)
from layoutbridge.calls.plans import Plan, make_plan
from layoutbridge.calls.reading import rank_of, read
from layoutbridge.calls.scopes import LIVE, observer, with_defaults
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.errors import ShapeError
from layoutbridge.planning.single_gemm import single_gemm
from layoutbridge.problem.subscripts import Subscripts, from_interleaved, tensordot_subscripts

_pair = one_graph_node(pair)


@one_graph_node
def matmul(a: Any, b: Any, out: Any = None, **options: Unpack[Options]) -> Any:
    """``alpha * (a @ b) + beta * c`` as ``numpy.matmul`` defines ``@``, for any tensors."""
    if out is None and not (options or LIVE) and (result := _pair(None, a, b)) is not None:
        return result
    return route(None, (a, b), out, options)


@one_graph_node
def einsum(
    *arguments: Any, out: Any = None, optimize: Any = True, **options: Unpack[Options]
) -> Any:
    """``alpha * numpy.einsum(subscripts, *operands) + beta * c``, for any tensors.

    ``optimize`` is taken so that a NumPy call runs unchanged; the order is always optimised.
    """
    # This is _split, spelled out because a small call would feel the extra frame.
    if arguments and isinstance(arguments[0], str):
        plain = len(arguments) == 3 and out is None and not (options or LIVE)
        if plain and (result := _pair(*arguments)) is not None:
            return result
        return route(arguments[0], arguments[1:], out, options)
    return route(*from_interleaved(arguments), out, options)


def _split(arguments: tuple[Any, ...]) -> tuple[str | Subscripts, tuple[Any, ...]]:
    if arguments and isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    return from_interleaved(arguments)


@one_graph_node
def tensordot(a: Any, b: Any, axes: Any = 2, *, out: Any = None, **options: Unpack[Options]) -> Any:
    """``numpy.tensordot``: sum over the last ``axes`` axes of ``a`` and the first of ``b``.

    ``axes`` may instead be a pair that lists the axes of each operand.
    """
    form = tensordot_subscripts(rank_of("a", a), rank_of("b", b), axes)
    return route(form, (a, b), out, options)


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


def plan(*arguments: Any, out: Any = None, tune: bool = False, **options: Unpack[Options]) -> Plan:
    """Decide how ``matmul(a, b)`` or ``einsum(subscripts, ...)`` will run, without running it.

    With ``tune``, the candidate routes are timed on these operands and the fastest is kept.
    """
    is_matmul = len(arguments) == 2 and not any(
        isinstance(x, str | list | tuple) for x in arguments
    )
    form, operands = (None, arguments) if is_matmul else _split(arguments)
    request = read_options(with_defaults(options), out is not None)
    return make_plan(form, operands, out, request, tune=tune)


def gemm_args(a: Any, b: Any, out: Any = None, *, allow_transposed_out: bool = False) -> GemmArgs:
    """The arguments of the one column-major BLAS call that computes ``out = a @ b`` in place."""
    request = read_options({"allow_transposed_out": allow_transposed_out}, out is not None)
    return single_gemm(read(None, (a, b), out, request, layouts_only=True).problem)
