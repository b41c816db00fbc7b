"""A call that a rule prepared. Its plan is built only if someone asks for it.

Each is one object with few others under it, as thousands would keep the garbage collector busy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from layoutbridge.calls.running import Runner
from layoutbridge.core.dtypes import DType
from layoutbridge.core.imports import load
from layoutbridge.core.layout import TensorSpec, compact_strides
from layoutbridge.engines import models
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.recipes import Link, Modes, Pair, Rule
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings

if TYPE_CHECKING:
    from layoutbridge.planning.schedule import Schedule


class Call(NamedTuple):
    """What calls of any size have in common. ``maker`` builds their prepared calls."""

    inputs: tuple[Modes, ...]
    output: Modes
    pair: Pair | None
    settings: Settings
    rule: Rule
    maker: Any


def specs_of(key: tuple[Any, ...]) -> list[TensorSpec]:
    specs = []
    for i in range(3, len(key) - 1, 3):
        spec = key[i].describe(key[i + 1])
        specs.append(spec._replace(alignment=key[i + 2] & -key[i + 2]) if key[i + 2] else spec)
    return specs


class ByRule:
    """``general`` runs the same steps, minding other streams, contexts and captures."""

    __slots__ = ("_general", "_schedule", "key", "result", "settings")
    guard: Any = None
    # About what one takes, with its key.
    nbytes = 2 << 10
    key: tuple[Any, ...]
    settings: Settings
    result: Adapter
    _schedule: Schedule
    _general: Runner

    def run(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        stream: int | None,
    ) -> Any:
        raise NotImplementedError

    @property
    def schedule(self) -> Schedule:
        if not hasattr(self, "_schedule"):
            key, specs, count = self.key, specs_of(self.key), self.key[2]
            names = *(key[1].extras if key[1] else ()), "out"
            keyed = dict(zip(names, specs[count:], strict=False))
            problem = pose(key[0], specs[:count], keyed, self.settings, key[-1])
            self._schedule = load("layoutbridge.engines.rule_steps").plan(
                problem, models.model_of(problem.out.device)
            )
        return self._schedule

    @property
    def general(self) -> Runner:
        if not hasattr(self, "_general"):
            make_runner = load("layoutbridge.calls.runners").make_runner
            self._general, _ = make_runner(self.schedule, self.key[3:-1:3], self.result)
        return self._general

    @general.setter
    def general(self, run: Runner) -> None:
        self._general = run


class Chain(ByRule):
    """Products in turn. Each result takes the next slot, and is dropped once it has been used."""

    __slots__ = ("_last", "_links", "_maker")

    def __init__(self, maker: Any, links: list[Link], specs: Sequence[TensorSpec]) -> None:
        count, layouts = len(links) + 1, list[Any](specs)
        bias = count if len(specs) > count else None
        self._maker, self._links = maker, []
        for number, (i, j, recipe) in enumerate(links, 2):
            if bias is not None:
                i, j = i + (i >= count), j + (j >= count)
            ends = number == count
            product = maker.product(
                maker, recipe, i, j, layouts[i], layouts[j], bias if ends else None, ends
            )
            self._links.append((product, i, j))
            layouts.append(maker.spec_of(recipe.shape))
        self._last = self._links.pop()[0]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return ByRule.nbytes * (len(self._links) + 2)

    def run(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        stream: int | None,
    ) -> Any:
        if stream is not None or self._maker.is_unusual():
            return self.general(tensors, addresses, held, scalars, stream)
        alive, address_of = list(tensors), self._maker.address_of
        for product, i, j in self._links:
            alive.append(product.run(alive, addresses, held, scalars, None))
            addresses.append(address_of(alive[-1]))
            alive[i] = alive[j] = None
        return self._last.run(alive, addresses, held, scalars, None)


class Maker:
    """Prepares calls of one type and device, whose results belong to one framework."""

    product: Any

    def __init__(self, result: Adapter, dtype: DType, device: str, scaled: bool) -> None:
        self.result, self.dtype, self.device, self.scaled = result, dtype, device, scaled
        self.empty = result.quick_allocator(dtype, device)

    def spec_of(self, shape: Shape) -> TensorSpec:
        return TensorSpec(shape, compact_strides(shape), self.dtype, self.device)

    def allocator(self, shape: Shape) -> tuple[Any, Any]:
        """A function that gives a new compact tensor and its address, and its first arguments."""
        if self.empty is None:
            return self.result.allocator(self.spec_of(shape)), ()
        return self.empty, (shape, compact_strides(shape))

    def prepared(self, links: list[Link], specs: Sequence[TensorSpec]) -> ByRule | None:
        if len(links) > 1:
            return Chain(self, links, specs)
        i, j, recipe = links[0]
        return self.product(self, recipe, i, j, specs[i], specs[j], 2 if specs[2:] else None, True)

    def is_unusual(self) -> bool:
        """Whether the state of this thread needs the general runner."""
        return False
