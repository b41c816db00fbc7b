"""Our CPU kernels. Numba compiles and caches them; their inner loops are explicit vectors."""
