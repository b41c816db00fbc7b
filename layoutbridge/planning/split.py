"""``precision="split"``: float32 products on tensor cores, from pairs of float16 pieces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from layoutbridge.dtypes import FLOAT16, FLOAT32, INT32
from layoutbridge.errors import BackendError
from layoutbridge.planning.cuda_device import LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.direct import fastest_stride, ordered_for
from layoutbridge.planning.draft import Draft, Job
from layoutbridge.planning.modes import Term, group
from layoutbridge.planning.steps import ONE, Axes, Axis, Buffer, Contract, Fill, Step, volume
from layoutbridge.planning.tiled import Tile

# In shorter sums the pieces' own rounding would exceed that of plain float32 arithmetic.
LEAST_K = 256
K_MULTIPLE = 64
_REASON = "precision='split' multiplies float16 pieces"


@dataclass(frozen=True, slots=True)
class Split(Step):
    """One of two passes over an operand, whose ``lines`` are its rows or columns.

    Without ``pieces``, it finds each line's largest magnitude. With them, it writes the scaled
    leading and trailing pieces, and marks each line that they cannot represent.
    ``survey`` holds a magnitude and then a mark for each line.
    """

    source: Buffer
    survey: Buffer
    pieces: Buffer | None
    lines: Axes
    k: Axes
    kernel: ClassVar[str] = "split"

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.source, self.survey) + (() if self.pieces is None else (self.pieces,))

    def __str__(self) -> str:
        if self.pieces is None:
            return f"find the scale of each of {volume(self.lines)} lines of {self.source.name}"
        return (
            f"copy {self.source.name} to {self.pieces.name}, {self.copied_bytes:,} bytes: {_REASON}"
        )


@dataclass(frozen=True, slots=True)
class SplitProduct(Contract):
    """``prepared`` holds the survey and the pieces of ``a``, then those of ``b``."""

    prepared: tuple[Buffer, ...]
    tile: Tile
    kernel: ClassVar[str] = "split_product"

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        p = self.product
        return (p.a, p.b, p.out, *(() if p.c is None else (p.c,)), *self.prepared)

    def __str__(self) -> str:
        return f"{Contract.__str__(self)}, from float16 pieces"


def add_split(draft: Draft, job: Job, device: CudaDevice) -> None:
    groups = group(job.a, job.b, job.out.strides)
    if draft.volume(groups.k) < LEAST_K:
        raise BackendError(f"precision='split' applies from k = {LEAST_K}.")
    if job.c is not None and job.c.buffer.dtype != job.out.buffer.dtype:
        raise BackendError("precision='split' needs c and out of one type.")
    if job.work.kind == "c":
        _as_real(draft, job, device)
        return
    # The result decides the order of m and n. An operand that runs against it is turned first.
    k = (job.a if job.a.fastest in groups.k else job.b).ordered(groups.k)
    terms = []
    for term, free in ((job.a, groups.m), (job.b, groups.n)):
        lines = job.out.ordered(groups.batch), job.out.ordered(free)
        if term.fastest not in (*k[-1:], *lines[1][-1:]):
            term = draft.pack(term, FLOAT32, "it runs along neither side of a tile", *lines, k)
        terms.append(term)
    p = draft.product(job._replace(a=terms[0], b=terms[1], work=FLOAT32), groups)
    p = p._replace(k=ordered_for(p.k, int(job.a.fastest not in groups.k)))
    count, m, n, depth = p.sizes
    depth += -depth % K_MULTIPLE
    prepared = [
        buffer
        for i, free in enumerate((p.m, p.n))
        for buffer in _prepare(
            draft, p[:2][i], _of((*p.batch, *free), i), _of(p.k, i), depth, device
        )
    ]
    tile = Tile(128, 128, 64 if device.shared_bytes >= 200_000 else 32, FLOAT16, warps=8)
    tiles = count * -(-m // tile.rows) * -(-n // tile.columns)
    tiles += -tiles % device.multiprocessors
    flops = 3 * 2 * tiles * tile.rows * tile.columns * depth
    seconds = LAUNCH_SECONDS + flops / (0.8 * device.flop_rate(FLOAT16))
    draft.steps.append(SplitProduct(p, tuple(prepared), tile, engine="triton", seconds=seconds))


def _of(axes: Axes, position: int) -> Axes:
    return tuple(Axis(extent, (strides[position],)) for extent, strides in axes)


def runs_along_k(step: Split) -> bool:
    return fastest_stride(step.k, 0) <= fastest_stride(step.lines, 0)


def _prepare(
    draft: Draft, source: Buffer, lines: Axes, k: Axes, depth: int, device: CudaDevice
) -> tuple[Buffer, Buffer]:
    count = volume(lines)
    survey = draft.reserve(f"scales of {source.name}", INT32, 2 * count)
    pieces = draft.reserve(f"pieces of {source.name}", FLOAT16, 2 * count * depth)
    draft.model.add_fill(draft, Fill(survey, (Axis(2 * count, (1,)),), 0))
    nbytes = 4 * count * depth
    reading = nbytes / device.bandwidth
    draft.steps += [
        Split(source, survey, None, lines, k, engine="triton", seconds=LAUNCH_SECONDS + reading),
        Split(
            *(source, survey, pieces, lines, k),
            engine="triton",
            seconds=LAUNCH_SECONDS + 2 * reading,
            copied_bytes=nbytes,
            reason=_REASON,
        ),
    ]
    return survey, pieces


def _as_real(draft: Draft, job: Job, device: CudaDevice) -> None:
    """A complex product is a real one twice as deep and twice as wide."""
    if draft.volume(job.b.strides) > draft.volume(job.a.strides):
        job = job._replace(a=job.b, b=job.a)
    out, groups = job.out, group(job.a, job.b, job.out.strides)
    if (
        job.c is not None
        or job.alpha != ONE
        or out.buffer.conjugated
        or out.buffer.dtype != job.work
    ):
        out = draft.temporary("out'", job.work, out.ordered(out.strides))
    a, b = (
        term
        if term.buffer.dtype == job.work
        else draft.pack(term, job.work, f"it is not {job.work}", term.ordered(term.strides))
        for term in job[:2]
    )
    k_part, n_part = max(draft.extents) + 1, max(draft.extents) + 2
    draft.extents = draft.extents | {k_part: 2, n_part: 2}
    modes = [mode for mode in (*groups.batch, *out.ordered(groups.n)) if mode in b.strides]
    grid = draft.temporary(
        f"{b.buffer.name}'", FLOAT32, [*modes, n_part], a.ordered(groups.k), [k_part]
    )
    # (x + iy)(u + iv) has the real part xu - yv and the imaginary part xv + yu.
    for of_a, of_out in ((0, 0), (0, 1), (1, 0), (1, 1)):
        of_b = of_a ^ of_out
        negate = (of_a & of_b) ^ (of_a & a.buffer.conjugated) ^ (of_b & b.buffer.conjugated)
        offset = 4 * (of_a * grid.strides[k_part] + of_out * grid.strides[n_part])
        strides = {mode: s for mode, s in grid.strides.items() if mode not in (k_part, n_part)}
        cell = grid._replace(buffer=grid.buffer.shifted(offset), strides=strides)
        source = _parts(b)._replace(buffer=b.buffer.part(of_b))
        draft.combine([(source, ONE.negated(bool(negate)))], cell, reason=_REASON)
    add_split(draft, Job(_parts(a, k_part), grid, _parts(out, n_part), FLOAT32), device)
    if out is not job.out:
        addend = [] if job.c is None else [(job.c, job.beta)]
        reason = "a split complex product is scaled afterwards"
        draft.combine([(out, job.alpha), *addend], job.out, job.work, reason=reason)


def _parts(term: Term, *part_modes: int) -> Term:
    """A complex tensor as a real one, with a mode that tells the parts apart."""
    strides = {mode: stride * term.buffer.unit // 4 for mode, stride in term.strides.items()}
    return term._replace(buffer=term.buffer.part(0), strides=strides | dict.fromkeys(part_modes, 1))
