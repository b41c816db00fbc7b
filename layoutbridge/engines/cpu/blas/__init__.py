"""Products and passes by NumPy's BLAS and ufuncs, or by torch's."""

from layoutbridge.planning.step import Engine

NUMPY = Engine("numpy", "blas", f"{__name__}.launch")
TORCH = Engine("torch", "blas", f"{__name__}.torch")
