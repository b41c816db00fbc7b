"""Time one suite of products against the peers, and print the ratios."""

import sys
import time
from functools import cache, partial
from statistics import geometric_mean

import torch

import layoutbridge as lb
from benchmarks.peers import as_einsum, compiled_peers, eager_peers
from benchmarks.timing import finish_on, seconds_per_call

# Long enough for one library's spinning threads to fall asleep before the next is timed.
IDLE_SECONDS = {"cpu": 0.15, "cuda": 0.005}
TOLERANCE = {"float16": 5e-3, "float32": 1e-4}


def random_tensor(shape, dtype, device):
    dtype = getattr(torch, dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randint(-100, 100, shape, dtype=dtype, device=device)


@cache
def ceilings(device, dtype):
    """Measured flops a second of a dense product, and bytes a second of a copy."""
    size, finish = 4096 if device == "cuda" else 1024, finish_on(device)
    x = random_tensor((size, size), dtype, device)
    source = torch.ones(16 * size * size, device=device)
    target = source.clone()
    dense = (x, x) if device == "cuda" else (x.numpy(), x.numpy())
    # A library's first call, and an idle device's clock, would both lower the rate.
    for _ in range(2):
        seconds_per_call(lambda: dense[0] @ dense[1], finish, 0.05)
    flops = 2 * size**3 / seconds_per_call(lambda: dense[0] @ dense[1], finish, 0.05)
    return flops, 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source), finish, 0.05)


def roofline(case, a, b, result, device):
    subscripts, x, y = as_einsum(case, a, b)
    extents = dict(zip(subscripts.split("->")[0].replace(",", ""), x.shape + y.shape, strict=True))
    flops = 2.0 * torch.Size(extents.values()).numel()
    # A CPU has BLAS rates only for the wide types.
    dtype = case.dtype if device == "cuda" else ("float64" if a.itemsize == 8 else "float32")
    rate, bandwidth = ceilings(device, dtype)
    return max(flops / rate, (a.nbytes + b.nbytes + result.nbytes) / bandwidth)


def is_right(result, reference, dtype):
    result = torch.from_dlpack(result).reshape(reference.shape)
    error = torch.linalg.vector_norm(result.double() - reference)
    return bool(error <= TOLERANCE.get(dtype, 1e-12) * torch.linalg.vector_norm(reference))


def peak_bytes(call):
    """The most device memory that a call takes from torch's allocator."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def race(case, device, arguments):
    """Microseconds for layoutbridge and for every peer that gives the right answer."""
    bases = [random_tensor(x.base, case.dtype, device) for x in (case.a, case.b)]
    a, b = case.a.view(bases[0]), case.b.view(bases[1])
    subscripts, x, y = as_einsum(case, a, b)
    reference = torch.einsum(subscripts, x.double(), y.double())
    finish = finish_on(device)

    operands = (a.numpy(), b.numpy()) if device == "cpu" and not arguments.torch else (a, b)
    operands = (case.subscripts, *operands) if case.subscripts else operands
    ours = partial(lb.einsum if case.subscripts else lb.matmul, *operands, **arguments.options)
    start = time.perf_counter()
    finish(result := ours())
    first = time.perf_counter() - start
    if not is_right(result, reference, case.dtype):
        raise SystemExit(f"layoutbridge is wrong on {case}")
    plan = lb.plan(*operands, **arguments.options)
    row = {"name": case.name, "dtype": case.dtype, "first ms": 1e3 * first}
    row |= {"backend": plan.backend, "copied": plan.copied_bytes}
    if device == "cuda":
        row["workspace"] = peak_bytes(ours) - result.nbytes - plan.scratch_bytes
    row["roofline"] = 1e6 * roofline(case, a, b, result, device)
    calls = {("ours", ""): ours}
    compiled = compiled_peers(case, bases, device) if arguments.compiled else {}
    for kind, peers in (("eager", eager_peers(case, bases, device)), ("compiled", compiled)):
        row[kind] = {}
        for name, prepare in peers.items():
            try:
                call = prepare()
                finish(answer := call())
            except Exception:  # A peer that is missing or refuses the layout is out of the race.
                continue
            if is_right(answer, reference, case.dtype):
                calls[kind, name] = call
    # Clocks drift with heat and load, so everyone runs twice, in opposite orders.
    times = {}
    for who in [*calls, *reversed(calls)]:
        time.sleep(IDLE_SECONDS[device])
        taken = 1e6 * seconds_per_call(calls[who], finish, arguments.seconds / 2)
        times[who] = min(taken, times.get(who, taken))
    row["ours"] = times.pop(("ours", ""))
    for (kind, name), taken in times.items():
        row[kind][name] = taken
    return row


def run_suite(title, cases, device, arguments):
    print(f"\n{title}: times in us; a ratio above 1 means that layoutbridge is faster\n")
    print(
        "| case | ours | backend | copied MB | first call ms | roofline | torch "
        "| best eager | ratio | best of all | ratio |"
    )
    print("|---" * 11 + "|")
    rows, ratios = [], {"torch": [], "best eager": [], "best of all": []}
    for number, case in enumerate(cases, 1):
        if sys.stderr.isatty():
            print(f"[{number}/{len(cases)}] {case.name}", end="\r", file=sys.stderr)
        rows.append(row := race(case, device, arguments))
        ours, eager = row["ours"], row["eager"]
        native = eager.get("torch @", eager["torch einsum"])
        ratios["torch"].append(native / ours)
        cells = [case.name, f"{ours:.0f}", row["backend"], f"{row['copied'] / 1e6:.0f}"]
        cells += [f"{row['first ms']:.0f}", f"{row['roofline']:.0f}", f"{native:.0f}"]
        for label, times in (("best eager", eager), ("best of all", eager | row["compiled"])):
            best = min(times, key=times.get)
            ratios[label].append(times[best] / ours)
            shown = label == "best eager" or arguments.compiled
            cells += (
                [f"{times[best]:.0f} {best}", f"{times[best] / ours:.2f}"] if shown else ["", ""]
            )
        print("|", " | ".join(cells), "|", flush=True)
    print()
    for label, values in list(ratios.items())[: 3 if arguments.compiled else 2]:
        print(
            f"against {label}: geometric mean {geometric_mean(values):.2f}, worst {min(values):.2f}"
        )
    over = geometric_mean(row["ours"] / row["roofline"] for row in rows)
    print(f"time over roofline: geometric mean {over:.2f}")
    if device == "cuda":
        most = max(row["workspace"] for row in rows) / 2**20
        print(f"memory beyond the result and plan.scratch_bytes: at most {most:.1f} MiB")
    return rows
