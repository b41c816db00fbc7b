"""A product of Dask arrays, as one of our products for each combination of blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from math import isnan
from typing import Any

import dask.array as da
import numpy as np

from layoutbridge.calls import scopes
from layoutbridge.calls.integration import Integration
from layoutbridge.core import dtypes
from layoutbridge.errors import ShapeError
from layoutbridge.integrations.product import (
    ADDENDS,
    Product,
    outline_of,
    product_of,
    read_call,
    require_new_result,
    run,
    shared,
)
from layoutbridge.problem.problem import Form


def claims(tensors: Sequence[Any]) -> bool:
    return any(isinstance(x, da.Array) for x in tensors)


def call(form: Form, operands: tuple[Any, ...], out: Any, given: Mapping[str, Any]) -> Any:
    options = scopes.with_defaults(given)
    form, named, request = read_call(form, operands, options, out is not None)
    require_new_result("dask", "a Dask array would have to be gathered", out, request)
    named = {name: _as_dask(name, x) for name, x in named.items()}
    product, arrays = product_of(form, named, outline_of, request, options)
    for slot, labels in enumerate(product.inputs):
        # The blocks on a diagonal must be square.
        chunks = arrays[slot].chunks
        arrays[slot] = arrays[slot].rechunk(tuple(chunks[labels.index(x)] for x in labels))
    summed = {
        label: None
        for labels, x in zip(product.inputs, arrays, strict=False)
        for label, blocks in zip(labels, x.numblocks, strict=True)
        if blocks > 1 and label not in product.output
    }
    if not summed:
        return _blockwise(product, arrays)
    # Partial sums are kept in the accumulator's type, so that the result is rounded once.
    split = len(product.inputs)
    wide = dtypes.promote(product.dtype, *(outline_of(x)[1] for x in arrays[:split])).accumulator
    extras = dict(zip(product.extras, arrays[split:], strict=True))
    addends = {name: extras.pop(name) for name in ADDENDS if name in extras}
    wide = product.dtype if product.dtype.is_exact else wide
    parts = product.without("activation")._replace(dtype=wide, beta=0, extras=tuple(extras))
    total = _blockwise(parts, [*arrays[:split], *extras.values()], "".join(summed))
    total = total.sum(tuple(range(len(summed))), dtype=total.dtype)
    if not addends and product.activation is None and wide == product.dtype:
        return total
    activation = (("activation", product.activation),) if product.activation else ()
    labels, rest = product.output, (product.beta, tuple(addends), activation)
    return _blockwise(
        Product((labels,), labels, product.dtype, 1, *rest), [total, *addends.values()]
    )


def _as_dask(name: str, x: Any) -> Any:
    if not isinstance(x, da.Array):
        return da.from_array(shared(name, x, "numpy"), chunks=-1)
    if any(map(isnan, x.shape)):
        raise ShapeError(f"{name} has unknown chunk sizes. Call its compute_chunk_sizes() first.")
    return x


def _blockwise(product: Product, arrays: Sequence[Any], summed: str = "") -> Any:
    """The result, after one more axis for each ``summed`` label, along which its parts lie."""
    split, pairs = len(product.inputs), []
    terms = [*product.inputs]
    terms += [product.output[len(product.output) - x.ndim :] for x in arrays[split:]]
    for labels, x in zip(terms, arrays, strict=True):
        pairs += [x, tuple(labels)]
    labels, dtype = summed + product.output, dtypes.to_numpy(product.dtype)
    return da.blockwise(
        partial(_block, product, len(summed)),
        tuple(labels),
        *pairs,
        adjust_chunks=dict.fromkeys(summed, 1),
        concatenate=True,
        token="layoutbridge",
        meta=np.empty_like(arrays[0]._meta, dtype, shape=(0,) * len(labels)),
    )


def _block(product: Product, new_axes: int, *blocks: Any) -> Any:
    return run(product, blocks, detached=True)[(*(None,) * new_axes, ...)]


class _Dask(Integration):
    intercepts = staticmethod(claims)
    call = staticmethod(call)  # type: ignore[assignment]


INTEGRATION = _Dask()
