"""Contractions as people in each field write them, with any number of operands and mixed types."""

import time
from functools import partial, reduce
from statistics import geometric_mean

import numpy as np
import opt_einsum
import torch

import layoutbridge as lb
from benchmarks.cases import field_cases
from benchmarks.peers import exact_jax
from benchmarks.race import IDLE_SECONDS
from benchmarks.timing import finish_on, seconds_per_call

TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.complex64: 1e-4}
# On a GPU, torch cannot walk more axes than this unless they fold.
_MOST_AXES = 25


def operands_of(case, device):
    def draw(shape, dtype):
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape, dtype=dtype, device=device)
        return torch.randint(0, 100, shape, dtype=dtype, device=device)

    return [draw(s, getattr(torch, x)) for s, x in zip(case.shapes, case.dtypes, strict=True)]


def peers_of(case, tensors):
    """Each gives a new row-major result. torch needs its operands cast to one type first."""
    subscripts, common = case.subscripts, reduce(torch.promote_types, [x.dtype for x in tensors])
    path = opt_einsum.contract_path(subscripts, *case.shapes, shapes=True)[0]
    expression = opt_einsum.contract_expression(subscripts, *case.shapes, optimize=path)
    steps = ["einsum_path", *path]

    def on_torch(contract):
        return lambda: contract(*(x.to(common) for x in tensors)).contiguous()

    def on_arrays(module, optimize):
        arrays = [module.from_dlpack(x) for x in tensors]
        einsum = partial(module.einsum, subscripts, *arrays, optimize=optimize)
        return lambda: module.ascontiguousarray(einsum())

    def with_cupy():
        import cupy

        return on_arrays(cupy, steps)

    def with_cutensor(layout):
        from nvmath.tensor import BinaryContraction, TernaryContraction

        kind = {2: BinaryContraction, 3: TernaryContraction}[len(tensors)]
        operation = kind(subscripts, *tensors, options={"result_layout": layout})
        operation.plan()
        return lambda: operation.execute().contiguous()

    def with_tblis():
        import pytblis

        if len({x.dtype for x in tensors}) > 1 or common.itemsize < 4:
            raise TypeError("pytblis would hand these types to NumPy")
        arrays = [x.numpy() for x in tensors]
        return lambda: np.ascontiguousarray(pytblis.einsum(subscripts, *arrays, optimize=steps))

    peers = {"torch einsum": partial(on_torch, partial(torch.einsum, subscripts))}
    if len(tensors) > 2:
        peers["opt_einsum"] = partial(on_torch, expression)
    if tensors[0].is_cuda:
        layouts = (
            {"cutensor": "C", "cutensor, copied": "optimized"} if len(tensors) in (2, 3) else {}
        )
        planned = {name: partial(with_cutensor, layout) for name, layout in layouts.items()}
        return peers | {"cupy": with_cupy} | planned
    numpy = partial(on_arrays, np, steps)
    return peers | {"numpy einsum": numpy, "pytblis": with_tblis}


def compiled_peers_of(case, tensors):
    common = reduce(torch.promote_types, [x.dtype for x in tensors])

    def with_jax():
        jax = exact_jax()
        arrays = [jax.dlpack.from_dlpack(x) for x in tensors]
        return partial(jax.jit(partial(jax.numpy.einsum, case.subscripts)), *arrays)

    def with_inductor():
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *xs: torch.einsum(case.subscripts, *[x.to(common) for x in xs]).contiguous()
        )
        return partial(compiled, *tensors)

    return {"jax.jit": with_jax} | ({"torch.compile": with_inductor} if tensors[0].is_cuda else {})


def _is_right(result, reference, dtype):
    result = lb.convert(result, "torch", allow_writable=True).to(reference.dtype)
    error = torch.linalg.vector_norm(result - reference)
    return bool(error <= TOLERANCE.get(dtype, 1e-12) * torch.linalg.vector_norm(reference))


def race(case, device, arguments):
    tensors, finish = operands_of(case, device), finish_on(device)
    common = reduce(torch.promote_types, [x.dtype for x in tensors])
    wide = torch.promote_types(common, torch.float32)
    reference = opt_einsum.contract(case.subscripts, *(x.to(wide) for x in tensors))
    if reference.ndim > _MOST_AXES:
        reference = torch.from_numpy(np.ascontiguousarray(reference.cpu())).to(device)
    on_numpy = device == "cpu" and not arguments.torch
    operands = [lb.convert(x, "numpy") for x in tensors] if on_numpy else tensors
    calls, out = {"ours": partial(lb.einsum, case.subscripts, *operands, **arguments.options)}, []
    start = time.perf_counter()
    finish(result := calls["ours"]())
    first = time.perf_counter() - start
    if not _is_right(result, reference, common):
        raise SystemExit(f"layoutbridge is wrong on {case}")
    compiled = compiled_peers_of(case, tensors) if arguments.compiled else {}
    for name, prepare in (peers_of(case, tensors) | compiled).items():
        try:
            call = prepare()
            right = _is_right(call(), reference, common)
        except Exception:  # A peer that is missing or refuses the types is out of the race.
            right = False
        calls.update({name: call}) if right else out.append(name)
    times = {}
    for name in [*calls, *reversed(calls)]:
        time.sleep(IDLE_SECONDS[device])
        taken = 1e6 * seconds_per_call(calls[name], finish, arguments.seconds / 2)
        times[name] = min(taken, times.get(name, taken))
    row = {"name": case.name, "first ms": 1e3 * first, "ours": times.pop("ours"), "out": out}
    row["compiled"] = {name: times.pop(name) for name in compiled if name in times}
    return row | {"eager": times}


def run(device, arguments):
    cases = field_cases(device, arguments.random)
    cases = [case for case in cases if not arguments.only or case.name in arguments.only]
    if not cases:
        return []
    print(f"\n{device} field: times in us; a ratio above 1 means that layoutbridge is faster\n")
    rows, ratios = [], {"best eager": []} | ({"best of all": []} if arguments.compiled else {})
    peers = "".join(f"{label} | ratio | " for label in ratios)
    print(f"| case | ours | first call ms | {peers}missing, failed or inaccurate |")
    print("|---" * (4 + 2 * len(ratios)) + "|")
    for case in cases:
        rows.append(row := race(case, device, arguments))
        cells = [case.name, f"{row['ours']:.0f}", f"{row['first ms']:.0f}"]
        pools = row["eager"], row["eager"] | row["compiled"]
        for values, times in zip(ratios.values(), pools, strict=False):
            best = min(times, key=times.get)
            values.append(times[best] / row["ours"])
            cells += [f"{times[best]:.0f} {best}", f"{values[-1]:.2f}"]
        print("|", " | ".join([*cells, ", ".join(row["out"])]), "|", flush=True)
    print()
    for label, values in ratios.items():
        print(
            f"against {label}: geometric mean {geometric_mean(values):.2f}, worst {min(values):.2f}"
        )
    return rows
