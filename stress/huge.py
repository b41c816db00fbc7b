"""Tensors of more than 2**31 elements, where a 32-bit index would wrap round."""

from __future__ import annotations

import numpy as np
import torch

import layoutbridge as lb
from stress.settings import Settings

_ROWS, _COLUMNS = 2**16 + 5, 2**15 + 1
# Rows on both sides of 2**31 bytes, 2**32 bytes and 2**31 elements. The rest stay zero.
_MARKED = [0, 2**14 - 1, 2**14, 2**15 - 1, 2**15, 2**16 - 3, 2**16 - 2, _ROWS - 1]


def _expect(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    assert torch.equal(result, expected), f"{name} is wrong on a tensor of over 2**31 elements"
    print(f"huge: {name} is right", flush=True)


def main(settings: Settings) -> None:
    rng, device = np.random.default_rng(settings.seed), settings.device

    def small(*shape: int) -> torch.Tensor:
        """Integers whose sums are exact in any order."""
        return torch.from_numpy(rng.integers(-3, 4, shape).astype(np.float32)).to(device)

    # NumPy's zeros take no memory until they are written.
    a = (
        torch.from_numpy(np.zeros((_ROWS, _COLUMNS), np.float32))
        if device == "cpu"
        else torch.zeros(_ROWS, _COLUMNS, device=device)
    )
    rows = a[_MARKED] = small(len(_MARKED), _COLUMNS)
    right, left = small(_COLUMNS, 3), small(_ROWS, 2)
    expected = torch.zeros(_ROWS, 3, device=device)
    expected[_MARKED] = rows @ right
    _expect("a @ b", lb.matmul(a, right), expected)
    _expect("a.T @ b", lb.matmul(a.T, left), rows.T @ left[_MARKED])
    _expect("a batch of rows", lb.matmul(a[:, None], right)[:, 0], expected)
    _expect("a sum", lb.einsum("ij->j", a), rows.sum(0))
    _expect("one dot product", lb.matmul(a.view(-1), a.view(-1)), (rows * rows).sum())
    del a

    column, row = small(_ROWS, 1).to(torch.int8), small(1, _COLUMNS).to(torch.int8)
    outer = lb.matmul(column, row)
    _expect("an outer product", outer[_MARKED], column[_MARKED] * row)
    turned = lb.einsum("ij->ji", outer)
    _expect("a transposed copy", turned[-8:], row.T[-8:] * column.T)
