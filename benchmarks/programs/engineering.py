"""Decompositions with TensorLy and scikit-learn, finite elements, and a graph."""

import numpy as np


def _tensor(tensorly, shape, device):
    if device == "cpu":
        tensorly.set_backend("numpy")
        return np.random.default_rng(0).random(shape)
    import torch

    tensorly.set_backend("pytorch")
    torch.manual_seed(0)
    return torch.rand(shape, dtype=torch.float64, device=device)


def cp_decomposition(device):
    """By alternating least squares."""
    import tensorly as tl
    from tensorly.decomposition import parafac

    shape, rank = {"cpu": ((120, 130, 140), 16), "cuda": ((480, 520, 560), 32)}[device]
    x = _tensor(tl, shape, device)
    return lambda: parafac(x, rank, 30, init="random", tol=0, random_state=0).factors[0]


def tucker_decomposition(device):
    """With TensorLy's einsum backend."""
    import tensorly as tl
    from tensorly.decomposition import tucker

    side, rank = {"cpu": (50, 10), "cuda": (500, 16)}[device]
    x = _tensor(tl, (side,) * 3, device)

    def decompose():
        with tl.tenalg.backend_context("einsum"):
            return tl.norm(tucker(x, [rank] * 3, n_iter_max=2, init="random", random_state=0).core)

    return decompose


def nonnegative_factors(device):
    """Rank 8 of a matrix of 3,000×500, by 300 multiplicative updates."""
    from sklearn.decomposition import NMF

    x = np.random.default_rng(0).random((3000, 500))
    model = NMF(8, solver="mu", init="random", max_iter=300, tol=0, random_state=0)
    return lambda: model.fit(x).components_


def elasticity(device):
    """The stiffness matrix of a cube of 512 hexahedra."""
    import skfem
    from skfem.models.elasticity import linear_elasticity

    basis = skfem.Basis(skfem.MeshHex().refined(3), skfem.ElementVector(skfem.ElementHex1()))
    return lambda: linear_elasticity().assemble(basis).diagonal()


def walks(device):
    """The walks of length six in a graph of 500 nodes, counted in integers."""
    import networkx as nx

    adjacency = nx.to_numpy_array(nx.gnp_random_graph(500, 0.05, seed=0), dtype=np.int64)
    return lambda: np.linalg.matrix_power(adjacency, 6)
