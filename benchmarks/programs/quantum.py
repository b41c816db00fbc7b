"""Tensor networks with quimb, and circuits with Cirq, Qiskit and PennyLane."""


def dmrg(device):
    """The ground state of a Heisenberg chain of 24 spins."""
    import quimb as qu
    import quimb.tensor as qtn

    hamiltonian = qtn.MPO_ham_heis(24)

    def solve():
        qu.seed_rand(0)
        solver = qtn.DMRG2(hamiltonian, bond_dims=[16, 32, 64], cutoffs=1e-14)
        solver.solve(tol=0, max_sweeps=4)
        return solver.energy

    return solve


def circuit(device):
    """The state after eight layers of gates. On a GPU, CuPy holds the tensors."""
    import quimb.tensor as qtn

    qubits = {"cpu": 22, "cuda": 28}[device]
    network = qtn.circ_ansatz_1D_brickwork(qubits, 8, seed=0).psi
    if device == "cuda":
        import cupy

        network.apply_to_arrays(cupy.asarray)
    outer = [f"k{i}" for i in range(qubits)]
    return lambda: network.contract(all, output_inds=outer, optimize="greedy").data.ravel()[::997]


def peps_norm(device):
    """The exact norm of a state on a square lattice, in torch."""
    import quimb.tensor as qtn
    import torch

    side = {"cpu": 5, "cuda": 6}[device]
    state = qtn.PEPS.rand(side, side, 3, seed=0)
    state.apply_to_arrays(lambda x: torch.tensor(x, device=device))
    network = state.make_norm()
    tree = network.contraction_tree(optimize="greedy")
    return lambda: network.contract(all, optimize=tree)


def cirq_circuit(device):
    """A random circuit on 20 qubits."""
    import cirq

    qubits = cirq.GridQubit.rect(4, 5)
    gates = cirq.experiments.random_rotations_between_grid_interaction_layers_circuit(
        qubits, depth=8, seed=0
    )
    return lambda: cirq.Simulator().simulate(gates).final_state_vector[::997]


def qiskit_unitary(device):
    """The matrix of a quantum-volume circuit on ten qubits."""
    from qiskit.circuit.library import quantum_volume
    from qiskit.quantum_info import Operator

    gates = quantum_volume(10, seed=1)
    return lambda: Operator(gates).data[0]


def noisy_circuit(device):
    """The density matrix of eight qubits, after two entangling layers and noise."""
    import numpy as np
    import pennylane as qml

    @qml.qnode(qml.device("default.mixed", wires=8))
    def expectation(weights):
        qml.StronglyEntanglingLayers(weights, range(8))
        for wire in range(8):
            qml.DepolarizingChannel(0.1, wire)
        return qml.expval(qml.PauliZ(0))

    return lambda: expectation(np.random.default_rng(0).random((2, 8, 3)))
