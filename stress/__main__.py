"""Throw random calls at layoutbridge. Each must give the right answer or one of its errors."""

from __future__ import annotations

import argparse
import sys

from stress.kinds import KINDS, LEFT_OUT
from stress.settings import Settings
from stress.supervisor import run_campaign


def _count(text: str, least: int = 0) -> int:
    if int(text) < least:
        raise ValueError(text)
    return int(text)


def _positive(text: str) -> int:
    return _count(text, least=1)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stress",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--device", type=str.lower, choices=["cpu", "cuda"], help="where the tensors are")
    add("--cases", type=_count, help="random cases to run")
    add("--seed", type=_count, help="with a case's number, fixes all that it draws")
    add("--processes", type=_positive, help="worker processes")
    add("--threads", type=_positive, help="threads in each process")
    add("--streams", type=_positive, help="CUDA streams of each framework in each process")
    add("--seconds", type=float, help="start no random case after this time")
    add("--patience", type=float, help="seconds after which one case counts as hung")
    add("--compile-share", type=float, help="share of cases that may compile a kernel")
    add("--kinds", nargs="+", choices=KINDS, metavar="KIND", help="what to draw from")
    add("--huge", action="store_true", help="also use tensors of over 2**31 elements (13 GB)")
    add("--shapes", type=_count, help="also check for flat memory over this many shapes")
    add("--only", type=_count, metavar="CASE", help="run one case in this process")
    parser.set_defaults(**Settings(kinds=tuple(KINDS))._asdict())
    arguments = vars(parser.parse_args())
    only, settings = arguments.pop("only"), Settings(**arguments)
    if LEFT_OUT[settings.device].issuperset(settings.kinds):
        parser.error(f"these kinds do not run with --device {settings.device}")
    if only is None:
        return run_campaign(settings)
    from stress.worker import run_alone

    print(f"case {only} ({run_alone(settings, only)}) passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
