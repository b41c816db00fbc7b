"""A call reduced to labels and numbers, in which form a framework can record and transform it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, count
from string import ascii_letters
from typing import TYPE_CHECKING, Any, NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.problem.operands import KEYWORD_ROLES, Role

if TYPE_CHECKING:
    from layoutbridge.calls.tracing import Site

ADDENDS = tuple(name for name, role in KEYWORD_ROLES.items() if role in (Role.C, Role.BIAS))


class Expression(NamedTuple):
    """Its tensors are one operand for each of ``inputs``, then one for each of ``extras``.

    It holds no extent, so it serves tensors of any sizes. An axis of extent 1 broadcasts.
    """

    inputs: tuple[str, ...]
    output: str
    dtype: DType
    alpha: complex = 1
    beta: complex = 0
    # The names of the tensors passed by keyword. Scales come first.
    extras: tuple[str, ...] = ()
    # The caller's own options. A default applies only where there is none.
    options: tuple[tuple[str, Any], ...] = ()
    # Whether a scalar operand was 0, which unlike a zero alpha hides no NaN.
    zero_operand: bool = False
    # Whether it computes a derivative.
    derived: bool = False
    # The slot of each tensor that is a copy of the caller's, with the reason.
    copied: tuple[tuple[int, str], ...] = ()
    # Whether ``dtype`` is only that of the operands, and so changes with theirs.
    inherits_dtype: bool = False
    # Whether a compiler may be given its own operations in place of our plan.
    may_delegate: bool = False
    site: Site | None = None
    # The caller's callback, which no cache may keep alive and no graph can hold.
    progress: Any = None

    @property
    def subscripts(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    @property
    def activation(self) -> str | None:
        return self.option("activation")

    @property
    def linear_slots(self) -> int:
        """How many of the tensors multiply one another: the operands and the scales."""
        return len(self.inputs) + sum([name not in ADDENDS for name in self.extras])

    @property
    def needs_plan(self) -> bool:
        """Whether an option asks for something that only our own plan can promise."""
        return (
            self.option("backend") is not None
            or self.option("copy") is False
            or self.option("casting") == "unsafe"
            or self.option("memory_limit") is not None
            or self.progress is not None
        )

    def option(self, name: str) -> Any:
        for key, value in self.options:
            if key == name:
                return value
        return None

    def without(self, *names: str) -> Expression:
        return self._replace(options=tuple([x for x in self.options if x[0] not in names]))

    def terms(self, tensors: Sequence[Any]) -> tuple[str, ...]:
        """The labels of every tensor. Those of an extra are the last of the result's."""
        output, extras = self.output, tensors[len(self.inputs) :]
        return (*self.inputs, *[output[len(output) - len(x.shape) :] for x in extras])

    def extents(self, tensors: Sequence[Any]) -> dict[str, Any]:
        extents: dict[str, Any] = {}
        for labels, tensor in zip(self.inputs, tensors, strict=False):
            for label, extent in zip(labels, tensor.shape, strict=True):
                if is_one(extents.get(label, 1)):
                    extents[label] = extent
        return extents

    def shape(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self.extents(tensors).__getitem__, self.output))

    def addend_scale(self, slot: int) -> complex:
        """The derivative of the result, before its activation, by ``c`` or ``bias``."""
        return self.beta if self.extras[slot - len(self.inputs)] == "c" else 1

    def scales_as_operands(self, tensors: Sequence[Any]) -> Expression:
        """The same product of the same tensors, in a form whose rules need not know scales."""
        if not self.extras or (slots := self.linear_slots) == len(self.inputs):
            return self
        addends = self.extras[slots - len(self.inputs) :]
        return self.without("optimize")._replace(inputs=self.terms(tensors)[:slots], extras=addends)

    def separated(self, tensors: Sequence[Any]) -> Expression:
        """The same, with one extent for each label: an axis that broadcasts gets its own."""
        if 1 not in [n for x in tensors for n in x.shape if type(n) is int]:
            return self
        extents, fresh = self.extents(tensors), self.unused_labels()
        inputs = (
            "".join(
                next(fresh) if is_one(extent) and not is_one(extents[label]) else label
                for label, extent in zip(labels, x.shape, strict=True)
            )
            for labels, x in zip(self.inputs, tensors, strict=False)
        )
        return self._replace(inputs=tuple(inputs))

    def unused_labels(self) -> Iterator[str]:
        used = "".join(self.inputs)
        return (label for label in all_labels() if label not in used)


def all_labels() -> Iterator[str]:
    # The CJK block is a long run of letters.
    return chain(ascii_letters, map(chr, count(0x4E00)))


def is_one(extent: Any) -> bool:
    """Compilers take a symbolic extent never to broadcast, and comparing one would fix it."""
    return type(extent) is int and extent == 1
