"""Check the installation with one awkward product, or with ``run``, accelerate a program."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import takewhile
from typing import Any, NoReturn

import numpy as np

import layoutbridge as lb
from layoutbridge.engines.models import model_of
from layoutbridge.exchange.registry import FRAMEWORKS
from layoutbridge.integrations.accelerate import launcher

Array = np.ndarray[Any, Any]
# How to put an array on a device in one framework, and how to get one back.
Mover = tuple[Callable[[Array], Any], Callable[[Any], Array]]
_RUN_OPTIONS = {
    "report": "say at the end, by line, what each product cost and what would help",
    "wait": "wait for kernels to compile, so that every run gives the same bits",
    "everything": "for tests: take every call that can be taken, even if it is slower",
}


def _list_frameworks() -> dict[str, Any]:
    print("Frameworks")
    found = {}
    for name in FRAMEWORKS:
        try:
            found[name] = import_module(name)
            print(f"  {name:<18}{found[name].__version__}")
        except ImportError:
            print(f"  {name:<18}missing. Install it: pip install '.[{name}]'")
    return found


def _list_backends() -> bool:
    """Print the backends, and say whether the GPU is usable."""
    print("Backends")
    for device in ("cpu", "cuda:0"):
        try:
            backends = model_of(device).backends
        except lb.LayoutBridgeError as error:
            print(f"  {device:<18}unavailable. {error}")
            return False
        for name, remedy in backends.items():
            print(f"  {f'{device} {name}':<18}{f'missing. {remedy}' if remedy else 'ready'}")
    return True


def _gpu_mover(found: dict[str, Any]) -> Mover | None:
    if "torch" in found and found["torch"].cuda.is_available():
        return lambda x: found["torch"].from_numpy(x).cuda(), lambda x: x.cpu().numpy()
    if "cupy" in found:
        return found["cupy"].asarray, found["cupy"].asnumpy
    if "jax" in found and found["jax"].default_backend() == "gpu":
        return found["jax"].device_put, np.asarray
    return None


def _demonstrate(mover: Mover) -> bool:
    put, get = mover
    random = np.random.default_rng(0)
    x, y = random.random((96, 64), np.float32), random.random((96, 128), np.float32)
    a, b = put(x).T, put(y)[:, :80]
    print(f"\na = x.T: {lb.inspect(a)}\nb = y[:, :80]: {lb.inspect(b)}\n\n{lb.plan(a, b)}")
    exact = x.T.astype(np.float64) @ y[:, :80]
    error = float(np.max(np.abs(get(lb.matmul(a, b)) - exact) / exact))
    right = error < 96 * float(np.finfo(np.float32).eps)
    print(f"largest relative error against float64: {error:.1e} ({'ok' if right else 'WRONG'})")
    return right


def _run(parser: argparse.ArgumentParser, arguments: list[str]) -> NoReturn:
    """Our options end where the program begins, and all that follows is the program's."""
    count = len([*takewhile(lambda x: x.startswith("--") or x == "-h", arguments)])
    options, program = vars(parser.parse_args(arguments[:count])), arguments[count:]
    if not program:
        parser.error("name a script, or a module after -m")
    try:
        launcher.run(program, [name for name in options if options[name]])
    except lb.OptionError as error:
        parser.error(str(error))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m layoutbridge", description=__doc__)
    runner = parser.add_subparsers().add_parser(
        "run",
        help="run a program with its NumPy, torch and CuPy products accelerated",
        usage="python -m layoutbridge run [options] (script.py | -m module) [arguments]",
    )
    for name, text in _RUN_OPTIONS.items():
        runner.add_argument(f"--{name}", action="store_true", help=text)
    if sys.argv[1:2] == ["run"]:
        _run(runner, sys.argv[2:])
    parser.parse_args()
    print(f"layoutbridge {lb.__version__}")
    found = _list_frameworks()
    movers: list[Mover | None] = [(np.asarray, np.asarray)]
    if _list_backends():
        movers.append(_gpu_mover(found))
    verdicts = [_demonstrate(mover) for mover in movers if mover is not None]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
