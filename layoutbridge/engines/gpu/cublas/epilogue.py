"""Which epilogues cuBLASLt applies within a GEMM, and what it needs of their tensors."""

from __future__ import annotations

from layoutbridge.core.dtypes import FLOAT32, fits_kind
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.layout import PLAN_ALIGNMENT, alignment_of, compact_strides
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, Buffer
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import EPILOGUE, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.problem.epilogue import ACTIVATIONS

_VECTOR_SCALES_SINCE = 120900


def adds_to_half(product: Product) -> bool:
    """The fastest kernels round such a product before they add ``c``, so they are avoided."""
    return product.c is not None and product.out.dtype.itemsize == 2


def alignments(product: Product) -> tuple[int, ...]:
    """The bytes that cuBLAS may take to divide the address of each ``a``, ``b`` and ``out``."""
    # The kernels that round twice all need 16 bytes.
    limit = 8 if adds_to_half(product) else PLAN_ALIGNMENT
    found = [
        alignment_of(limit, x.alignment, *(axis.strides[i] * x.unit for axis in product.batch))
        for i, x in enumerate(product.matrices)
    ]
    return found[0], found[1], min(found[2], (product.c or product.out).alignment)


def with_tidy_scales(builder: PlanBuilder, work: Contraction) -> Contraction:
    """It takes aligned float32 scales: numbers, or else one vector along m and one along n."""
    scales, groups = work.epilogue.scales, work.groups
    moving = [{mode for mode in x.strides if x.strides[mode]} for x in scales]
    wanted: list[tuple[Term | None, list[int]]] = [(scale, []) for scale in scales]
    if any(moving):
        # A number takes whichever side the vector leaves.
        left = sorted(zip(scales, moving, strict=True), key=lambda pair: not pair[1])
        sides = [work.out.ordered(groups.m), work.out.ordered(groups.n)]
        wanted = []
        for scale, modes in left:
            side = next((side for side in sides if side and modes <= {*side}), None)
            if side is None:
                raise NotApplicable("its scales run along the rows or the columns of one matrix")
            sides.remove(side)
            wanted.append((scale, side))
        wanted += [(None, side) for side in sides]
    tidy = tuple(_tidy(builder, scale, modes) for scale, modes in wanted)
    return work._replace(epilogue=work.epilogue._replace(scales=tidy))


def _tidy(builder: PlanBuilder, scale: Term | None, modes: list[int]) -> Term:
    scale = scale or builder.constant(1, FLOAT32)
    buffer, strides = scale.buffer, tuple(scale.strides.get(mode, 0) for mode in modes)
    plain = buffer.dtype == FLOAT32 and buffer.alignment == PLAN_ALIGNMENT and not scale.negated
    if plain and strides == compact_strides([builder.extents[mode] for mode in modes]):
        return scale
    if not fits_kind(buffer.dtype, FLOAT32) or buffer.dtype.itemsize > FLOAT32.itemsize:
        raise NotApplicable(f"its scales are float32, and {buffer.name} is {buffer.dtype}")
    return builder.pack(scale, FLOAT32, "cuBLAS takes aligned, compact float32 scales", modes)


def _runs_along(product: Product, position: int, line: Axes) -> bool:
    """Whether a tensor is a compact vector along this axis, and constant along the others."""
    return bool(line) and all(x.strides[position] == (x in line) for x in product.kept)


def blas_scales(product: Product, g: GemmArgs) -> tuple[tuple[Buffer, ...], bool]:
    """The scales of BLAS's A and then of its B, and whether they are vectors."""
    scales = dict(enumerate(product.epilogue.scales, EPILOGUE))
    if not any(axis.strides[i] for i in scales for axis in product.kept):
        return tuple(scales.values()), False
    sides = (product.n, product.m) if g.swapped else (product.m, product.n)
    return tuple(scales[i] for x in sides for i in scales if _runs_along(product, i, x)), True


def require_fusable(product: Product, g: GemmArgs, tables: bool, device: CudaDevice) -> None:
    if not product.epilogue:
        return
    (scales, bias, activation), dtype = product.epilogue, product.out.dtype
    steps = (x * dtype.itemsize for x in (g.m, g.ldc))
    if dtype.accumulator != FLOAT32 or adds_to_half(product):
        raise NotApplicable("it fuses an epilogue only into float32, or half types without c")
    if (
        tables
        or len(product.batch) > 1
        or alignment_of(*alignments(product), *steps) < PLAN_ALIGNMENT
    ):
        raise NotApplicable("it fuses an epilogue only into one aligned, strided batch")
    if activation and ACTIVATIONS[activation].cublas is None:
        raise NotApplicable(f"it has no {activation}")
    lines = g.k, g.lda, g.ldb, g.n * (g.transb != "N")
    if activation == "gelu" and dtype.itemsize == 2 and any(2 * x % PLAN_ALIGNMENT for x in lines):
        raise NotApplicable("unless its operands are aligned, it rounds to half before GELU")
    ordered, vectors = blas_scales(product, g)
    if vectors and (
        len(ordered) != 2
        or product.batch
        or device.capability != (9, 0)
        or device.cublas_version < _VECTOR_SCALES_SINCE
        or activation
    ):
        raise NotApplicable("it takes vectors of scales only for one plain matrix, on Hopper")
    # There is one bias for each row of BLAS's result.
    if bias is not None and not (
        (bias.dtype, bias.alignment) == (dtype, PLAN_ALIGNMENT)
        and _runs_along(product, EPILOGUE + len(scales), product.n if g.swapped else product.m)
        and not (product.a.dtype.is_float8 and dtype == FLOAT32)
    ):
        raise NotApplicable("it takes only an aligned bias of the result's type, along its rows")
