"""Choose a GEMM algorithm, avoiding the known defects."""

from __future__ import annotations

from array import array
from functools import cache
from typing import Any

from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType, Status

from layoutbridge.core.dtypes import FLOAT32
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.cuda.driver import device_attribute, outside_capture
from layoutbridge.engines.gpu.cublas.descriptors import set_attribute
from layoutbridge.engines.gpu.cublas.operation import Kind, Operation
from layoutbridge.engines.gpu.device import INT32_MAX
from layoutbridge.engines.gpu.vendor import DATA_TYPES, WORKSPACE_LIMIT
from layoutbridge.engines.registry import Unavailable

_Preference = lt.MatmulPreferenceAttribute
_Config = lt.MatmulAlgoConfigAttribute
# A heuristic result in words: the algorithm, and then the bytes of its workspace.
_RESULT_WORDS = lt.matmul_heuristic_result_dtype.itemsize // 8
_WORKSPACE = lt.matmul_heuristic_result_dtype.fields["workspace_size"][1] // 8
_NO_RESULT = array("q", [0] * _RESULT_WORDS)
# Asking for more candidates takes longer, and the first is nearly always sound.
_CANDIDATES = (1, 8, 128)

# This algorithm is wrong for some uneven splits of k, and for rows over 2**31 bytes apart.
# It also rounds a product to a half type before it adds c.
_DEFECTIVE = 66
_SPLIT_GRAIN = 128
# With so many results it beats the other algorithms even if k is left whole.
_WIDE_RESULT = 1 << 18
# On these capabilities it is also wrong beside another stream's kernel that uses tensor memory.
_TENSOR_MEMORY = (10, 11)
# Most algorithms round a product to a half type, and leave GELU to a second kernel. They do the
# same with a bias if k is split. These do not: with GELU, by whether k is split, and with a bias.
_FUSING_GELU = {False: (12, 21, 66), True: (66,)}
_FUSING_SPLIT_BIAS = (14, 66)
# This float32 algorithm takes a third less host time than the usual ones.
_QUICK = 16
_TINY = 80
_SHORT_SUM, _BRIEF = 256, 1 << 24


class Choice:
    """An algorithm, which lies at ``address``."""

    __slots__ = ("_words", "address", "is_defective", "splits", "workspace")

    def __init__(self, words: array[int]) -> None:
        self._words, self.address, self.workspace = words, words.buffer_info()[0], words[_WORKSPACE]
        self.is_defective = self._read(_Config.ID) == _DEFECTIVE
        self.splits = self._read(_Config.SPLITK_NUM)

    def _read(self, attribute: int) -> int:
        value, written = array("i", [0]), array("q", [0])
        lt.matmul_algo_config_get_attribute(
            self.address, attribute, value.buffer_info()[0], 4, written.buffer_info()[0]
        )
        return value[0]

    def rounds_once(self, kind: Kind) -> bool:
        if kind.types[2].itemsize != 2:
            return True
        number, split = self._read(_Config.ID), self.splits not in (0, 1)
        if kind.activation == "gelu":
            return number in _FUSING_GELU[split]
        return not (split and kind.bias) or number in _FUSING_SPLIT_BIAS

    def is_sound(self, operation: Operation, dimensions: Any) -> bool:
        if not self.is_defective:
            return True
        _, _, k, lda, ldb, ldc, _, _ = dimensions
        even = self.splits in (0, 1) or (self.splits > 1 and k % (self.splits * _SPLIT_GRAIN) == 0)
        near = max(lda, ldb, ldc) * operation.kind.types[2].itemsize <= INT32_MAX
        return (
            even
            and near
            and not (operation.kind.adds_to_half or _has_tensor_memory(operation.index))
        )

    def split_evenly(self, k: int) -> None:
        """Fewer parts, if only one, need less workspace."""
        self.splits = next((s for s in range(self.splits, 1, -1) if k % (s * _SPLIT_GRAIN) == 0), 1)
        setter = lt.matmul_algo_config_set_attribute
        set_attribute(setter, self.address, _Config.SPLITK_NUM, self.splits)
        if self.splits == 1:
            set_attribute(setter, self.address, _Config.REDUCTION_SCHEME, lt.ReductionScheme.NONE)

    def workspace_for(self, operation: Operation, layouts: Any) -> int | None:
        """``None`` if it cannot serve these layouts. The library does not check addresses."""
        result, c = _NO_RESULT[:], layouts.c
        try:
            lt.matmul_algo_check(
                operation.handle, operation.descriptor, layouts.a, layouts.b, c, c, self.address,
                result.buffer_info()[0],
            )  # fmt: skip
        except lt.cuBLASLtError:
            return None
        return result[_WORKSPACE] if result[_WORKSPACE] <= WORKSPACE_LIMIT else None


