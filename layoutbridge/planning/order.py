"""The order in which many operands are contracted in pairs.

A set of modes is an integer with one bit for each mode. Nothing here is random or hashed, so
every process finds the same order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from itertools import combinations
from math import prod

from layoutbridge.errors import PathError
from layoutbridge.problem.settings import Path

# Pairs of tensors. Operands are numbered from zero, and each pair's result takes the next number.
Order = Sequence[tuple[int, int]]

# Up to this many operands, every order is weighed.
EXHAUSTIVE = 7
# Writing an element of an intermediate and reading it again takes as long as so many products.
_ELEMENT_COST = 32
# Each gives a greedy order: the weight of a pair's inputs against that of its result.
_INPUT_WEIGHTS = (1, 0, 0.25, 4, 16)
# A network that costs less than this for each operand takes longer to order again than to run.
_CHEAP = 1 << 22


def bits_of(modes: Iterable[int]) -> int:
    return sum(1 << mode for mode in set(modes))


@lru_cache(maxsize=4096)
def modes_in(bits: int) -> tuple[int, ...]:
    modes = []
    while bits:
        modes.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return tuple(modes)


def contraction_order(
    inputs: tuple[int, ...], output: int, extents: Sequence[int], path: Path | None = None
) -> Order:
    """The caller's ``path`` if there is one, or else an order with small and cheap steps."""
    if path is not None:
        return _follow(path, len(inputs))
    if len(inputs) <= 2:
        return [(0, 1)][: len(inputs) - 1]
    if len(inputs) <= EXHAUSTIVE:
        return cheapest_order(inputs, output, extents, _ELEMENT_COST)
    best = None
    for weight in _INPUT_WEIGHTS:
        found = _greedy(inputs, output, lambda x: prod([extents[i] for i in modes_in(x)]), weight)
        best = min(best or found, found)
        if best[0] < _CHEAP * len(inputs):
            break
    return best[1] if best else []


def _follow(path: Path, count: int) -> Order:
    """Each entry of a path takes its operands out of the list, and appends their result."""
    waiting, order = list(range(count)), list[tuple[int, int]]()
    for positions in path:
        distinct = set(positions)
        if not distinct or len(distinct) < len(positions) or distinct - {*range(len(waiting))}:
            raise PathError(
                f"optimize= has the step {positions}, where {len(waiting)} operands are left."
            )
        result, *others = (waiting.pop(i) for i in sorted(positions, reverse=True))
        for other in others:
            order.append((other, result))
            result = count + len(order) - 1
        waiting.append(result)
    if len(waiting) > 1:
        raise PathError(f"optimize= leaves {len(waiting)} of {count} operands uncontracted.")
    return order


@lru_cache(maxsize=256)
def _subsets(
    inputs: tuple[int, ...], output: int
) -> tuple[list[tuple[int, ...]], list[tuple[int, int, list[tuple[int, int, int]]]]]:
    """What the search needs besides extents: sets of modes, and how each subset can be made.

    A subset of the operands comes with the set that its result keeps, and with each of its splits
    into two subsets and the set that their product loops over. Sets are given by position.
    """
    everything, sets = (1 << len(inputs)) - 1, dict[int, int]()
    union = [0]
    for modes in inputs:
        union += [x | modes for x in union]
    kept = [modes & (output | union[everything ^ subset]) for subset, modes in enumerate(union)]
    subsets = []
    for subset in range(1, everything + 1):
        splits, part = [], (subset - 1) & subset
        while part > subset ^ part:
            looped = kept[part] | kept[subset ^ part]
            splits.append((subset ^ part, part, sets.setdefault(looped, len(sets))))
            part = (part - 1) & subset
        if splits:
            subsets.append((subset, sets.setdefault(kept[subset], len(sets)), splits))
    return [modes_in(modes) for modes in sets], subsets


def cheapest_order(
    inputs: tuple[int, ...], output: int, extents: Sequence[int], element_cost: int
) -> Order:
    """The best of all orders, if an intermediate's element costs as much as so many products."""
    sets, subsets = _subsets(inputs, output)
    extent_of = extents.__getitem__
    sizes = [prod(map(extent_of, modes)) for modes in sets]
    costs, halves = [0] * (1 << len(inputs)), {}
    for subset, kept, splits in subsets:
        least = None
        for left, right, looped in splits:
            cost = costs[left] + costs[right] + sizes[looped]
            if least is None or cost < least:
                least, halves[subset] = cost, (left, right)
        costs[subset] = (least or 0) + element_cost * sizes[kept]
    order: list[tuple[int, int]] = []
    _unfold(len(costs) - 1, halves, len(inputs), order)
    return order


def _unfold(
    subset: int, halves: dict[int, tuple[int, int]], count: int, order: list[tuple[int, int]]
) -> int:
    """Append the pairs that make a subset, and give the number of its result."""
    if subset not in halves:
        return subset.bit_length() - 1
    left, right = halves[subset]
    order.append((_unfold(left, halves, count, order), _unfold(right, halves, count, order)))
    return count + len(order) - 1


def _greedy(
    inputs: tuple[int, ...], output: int, size: Callable[[int], int], weight: float
) -> tuple[int, Order]:
    """Keep contracting the neighbours whose result is smallest beside themselves."""
    tensors, order, cost = dict(enumerate(inputs)), list[tuple[int, int]](), 0
    sizes = {number: size(modes) for number, modes in tensors.items()}
    holders = defaultdict[int, set[int]](set)
    for number, modes in tensors.items():
        for mode in modes_in(modes):
            holders[mode].add(number)
    # Sizes can pass the range of a float, so the weight is applied as a ratio of integers.
    above, below = float(weight).as_integer_ratio()

    def result_of(i: int, j: int) -> int:
        modes, pair = tensors[i] | tensors[j], {i, j}
        return modes ^ bits_of(x for x in modes_in(modes & ~output) if holders[x] <= pair)

    def offer(i: int, j: int) -> None:
        heappush(pairs, (below * size(result_of(i, j)) - above * (sizes[i] + sizes[j]), i, j))

    pairs: list[tuple[int, int, int]] = []
    # A mode that every tensor has is a batch axis, which makes none of them neighbours.
    linking = (sorted(x) for x in holders.values() if len(x) < len(inputs))
    for i, j in {pair for group in linking for pair in combinations(group, 2)}:
        offer(i, j)
    while len(tensors) > 1:
        if not pairs:
            offer(*sorted(sorted(tensors, key=sizes.__getitem__)[:2]))
        _, i, j = heappop(pairs)
        if i not in tensors or j not in tensors:
            continue
        number, modes = len(inputs) + len(order), result_of(i, j)
        looped = tensors.pop(i) | tensors.pop(j)
        for mode in modes_in(looped):
            holders[mode] -= {i, j}
        tensors[number], sizes[number] = modes, size(modes)
        order.append((i, j))
        cost += size(looped) + _ELEMENT_COST * sizes[number]
        linked = [holders[x] for x in modes_in(modes) if len(holders[x]) < len(tensors) - 1]
        neighbours = set().union(*linked)
        for mode in modes_in(modes):
            holders[mode].add(number)
        for other in neighbours:
            offer(other, number)
    return cost, order
