"""What every kind of case draws from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import layoutbridge as lb
from stress.machine import Machine
from tests.cases import pick, random_values
from tests.places import EXACT, FLOATS, Foreign, Place


class Case(NamedTuple):
    """``compiles`` says that this is one of the few cases that may wait for a compiler."""

    rng: np.random.Generator
    machine: Machine
    compiles: bool

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def pick(self, options: Any) -> Any:
        return pick(self.rng, options)

    def places(self, *, writable: bool = False) -> list[Place]:
        """One framework, or all mixed. JAX is slowest to make tensors in, so it is rarest."""
        every = self.machine.places
        if writable or self.chance(0.85):
            every = [place for place in every if place.framework != "jax"]
        return every if self.chance(0.4) else [self.pick(every)]

    def types(self) -> list[str]:
        """One type, or several to mix. On a GPU, integers and most mixtures need a kernel."""
        if self.machine.is_gpu and not self.compiles:
            return FLOATS if self.chance(0.1) else [self.pick(FLOATS)]
        every = self.pick([FLOATS, FLOATS, [*EXACT, "uint16"], FLOATS + EXACT])
        return every if self.chance(0.6) else [self.pick(every)]

    def values(self, shape: Any, dtype: str) -> np.ndarray[Any, Any]:
        """Random values, sometimes with a NaN, an infinity or a zero among them."""
        values = random_values(self.rng, shape, dtype)
        if values.size and values.dtype.kind not in "biu" and self.chance(0.03):
            values.flat[self.rng.integers(values.size)] = self.pick([np.nan, np.inf, -np.inf, 0])
        return values

    def extreme_values(self, shape: Any, dtype: str) -> np.ndarray[Any, Any]:
        """Values on a random scale, at which a product of two may underflow."""
        values = self.values(shape, dtype)
        if values.dtype.kind in "biu":
            return values
        scale = float(ml_dtypes.finfo(values.dtype).smallest_subnormal) ** self.rng.uniform(0, 0.6)
        return np.multiply(values, values.dtype.type(scale), out=values, where=np.isfinite(values))

    def ordered(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function``, followed by the waiting that is the caller's duty and by no more."""

        def call(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            if "stream" in options or isinstance(options.get("out"), Foreign):
                self.machine.wait()
            return result

        return call


@contextmanager
def refused(*errors: type[lb.LayoutBridgeError]) -> Iterator[None]:
    try:
        yield
    except errors:
        return
    raise AssertionError(f"{' or '.join(error.__name__ for error in errors)} was not raised")
