"""The benchmark's products: the listed ones, and fresh random ones of the same kinds."""

import json
import random
from math import prod
from pathlib import Path
from typing import NamedTuple

DATA = Path(__file__).parent / "data"


class Operand(NamedTuple):
    """A row-major array of shape ``base``, sliced by ``index``, then permuted by ``axes``."""

    base: tuple
    index: tuple = ()
    axes: tuple | None = None

    def view(self, array):
        array = array[tuple(slice(*part) for part in self.index)]
        if self.axes is None:
            return array
        return array.permute(self.axes) if hasattr(array, "permute") else array.transpose(self.axes)


class Case(NamedTuple):
    """Without subscripts, the product is ``a @ b``."""

    name: str
    dtype: str
    a: Operand
    b: Operand
    subscripts: str | None = None


def matmul_cases(suite, seed=None):
    cases = [
        Case(case["name"], case["dtype"], Operand(**case["a"]), Operand(**case["b"]))
        for case in json.loads((DATA / "matmul.json").read_text())[suite]
    ]
    return cases if seed is None else [_redrawn(case, seed) for case in cases]


def _redrawn(case, seed):
    """Change every extent, keeping what makes the case awkward.

    Equal extents stay equal, tiny ones stay tiny, and odd ones stay odd.
    """
    rng = random.Random(f"{seed} {case.name}")
    numbers = {n for x in (case.a, case.b) for n in (*x.base, *(part[1] for part in x.index)) if n}
    large = sorted(n for n in numbers if n > 8)
    factors = {n: 2 ** rng.uniform(-0.6, 0.4) for n in large}
    # A sliced operand's extents depend on each other, so they all scale alike.
    sliced = rng.choice([5, 6, 7, 9, 10]) if case.a.index or case.b.index else None
    fresh = {None: None, 1: 1}
    for n in sorted(numbers - {1}):
        if n <= 8:
            fresh[n] = max(2, n + rng.randint(-2, 2))
        elif sliced:
            fresh[n] = n // 8 * sliced + n % 8 if n > 64 else n
        else:
            fresh[n] = max(round(n * factors[n] / 8), 1) * 8 + n % 8

    def redraw(x):
        index = tuple((start, fresh[stop], step) for start, stop, step in x.index)
        return Operand(tuple(fresh[n] for n in x.base), index, x.axes)

    return case._replace(a=redraw(case.a), b=redraw(case.b))


def tccg_cases(dtype, seed=None, *, default_only=False, shrink=1):
    """TCCG's contractions, with the largest tensor of each about ``shrink`` times smaller."""
    cases = []
    for case in json.loads((DATA / "tccg.json").read_text())["cases"]:
        if default_only and not case["default"]:
            continue
        rng = random.Random(f"{seed} {case['name']}")
        terms = case["subscripts"].replace("->", ",").split(",")
        extents = case["extents"][dtype]
        largest = max(terms, key=lambda term: prod(extents[label] for label in term))
        factor = shrink ** (-1 / len(largest))
        if seed is not None or shrink != 1:
            extents = {
                label: max(2, round(n * factor * (1 if seed is None else rng.uniform(0.75, 1.2))))
                for label, n in extents.items()
            }
        a, b = (Operand(tuple(extents[label] for label in term)) for term in terms[:2])
        cases.append(Case(case["name"], dtype, a, b, case["subscripts"]))
    return cases


class FieldCase(NamedTuple):
    """``einsum`` on compact row-major operands of these types."""

    name: str
    subscripts: str
    dtypes: list
    extents: dict

    @property
    def shapes(self):
        terms = self.subscripts.partition("->")[0].split(",")
        return [tuple(self.extents.get(label, 2) for label in term) for term in terms]


def field_cases(device, seed=None):
    cases = [FieldCase(**case) for case in json.loads((DATA / "field.json").read_text())[device]]
    return cases if seed is None else [_varied(case, seed) for case in cases]


def _varied(case, seed):
    """Equal extents stay equal and tiny ones stay. Axes of extent 2 change places instead."""
    rng = random.Random(f"{seed} {case.name}")
    numbers = sorted(set(case.extents.values()))
    fresh = {n: round(n * rng.uniform(0.75, 1.2)) if n > 8 else n for n in numbers}
    subscripts = case.subscripts
    if not case.extents:
        inputs, output = subscripts.split("->")
        first, second = inputs.split(",")
        # The result keeps its place beside the larger operand, as a gate's does.
        larger = max(first, second, key=len)
        order = rng.sample(range(len(larger)), len(larger))
        shuffled = "".join(larger[i] for i in order)
        output = "".join(output[i] for i in order) if len(output) == len(larger) else output
        subscripts = f"{inputs.replace(larger, shuffled)}->{output}"
    extents = {label: fresh[n] for label, n in case.extents.items()}
    return case._replace(subscripts=subscripts, extents=extents)
