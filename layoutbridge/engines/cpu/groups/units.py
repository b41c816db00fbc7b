"""bfloat16 pairs on the processor's matrix units (AMX), which only torch reaches."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from layoutbridge.core.memory import ADDRESS_LIMIT, OCTETS, address_of, view
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas.torch import even_after_fork
from layoutbridge.engines.cpu.groups.kernels import functions_of
from layoutbridge.engines.cpu.groups.records import UNIT_LANES, Listing
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd import threads
from layoutbridge.engines.cpu.simd.records import TENSORS
from layoutbridge.planning.groups import Pair

_SIZE = 2
# The units repay a call of torch, and the search for tiny numbers, from these sizes on.
_LEAST_ROWS, _LEAST_PRODUCTS = 32, 1 << 24


def take(table: Any, machine: Machine) -> Any:
    """Multiply the pairs that suit the units, and give the table of the others."""
    m, n, k = extents = table[Pair.M : Pair.A_M]
    taken = (m >= _LEAST_ROWS) & (m * n * k >= _LEAST_PRODUCTS)
    # The blocks of a triangle go together.
    triangle = bool(table[Pair.MIRROR, 0])
    if not taken.any():
        return table
    a_m, a_k, b_k, b_n, _, out_n = strides = table[Pair.A_M : Pair.MIRROR]
    a_lies = (a_k == _SIZE) | (a_m == _SIZE) & (table[Pair.NUMBERS] == 0)
    fits = a_lies & ((b_k == _SIZE) | (b_n == _SIZE)) & (out_n == _SIZE)
    fits &= (strides.min(0) > 0) & (extents.min(0) >= UNIT_LANES)
    taken = np.full_like(taken, fits.all()) if triangle else taken & fits
    if not taken.any():
        return table
    pairs = searched = table.compress(taken, 1)
    if triangle:
        # The rows of the blocks on the diagonal are all that there is to search.
        searched = pairs.compress(pairs[Pair.OUT] == pairs[Pair.MIRROR], 1)
        searched[Pair.N], searched[Pair.B_N] = 0, _SIZE
    search, mirror = functions_of("unit_passes", "search", "mirror")
    if _run(search, searched, machine):
        return table
    even_after_fork(_multiply, pairs)
    if triangle:
        _run(mirror, pairs, machine)
    return table.compress(~taken, 1)


def _run(function: int, table: Any, machine: Machine) -> bool:
    listing = np.zeros(Listing.WORDS, np.int64)
    m, n, k = table[Pair.M : Pair.A_M]
    seconds = int((m + n) @ k) * _SIZE / costs.BYTES_PER_SECOND
    count = max(1, min(machine.cores, int(seconds / costs.THREAD_SECONDS)))
    listing[: Listing.WAYS] = function, 2 * count, address_of(table), table.shape[1]
    work = threads.Work(address_of(listing), count, 0, seconds, on_torch=True)
    threads.run(work, (0,) * (1 + TENSORS), b"")
    return bool(listing[Listing.FOUND])


def _multiply(table: Any) -> None:
    # Element i lies at address 2 * (i + 1), as torch takes no buffer at address zero.
    matrix = torch.frombuffer(OCTETS[_SIZE : ADDRESS_LIMIT // 2], dtype=torch.bfloat16).as_strided
    starts, strides = table[: Pair.M] // _SIZE - 1, table[Pair.A_M : Pair.MIRROR] // _SIZE
    fields = np.vstack([starts, table[Pair.M : Pair.A_M], strides, table[Pair.NUMBERS]])
    for a, b, out, m, n, k, a_m, a_k, b_k, b_n, out_m, _, numbers in fields.T.tolist():
        y = matrix((k, n), (b_k, b_n), b)
        if not numbers:
            torch.mm(matrix((m, k), (a_m, a_k), a), y, out=matrix((m, n), (out_m, 1), out))
            continue
        rows = view(numbers, (m,), (8,), np.dtype(np.int64))
        height, index = rows.item(-1) + 1, torch.from_numpy(rows)
        x = matrix((height, k), (a_m, a_k), a).index_select(0, index)
        product = torch.mm(x, y, out=x.new_empty((m, n)))
        matrix((height, n), (out_m, 1), out).index_copy_(0, index, product)
