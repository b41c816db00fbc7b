"""What a GEMM is apart from its sizes, described to cuBLASLt once for all shapes."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from layoutbridge.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.cublas.descriptors import handle_of, set_attribute
from layoutbridge.engines.gpu.vendor import DATA_TYPES
from layoutbridge.problem.epilogue import ACTIVATIONS

_Attribute = lt.MatmulDescAttribute
_set = lt.matmul_desc_set_attribute
# Stands in for an address while an algorithm is chosen, which looks only at its alignment.
_ALIGNED = 4096 + PLAN_ALIGNMENT


class Kind(NamedTuple):
    """The types are those of BLAS's A, B and C. ``scales`` counts those of A and B in turn."""

    types: tuple[DType, DType, DType]
    transa: str
    transb: str
    bias: bool = False
    activation: str | None = None
    scales: int = 0
    scales_are_vectors: bool = False
    precision: str = "full"
    adds_to_half: bool = False


class Operation:
    """``pointers`` are the attributes that hold the addresses of the epilogue's tensors."""

    def __init__(self, kind: Kind, index: int) -> None:
        self.kind, self.index, self.handle = kind, index, handle_of(index)
        a = kind.types[0]
        self.size, self.turned = a.itemsize, (kind.transa != "N", kind.transb != "N")
        self.codes = tuple(DATA_TYPES[dtype] for dtype in kind.types)
        self.scale_type = INT32 if a.is_exact else a.accumulator
        names = [
            *("A_SCALE_POINTER", "B_SCALE_POINTER")[: kind.scales],
            *["BIAS_POINTER"] * kind.bias,
        ]
        self.pointers = [int(_Attribute[name]) for name in names]
        # For each class of sizes, the algorithm that serves it.
        self.algorithms: dict[Any, Any] = {}
        self.descriptor = self._describe()
        # Addresses are part of a descriptor, so each thread in flight needs its own.
        self.idle: list[tuple[int, Any]] = []

    def pointing_at(self, addresses: tuple[int, ...]) -> tuple[int, Any]:
        """A descriptor for the epilogue's tensors, which the caller returns to ``idle``."""
        try:
            entry = self.idle.pop()
        except IndexError:
            entry = self._describe(), None
        if entry[1] == addresses:
            return entry
        for attribute, address in zip(self.pointers, addresses, strict=True):
            set_attribute(_set, entry[0], attribute, address, 8)
        return entry[0], addresses

    def _describe(self) -> int:
        kind = self.kind
        descriptor = int(lt.matmul_desc_create(_compute_type(kind), DATA_TYPES[self.scale_type]))
        set_attribute(_set, descriptor, _Attribute.TRANSA, cublas.Operation[kind.transa])
        set_attribute(_set, descriptor, _Attribute.TRANSB, cublas.Operation[kind.transb])
        activation = kind.activation and ACTIVATIONS[kind.activation].cublas
        if name := "_".join(filter(None, [activation, "BIAS" * kind.bias])):
            set_attribute(_set, descriptor, _Attribute.EPILOGUE, lt.Epilogue[name])
        if kind.scales_are_vectors:
            for mode in (_Attribute.A_SCALE_MODE, _Attribute.B_SCALE_MODE):
                set_attribute(_set, descriptor, mode, lt.MatmulMatrixScale.OUTER_VEC_32F)
        for attribute in self.pointers:
            set_attribute(_set, descriptor, attribute, _ALIGNED, 8)
        return descriptor


operation_of = cache(Operation)


def _compute_type(kind: Kind) -> int:
    part, types = kind.types[0].component, cublas.ComputeType
    if part != FLOAT32:
        return int(
            types.COMPUTE_32I
            if part.is_exact
            else types.COMPUTE_64F
            if part == FLOAT64
            else types.COMPUTE_32F
        )
    # The pedantic type is as fast, and no environment variable can turn it into TF32.
    return int(
        types.COMPUTE_32F_FAST_TF32 if kind.precision == "tf32" else types.COMPUTE_32F_PEDANTIC
    )
