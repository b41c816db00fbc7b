"""The guards of many outputs at once. Their cost never grows with the square of their number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutbridge.core.layout import TensorSpec
from layoutbridge.core.overlap import overlap, self_overlap
from layoutbridge.errors import OverlapError, ReadOnlyError, TransposedOutputError
from layoutbridge.groups.stacks import ACROSS, ADDRESS, COLUMNS, DOWN, ROWS, Stack

# Asking whether two tensors overlap takes as long as sorting so many runs of bytes.
_RUNS_PER_QUESTION = 200


def require_writable(out: Stack, inputs: Sequence[Stack], allow_transposed: bool) -> None:
    for i, (tensor, held) in enumerate(zip(out.tensors, out.held, strict=True)):
        if (reason := out.kind(i).adapter.why_unwritable(tensor, held)) is not None:
            raise ReadOnlyError(
                f"out[{i}] (shape {out.shape(i)}) cannot be written: {reason}. "
                "Omit out= to get new tensors."
            )
    tensors = _Tensors([out, *inputs])
    count = len(out.tensors)
    doubtful = ~tensors.is_plainly_distinct[:count]
    for i in [*doubtful.nonzero()[0].tolist(), *out.others]:
        if self_overlap(spec := out.spec(i)) is not False:
            raise OverlapError(
                f"out[{i}] (shape {spec.shape}, strides {spec.strides}) shares memory with itself. "
                "Pass an out whose elements are distinct."
            )
    if clash := tensors.clash():
        first, second = map(tensors.spelled, sorted(clash))
        raise OverlapError(
            f"{first} shares memory with {second}, which would corrupt the results. "
            "Omit out=, or pass outputs that are separate from each other and from every operand."
        )
    table = out.table
    turned = (table[ROWS : COLUMNS + 1] > 1).all(0) & (abs(table[DOWN]) < abs(table[ACROSS]))
    turned[[*out.others]] = [spec.layout.runs_down_columns for spec in out.others.values()]
    if not allow_transposed and turned.any():
        spec = out.spec(i := int(turned.argmax()))
        raise TransposedOutputError(
            f"out[{i}] (shape {spec.shape}, strides {spec.strides}) is column-major or a "
            "transposed view. Pass a row-major one, or allow_transposed_out=True."
        )


class _Tensors:
    """The tensors of some stacks, numbered in one sequence. Those of the first are written."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self._stacks, self._count = stacks, len(stacks[0].tensors)
        table = np.concatenate([stack.table for stack in stacks], 1)
        self._addresses, extents, strides = table[ADDRESS], table[ROWS:DOWN], table[DOWN:]
        sizes = np.concatenate([_itemsizes(stack) for stack in stacks])
        reach = (extents - 1) * strides
        self._low = self._addresses + np.minimum(reach, 0).sum(0)
        self._high = self._low + (abs(reach).sum(0) + sizes) * extents.all(0)
        # Each matrix is some lines, each of which is one run of bytes or some runs.
        steps = abs(strides) * (extents > 1)
        turned = (steps[0] < steps[1]) & (steps[0] > 0) | (steps[1] == 0)
        steps, extents = (np.where(turned, x[::-1], x) for x in (steps, extents))
        line = (extents[1] - 1) * steps[1] + sizes
        self.is_plainly_distinct = ((extents[1] == 1) | (steps[1] >= sizes)) & (
            (extents[0] == 1) | (steps[0] >= line)
        )
        solid = steps[1] <= sizes
        self._run = np.where(solid, line, sizes)
        self._steps, self._loops = steps, np.where(steps > 0, extents, 1)
        self._loops[1, solid] = 1
        self._others = {}
        for number, stack in enumerate(stacks):
            for i, spec in stack.others.items():
                self._others[at := number * self._count + i] = spec
                self._low[at], self._high[at] = (self._addresses[at] + end for end in spec.span)

    def spec(self, number: int) -> TensorSpec:
        return self._stacks[number // self._count].spec(number % self._count)

    def spelled(self, number: int) -> str:
        name = self._stacks[number // self._count].name
        return f"{name}[{number % self._count}] (shape {self.spec(number).shape})"

    def clash(self) -> tuple[int, int] | None:
        """An output and another tensor that share a byte."""
        order = (self._high > self._low).nonzero()[0]
        order = order[self._low[order].argsort()]
        if len(order) < 2:
            return None
        # Only tensors in a cluster, whose ranges of addresses meet, need a closer look.
        starts = self._low[order][1:] >= np.maximum.accumulate(self._high[order])[:-1]
        cluster = np.concatenate([[0], starts.cumsum()])
        members = np.bincount(cluster)
        questions = np.bincount(cluster, order < self._count) * (members - 1)
        close = questions[cluster] > 0
        numbers, cluster = order[close], cluster[close]
        runs = self._loops[:, numbers].prod(0, float).sum()
        if runs > _RUNS_PER_QUESTION * questions.sum():
            return self._ask(numbers, cluster, np.ones(len(numbers), bool))
        odd = np.isin(numbers, [*self._others])
        return self._ask(numbers, cluster, odd) or self._sweep(numbers[~odd])

    def _ask(self, numbers: Any, cluster: Any, asked: Any) -> tuple[int, int] | None:
        """Compare some tensors with each of those that they may clash with."""
        outputs = numbers < self._count
        for place in (asked if not asked.all() else outputs).nonzero()[0].tolist():
            near = slice(*cluster.searchsorted([cluster[place], cluster[place] + 1]))
            x, others = int(numbers[place]), numbers[near]
            meets = (self._low[others] < self._high[x]) & (self._high[others] > self._low[x])
            for y in others[meets & (outputs[near] | outputs[place]) & (others != x)].tolist():
                distance = int(self._addresses[y] - self._addresses[x])
                if overlap(self.spec(x), self.spec(y), distance) is not False:
                    return x, y
        return None

    def _sweep(self, numbers: Any) -> tuple[int, int] | None:
        """Sort all the runs of these matrices, and look for one that starts within another."""
        counts = self._loops[:, numbers].prod(0)
        owner = numbers.repeat(counts)
        within = np.arange(len(owner)) - (counts.cumsum() - counts).repeat(counts)
        line, run = np.divmod(within, self._loops[1, owner])
        low = self._low[owner] + line * self._steps[0, owner] + run * self._steps[1, owner]
        order = low.argsort()
        low, owner = low[order], owner[order]
        high, written = low + self._run[owner], owner < self._count
        for earlier, later in ((high * written, True), (high, written[1:])):
            if (inside := (low[1:] < np.maximum.accumulate(earlier)[:-1]) & later).any():
                at = int(inside.argmax()) + 1
                return int(owner[earlier[:at].argmax()]), int(owner[at])
        return None


def _itemsizes(stack: Stack) -> Any:
    sizes = [kind.spec.dtype.itemsize for kind in stack.kinds]
    return np.broadcast_to(sizes, len(stack.tensors))
