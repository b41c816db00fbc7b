"""Whole programs that others wrote, plain and accelerated, each in processes of its own."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from statistics import geometric_mean, median

# For each: the library that it needs, a function that sets it up, and whether it runs on a GPU.
PROGRAMS = {
    "PySCF CCSD": ("pyscf", "chemistry:ccsd", False),
    "PySCF GCCSD": ("pyscf", "chemistry:spin_orbital_ccsd", False),
    "PySCF triples": ("pyscf", "chemistry:ccsd_triples", False),
    "quimb DMRG": ("quimb", "quantum:dmrg", False),
    "quimb circuit": ("quimb", "quantum:circuit", True),
    "quimb PEPS": ("quimb", "quantum:peps_norm", True),
    "Cirq circuit": ("cirq", "quantum:cirq_circuit", False),
    "Qiskit unitary": ("qiskit", "quantum:qiskit_unitary", False),
    "PennyLane noise": ("pennylane", "quantum:noisy_circuit", False),
    "scikit-learn NMF": ("sklearn", "engineering:nonnegative_factors", False),
    "TensorLy CP": ("tensorly", "engineering:cp_decomposition", True),
    "TensorLy Tucker": ("tensorly", "engineering:tucker_decomposition", True),
    "scikit-fem elasticity": ("skfem", "engineering:elasticity", False),
    "NetworkX walks": ("networkx", "engineering:walks", False),
    "e3nn forces": ("e3nn", "learning:tensor_products", True),
    "Llama generation": ("transformers", "learning:llama_generation", True),
    "GPT-2 generation": ("transformers", "learning:gpt2_generation", True),
    "Qwen3 experts training": ("transformers", "learning:experts_training", True),
    "Llama training": ("transformers", "learning:llama_training", True),
    "XLNet training": ("transformers", "learning:xlnet_training", True),
    "Longformer inference": ("transformers", "learning:longformer_inference", True),
    "PyG message passing": ("torch_geometric", "learning:message_passing", True),
    "torch-kf tracking": ("torch_kf", "geometry:tracking", True),
    "pytorch-kinematics Jacobians": ("pytorch_kinematics", "geometry:kinematics", True),
    "Kornia depth warping": ("kornia", "geometry:depth_warping", True),
}
# The largest difference between the two results, as a share of the largest value.
TOLERANCE, HALF_TOLERANCE = 1e-4, 5e-2
# A first run is the best of so many processes, each with an empty cache of kernels.
FIRST_RUNS, _FIRST = 2, ("plain", "accelerated")


def _measure(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-m", f"{__name__}.measure", *arguments],
            env=os.environ | {"LAYOUTBRIDGE_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            check=True,
        )
    return json.loads(done.stdout.splitlines()[-1])


def run(device, arguments):
    print("\nPrograms: times in s; a ratio above 1 means that accelerate makes it faster\n")
    print("| program | plain | accelerated | ratio | a first run takes longer by | difference |")
    print("|---" * 6 + "|")
    rows = []
    for name, (library, setup, on_gpu) in PROGRAMS.items():
        if (arguments.only and name not in arguments.only) or not (on_gpu or device == "cpu"):
            continue
        if find_spec(library) is None:
            print(f"| {name} | {library} is not installed |")
            continue
        row = {"name": name} | _measure(setup, device, "race")
        firsts = [[_measure(setup, device, job) for job in _FIRST] for _ in range(FIRST_RUNS)]
        plain, ours = map(min, zip(*firsts, strict=True))
        row["extra"] = ours - plain
        rows.append(row)
        wrong = " WRONG" * (not row["difference"] <= (HALF_TOLERANCE if row["half"] else TOLERANCE))
        print(
            f"| {name} | {row['plain']:.3f} | {row['accelerated']:.3f} | {row['ratio']:.2f} "
            f"± {row['error']:.0%} | {row['extra']:.2f} | {row['difference']:.0e}{wrong} |",
            flush=True,
        )
    if ratios := [row["ratio"] for row in rows]:
        mean, middle = geometric_mean(ratios), median(ratios)
        print(f"\ngeometric mean {mean:.2f}, median {middle:.2f}, worst {min(ratios):.2f}")
    return rows
