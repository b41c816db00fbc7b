"""A product of Dask arrays, as one of our products for each combination of blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import isnan, prod
from typing import Any

import dask.array as da
import numpy as np

from layoutbridge.calls import scopes
from layoutbridge.calls.integration import Integration
from layoutbridge.core import dtypes
from layoutbridge.core.layout import CPU
from layoutbridge.engines.limits import fits
from layoutbridge.errors import OptionError, ShapeError
from layoutbridge.integrations.arguments import (
    converted,
    expression_of,
    outline_of,
    read_arguments,
    require_new_result,
)
from layoutbridge.integrations.execution import run
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.pairs import (
    Stage,
    can_be_split,
    in_stages,
    intermediate_type,
    stages_of,
)
from layoutbridge.problem.problem import Form


class DaskIntegration(Integration):
    def call(
        self, form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]
    ) -> Any:
        if options.get("progress") is not None:
            raise OptionError(
                "A Dask array is computed later. Use Dask's ProgressBar for progress=."
            )
        arguments = read_arguments(form, operands, out, scopes.with_defaults(options, "progress"))
        require_new_result("dask", "a Dask array would have to be gathered", out, arguments.request)
        arguments.tensors.update({name: _as_dask(name, x) for name, x in arguments.tensors.items()})
        expression, arrays = expression_of(arguments, outline_of, "numpy")
        expression = expression.without("order")
        if stages := _stages(expression, arrays[: len(expression.inputs)]):
            return in_stages(stages, arrays, _by_blocks)
        return _by_blocks(expression, arrays)


def _as_dask(name: str, x: Any) -> Any:
    if not isinstance(x, da.Array):
        return da.from_array(converted(name, x, "numpy", copy=None), chunks=-1)
    if any(map(isnan, x.shape)):
        raise ShapeError(f"{name} has unknown chunk sizes. Call its compute_chunk_sizes() first.")
    # Dask takes an axis of extent 1 for one block, and would broadcast it along empty ones.
    for axis, sizes in enumerate(x.chunks):
        if 0 in sizes:
            kept = [block for block, size in enumerate(sizes) if size] or [0]
            x = x.blocks[(*(slice(None),) * axis, kept)]
    return x


def _stages(expression: Expression, operands: list[Any]) -> Sequence[Stage] | None:
    """Pairs, unless one task for each combination of blocks along every label makes fewer."""
    if not can_be_split(expression):
        return None
    shapes, types = zip(*map(outline_of, operands), strict=True)
    wide = intermediate_type(expression, types)
    stages = stages_of(expression, shapes, wide)
    edges: dict[str, set[int]] = {}
    for labels, x in zip(expression.inputs, operands, strict=True):
        for label, sizes in zip(labels, x.chunks, strict=True):
            # Dask cuts an axis wherever any of the arrays does. One of extent 1 broadcasts.
            edges.setdefault(label, set()).update(accumulate(sizes) if sum(sizes) > 1 else ())

    def tasks(part: Expression) -> int:
        return prod([len(edges[label]) or 1 for label in set("".join(part.inputs))])

    def block_bytes(part: Expression) -> int:
        lengths = (np.diff([0, *sorted(edges[label])]).max(initial=1) for label in part.output)
        return wide.itemsize * prod(map(int, lengths))

    # Only within one task can an intermediate be sliced.
    largest = max(block_bytes(stage.expression) for stage in stages[:-1])
    is_fewer = sum(tasks(stage.expression) for stage in stages) < tasks(expression)
    return stages if is_fewer and fits(largest, expression.option("memory_limit"), CPU) else None


def _by_blocks(expression: Expression, arrays: list[Any]) -> Any:
    expression = expression.separated(arrays)
    for slot, labels in enumerate(expression.inputs):
        # The blocks on a diagonal must be square.
        chunks = arrays[slot].chunks
        arrays[slot] = arrays[slot].rechunk(tuple(chunks[labels.index(x)] for x in labels))
    summed = {
        label: None
        for labels, x in zip(expression.inputs, arrays, strict=False)
        for label, blocks in zip(labels, x.numblocks, strict=True)
        if blocks > 1 and label not in expression.output
    }
    if not summed:
        return _blockwise(expression, arrays)
    # Partial sums are kept in the accumulator's type, so that the result is rounded once.
    count, slots, dtype = len(expression.inputs), expression.linear_slots, expression.dtype
    wide = intermediate_type(expression, [outline_of(x)[1] for x in arrays[:count]])
    scales, addends = expression.extras[: slots - count], expression.extras[slots - count :]
    parts = expression.without("activation")._replace(dtype=wide, beta=0, extras=scales)
    total = _blockwise(parts, arrays[:slots], "".join(summed))
    total = total.sum(tuple(range(len(summed))), dtype=total.dtype)
    if not addends and expression.activation is None and wide == dtype:
        return total
    epilogue = Expression(
        inputs=(expression.output,),
        output=expression.output,
        dtype=dtype,
        beta=expression.beta,
        extras=addends,
        options=(("activation", expression.activation),),
    )
    return _blockwise(epilogue, [total, *arrays[slots:]])


def _blockwise(expression: Expression, arrays: Sequence[Any], summed: str = "") -> Any:
    """The result, after one more axis for each ``summed`` label, along which its parts lie."""
    pairs = []
    for labels, x in zip(expression.terms(arrays), arrays, strict=True):
        pairs += [x, tuple(labels)]
    labels, dtype = summed + expression.output, dtypes.to_numpy(expression.dtype)
    return da.blockwise(
        partial(_block, expression, len(summed)),
        tuple(labels),
        *pairs,
        adjust_chunks=dict.fromkeys(summed, 1),
        concatenate=True,
        token="layoutbridge",
        meta=np.empty_like(arrays[0]._meta, dtype, shape=(0,) * len(labels)),
    )


def _block(expression: Expression, new_axes: int, *blocks: Any) -> Any:
    return run(expression, blocks, detached=True)[(*(None,) * new_axes, ...)]


INTEGRATION = DaskIntegration()
