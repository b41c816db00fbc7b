"""Run a table of pairs one after another through NumPy's BLAS, or through torch's."""

from __future__ import annotations

from functools import lru_cache, partial
from math import isqrt, prod
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.core.imports import load
from layoutbridge.core.memory import address_of, view
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import TORCH
from layoutbridge.engines.cpu.blas.epilogue import finish
from layoutbridge.engines.cpu.blas.exact import exact_matmul
from layoutbridge.engines.cpu.blas.library import Library
from layoutbridge.engines.cpu.blas.sums import add_into, in_runs
from layoutbridge.engines.cpu.blas.views import Array
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.multipliers import wakes_threads
from layoutbridge.engines.short_loops import cast
from layoutbridge.planning.groups import Pair, Pairs
from layoutbridge.planning.loops import ONE, Buffer
from layoutbridge.planning.product import Product

# The sides of a block that is copied.
_ROWS, _SIDE, _MIRROR_SIDE = 2048, 1024, 128
# No shorter sum needs adding in runs.
_SHORT_SUM = 4096


def reads_in_place(buffer: Buffer, work: dtypes.DType) -> bool:
    return buffer.dtype == work.accumulator and not (buffer.conjugated or buffer.irregularity)


@lru_cache(maxsize=8)
def _above_diagonal(shape: tuple[int, ...]) -> Array:
    return ~np.tri(prod(shape), dtype=bool).reshape(shape * 2)


def _write_image(
    target: Array, source: Array, conjugate: bool, threads: int, where: Any = True
) -> None:
    if threads > 1 and source.size >= costs.TORCH_GRAIN and source.flags.aligned:
        load(TORCH.launcher).write_image(target, source, conjugate, where)
    else:
        np.copyto(target, source.conj() if conjugate else source, where=where)


