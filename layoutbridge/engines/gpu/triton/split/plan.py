"""``precision="split"``: float32 products on tensor cores, from pairs of float16 pieces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from layoutbridge.core.dtypes import FLOAT16, FLOAT32, INT32
from layoutbridge.engines.gpu.device import LAUNCH_SECONDS, CudaDevice
from layoutbridge.engines.gpu.triton.direct.plan import fastest_stride, ordered_for
from layoutbridge.engines.gpu.triton.tiled.plan import Tile
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import Contraction, PlanBuilder
from layoutbridge.planning.modes import Term, group
from layoutbridge.planning.step import ONE, Axes, Axis, Buffer, Fill, ProductStep, Step, volume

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
    kernel: ClassVar[str] = "split.pieces"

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
class SplitProduct(ProductStep):
    """``prepared`` holds the survey and the pieces of ``a``, then those of ``b``."""

    prepared: tuple[Buffer, ...]
    tile: Tile
    kernel: ClassVar[str] = "split.kernel"

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        p = self.product
        return (p.a, p.b, p.out, *(() if p.c is None else (p.c,)), *self.prepared)

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, from float16 pieces"


def add_split(builder: PlanBuilder, contraction: Contraction, device: CudaDevice) -> None:
    groups = group(contraction.a, contraction.b, contraction.out.strides)
    if builder.volume(groups.k) < LEAST_K:
        raise BackendError(f"precision='split' applies from k = {LEAST_K}.")
    if contraction.c is not None and contraction.c.buffer.dtype != contraction.out.buffer.dtype:
        raise BackendError("precision='split' needs c and out of one type.")
    if contraction.work.kind == "c":
        _as_real(builder, contraction, device)
        return
    # The result decides the order of m and n. An operand that runs against it is turned first.
    k = (contraction.a if contraction.a.fastest in groups.k else contraction.b).ordered(groups.k)
    terms = []
    for term, free in ((contraction.a, groups.m), (contraction.b, groups.n)):
        lines = contraction.out.ordered(groups.batch), contraction.out.ordered(free)
        if term.fastest not in (*k[-1:], *lines[1][-1:]):
            term = builder.pack(term, FLOAT32, "it runs along neither side of a tile", *lines, k)
        terms.append(term)
    p = builder.product(contraction._replace(a=terms[0], b=terms[1], work=FLOAT32), groups)
    p = p._replace(k=ordered_for(p.k, int(contraction.a.fastest not in groups.k)))
    count, m, n, depth = p.sizes
    depth += -depth % K_MULTIPLE
    prepared = [
        buffer
        for i, free in enumerate((p.m, p.n))
        for buffer in _prepare(
            builder, p[:2][i], _of((*p.batch, *free), i), _of(p.k, i), depth, device
        )
    ]
    tile = Tile(128, 128, 64 if device.shared_bytes >= 200_000 else 32, FLOAT16, warps=8)
    tiles = count * -(-m // tile.rows) * -(-n // tile.columns)
    tiles += -tiles % device.multiprocessors
    flops = 3 * 2 * tiles * tile.rows * tile.columns * depth
    seconds = LAUNCH_SECONDS + flops / (0.8 * device.flop_rate(FLOAT16))
    builder.steps.append(SplitProduct(p, tuple(prepared), tile, engine="triton", seconds=seconds))


def _of(axes: Axes, position: int) -> Axes:
    return tuple(Axis(extent, (strides[position],)) for extent, strides in axes)


def runs_along_k(step: Split) -> bool:
    return fastest_stride(step.k, 0) <= fastest_stride(step.lines, 0)


def _prepare(
    builder: PlanBuilder, source: Buffer, lines: Axes, k: Axes, depth: int, device: CudaDevice
) -> tuple[Buffer, Buffer]:
    count = volume(lines)
    survey = builder.reserve(f"scales of {source.name}", INT32, 2 * count)
    pieces = builder.reserve(f"pieces of {source.name}", FLOAT16, 2 * count * depth)
    builder.model.add_fill(builder, Fill(survey, (Axis(2 * count, (1,)),), 0))
    nbytes = 4 * count * depth
    reading = nbytes / device.bandwidth
    builder.steps += [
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


def _as_real(builder: PlanBuilder, contraction: Contraction, device: CudaDevice) -> None:
    """A complex product is a real one twice as deep and twice as wide."""
    if builder.volume(contraction.b.strides) > builder.volume(contraction.a.strides):
        contraction = contraction._replace(a=contraction.b, b=contraction.a)
    out, groups = contraction.out, group(contraction.a, contraction.b, contraction.out.strides)
    if (
        contraction.c is not None
        or contraction.alpha != ONE
        or out.buffer.conjugated
        or out.buffer.dtype != contraction.work
    ):
        out = builder.temporary("out'", contraction.work, out.ordered(out.strides))
    a, b = (
        term
        if term.buffer.dtype == contraction.work
        else builder.pack(
            term, contraction.work, f"it is not {contraction.work}", term.ordered(term.strides)
        )
        for term in contraction[:2]
    )
    k_part, n_part = max(builder.extents) + 1, max(builder.extents) + 2
    builder.extents = builder.extents | {k_part: 2, n_part: 2}
    modes = [mode for mode in (*groups.batch, *out.ordered(groups.n)) if mode in b.strides]
    grid = builder.temporary(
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
        builder.combine([(source, ONE.negated(bool(negate)))], cell, reason=_REASON)
    add_split(builder, Contraction(_parts(a, k_part), grid, _parts(out, n_part), FLOAT32), device)
    if out is not contraction.out:
        addend = [] if contraction.c is None else [(contraction.c, contraction.beta)]
        reason = "a split complex product is scaled afterwards"
        builder.combine(
            [(out, contraction.alpha), *addend], contraction.out, contraction.work, reason=reason
        )


def _parts(term: Term, *part_modes: int) -> Term:
    """A complex tensor as a real one, with a mode that tells the parts apart."""
    strides = {mode: stride * term.buffer.unit // 4 for mode, stride in term.strides.items()}
    return term._replace(buffer=term.buffer.part(0), strides=strides | dict.fromkeys(part_modes, 1))
