"""The suites of large products."""

from benchmarks.cases import matmul_cases, tccg_cases
from benchmarks.race import run_suite


def _race(title, cases, device, arguments):
    chosen = [case for case in cases if not arguments.only or case.name in arguments.only]
    return run_suite(f"{device} {title}", chosen, device, arguments) if chosen else []


def awkward(device, arguments):
    return _race("awkward", matmul_cases(f"{device} awkward", arguments.random), device, arguments)


def dense(device, arguments):
    return _race("dense", matmul_cases(f"{device} dense", arguments.random), device, arguments)


def _tccg(dtype, device, arguments):
    size = {"default_only": True, "shrink": 16} if device == "cpu" else {}
    return _race(f"TCCG {dtype}", tccg_cases(dtype, arguments.random, **size), device, arguments)


def tccg32(device, arguments):
    return _tccg("float32", device, arguments)


def tccg64(device, arguments):
    return _tccg("float64", device, arguments)
