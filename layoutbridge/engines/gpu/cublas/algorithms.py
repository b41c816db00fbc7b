"""Choose a GEMM algorithm, round the known defects."""

from __future__ import annotations

from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import ComputeType

from layoutbridge.core.dtypes import FLOAT32
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.cuda.driver import device_attribute
from layoutbridge.engines.gpu.cublas.descriptors import set_attribute
from layoutbridge.engines.gpu.cublas.epilogue import adds_to_half
from layoutbridge.engines.gpu.device import INT32_MAX
from layoutbridge.engines.gpu.vendor import (
    DATA_TYPES,
    WORKSPACE_LIMIT,
    Descriptors,
)
from layoutbridge.engines.registry import Unavailable
from layoutbridge.planning.step import Gemm

_Preference = lt.MatmulPreferenceAttribute
_Config = lt.MatmulAlgoConfigAttribute
_CANDIDATES = 8

# This algorithm is wrong for some uneven splits of k, and for rows over 2**31 bytes apart.
# It also rounds a product to a half type before it adds c.
_DEFECTIVE = 66
# On these capabilities it is also wrong beside another stream's kernel that uses tensor memory.
_TENSOR_MEMORY = (10, 11)
_SPLIT_GRAIN = 128
# This float32 algorithm takes a third less host time than the usual ones.
_QUICK = 16
_TINY = 80


def choose_algorithm(
    owner: Descriptors,
    described: tuple[int, ...],
    step: Gemm,
    index: int,
    aligned: tuple[int, int, int],
) -> np.ndarray[Any, Any]:
    """The library's first choice that is safe, as an array of one heuristic result."""
    # The library's check of an algorithm does not cover alignment.
    if min(aligned) == PLAN_ALIGNMENT and (quick := _quick_to_launch(described, step)) is not None:
        return quick
    preference = owner.own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
    for attribute, value, kind in (
        (_Preference.MAX_WORKSPACE_BYTES, WORKSPACE_LIMIT, "u8"),
        # The other schemes would keep partial sums in the output's type.
        (_Preference.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE, "u4"),
        (_Preference.MIN_ALIGNMENT_A_BYTES, aligned[0], "u4"),
        (_Preference.MIN_ALIGNMENT_B_BYTES, aligned[1], "u4"),
        (_Preference.MIN_ALIGNMENT_C_BYTES, aligned[2], "u4"),
        (_Preference.MIN_ALIGNMENT_D_BYTES, aligned[2], "u4"),
    ):
        set_attribute(lt.matmul_preference_set_attribute, preference, attribute, value, kind)
    shunned = device_attribute(index, "COMPUTE_CAPABILITY_MAJOR") in _TENSOR_MEMORY
    wanted = _CANDIDATES * (16 if shunned else 1)
    results, found = np.zeros(wanted, lt.matmul_heuristic_result_dtype), np.zeros(1, "i4")
    lt.matmul_algo_get_heuristic(
        *described, preference, wanted, results.ctypes.data, found.ctypes.data
    )
    candidates = [results[i : i + 1].copy() for i in range(found[0])]
    if shunned:
        candidates = [x for x in candidates if _read_config(x, _Config.ID) != _DEFECTIVE]
    for candidate in candidates:
        if _is_safe(candidate, step):
            return candidate
    # Every choice splits k unevenly. Splitting it evenly, if only in one, needs less workspace.
    for candidate in candidates:
        k, splits = step.arguments.k, _read_config(candidate, _Config.SPLITK_NUM)
        even = next((s for s in range(splits, 1, -1) if k % (s * _SPLIT_GRAIN) == 0), 1)
        setter, algorithm = lt.matmul_algo_config_set_attribute, candidate.ctypes.data
        set_attribute(setter, algorithm, _Config.SPLITK_NUM, even, "i4")
        if even == 1:
            set_attribute(
                setter, algorithm, _Config.REDUCTION_SCHEME, lt.ReductionScheme.NONE, "u4"
            )
        if _is_safe(candidate, step):
            return candidate
    raise Unavailable("cublas", f"cuBLAS has no sound algorithm for the step '{step}'.", quiet=True)


def _quick_to_launch(described: tuple[int, ...], step: Gemm) -> np.ndarray[Any, Any] | None:
    """A tiny product takes as long as its launch, which the library's own choice ignores."""
    p, g = step.product, step.arguments
    tiny = max(g.m, g.n, g.k) <= _TINY and min(g.m, g.n) > 16
    if not tiny or p.a.dtype != FLOAT32 or p.batch or p.epilogue:
        return None
    result, single = np.zeros(1, lt.matmul_heuristic_result_dtype), DATA_TYPES[FLOAT32]
    algorithm = result["algo"].copy()
    try:
        compute = ComputeType.COMPUTE_32F_PEDANTIC
        lt.matmul_algo_init(described[0], compute, *[single] * 5, _QUICK, algorithm.ctypes.data)
        lt.matmul_algo_check(*described, algorithm.ctypes.data, result.ctypes.data)
    except lt.cuBLASLtError:
        return None
    result["algo"] = algorithm
    return result


def _read_config(candidate: np.ndarray[Any, Any], attribute: int) -> int:
    value, written = np.zeros(1, "i4"), np.zeros(1, "u8")
    lt.matmul_algo_config_get_attribute(
        candidate.ctypes.data, attribute, value.ctypes.data, value.nbytes, written.ctypes.data
    )
    return int(value[0])


def _is_safe(candidate: np.ndarray[Any, Any], step: Gemm) -> bool:
    if _read_config(candidate, _Config.ID) != _DEFECTIVE:
        return True
    g, splits = step.arguments, _read_config(candidate, _Config.SPLITK_NUM)
    even = splits in (0, 1) or (splits > 1 and g.k % (splits * _SPLIT_GRAIN) == 0)
    near = max(g.lda, g.ldb, g.ldc) * step.product.out.dtype.itemsize <= INT32_MAX
    return even and near and not adds_to_half(step.product)
