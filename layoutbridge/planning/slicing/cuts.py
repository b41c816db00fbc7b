"""Which mode to cut next, from the sizes of the tensors in the order of contraction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from math import log, prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div
from layoutbridge.planning.modes import terms_of
from layoutbridge.planning.order import bits_of, contraction_order, modes_in
from layoutbridge.problem.problem import Problem

# The length of a slice along each mode.
Lengths = tuple[int, ...]

MOST_SLICES = 1 << 20
# More operands make a network, which takes long to order and to plan.
FEW_OPERANDS = 7
# Each mode with a shorter last slice doubles the number of plans.
_MOST_UNEVEN_MODES = 3
# Slices whose length is a multiple of this stay aligned, and fill the engines' vectors.
_ALIGNED, _DIVISORS_TRIED = 16, 64
# So many products take as long as moving one element, and as starting one step.
_ELEMENT_COST, _STEP_COST = 16, 1 << 19
# Memory is read in lines, of which a shorter run of elements wastes the rest.
_FULL_RUN = 32
# Among cuts that add next to no work, this favours the one that saves most memory.
_LEAST_LOSS = 0.02
_NOTABLE_LOSS = 0.1


class Cut(NamedTuple):
    """``work`` is that of all slices together, and ``memory`` only serves to compare cuts."""

    lengths: Lengths
    work: int
    memory: int
    slices: int


def slice_count(extents: Lengths, lengths: Lengths, modes: Collection[int] | None = None) -> int:
    modes = range(len(extents)) if modes is None else modes
    return prod([ceil_div(extents[mode], lengths[mode]) for mode in modes])


def for_memory(problem: Problem, lengths: Lengths, staged: Collection[int]) -> Lengths | None:
    """The cut that saves most memory for the work it adds. ``staged`` are the slots copied."""
    for slots in (staged, range(len(problem.operands))):
        now, *cuts = _weighed(problem, lengths, slots)
        if saving := [cut for cut in cuts if log(cut.memory) < log(now.memory)]:
            return min(
                saving,
                key=lambda cut: (
                    (max(log(cut.work) - log(now.work), 0) + _LEAST_LOSS)
                    / (log(now.memory) - log(cut.memory))
                ),
            ).lengths
    return None


def for_time(problem: Problem, slices: float, most_loss: float) -> Lengths:
    """About so many slices, or fewer if they would multiply the work by more than ``most_loss``."""
    extents = lengths = problem.equation.extents
    whole = None
    while slice_count(extents, lengths) < slices:
        now, *cuts = _weighed(problem, lengths, ())
        whole = whole or now.work
        best = min(cuts, key=lambda cut: cut.work, default=None)
        if best is None or log(best.work) - log(whole) > log(most_loss):
            break
        lengths = best.lengths
    return lengths


def reconsidered(problem: Problem, before: Lengths, lengths: Lengths) -> Problem:
    """A network in a new order, if its last cut added much work and that order takes less."""

    def work(problem: Problem, lengths: Lengths) -> float:
        return log(next(_weighed(problem, lengths, ())).work)

    if (kept := work(problem, lengths)) - work(problem, before) < _NOTABLE_LOSS:
        return problem
    other = with_order_for(problem._replace(settings=problem.settings._replace(path=None)), lengths)
    return other if work(other, lengths) < kept else problem


def with_order_for(problem: Problem, lengths: Lengths) -> Problem:
    """The same problem with a path, which suits slices of these lengths."""
    *inputs, output = _modes_of(problem, lengths)
    order = contraction_order(tuple(inputs), output, lengths, problem.settings.path)
    waiting, path = [*range(len(inputs))], []
    for number, pair in enumerate(order, len(inputs)):
        path.append(tuple(map(waiting.index, pair)))
        waiting = [x for x in waiting if x not in pair] + [number]
    return problem._replace(settings=problem.settings._replace(path=tuple(path)))


def largest_intermediate(problem: Problem, lengths: Lengths) -> int:
    *inputs, output = _modes_of(problem, lengths)
    _, made = _network(tuple(inputs), output, lengths, problem)
    sizes = [prod([lengths[mode] for mode in modes_in(modes)]) for modes in made]
    return max(sizes, default=0) * problem.work.accumulator.itemsize


def _modes_of(problem: Problem, lengths: Lengths) -> list[int]:
    """Those that a slice of each factor steps along, and then those of ``out``."""
    return [
        bits_of(m for m, n in zip(x.modes, x.spec.shape, strict=True) if min(n, lengths[m]) > 1)
        for x in (*problem.factors, problem.operands[-1])
    ]


def _weighed(problem: Problem, lengths: Lengths, staged: Collection[int]) -> Iterator[Cut]:
    """These lengths, and then each way to about halve one of them."""
    extents, terms = problem.equation.extents, [*terms_of(problem).values()]
    *inputs, out = _modes_of(problem, lengths)
    loops, made = _network(tuple(inputs), out, lengths, problem)
    given = [bits_of(term.strides) for term in terms]
    slices = slice_count(extents, lengths)
    is_summed = slices > slice_count(extents, lengths, problem.equation.output)

    def size(modes: int, power: int = 1) -> int:
        return prod([lengths[mode] for mode in modes_in(modes)]) ** power

    def moving(modes: int, fastest: int, length: int) -> int:
        lines = ceil_div(_FULL_RUN, length) if length < extents[fastest] else 1
        return _ELEMENT_COST * size(modes) * lines

    # Each amount goes with the modes that it grows with. The largest tensors decide the peak of
    # memory, as the others come and go, so their sizes are squared.
    runs = [(modes, x.modes[-1]) for modes, x in zip(given, terms, strict=True) if modes]
    work = _Tally((x, size(x)) for x in loops)
    work.add((x, 2 * _ELEMENT_COST * size(x)) for x in made)
    work.add((x, moving(x, fastest, lengths[fastest])) for x, fastest in runs)
    memory = _Tally((x, size(x, 2)) for x in (*made, *(given[slot] for slot in staged)))

    def weigh(mode: int, length: int) -> Cut:
        new, old = (*lengths[:mode], length, *lengths[mode + 1 :]), lengths[mode]
        each = work.scaled(mode, length, old) + _STEP_COST * len(loops)
        for modes, fastest in runs:
            if fastest == mode:
                each += (moving(modes, mode, length) - moving(modes, mode, old)) * length // old
        held = 1 + memory.scaled(mode, length**2, old**2)
        if is_summed or (length < old and not out >> mode & 1):
            # A sliced sum writes each part, and adds it to a total.
            block = size(out) * length // old if out >> mode & 1 else size(out)
            each, held = each + 4 * _ELEMENT_COST * block + _STEP_COST, held + 2 * block**2
        count = slices // ceil_div(extents[mode], old) * ceil_div(extents[mode], length)
        return Cut(new, each * count, held, count)

    yield weigh(0, lengths[0]) if extents else Cut((), 1, 1, 1)
    most_uneven = _MOST_UNEVEN_MODES if len(inputs) <= FEW_OPERANDS else 1
    uneven = [mode for mode, extent in enumerate(extents) if extent % lengths[mode]]
    for mode, extent in enumerate(extents):
        if lengths[mode] > 1:
            may_be_uneven = mode in uneven or len(uneven) < most_uneven
            cut = weigh(mode, _halved(extent, lengths[mode], may_be_uneven))
            if cut.slices <= MOST_SLICES:
                yield cut


class _Tally:
    """A sum of amounts, and the share of it that grows with each mode."""

    def __init__(self, amounts: Iterable[tuple[int, int]]) -> None:
        self.total, self.shares = 0, Counter[int]()
        self.add(amounts)

    def add(self, amounts: Iterable[tuple[int, int]]) -> None:
        for modes, amount in amounts:
            self.total += amount
            self.shares.update(dict.fromkeys(modes_in(modes), amount))

    def scaled(self, mode: int, above: int, below: int) -> int:
        return self.total - self.shares[mode] + self.shares[mode] * above // below


def _network(
    inputs: tuple[int, ...], output: int, lengths: Lengths, problem: Problem
) -> tuple[list[int], list[int]]:
    """The modes that each step loops over, and those of each intermediate."""
    waiting, loops, made = dict(enumerate(inputs)), [], []

    def needed(modes: int) -> int:
        others = output
        for other in waiting.values():
            others |= other
        return modes & others

    if len(inputs) == 1 or problem.settings.op:
        return [needed(-1)], []
    for number, modes in enumerate(inputs):
        del waiting[number]
        waiting[number] = needed(modes)
        if waiting[number] != modes:
            loops.append(modes)
            made.append(waiting[number])
    order = contraction_order(inputs, output, lengths, problem.settings.path)
    for number, (i, j) in enumerate(order, len(inputs)):
        loops.append(waiting.pop(i) | waiting.pop(j))
        waiting[number] = needed(loops[-1])
        made.append(waiting[number])
    return loops, made[:-1]


def _halved(extent: int, length: int, may_be_uneven: bool) -> int:
    """About half the length: a divisor of the extent, if there is one nearby."""
    half = ceil_div(length, 2)
    unit = _ALIGNED if half >= 4 * _ALIGNED else 1
    fewest = ceil_div(extent, half)
    divisors = [extent // n for n in range(fewest, fewest + _DIVISORS_TRIED) if not extent % n]
    near = [n for n in divisors if 2 * n > half and not n % unit]
    if near or not may_be_uneven:
        return (near or divisors or [1])[0]
    return ceil_div(half, unit) * unit
