"""The ways to do a piece of work, and what a device must say about them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.step import Combine, Fill

if TYPE_CHECKING:
    from layoutbridge.planning.builder import PlanBuilder


class NotApplicable(Exception):
    """A route cannot do this work. Its message is the reason, and the planner tries the next."""


class Route(NamedTuple):
    """One way to do some work: ``add(builder, work)`` appends its steps or raises NotApplicable.

    A route that was chosen for one size is replayed on others, so ``add`` must take every extent,
    stride and buffer from its arguments. ``trial`` is its outcome, if it has been tried already.
    """

    name: str
    add: Callable[[PlanBuilder, Any], None]
    trial: PlanBuilder | None = None


def refusal(name: str, reason: str) -> Route:
    """A route that only says why there is none."""

    def refuse(builder: PlanBuilder, work: Any) -> None:
        raise NotApplicable(reason)

    return Route(name, refuse)


class Model(Protocol):
    """A device's abilities and costs. Models are hashable data, so any can be planned for."""

    @property
    def backends(self) -> Mapping[str, str | None]:
        """Each backend of this kind of device, with what to install if it is missing."""

    @property
    def least_itemsize(self) -> int:
        """The libraries take as long over narrower elements as over those of so many bytes."""

    @property
    def forgives_sizes(self) -> bool:
        """Whether the route for a long extent also suits those near it, however they divide."""

    @property
    def symmetric_planner(self) -> str:
        """The module whose ``plan_symmetric`` takes operands that share memory."""

    def without(self, backend: str, remedy: str) -> Model:
        """The same device where a backend turned out not to work."""

    def worth_compiling(self, nbytes: int, flops: int) -> bool:
        """Whether work of this size could repay a wait for a compiler."""

    def product_routes(self, builder: PlanBuilder, work: Contraction) -> Iterable[Route]:
        """Routes for a contraction with no epilogue."""

    def fused_routes(self, builder: PlanBuilder, work: Contraction) -> Iterable[Route]:
        """Routes that apply a contraction's epilogue within the product."""

    def sum_routes(self, builder: PlanBuilder, work: Contraction) -> Iterable[Route]:
        """Routes for a sum of ``a`` alone, with no ``c`` and no epilogue. ``b`` is not read."""

    def combine_routes(self, builder: PlanBuilder, work: Combine) -> Iterable[Route]: ...

    def add_pairs(self, builder: PlanBuilder, pairs: Iterable[Contraction]) -> None:
        """Each result but the last is an intermediate, which one later pair reads."""

    def add_fill(self, builder: PlanBuilder, step: Fill) -> None: ...

    def handicapped(self, trial: PlanBuilder) -> float:
        """The seconds by which a route is ranked: more than its estimate, if it has drawbacks."""