def mirror_triangle(z: Array, conjugate: bool, threads: int, rank: int = 1) -> None:
    """Overwrite the upper triangles of square matrices with the image of their lower ones.

    The rows of a matrix take ``rank`` axes, and so do its columns. The ``threads`` are torch's.
    """
    batch = z.ndim - 2 * rank
    if z.itemsize == 2:
        # NumPy copies its own types faster.
        z = z.view(np.int16)
    image = z.transpose(*range(batch), *range(batch + rank, z.ndim), *range(batch, batch + rank))
    extent, *inner = z.shape[batch : batch + rank]
    side = max(_MIRROR_SIDE * isqrt(threads) // prod(inner), 1)
    above, whole = _above_diagonal((side, *inner)), (slice(None),) * (rank - 1)
    for start in range(0, extent, side):
        rows, used = slice(start, start + side), slice(extent - start)
        square, rest = ((..., rows, *whole, x, *whole) for x in (rows, slice(start + side, None)))
        _write_image(z[square], image[square], conjugate, threads, above[used, *whole, used])
        if start + side < extent:
            _write_image(z[rest], image[rest], conjugate, threads)
    if conjugate:
        np.einsum(z, [..., *range(rank), *range(rank)], [..., *range(rank)]).imag = 0


class Loop:
    def __init__(self, step: Pairs, machine: Machine, conjugate_image: bool = False) -> None:
        p = self._product = step.product
        self._on_torch, self._library = step.on_torch, Library(machine)
        self._conjugate_image = conjugate_image
        self._mirroring_threads = machine.cores if step.on_torch else 1
        self._types = [_stored(buffer) for buffer in p.matrices]
        self._wide = dtypes.to_numpy(p.work.accumulator)
        self._finishes = p.alpha != ONE or bool(p.epilogue)
        in_place = all(reads_in_place(buffer, p.work) for buffer in p.matrices)
        self._is_direct = in_place and p.c is None and not p.work.is_exact

    def __call__(self, table: Any, scalars: tuple[complex, ...]) -> None:
        a_type, b_type, out_type = self._types
        for fields in table[: Pair.WAY].T.tolist():
            a, b, out, m, n, k, a_m, a_k, b_k, b_n, out_m, out_n, mirror, numbers = fields
            if not (m and n):
                continue
            y = view(b, (k, n), (b_k, b_n), b_type) if k else np.empty((0, n), b_type)
            if numbers:
                rows = view(numbers, (m,), (8,), np.dtype(np.int64))
                m = int(rows[-1]) + 1
            x = view(a, (m, k), (a_m, a_k), a_type) if k else np.empty((m, 0), a_type)
            z = view(out, (m, n), (out_m, out_n), out_type)
            if numbers:
                self._gathered(x, y, z, rows, scalars)
            else:
                self.multiply(x, y, z, scalars)
            if mirror:
                self._mirror(z, mirror)

    def write(self, table: Any, totals: list[Array], scalars: tuple[complex, ...]) -> None:
        """Turn sums that were made elsewhere into the pairs' results."""
        fields = table[[Pair.OUT, Pair.MIRROR, Pair.OUT_M, Pair.OUT_N]].T.tolist()
        for total, (out, mirror, *strides) in zip(totals, fields, strict=True):
            self._store(total, z := view(out, total.shape, (*strides,), self._types[-1]), scalars)
            # A sum of symmetric blocks is symmetric.
            if mirror not in (0, out):
                self._mirror(z, mirror)

    def _mirror(self, z: Array, address: int) -> None:
        if address == address_of(z):
            mirror_triangle(z, self._conjugate_image, self._mirroring_threads)
        else:
            image = view(address, z.shape, z.strides[::-1], z.dtype)
            _write_image(image, z, self._conjugate_image, self._mirroring_threads)

    def _gathered(self, x: Array, y: Array, z: Array, rows: Array, scalars: Any) -> None:
        for start in range(0, len(rows), _ROWS):
            some = rows[start : start + _ROWS]
            adds = self._product.c is not None
            part = z[some] if adds else np.empty((len(some), z.shape[1]), z.dtype)
            self.multiply(x[some], y, part, scalars)
            z[some] = part

    def multiply(self, x: Array, y: Array, z: Array, scalars: tuple[complex, ...]) -> None:
        p, (m, k), n = self._product, x.shape, y.shape[1]
        if self._is_direct:
            self._matmul(x, y, z)(x, y, z)
            if self._finishes:
                finish(p, z, scalars)
        else:
            for j in range(0, n, _SIDE):
                # Few columns are cast once, and not for each block of rows.
                columns = y[:, j : j + _SIDE]
                held = self._read(columns, p.b) if k <= _SIDE else None
                for i in range(0, m, _ROWS):
                    block = z[i : i + _ROWS, j : j + _SIDE]
                    self._block(x[i : i + _ROWS], columns, held, block, scalars)

    def _block(self, x: Array, y: Array, held: Any, z: Array, scalars: tuple[complex, ...]) -> None:
        p = self._product

        def part(start: int) -> Array:
            terms, total = slice(start, start + _SIDE), np.zeros(z.shape, self._wide)
            left = self._read(x[:, terms], p.a)
            right = self._read(y[terms], p.b) if held is None else held
            return self._matmul(left, right, total)(left, right, total) if len(y) else total

        add_into(total := part(0), map(part, range(_SIDE, len(y), _SIDE)))
        self._store(total, z, scalars)

    def _store(self, total: Array, z: Array, scalars: tuple[complex, ...]) -> None:
        p = self._product
        finish(p, total, scalars, None if p.c is None else z)
        cast(z, np.conjugate(total, out=total) if p.out.conjugated else total)

    def _read(self, x: Array, buffer: Buffer) -> Array:
        x = x.astype(self._wide, copy=False)
        return x.conj() if buffer.conjugated else x

    def _matmul(self, x: Array, y: Array, z: Array) -> Any:
        (m, k), n = x.shape, y.shape[1]
        if self._product.work.is_exact:
            return partial(exact_matmul, matmul=np.matmul)
        matmul: Any = np.matmul
        if (
            self._on_torch
            and wakes_threads(m, n, k, self._product.work.accumulator)
            and min(x.strides + y.strides + z.strides) > 0
        ):
            matmul = load(TORCH.launcher).matmul
        if k <= _SHORT_SUM:
            return matmul
        return in_runs(matmul, self._library.run_length((1, m, n, k), dots=False))


def _stored(buffer: Buffer) -> np.dtype[Any]:
    dtype = dtypes.to_numpy(buffer.dtype)
    return dtype.newbyteorder() if buffer.byte_swapped else dtype


def copies_of(p: Product) -> str:
    """Why the loop copies blocks, if it does."""
    staged = [x.name for x in p.matrices if not reads_in_place(x, p.work) or p.work.is_exact]
    return " and ".join(staged) + f" must be plain {p.work.accumulator} for BLAS" if staged else ""
