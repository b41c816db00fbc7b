"""Compare a result with a product's reference, and say where it is furthest out."""

from __future__ import annotations

from typing import Any

import numpy as np

from layoutbridge.testing.model import Product, format_of
from layoutbridge.testing.ulps import describe, ulp_distance
from layoutbridge.testing.values import Array, worst_index


def judge(result: Array, product: Product) -> None:
    """Raise ``AssertionError`` unless rounding explains every element of ``result``."""
    __tracebackhide__ = True
    if result.shape != product.shape:
        raise AssertionError(
            f"The result has shape {result.shape}, but the product has shape {product.shape}."
        )
    if product.dtype.is_exact:
        value = np.asarray(product.exact())
        if (wrong := np.asarray(result != value)).any():
            at = worst_index(np.where(wrong, ulp_distance(result, value), 0))
            raise AssertionError(_report(result, value, wrong, at, "The bound is 0."))
        return
    with np.errstate(all="ignore"):
        # Most results lie so far inside the bound that float64, with its own error, proves it.
        value, bound, doubt = product.reference()
        if not _outside(result, product, value, bound - doubt).any():
            return
        if product.work.component.itemsize == 8:
            value, bound, doubt = product.reference(np.longdouble)
        if (wrong := _outside(result, product, value, bound + doubt)).any():
            error = np.asarray(np.abs(result.astype(value.dtype) - value), np.float64)
            excess = np.nan_to_num(error / bound, nan=np.inf)
            at = worst_index(np.where(wrong, excess, -1))
            figures = f"Its error is {error[at]:.3g} and its bound is {bound[at]:.3g}."
            raise AssertionError(_report(result, value, wrong, at, figures))


def _outside(result: Array, product: Product, value: Array, allowed: Any) -> Array:
    got = result.astype(value.dtype)
    close = np.abs(got - value) <= allowed
    if close.all():
        return ~close
    largest = format_of(product.dtype).largest
    if product.dtype.kind == "c" or product.reordered:
        alike = ~np.isfinite(got) & ~np.isfinite(value)
    else:
        alike = (got == value) | (np.isnan(got) & np.isnan(value))
    overflowed = ~np.isfinite(got) & np.isfinite(value) & (np.abs(value) + allowed > largest)
    if product.dtype.kind == "f" and product.dtype.itemsize > 1:
        overflowed &= np.sign(got) == np.sign(value)
    # No finite bound holds where a partial sum may overflow.
    return ~(close | alike | overflowed | ~(allowed < np.inf))


def _report(result: Array, value: Array, wrong: Array, at: tuple[int, ...], figures: str) -> str:
    reference = np.asarray(value[at])
    if reference.dtype in (np.longdouble, np.clongdouble):
        reference = reference.astype(complex if reference.dtype.kind == "c" else float)
    distance = ulp_distance(np.asarray(result[at]), reference.astype(result.dtype))
    return (
        f"{np.count_nonzero(wrong):,} of {wrong.size:,} {result.dtype} elements are further from "
        f"the product than rounding explains. The worst is at {at}: it is {result[at].item()!r} "
        f"and the reference is {reference.item()!r}, {describe(distance)}. {figures}"
    )
