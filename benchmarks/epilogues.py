"""Fused epilogues and 8-bit types, against nvmath's planned Matmul or torch. GPU only."""

import torch

import layoutbridge as lb
from benchmarks.calls import race_calls


def run(device, arguments):
    if device != "cuda":
        return []
    from nvmath.linalg.advanced import Matmul, MatmulEpilog

    def planned(a, b, bias, activation):
        # nvmath's bias runs along the rows of its result, so it computes the transpose.
        operation = Matmul(b.T, a.T)
        operation.plan(
            epilog=MatmulEpilog[f"{activation}_bias".upper()], epilog_inputs={"bias": bias}
        )
        return lambda: lb.matmul(a, b, bias=bias, activation=activation), operation.execute

    size = 4096 if arguments.random is None else 16 * (200 + arguments.random * 37 % 100)
    x, w = (torch.randn(size, size, device=device) for _ in range(2))
    pairs = {
        f"{dtype} bias and {activation}, nvmath Matmul": planned(
            *(t.to(getattr(torch, dtype)) for t in (x, w.T, x[0])), activation
        )
        for dtype in ("float16", "float32")
        for activation in ("relu", "gelu")
    }
    p, q = x.to(torch.int8), w.to(torch.int8).T
    pairs["int8 to int32, torch._int_mm"] = (
        lambda: lb.matmul(p, q, dtype="int32"),
        lambda: torch._int_mm(p, q),
    )
    u, v, scale = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn).T, x[0, 0].abs()
    pairs["float8 with scales, torch._scaled_mm"] = (
        lambda: lb.matmul(u, v, scale_a=scale, scale_b=scale, dtype="bfloat16"),
        lambda: torch._scaled_mm(u, v, scale, scale, out_dtype=torch.bfloat16),
    )
    rows, columns = x[:, :1].abs(), x[:1].abs()
    pairs["float8 with row and column scales, torch._scaled_mm"] = (
        lambda: lb.matmul(u, v, scale_a=rows, scale_b=columns, dtype="bfloat16"),
        lambda: torch._scaled_mm(u, v, rows, columns, out_dtype=torch.bfloat16),
    )
    return race_calls(pairs, device)
