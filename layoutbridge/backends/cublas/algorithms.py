"""Choose a GEMM algorithm, round the known defects."""

from __future__ import annotations

from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from layoutbridge.backends.cublas.descriptors import set_attribute
from layoutbridge.backends.vendor import (
    WORKSPACE_LIMIT,
    Descriptors,
)
from layoutbridge.errors import BackendError
from layoutbridge.planning.cublas import adds_to_half
from layoutbridge.planning.cuda_device import INT32_MAX
from layoutbridge.planning.steps import Gemm

_Preference = lt.MatmulPreferenceAttribute
_Config = lt.MatmulAlgoConfigAttribute
_CANDIDATES = 8

# This algorithm is wrong for some uneven splits of k, and for rows over 2**31 bytes apart.
# It also rounds a product to a half type before it adds c.
_DEFECTIVE = 66
_SPLIT_GRAIN = 128


def choose_algorithm(
    owner: Descriptors, described: tuple[int, ...], step: Gemm, aligned: tuple[int, int, int]
) -> np.ndarray[Any, Any]:
    """The library's first choice that is safe, as an array of one heuristic result."""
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
    results, found = np.zeros(_CANDIDATES, lt.matmul_heuristic_result_dtype), np.zeros(1, "i4")
    lt.matmul_algo_get_heuristic(
        *described, preference, _CANDIDATES, results.ctypes.data, found.ctypes.data
    )
    candidates = [results[i : i + 1].copy() for i in range(found[0])]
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
    raise BackendError(f"cuBLAS has no sound algorithm for the step '{step}'.")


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