@cache
def _has_tensor_memory(index: int) -> bool:
    return device_attribute(index, "COMPUTE_CAPABILITY_MAJOR") in _TENSOR_MEMORY


@cache
def _preference(aligned: tuple[int, int, int], workspace: int) -> int:
    preference, setter = int(lt.matmul_preference_create()), lt.matmul_preference_set_attribute
    set_attribute(setter, preference, _Preference.MAX_WORKSPACE_BYTES, workspace, 8)
    # The other schemes would keep partial sums in the output's type.
    set_attribute(
        setter, preference, _Preference.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE
    )
    for name, value in zip("ABCD", (*aligned, aligned[-1]), strict=True):
        set_attribute(setter, preference, _Preference[f"MIN_ALIGNMENT_{name}_BYTES"], value)
    return preference


def choose(
    operation: Operation, layouts: Any, dimensions: Any, aligned: tuple[int, int, int]
) -> Choice:
    """The library's first choice that is sound."""
    m, n, k, *_ = dimensions
    # Without workspace k is not split, which for such a product would only add a launch.
    brief = k <= _SHORT_SUM and m * n * k * dimensions.batch <= _BRIEF
    room = 0 if brief and operation.kind.types[0].itemsize > 1 else WORKSPACE_LIMIT
    with outside_capture():
        if min(aligned) == PLAN_ALIGNMENT and (quick := _quick(operation, layouts, dimensions)):
            return quick
        tries = [(room, count) for count in _CANDIDATES]
        if room:
            # A tile that was meant for a split would leave most processors idle without one.
            tries.insert(1 if m * n >= _WIDE_RESULT else len(tries), (0, 1))
        for workspace, count in tries:
            candidates = _candidates(operation, layouts, _preference(aligned, workspace), count)
            candidates = [x for x in candidates if x.rounds_once(operation.kind)]
            for candidate in candidates:
                if candidate.is_sound(operation, dimensions):
                    return candidate
            for candidate in candidates if count > 1 else ():
                candidate.split_evenly(dimensions.k)
                if candidate.is_sound(operation, dimensions):
                    return candidate
    raise Unavailable("cublas", f"cuBLAS has no sound algorithm for {dimensions}.", quiet=True)


def _candidates(operation: Operation, layouts: Any, preference: int, count: int) -> list[Choice]:
    results, found = _NO_RESULT * count, array("i", [0])
    try:
        lt.matmul_algo_get_heuristic(
            operation.handle, operation.descriptor, layouts.a, layouts.b, layouts.c, layouts.c,
            preference, count, results.buffer_info()[0], found.buffer_info()[0],
        )  # fmt: skip
    except lt.cuBLASLtError as error:
        if error.status != Status.NOT_SUPPORTED:
            raise
        return []
    starts = range(0, found[0] * _RESULT_WORDS, _RESULT_WORDS)
    return [Choice(results[start : start + _RESULT_WORDS]) for start in starts]


def _quick(operation: Operation, layouts: Any, dimensions: Any) -> Choice | None:
    """A tiny product takes as long as its launch, which the library's own choice ignores."""
    (m, n, k, *_), kind = dimensions, operation.kind
    tiny = max(m, n, k) <= _TINY and min(m, n) > 16 and dimensions.batch == 1
    if not tiny or kind.types[0] != FLOAT32 or kind.bias or kind.activation:
        return None
    words, compute = _NO_RESULT[:], ComputeType.COMPUTE_32F_PEDANTIC
    try:
        types = [DATA_TYPES[FLOAT32]] * 5
        lt.matmul_algo_init(operation.handle, compute, *types, _QUICK, words.buffer_info()[0])
    except lt.cuBLASLtError:
        return None
    return quick if (quick := Choice(words)).workspace_for(operation, layouts) == 0 else None
