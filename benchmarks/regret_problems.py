"""Seeded random contractions of the kinds on which the choice of a route matters."""

import random
from math import prod

import torch

# Bytes of all three tensors, and the most multiplications.
SIZES = {"cpu": (2**18, 2**25, 2**30), "cuda": (2**21, 2**28, 2**36)}
TYPES = {
    "cpu": ["float32"] * 5 + ["float64"] * 3 + ["complex64", "float16", "int32"],
    "cuda": ["float32"] * 4 + ["float16"] * 3 + ["bfloat16", "float64", "float64", "complex64"],
}


def _extents(rng, labels, terms, elements):
    """Start with small extents, and grow some of them until the tensors are large enough."""
    extents = {label: rng.choice([2, 3, 4, 5, 8, 12, 16, 24, 33, 64]) for label in labels}
    growing = rng.sample(labels, rng.randint(1, len(labels)))
    while sum(prod(extents[label] for label in term) for term in terms) < elements:
        label = rng.choice(growing)
        extents[label] = round(extents[label] * rng.uniform(1.3, 2))
    multiple = rng.choice([1, 8])
    return {x: n + -n % multiple if n > 16 else n for x, n in extents.items()}


def random_contraction(seed, device):
    """Subscripts and two torch tensors."""
    rng, (fewest, most, multiplications) = random.Random(seed), SIZES[device]
    while True:
        dtype, letters = getattr(torch, rng.choice(TYPES[device])), iter("abcdefgh")
        counts = rng.choice([0, 0, 1]), rng.choice([1, 1, 2]), rng.choice([0, 1, 1, 1, 2])
        counts += (rng.choice([1, 1, 1, 2]),)
        batch, m, n, k = ([next(letters) for _ in range(count)] for count in counts)
        terms = [batch + m + k, batch + k + n, batch + m + n]
        terms = [rng.sample(term, len(term)) if rng.random() < 0.5 else term for term in terms]
        nbytes = fewest * (most / fewest) ** rng.random()
        extents = _extents(rng, batch + m + n + k, terms, nbytes / dtype.itemsize)
        shapes = [[extents[label] for label in term] for term in terms]
        fits = sum(map(prod, shapes)) * dtype.itemsize < 2 * most
        if fits and prod(extents.values()) < multiplications:
            break

    def tensor(shape):
        step = 2 if rng.random() < 0.1 else 1
        whole = torch.ones(*shape[:-1], shape[-1] * step, dtype=dtype, device=device)
        return whole[..., ::step]

    return "{},{}->{}".format(*map("".join, terms)), tensor(shapes[0]), tensor(shapes[1])
