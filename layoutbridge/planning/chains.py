"""Find pairwise contractions that can run together in blocks, so that intermediates stay on chip.

Such a chain is cut along modes that all its intermediates have. That spares their trip to memory,
and costs another reading, for each block, of every tensor that lacks one of those modes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import log, prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.planning.modes import Contraction, Term

# Longer chains gain little more, and take longer to find.
_LONGEST = 8
# Starting a new run of addresses costs as much as streaming this many bytes.
_RUN_BYTES = 256
# Reading a tensor that stays on chip costs this share of reading it from memory.
_CACHED_SHARE = 0.3
# Traffic is not worth saving if each byte of it comes with more multiplications than this.
_BUSY_PRODUCTS = 48


class Room(NamedTuple):
    """A block's intermediates should take ``nbytes`` at most, and ``workers`` run blocks at once.

    Intermediates of less than ``least`` bytes stay on chip anyway.
    """

    nbytes: int
    workers: int
    least: int


class Chain(NamedTuple):
    """Only the last pair's result is kept. Each mode of ``blocks`` is cut into runs of that length.

    All of them but the last are 1.
    """

    pairs: tuple[Contraction, ...]
    blocks: dict[int, int]

    @property
    def outside(self) -> list[Term]:
        """The factors that the chain does not make itself."""
        made = {pair.out.buffer.slot for pair in self.pairs}
        return [x for pair in self.pairs for x in pair.factors if x.buffer.slot not in made]


def chains_of(
    pairs: Sequence[Contraction], extents: Mapping[int, int], room: Room
) -> Iterator[Chain]:
    """Every pair, alone or in a chain, in an order that they can run in."""
    waiting, found = {pair.out.buffer.slot: pair for pair in pairs}, list[Chain]()
    while waiting:
        chain, saving = Chain((waiting.popitem()[1],), {}), 0.0
        while len(chain.pairs) < _LONGEST:
            longer = [
                _blocked((waiting[term.buffer.slot], *chain.pairs), extents, room)
                for term in chain.outside
                if term.buffer.slot in waiting and _bytes(term, extents) >= room.least
            ]
            best = max(longer, key=lambda x: x[1], default=(chain, 0.0))
            if best[1] <= saving:
                break
            chain, saving = best
            del waiting[chain.pairs[0].out.buffer.slot]
        found.append(chain)
    return reversed(found)


def _bytes(term: Term, extents: Mapping[int, int]) -> int:
    moving = [extents[mode] for mode, stride in term.strides.items() if stride]
    return prod(moving) * term.buffer.dtype.itemsize


def _blocked(
    pairs: tuple[Contraction, ...], extents: Mapping[int, int], room: Room
) -> tuple[Chain, float]:
    """The chain with its cheapest blocks, and the bytes of traffic that it saves."""
    inner, blocks = [pair.out for pair in pairs[:-1]], dict[int, int]()
    chain, total = Chain(pairs, blocks), sum(_bytes(term, extents) for term in inner)
    modes = [mode for mode in inner[-1].modes if all(mode in term.strides for term in inner)]
    # Several blocks for each worker even out their loads.
    most = min(room.nbytes, total / (4 * room.workers))
    sized = [(x, _bytes(x, extents)) for x in chain.outside]
    tensors = [(x, n * (_CACHED_SHARE if n < room.least else 1)) for x, n in sized]
    # Each further visit to the result writes partial sums to new memory, and reads them again.
    tensors.append((pairs[-1].out, 4 * _bytes(pairs[-1].out, extents)))

    def waste(blocks: Mapping[int, int]) -> float:
        return sum([weight * _excess(x, blocks, extents) for x, weight in tensors])

    size, wasted = float(total), waste(blocks)
    while size > most and modes:
        lengths = {mode: _length(extents[mode] * most / size) for mode in modes}
        wastes = {mode: waste(blocks | {mode: lengths[mode]}) for mode in modes}
        gains = {mode: log(min(extents[mode], size / most)) for mode in modes}
        mode = min(modes, key=lambda x: (wastes[x] - wasted) / gains[x])
        blocks[mode], wasted = lengths[mode], wastes[mode]
        size *= lengths[mode] / extents[mode]
        modes.remove(mode)
    products = sum(prod(extents[x] for x in pair.a.strides | pair.b.strides) for pair in pairs)
    saving = 2 * total - wasted
    worthwhile = size <= 2 * room.nbytes and saving > max(total, products / _BUSY_PRODUCTS)
    return chain, saving if worthwhile and blocks else 0.0


def _length(most: float) -> int:
    """Few lengths, so that similar chains share their searches and their kernels."""
    return max(power_of_two(int(most) + 1) // 2, 1)


def _excess(term: Term, blocks: Mapping[int, int], extents: Mapping[int, int]) -> float:
    """The traffic beyond one pass over a tensor, in such passes."""
    visits = prod(ceil_div(extents[x], n) for x, n in blocks.items() if not term.strides.get(x))
    runs = [abs(term.strides[x]) * n for x, n in blocks.items() if term.strides.get(x)]
    return visits * (1 + (_RUN_BYTES / (min(runs) * term.buffer.unit) if runs else 0)) - 1
