"""Race layoutbridge against its peers in one process, and print tables of ratios."""

import argparse
import json
import os
import platform
from pathlib import Path
from pkgutil import resolve_name

# Each suite is a function of the device and the arguments that prints and returns its rows.
SUITES = {
    "awkward": "benchmarks.products:awkward",
    "dense": "benchmarks.products:dense",
    "tccg32": "benchmarks.products:tccg32",
    "tccg64": "benchmarks.products:tccg64",
    "field": "benchmarks.field:run",
    "einsums": "benchmarks.einsums:run",
    "calls": "benchmarks.calls:run",
    "epilogues": "benchmarks.epilogues:run",
    "exchange": "benchmarks.exchange:run",
    "neighbours": "benchmarks.neighbours:run",
    "shapes": "benchmarks.shapes:run",
    "fresh": "benchmarks.shapes:run_fresh",
    "programs": "benchmarks.programs:run",
    "groups": "benchmarks.groups:run",
    "compilers": "benchmarks.compilers:run",
    "regret": "benchmarks.regret:run",
    "training": "benchmarks.training:run",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if torch sees a GPU")
    add("--random", type=int, metavar="SEED", help="draw fresh shapes of the same kinds")
    add("--compiled", action="store_true", help="also race jax.jit and torch.compile")
    add("--precision", default="full", help="layoutbridge's precision= option")
    add("--backend", help="layoutbridge's backend= option, for large and symmetric products")
    add("--torch", action="store_true", help="on a CPU, give layoutbridge torch operands")
    add("--only", action="append", metavar="CASE", help="run this case alone; may be repeated")
    add("--seconds", type=float, default=0.1, help="time to spend on each contestant")
    add("--problems", type=int, default=60, help="how many problems regret and einsums draw")
    add("--refit", action="store_true", help="let regret refit the device's cost constants")
    add("--json", type=Path, metavar="FILE", help="also write every time to this file")
    arguments = parser.parse_args()
    arguments.options = {"backend": arguments.backend} if arguments.backend else {}
    arguments.options |= {} if arguments.precision == "full" else {"precision": arguments.precision}
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}; choose from {', '.join(SUITES)}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import torch

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cpu = f"{platform.machine()}, {os.cpu_count()} cores"
    results = {"machine": torch.cuda.get_device_name() if device == "cuda" else cpu}
    print(f"{results['machine']}; torch {torch.__version__}")
    for name in arguments.suites or SUITES:
        results[name] = resolve_name(SUITES[name])(device, arguments)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
